"""Commands that look at runs, and steer them."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import datetime

import click

from orchestrator.api.run import RUNS, Run, get_run, list_runs
from orchestrator.cli.output import (
    describe_status,
    describe_trials,
    json_option,
    say,
    show,
    show_json,
)
from orchestrator.cli.watch import watch
from orchestrator.core.events import Tail, describe, format_metrics
from orchestrator.core.text import aligned

run_argument = click.argument("run", callback=lambda _context, _parameter, name: get_run(name))


@click.command("list")
@click.argument("location", metavar="[RUNS_DIR]", default=RUNS)
@json_option
def list_(location: str, as_json: bool) -> None:
    """List the runs in ./runs, or in another folder."""
    statuses = [run.status() for run in list_runs(location)]
    if as_json:
        show_json(statuses)
        return
    if not statuses:
        say(f"There are no runs in {location}.")
        return
    rows = [["ID", "STATE", "STEP", "METRICS"]]
    for each in statuses:
        metrics = format_metrics(each["metrics"]["eval"] or each["metrics"]["train"])
        rows.append([each["id"], each["state"], f"{each['step']}/{each['steps'] or '?'}", metrics])
    show(aligned(rows))


@click.command()
@run_argument
@json_option
def status(run: Run, as_json: bool) -> None:
    """Show where a run stands."""
    _report(run, as_json)


@click.command()
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
def logs(run: Run, follow: bool) -> None:
    """Print what a run's processes wrote, and what happened."""
    store = run.folder.store
    tails: dict[str, Tail] = {}
    for events in run.follow() if follow else [run.events()]:
        for name in store.names("logs"):
            for line in tails.setdefault(name, Tail(store, f"logs/{name}")).lines():
                show(f"[{name.removesuffix('.log')}] {line}")
        for event in events:
            failure = event.get("state") == "failed" and f"failed: {event['reason']}"
            if text := failure or describe(event):
                show(f"[{datetime.fromtimestamp(event['time']):%F %T}] {text}")


@click.command()
@run_argument
@json_option
def wait(run: Run, as_json: bool) -> None:
    """Watch a run to its end, and exit with its status. Ctrl-C only stops watching."""
    watch(run, as_json)


def _stopping(name: str, stop: Callable[[Run, bool], None], help_: str) -> click.Command:
    @click.command(name, help=help_)
    @run_argument
    @click.option(
        "--now", is_flag=True, help="Don't wait for the step. The last checkpoint stands."
    )
    @json_option
    def command(run: Run, now: bool, as_json: bool) -> None:
        stop(run, now)
        start, hinted = time.monotonic(), now
        for _ in run.follow():
            if not hinted and time.monotonic() - start > 15:
                say(f"Waiting for the step and its checkpoint. `orch {name} --now` wouldn't.")
                hinted = True
        _report(run, as_json)

    return command


@click.command()
@run_argument
@click.option("--workers", type=int, required=True, help="At most the job's train.shards.")
@json_option
def scale(run: Run, workers: int, as_json: bool) -> None:
    """Change a live run's number of workers. Its weights won't differ."""
    run.scale(workers)
    say(f"Asked for {workers}. New workers join as soon as they are warm.")
    if as_json:
        show_json(run.status())


def _report(run: Run, as_json: bool) -> None:
    if as_json:
        show_json(run.status())
    else:
        show(describe_status(found := run.status()))
        if found.get("trials"):
            show(describe_trials(found))


COMMANDS = [
    list_, status, logs, wait,
    _stopping("pause", Run.pause, "Stop a live run at a checkpoint, to resume it later."),
    _stopping("cancel", Run.cancel, "Stop a run that is no longer wanted, at a checkpoint."),
    scale,
]  # fmt: skip
