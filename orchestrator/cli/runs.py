"""Commands that inspect and control runs."""

from __future__ import annotations

import functools
import inspect
import os
import time
from collections.abc import Callable
from datetime import datetime
from typing import Any

import click

from orchestrator.api.finding import get_run, list_runs
from orchestrator.api.run import Run
from orchestrator.bundle import script_files
from orchestrator.cli.output import (
    Command,
    cluster_options,
    describe_status,
    describe_trials,
    json_option,
    say,
    show,
    show_json,
)
from orchestrator.cli.watch import watch
from orchestrator.errors import JobError, OrchError
from orchestrator.references import is_url
from orchestrator.runs.events import Event, Tail, describe, format_metrics
from orchestrator.runs.folder import MODEL, RUNS, TRACEBACKS, RunFolder
from orchestrator.text import aligned, short


def run_argument(command: Command) -> Command:
    """Add the RUN argument to a command, and pass the command the `Run` that it names.

    A command with `**options` starts actors, so it also accepts the address of a cluster to join.
    """
    can_join = "options" in inspect.signature(command).parameters

    @click.argument("run")
    @cluster_options
    @functools.wraps(command)
    def with_run(run: str, address: str | None, cluster: str | None, **arguments: Any) -> None:
        if address and not is_url(address):
            if not can_join:
                raise JobError(
                    f"a run is looked up by a cluster's URL, like http://HOST:8265, not {address}."
                )
            arguments["address"] = address
        command(get_run(run, address=address, cluster=cluster), **arguments)

    return with_run


@click.command("list")
@click.argument("location", metavar="[RUNS_DIR]", default=RUNS)
@cluster_options
@json_option
def list_(location: str, address: str | None, cluster: str | None, as_json: bool) -> None:
    """List the runs in ./runs, in another folder, or on a cluster."""
    runs = list_runs(location, address=address, cluster=cluster)
    statuses = [_status_or_error(Run(run.folder, with_timings=as_json)) for run in runs]
    if as_json:
        show_json(statuses)
        return
    if not statuses:
        say(f"There are no runs in {address or cluster or location}.")
        return
    rows = [["ID", "STATE", "STEP", "METRICS"]]
    for each in statuses:
        if each["state"] == "unknown":
            rows.append([each["id"], each["state"], "?", each["reason"]])
            continue
        metrics = format_metrics(each["metrics"]["eval"] or each["metrics"]["train"])
        step = f"{each['step']}/{each['steps'] or '?'}"
        if "fits" in each:
            step = f"{len(each['fits'])} fit{'s' * (len(each['fits']) != 1)}"
        rows.append([each["id"], each["state"], step, metrics])
    show(aligned(rows))


def _status_or_error(run: Run) -> dict[str, Any]:
    """One run that is damaged, or whose cluster is gone, must not hide the others."""
    try:
        return run.status()
    except OrchError as error:
        return {"id": run.id, "state": "unknown", "reason": str(error), "output": run.output,
                "remote": run.folder.remote}  # fmt: skip


@click.command()
@run_argument
@json_option
def status(run: Run, as_json: bool) -> None:
    """Show a run's state, progress and metrics."""
    _show_status(run, as_json)


@click.command()
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
def logs(run: Run, follow: bool) -> None:
    """Print a run's events, and the logs of its processes."""
    store = run.folder.store
    is_job = not (run.folder.is_script or run.folder.is_fit)
    tails: dict[str, Tail] = {}
    for events in run.follow() if follow else [run.events()]:
        for name in store.names("logs"):
            if name == TRACEBACKS and is_job:  # the last event repeats it
                continue
            for line in tails.setdefault(name, Tail(store, f"logs/{name}")).lines():
                _show_from_log(name, line)
        for event in events:
            if text := _logged_line(event):
                show(f"[{datetime.fromtimestamp(event['time']):%F %T}] {text}")
    for name, tail in tails.items():
        if line := tail.unfinished_line():
            _show_from_log(name, line)


def _show_from_log(name: str, line: str) -> None:
    show(f"[{name.removesuffix('.log')}] {line}")


def _logged_line(event: Event) -> str | None:
    if event["event"] == "print":  # the log of the actor that printed it has it already
        return None
    return f"failed: {event['reason']}" if event.get("state") == "failed" else describe(event)


@click.command()
@run_argument
@json_option
def wait(run: Run, as_json: bool) -> None:
    """Watch a run to its end, and exit with its status. Ctrl-C only stops watching."""
    watch(run, as_json)


@click.command()
@run_argument
@click.option("-o", "--output", metavar="DIR", help="[default: the run's folder under ./runs]")
@json_option
def fetch(run: Run, output: str | None, as_json: bool) -> None:
    """Copy a remote run here: its model, checkpoints, events and logs."""
    copy = Run(RunFolder(run.fetch(output)))
    status = copy.status()
    trained = copy.best_trial() if status.get("trials") and status["best"] else copy
    model = short(f"{trained.output}/{MODEL}")
    outcome = f"Its model is {model}" if os.path.exists(model) else "It has no final model"
    if copy.folder.is_script:
        outcome = f"Its fits are beside the files that it wrote, in {script_files.FOLDER}/"
    say(f"{run.id} is in {short(copy.output)}. {outcome}.")
    if as_json:
        show_json(status)


def _stop_command(name: str, stop: Callable[[Run, bool], None], help_: str) -> click.Command:
    @click.command(name, help=help_)
    @run_argument
    @click.option("--now", is_flag=True, help="Stop at once, without writing a new checkpoint.")
    @json_option
    def command(run: Run, now: bool, as_json: bool) -> None:
        stop(run, now)
        start = time.monotonic()
        hinted = now  # with --now, there is nothing to hint at
        for _ in run.follow():
            if not hinted and time.monotonic() - start > 15:
                say(f"Waiting for the step and its checkpoint. `orch {name} --now` stops at once.")
                hinted = True
        _show_status(run, as_json)

    return command


@click.command()
@run_argument
@click.option("--workers", type=int, required=True, help="At most the job's train.shards.")
@json_option
def scale(run: Run, workers: int, as_json: bool) -> None:
    """Change a live run's number of workers. Its weights won't differ."""
    run.scale(workers)
    say(f"Asked for {workers}. New workers join as soon as they have started up.")
    if as_json:
        show_json(run.status())


def _show_status(run: Run, as_json: bool) -> None:
    if as_json:
        show_json(run.status())
    else:
        found = run.status()
        show(describe_status(found))
        if found.get("trials"):
            show(describe_trials(found))


COMMANDS = [
    list_, status, logs, wait, fetch,
    _stop_command("pause", Run.pause, "Stop a live run at a checkpoint, to resume it later."),
    _stop_command("cancel", Run.cancel, "Stop a run that is no longer wanted, at a checkpoint."),
    scale,
]  # fmt: skip
