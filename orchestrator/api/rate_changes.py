"""A new learning rate or schedule for a run that resumes.

The job keeps the settings that it began with, and gains an entry in `train.rate_changes`. So the
job alone still tells how to compute every step, and `orch verify` can take them again.
"""

from __future__ import annotations

from orchestrator.errors import JobError
from orchestrator.protocols import Pace
from orchestrator.references import is_function
from orchestrator.runs.folder import ASKED_SPEC, RunFolder
from orchestrator.runs.history import History
from orchestrator.spec.job import Spec
from orchestrator.spec.job_defaults import completed_schedule
from orchestrator.spec.jobfile import Settings
from orchestrator.spec.models import MODELS
from orchestrator.spec.sections import Values, checked
from orchestrator.spec.train import RateChange

RATE = "train.optimizer.learning_rate"
SCHEDULE = "train.schedule"


def rate_overrides(overrides: Values, spec: Spec) -> Values:
    """The overrides that change the learning rate or its schedule."""
    knows_lr = spec.rl or spec.model in MODELS  # a user's own model may do anything with hparams.lr
    rate_keys = [RATE, "train.optimizer.lr", *(["hparams.lr"] if knows_lr else [])]
    return {
        key: value
        for key, value in overrides.items()
        if key in (*rate_keys, SCHEDULE) or key.startswith(f"{SCHEDULE}.")
    }


def with_change(folder: RunFolder, history: History, spec: Spec, overrides: Values) -> Spec:
    """The job, with those overrides in force from the checkpoint that the run goes on from."""
    if not history.refused:
        spec = _with_pending(folder, spec)
    if not overrides:
        return spec
    pace = Pace(**history.plan.get("pace", {}))
    saved = folder.checkpoints.newest_step()
    if saved >= pace.reaching(spec.length(history.plan.get("steps_per_epoch", 1))):
        length = "rl.steps" if spec.rl else "train.epochs or train.steps"
        raise JobError(
            f"the run has taken all its steps, so a new learning rate would do nothing. Raise "
            f"{length} too."
        )
    step = pace.units_at(saved)
    before = spec.train.rate_at(step)
    values = before.model_dump(exclude_none=True) | {"step": step}
    of_schedule = {key: value for key, value in overrides.items() if key.startswith(SCHEDULE)}
    train = Settings({"train": values}).override(of_schedule).values["train"]
    new_rates = [value for key, value in overrides.items() if key not in of_schedule]
    if new_rates:
        if type(new_rates[-1]) not in (int, float) or not 0 <= new_rates[-1] < float("inf"):
            raise JobError(f"give a number from 0 up. For a schedule, set {SCHEDULE}.", RATE)
        reductions = folder.checkpoints.newest_progress().get("cuts", 0)  # `Progress.cuts`
        train |= {"learning_rate": new_rates[-1], "lr_reductions": reductions}
    change = _completed(checked(RateChange, train, "train."), spec)
    if new_rates and change.schedule and change.schedule.states_its_values:
        raise JobError(
            f"the run's schedule states its own values, so this would do nothing. Set {SCHEDULE}."
            f"base to scale it, or {SCHEDULE}=null to end it.",
            RATE,
        )
    if change == before.model_copy(update={"step": step}):
        return spec
    earlier = [each for each in spec.train.rate_changes or [] if each.step < step]
    return spec.replace("train", rate_changes=[*earlier, change])


def _with_pending(folder: RunFolder, spec: Spec) -> Spec:
    """Keep a change that the last resume asked for, if it ended before a worker could check it."""
    if folder.store.read(ASKED_SPEC) is None:
        return spec
    return spec.replace("train", rate_changes=folder.spec(ASKED_SPEC).train.rate_changes)


def _completed(change: RateChange, spec: Spec) -> RateChange:
    if not change.schedule:
        return change
    decay = change.schedule.decay
    if is_function(decay) and decay not in spec.functions().values():
        raise JobError(
            "a run keeps the code that it began with, so use a built-in decay, such as piecewise.",
            f"{SCHEDULE}.decay",
        )
    schedule = completed_schedule(spec, SCHEDULE, change.schedule, spec.hparams.get("width"))
    return change.model_copy(update={"schedule": schedule})
