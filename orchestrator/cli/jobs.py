"""Commands that check and start jobs."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

import click

import orchestrator as orch
from orchestrator.cli import output, scripts
from orchestrator.cli.output import (
    cluster_options,
    detach_option,
    json_option,
    say,
    set_option,
    show,
    show_json,
    where,
)
from orchestrator.cli.watch import Signals, report_outcome, watch
from orchestrator.errors import JobError
from orchestrator.text import short

if TYPE_CHECKING:
    from orchestrator.api.run import Run

job_argument = click.argument("job_file", metavar="JOB")
output_option = click.option(
    "-o", "--output", "location", metavar="DIR_OR_URI", help="The run's folder."
)


@click.command()
@job_argument
@set_option
@json_option
def validate(job_file: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Check a job's settings, code, paths and columns, without running it."""
    from orchestrator.api.job_bundle import JobBundle
    from orchestrator.driver.plan import with_arithmetic
    from orchestrator.spec import jobfile

    job = orch.Job.from_yaml(job_file, overrides)
    bundle = JobBundle(job.spec, job.validate(), job.places, job.given, {})
    code = {name: len(text) for name, text in bundle.code.files.items()}
    data = {source: sum(files.values()) for source, files in bundle.uploads().items()}
    values = with_arithmetic(job.spec, embedded=True).values()
    if as_json:
        show_json({"job": values, "code": code, "data": data})
    else:
        show(f"{jobfile.dump(values)}# Code that would be shipped:{_format_sizes(code)}")
        show(f"# Data that would be uploaded to a remote cluster:{_format_sizes(data)}")
        if code:
            say("None of that code has run. `orch submit --dry-run` tries it.")


@click.command()
@job_argument
@set_option
@output_option
@cluster_options
@detach_option
@click.option(
    "--dry-run", is_flag=True, help="Try one step, evaluation and checkpoint in this process."
)
@json_option
def submit(
    job_file: str,
    overrides: tuple[str, ...],
    location: str | None,
    address: str | None,
    cluster: str | None,
    detach: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Run a job, and show its progress. Ctrl-C pauses it, or on a remote cluster stops watching."""
    job = orch.Job.from_yaml(job_file, overrides)
    if dry_run:
        if detach or address or cluster:
            raise JobError(
                "--dry-run runs in this process, so it can't be used with --detach or on a cluster."
            )
        _dry_run(job, as_json)
        return
    if job.spec.sweep:
        say("This runs the job's own settings once. `orch sweep` would search its ranges.")
    run = orch.submit(job, location, address=address, cluster=cluster, detach=detach)
    _report_started(run, detach, as_json)


@click.command()
@job_argument
@set_option
@output_option
@cluster_options
@detach_option
@json_option
def sweep(
    job_file: str,
    overrides: tuple[str, ...],
    location: str | None,
    address: str | None,
    cluster: str | None,
    detach: bool,
    as_json: bool,
) -> None:
    """Search the ranges of a job's sweep section, and rank the trials. Ctrl-C pauses it."""
    job = orch.Job.from_yaml(job_file, overrides)
    run = orch.sweep(job, location, address=address, cluster=cluster, detach=detach)
    _report_started(run, detach, as_json)


@click.command()
@click.argument("run")
@set_option
@cluster_options
@detach_option
@json_option
def resume(
    run: str,
    overrides: tuple[str, ...],
    address: str | None,
    cluster: str | None,
    detach: bool,
    as_json: bool,
) -> None:
    """Resume from the last checkpoint.

    --set may extend the run, and change train.optimizer.learning_rate, train.schedule, cluster.*
    and tracking.*.
    """
    from orchestrator.api.finding import folder_to_resume

    folder = folder_to_resume(run, address, cluster)
    if folder.is_script:
        scripts.resume(folder, overrides, address, detach, as_json)
        return
    resumed = orch.resume(run, overrides, address=address, cluster=cluster, detach=detach)
    _report_started(resumed, detach, as_json)


def _report_started(run: Run, detach: bool, as_json: bool) -> None:
    """Say where a run that has just started is, and watch it unless it is detached."""
    remote = run.folder.remote
    name = shlex.quote(short(run.output))
    say(f"run {run.id}, in {where(remote) if remote else short(run.output)}")
    if remote:
        say(f"It goes on without this machine. Bring its results here with: orch fetch {name}")
    if remote and not detach:
        watch(run, as_json)
    elif not detach and not run.folder.lease.is_held() and run.status()["state"] == "succeeded":
        say("It has finished already.")
        report_outcome(run, as_json)
    elif not detach:
        watch(run, as_json, Signals())
    elif as_json:
        show_json(run.status())
    else:
        say(f"Follow it with: orch wait {name}")
        show(short(run.output))


def _format_sizes(files: dict[str, int]) -> str:
    if not files:
        return " none"
    return "".join(f"\n#   {short(name)} ({size:,} bytes)" for name, size in files.items())


def _dry_run(job: orch.Job, as_json: bool) -> None:
    from orchestrator.api.dry_run import dry_run

    say("dry run: one step, one evaluation and one checkpoint; nothing is kept")
    with output.output_silenced():
        status = dry_run(job)
    if as_json:
        show_json(status)
    for note in status["notes"]:
        say(note)
    for warning in status["warnings"]:
        say(f"warning: {warning}")
    say(output.describe_status(status))


COMMANDS = [validate, submit, sweep, resume]
