"""The command that replays a run's steps, and says whether they give the same state."""

from __future__ import annotations

from typing import Any

import click

from orchestrator.api.run import Run
from orchestrator.cli.output import json_option, say, show, show_json
from orchestrator.cli.runs import run_argument
from orchestrator.runs.trail import ENDED


@click.command()
@run_argument
@click.option(
    "--from",
    "first",
    type=click.IntRange(0),
    metavar="STEP",
    help="Start from the last checkpoint at or before this step. [default: the run's start]",
)
@click.option(
    "--to",
    "last",
    type=click.IntRange(1),
    metavar="STEP",
    help="[default: the last that is logged]",
)
@json_option
def verify(run: Run, first: int | None, last: int | None, as_json: bool) -> None:
    """Compute a run's steps again on this machine. Exit with 1 if any differs."""
    from orchestrator.api import verifying

    found = verifying.verify(run, first, last, say=say)
    if as_json:
        show_json(found)
    else:
        show(_describe(found))
    if not found["matches"]:
        raise SystemExit(1)


def _describe(found: dict[str, Any]) -> str:
    start, reached = found["stretches"][-1]
    same_weights = found["same_weights_at"]
    if found["matches"]:
        stretches = " and ".join(f"{first + 1} to {last}" for first, last in found["stretches"])
        lines = [f"Steps {stretches} match."]
        if same_weights < reached:
            lines.append(f"After step {same_weights}, the run has only metrics to compare.")
        return " ".join(lines)
    kind = found["differs_in"]
    how = ": the replay ended before it" if kind == ENDED else f", in its {kind}"
    lines = [f"Step {reached} is the first that differs{how}."]
    if start < same_weights < reached:
        lines.append(f"The weights were last seen to match at step {same_weights}.")
    lines += [f"The run is not reproducible here: {caveat}" for caveat in found["caveats"]]
    return "\n".join(lines)
