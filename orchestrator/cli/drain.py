"""`orch drain`."""

from __future__ import annotations

import click

from orchestrator.cli.output import say


@click.command()
@click.option(
    "--timeout",
    type=click.IntRange(min=0),
    default=110,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the actors to leave.",
)
def drain(timeout: int) -> None:
    """Move every run's actors off this node of a cluster, and wait until they have left.

    Workers leave after their step, and are replaced on other nodes. Ray then ends on this one.
    """
    from orchestrator.runtime.draining import drain_this_machine

    drain_this_machine(timeout)
    say("This node is drained, and has left its cluster.")
