"""Filling in the defaults of a job that depend on its other keys."""

from __future__ import annotations

from typing import Any

from orchestrator.errors import JobError, nearest
from orchestrator.references import is_function
from orchestrator.spec import kfac, models, rl_defaults, sweeps
from orchestrator.spec.keys import JobKeys
from orchestrator.spec.schedules import DECAYS, Schedule
from orchestrator.spec.sections import (
    Values,
)

BATCH_TOKENS = 1024  # by default
OPTIMIZERS = ("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb",
              "Lion", "Muon", "Nadam", "RMSprop", "SGD")  # fmt: skip


def with_defaults(spec: JobKeys) -> Values:
    """The settings that were given, and those whose defaults depend on others."""
    job = spec.model_dump(exclude_unset=True)
    _complete_optimizer(spec, job)
    if spec.rl:
        job = rl_defaults.with_defaults(job)

    metric = "return_mean" if spec.rl else f"{spec.data.first_set_prefix}loss"
    for name in "early_stopping", "reduce_lr_on_plateau":
        if (rule := job.get("train", {}).get(name)) is not None:
            job["train"][name] = {"metric": metric} | rule

    if spec.model in models.MODELS:
        job = models.with_defaults(job)
    if spec.problems:
        job = {"problem_choice": "uniform"} | job
        job["train"] = {"batch_tokens": BATCH_TOKENS} | job.get("train", {})
    if spec.sweep:
        job = sweeps.with_defaults(job, spec.sweep, metric)
    _complete_schedules(spec, job)
    return job


def completed_schedule(spec: JobKeys, key: str, schedule: Schedule, width: Any = None) -> Schedule:
    """Check the schedule at that key, and fill in the defaults that come from the job."""
    if schedule.decay not in DECAYS and not is_function(schedule.decay):
        raise JobError(f"there is no such decay. {nearest(schedule.decay, DECAYS)}", f"{key}.decay")
    if spec.rl and schedule.epochs:
        raise JobError("an RL job has no epochs. Give steps.", f"{key}.epochs")
    length = {"steps": spec.rl.steps if spec.rl else spec.train.steps, "epochs": spec.train.epochs}
    return schedule.completed(key, length, width)


def _complete_optimizer(spec: JobKeys, job: Values) -> None:
    optimizer = job.get("train", {}).get("optimizer")
    if not optimizer:
        return
    _check_optimizer(optimizer["name"], kfac.KEY, kfac.NAME)
    if "lr" in optimizer and "learning_rate" not in optimizer:
        optimizer["learning_rate"] = optimizer.pop("lr")
    if spec.train.uses_kfac:
        optimizer = kfac.with_defaults(optimizer)
        _check_optimizer(optimizer["others"]["name"], f"{kfac.KEY}.others")
        job["train"]["optimizer"] = optimizer


def _check_optimizer(name: str, key: str, *others: str) -> None:
    known = [*map(str.lower, OPTIMIZERS), *others]
    if name.lower() not in known:
        raise JobError(f"there is no optimizer {name!r}. {nearest(name, known)}", key)


def _complete_schedules(spec: JobKeys, job: Values) -> None:
    width = job.get("hparams", {}).get("width")
    for key, schedule in spec.train.all_schedules().items():
        completed = completed_schedule(spec, key, schedule, width)
        match key.split(".", 2):
            case [_, "schedules", name]:
                job["train"]["schedules"][name] = completed
            case [_, "rate_changes", place]:
                index = int(place.removesuffix(".schedule"))
                job["train"]["rate_changes"][index]["schedule"] = completed
            case _:
                job["train"]["schedule"] = completed

    for name, schedule in spec.data.schedules().items():
        if schedule.decay in DECAYS:  # `Data.rules` refuses any other
            key = f"data.balance.{name}"
            job["data"]["balance"][name] = completed_schedule(spec, key, schedule)
