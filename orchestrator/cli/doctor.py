"""`orch doctor`."""

from __future__ import annotations

import functools
from typing import Any

import click

from orchestrator.api.addresses import find_joinable, named_remote
from orchestrator.cli.output import cluster_options, hushed, json_option, say, show, show_json
from orchestrator.core.errors import OrchError


@click.command()
@cluster_options
@json_option
def doctor(address: str | None, cluster: str | None, as_json: bool) -> None:
    """Check this machine, or each node of a cluster; and build Horovod where it is missing."""
    checked = _check(address, cluster)
    if as_json:
        show_json(checked)
    else:
        for node, each in checked.get("nodes", {"": checked}).items():
            lines = [f"{name:<13}{value}" for name, value in each["found"].items()]
            show("\n  ".join([node, *lines]) if node else "\n".join(lines))
    if checked["problem"]:
        raise OrchError(checked["problem"])


def _check(address: str | None, cluster: str | None) -> dict[str, Any]:
    from orchestrator.runtime import checkup

    if remote := named_remote(address, cluster):
        from orchestrator.api.sending import versions
        from orchestrator.remote.cluster import cluster_at

        cluster_at(remote).check_ray()
        say("Checking each node. One that has yet to build Horovod takes a few minutes.")
        with cluster_at(remote).attend("doctor", versions=versions(has_pickles=False)) as call:
            return dict(call.answer())
    joined = address and find_joinable(address)
    with hushed():
        return checkup.of_cluster(joined) if joined else checkup.of_machine(functools.cache(say))
