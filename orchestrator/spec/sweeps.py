"""The `sweep` section of a job: what to search, and how."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from orchestrator.errors import JobError, listed
from orchestrator.spec.models import MODELS
from orchestrator.spec.schedules import Schedule
from orchestrator.spec.sections import (
    Count,
    Few,
    Flag,
    Integer,
    Mode,
    Plain,
    Section,
    Text,
    Values,
    written_as,
)

MOST_TRIALS = 10_000
TRIALS = 20  # by default, unless the search is a grid
_SEARCHABLE = ("hparams.", "train.", "rl.", "ps.", "seed", "problem_choice", "data.shuffle")
_ENDS = Field(min_length=2, max_length=2)


class Range(Section):
    """The values to search for one key. Exactly one field is set, and both ends are inclusive."""

    choice: Annotated[list[Plain], Field(min_length=1)] | None = None
    uniform: Annotated[list[float], _ENDS] | None = None
    log_uniform: Annotated[list[float], _ENDS] | None = None
    int_uniform: Annotated[list[Integer], _ENDS] | None = None
    int_log_uniform: Annotated[list[Integer], _ENDS] | None = None

    @property
    def kind(self) -> str:
        return next(name for name, given in vars(self).items() if given is not None)

    @property
    def corners(self) -> list[Any]:
        """The list of choices, or the two ends of the range."""
        return list(getattr(self, self.kind))

    @property
    def grid(self) -> list[Any] | range | None:
        """The values for a grid search, or None if this kind of range has no grid."""
        if ends := self.int_uniform:
            return range(ends[0], ends[1] + 1)
        return self.choice


def _is_nested_space(value: Any) -> bool:
    """Is this a mapping of further keys to search, and not a `Range`?"""
    if not isinstance(value, dict) or not value:
        return False
    return all(
        isinstance(each, dict | list | None) and name not in Range.model_fields
        for name, each in value.items()
    )


@written_as({"type": "object", "additionalProperties": {"type": ["object", "array"]}})
def _flatten_space(space: Any) -> Any:
    """Normalise a search space to dotted keys, and read a bare list as a choice.

    A job file has the key `hparams.lr`, but `--set sweep.space.hparams.lr=...` nests it.
    """

    def flat(values: Values, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            if _is_nested_space(value) and "." not in str(key):
                yield from flat(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", {"choice": value} if isinstance(value, list) else value

    if not isinstance(space, dict):
        return space
    return {key: value for key, value in dict(flat(space, "")).items() if value is not None}


class Sweep(Section):
    space: Annotated[dict[str, Range], Field(min_length=1), BeforeValidator(_flatten_space)]
    metric: Text | None = None
    mode: Mode | None = None
    trials: Annotated[Count, Field(le=MOST_TRIALS)] | None = None
    parallel: Few = 1
    search: Literal["grid", "random", "tpe"] = "tpe"
    prune: Flag = False

    @property
    def grid_size(self) -> int:
        return math.prod(len(each.grid or ()) for each in self.space.values())


def with_defaults(job: Values, sweep: Sweep, default_metric: str) -> Values:
    """Fill in the defaults of the `sweep` section, check it, and return the job's settings."""
    for key, each in sweep.space.items():
        if problem := _range_error(key, each, sweep.search):
            raise JobError(problem, f"sweep.space.{key}")
    if "hparams.lr" in sweep.space and (other := _key_overriding_lr(job, sweep)):
        message = f"{other} sets the learning rate in its place, so searching this does nothing."
        raise JobError(message, "sweep.space.hparams.lr")
    trials = sweep.trials or TRIALS
    if sweep.search == "grid":
        trials = min(sweep.trials or sweep.grid_size, sweep.grid_size)
    if trials > MOST_TRIALS:
        message = f"the grid has {trials:,} points, but a sweep has at most {MOST_TRIALS:,} trials."
        raise JobError(message, "sweep.space")
    metric = sweep.metric or default_metric
    return job | {"sweep": job["sweep"] | {"trials": trials, "metric": metric}}


def _key_overriding_lr(job: Values, sweep: Sweep) -> str | None:
    """Return the key, if any, that overrides a built-in model's `hparams.lr` in every trial."""
    varied = (key.startswith(("train.schedule", "train.optimizer")) for key in sweep.space)
    if job.get("model") not in MODELS or any(varied):
        return None
    train = job.get("train", {})
    schedule = Schedule.model_validate(train.get("schedule") or {})
    if schedule.states_its_values:
        return "train.schedule"
    return "train.optimizer" if "learning_rate" in (train.get("optimizer") or {}) else None


def _range_error(key: str, each: Range, search: str) -> str | None:
    if len(each.model_dump(exclude_none=True)) != 1:
        return f"give one of: {listed(Range.model_fields)}."
    if not key.startswith(_SEARCHABLE):
        hint = f" Did you mean 'hparams.{key}'?" if "." not in key and key != "model" else ""
        return (
            f"a sweep searches only these keys: {listed(k.rstrip('.') for k in _SEARCHABLE)}.{hint}"
        )
    if each.kind != "choice" and each.corners[0] >= each.corners[1]:
        return "the first end must be below the second."
    if "log" in each.kind and each.corners[0] <= 0:
        return "a logarithmic range must lie above 0."
    if search == "grid" and each.grid is None:
        return "a grid needs choice or int_uniform. List the values, or change sweep.search."
    return None
