"""Commands that make and start jobs."""

from __future__ import annotations

import shlex
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import click

import orchestrator as orch
from orchestrator.cli import output
from orchestrator.cli.output import address_option, json_option, say, short, show, show_json
from orchestrator.cli.watch import Signals, watch
from orchestrator.core.errors import JobError, nearest
from orchestrator.core.store import cannot_write

if TYPE_CHECKING:
    from orchestrator.api.run import Run

job_argument = click.argument("job_file", metavar="JOB")
set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a setting. Repeatable."
)
output_option = click.option(
    "-o", "--output", "location", metavar="DIR_OR_URI", help="The run's folder."
)
detach_option = click.option("--detach", is_flag=True, help="Return at once, and leave it running.")


@click.command()
@click.argument("template")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init(template: str, folder: Path) -> None:
    """Write a job that is ready to run.

    TEMPLATE is digits, fashion_mnist, fine_tune, tabular, gan, mixture, movielens, pronounce,
    cartpole or atari.
    """
    package = Path(orch.__file__).parent  # a wheel has them inside, a checkout beside
    templates = next(filter(Path.is_dir, [package / "templates", package.parent / "examples"]))
    names = sorted(path.parent.name for path in templates.glob("*/job.yaml"))
    if template not in names:
        raise JobError(f"there is no template {template!r}. {nearest(template, names)}")
    files = sorted(filter(Path.is_file, (templates / template).iterdir()))
    if taken := [file.name for file in files if (folder / file.name).exists()]:
        raise JobError(f"{folder / taken[0]} already exists. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, folder / file.name)
    except OSError as error:
        raise cannot_write(folder, error) from error
    steps = [f"python {shlex.quote(str(folder / f.name))}" for f in files if f.name == "prepare.py"]
    steps.append(f"orch submit {shlex.quote(str(folder / 'job.yaml'))}")
    say(f"Wrote {folder}. Train it with: {' && '.join(steps)}")


@click.command()
@job_argument
@set_option
@json_option
def validate(job_file: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Check a job's settings, code, paths and columns, without running it."""
    from orchestrator.core import jobfile
    from orchestrator.driver.plan import with_arithmetic

    job = orch.Job.from_yaml(job_file, overrides)
    code = {name: len(text) for name, text in job.validate().files.items()}
    values = with_arithmetic(job.spec, embedded=True).values()
    if as_json:
        show_json({"job": values, "code": code})
    else:
        shipped = "".join(f"\n#   {name} ({size:,} bytes)" for name, size in code.items())
        show(f"{jobfile.dump(values)}# Code that would be shipped:{shipped or ' none'}")
        if code:
            say("None of that code has run. `orch submit --dry-run` tries it.")


@click.command()
@job_argument
@set_option
@output_option
@address_option
@detach_option
@click.option("--dry-run", is_flag=True, help="One step, evaluation and checkpoint, in-process.")
@json_option
def submit(
    job_file: str,
    overrides: tuple[str, ...],
    location: str | None,
    address: str | None,
    detach: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Run a job, and show its progress. Ctrl-C pauses it."""
    job = orch.Job.from_yaml(job_file, overrides)
    if dry_run:
        if detach or address:
            raise JobError("--dry-run runs in this process, so not with --detach or --address.")
        _rehearse(job, as_json)
        return
    if job.spec.sweep:
        say("This runs the job's own settings once. `orch sweep` would search its ranges.")
    _attend(orch.submit(job, location, address=address, detach=detach), detach, as_json)


@click.command()
@job_argument
@set_option
@output_option
@address_option
@detach_option
@json_option
def sweep(
    job_file: str,
    overrides: tuple[str, ...],
    location: str | None,
    address: str | None,
    detach: bool,
    as_json: bool,
) -> None:
    """Search the ranges of a job's sweep section, and rank the trials. Ctrl-C pauses it."""
    job = orch.Job.from_yaml(job_file, overrides)
    _attend(orch.sweep(job, location, address=address, detach=detach), detach, as_json)


@click.command()
@click.argument("run")
@set_option
@address_option
@detach_option
@json_option
def resume(
    run: str, overrides: tuple[str, ...], address: str | None, detach: bool, as_json: bool
) -> None:
    """Go on from the last checkpoint. --set may change cluster.*, and extend the run."""
    _attend(orch.resume(run, overrides, address=address, detach=detach), detach, as_json)


def _attend(run: Run, detach: bool, as_json: bool) -> None:
    say(f"run {run.id}, in {short(run.output)}")
    if not detach:
        watch(run, as_json, Signals())
    elif as_json:
        show_json(run.status())
    else:
        say(f"Follow it with: orch wait {shlex.quote(short(run.output))}")
        show(short(run.output))


def _rehearse(job: orch.Job, as_json: bool) -> None:
    from orchestrator.api.rehearsal import rehearse

    say("dry run: one step, one evaluation and one checkpoint; nothing is kept")
    with output.hushed():
        status = rehearse(job)
    if as_json:
        show_json(status)
    for warning in status["warnings"]:
        say(f"warning: {warning}")
    say(output.describe_status(status))


COMMANDS = [init, validate, submit, sweep, resume]
