"""`orch schema`."""

from __future__ import annotations

import click

from orchestrator.cli.output import show_json


@click.command()
def schema() -> None:
    """Print the job file's JSON Schema, with which an editor completes and checks it.

    \b
    Save it with `orch schema > job.schema.json`, and begin the job file with:
    # yaml-language-server: $schema=job.schema.json
    """
    from orchestrator.spec.schema import job_schema

    show_json(job_schema())
