"""The `orch` command. Commands import what they need as they run, so that each starts quickly."""

from __future__ import annotations

import warnings
from typing import Any

import click

from orchestrator.cli import (
    dashboard,
    decode,
    doctor,
    drain,
    init,
    jobs,
    models,
    registry,
    runs,
    schema,
    scripts,
    stats,
    verify,
)
from orchestrator.cli.output import say
from orchestrator.errors import OrchError


class _Orch(click.Group):
    def invoke(self, context: click.Context) -> Any:
        warnings.showwarning = lambda message, *_: say(f"warning: {message}")
        try:
            return super().invoke(context)
        except OrchError as error:
            say(f"error: {error}")
            context.exit(error.exit_code)
        except KeyboardInterrupt:
            context.exit(130)

    def list_commands(self, context: click.Context) -> list[str]:
        return list(self.commands)  # in the order they are used, not alphabetical


@click.group(
    "orch",
    cls=_Orch,
    commands=[
        scripts.run,
        init.init,
        *jobs.COMMANDS,
        stats.stats,
        *runs.COMMANDS,
        verify.verify,
        dashboard.dashboard,
        *models.COMMANDS,
        decode.decode,
        registry.registry,
        schema.schema,
        drain.drain,
        doctor.doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="orch")
def main() -> None:
    """Train Keras 3 models on Ray, with weights that don't depend on the cluster.

    \b
    Exit status: 0 succeeded; 1 the run failed; 2 a bad job, data or usage, or
    resources that can never be had; 3 paused or cancelled.
    """
