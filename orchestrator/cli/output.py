"""Options and output helpers that the commands share. Results go to stdout, the rest to stderr."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import click

from orchestrator.runs.events import by_problem, format_metrics
from orchestrator.text import aligned, printable, short

Command = Callable[..., None]

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a setting. Repeatable."
)
detach_option = click.option("--detach", is_flag=True, help="Return at once, and leave it running.")


def cluster_options(command: Command) -> Command:
    address = "A Ray cluster: http://HOST:8265; or on one of its nodes, HOST:PORT or auto."
    file = "A cluster that `ray up FILE` has started. It is reached by ssh."
    command = click.option("--cluster", metavar="FILE", help=file)(command)
    return click.option("--address", metavar="URL", help=address)(command)


def say(text: str) -> None:
    """Print a message for the user to stderr."""
    click.echo(printable(text), err=True)


def show(text: str) -> None:
    """Print a result to stdout."""
    click.echo(printable(text))


def show_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=1))


def where(remote: dict[str, str]) -> str:
    """Describe where a remote run is stored."""
    return f"{remote['location']}, on {short(remote['cluster'])}"


def describe_status(status: dict[str, Any]) -> str:
    """Format a run's status as a table. Rows with no value are left out."""
    unit = "trial" if "trials" in status else "step"
    progress = f"{status['step']:,}"
    if status["steps"]:
        progress += f" of {status['steps']:,}"
    train = status["metrics"]["train"]
    evaluation = status["metrics"]["eval"]
    best = status["best"]
    rows = {
        "state": status["state"],
        "reason": status["reason"],
        unit: progress,
        "train": format_metrics(train) + by_problem(train),
        "eval": format_metrics(evaluation) + by_problem(evaluation),
        "checkpoints": ", ".join(str(checkpoint["step"]) for checkpoint in status["checkpoints"]),
        "best": f"{unit} {best[unit]}, {best['metric']} {best['value']:.4g}" if best else "",
        "step time": _format_step_time(status["step_time"]),
        "stragglers": "; ".join(map(_format_straggler, status["stragglers"])),
        "peak memory": _format_peak_memory(status),
        "recoveries": status["recoveries"],
        "reproducible": "yes" if status["reproducible"] else f"no: {status['reproducible_reason']}",
        "weights": status["weights_sha256"],
        "output": short(status["output"]) if status["output"] else "",
        "remote": where(status["remote"]) if status["remote"] else "",
    }
    if "fits" in status:
        del rows[unit]
        rows |= {
            f"fit {each['fit']}": f"{each['state']}, at step {each['step']:,}"
            for each in status["fits"]
        }
    for actor in status["actors"]:
        rows[f"{actor['role']} {actor['index']}"] = f"pid {actor['pid']} on {actor['node']}"
    lines = [f"  {label:<13}{value}" for label, value in rows.items() if value]
    return "\n".join([status["id"], *lines])


def _format_straggler(straggler: dict[str, Any]) -> str:
    return "worker {index} on {node}, {slowness:g} times as slow".format(**straggler)


def _format_peak_memory(status: dict[str, Any]) -> str:
    if not status["peak_memory"]:
        return ""
    text = f"{status['peak_memory'] / 1e6:,.0f} MB a worker"
    if status["peak_gpu_memory"]:
        text += f", and {status['peak_gpu_memory'] / 1e6:,.0f} MB of its GPU's"
    return text


def _format_step_time(seconds: dict[str, float] | None) -> str:
    if not seconds or not (whole := sum(seconds.values())):
        return ""
    shares = (f"{part} {spent / whole:.0%}" for part, spent in seconds.items())
    return f"{1000 * whole:,.1f} ms: {', '.join(shares)}"


def describe_trials(status: dict[str, Any]) -> str:
    """Format a sweep's trials as a table, with the best first."""
    keys = list(status["trials"][0]["params"])
    rows = [["RANK", "TRIAL", "STATE", status["metric"], *keys]]
    for rank, trial in enumerate(status["trials"], 1):
        place = str(rank) if trial["state"] == "succeeded" else "-"
        value = "-" if trial["value"] is None else f"{trial['value']:.5g}"
        params = [json.dumps(trial["params"][key], ensure_ascii=False) for key in keys]
        rows.append([place, str(trial["trial"]), trial["state"], value, *params])
    return aligned(rows)


@contextmanager
def output_silenced() -> Iterator[None]:
    """Keep the output of libraries and user code out of a command's results.

    Everything written to stdout goes to stderr instead. What native code writes to stderr is
    dropped, but `sys.stderr` still reaches the user.
    """
    sys.stdout.flush()
    out, err = os.dup(1), os.dup(2)
    with tempfile.TemporaryFile() as noise, open(os.dup(2), "w", buffering=1) as stderr:
        os.dup2(err, 1)
        os.dup2(noise.fileno(), 2)
        try:
            with redirect_stderr(stderr):
                yield
        finally:
            sys.stdout.flush()
            for saved, descriptor in (out, 1), (err, 2):
                os.dup2(saved, descriptor)
                os.close(saved)
