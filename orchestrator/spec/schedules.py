"""Schedules: how a learning rate, or any other hyperparameter, changes over a run.

A schedule's value is `base x batch scaling x warm-up x decay`. It is a pure function of the number
of completed steps (environment steps, in an RL job), so it has no state to save.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.errors import JobError, listed
from orchestrator.references import is_function
from orchestrator.spec.sections import (
    TEXT,
    Count,
    Plain,
    Positive,
    Rules,
    Section,
    Share,
    Text,
    Values,
    Whole,
    enforce,
    written_as,
)


@written_as({"type": "object", "additionalProperties": {"type": "number"}})
def _mapping_to_points(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    try:
        return [[float(step), level] for step, level in value.items()]
    except (TypeError, ValueError):
        raise ValueError("Input should map steps to values, like {0: 1, 500: 0.1}") from None


Point = Annotated[list[float], Field(min_length=2, max_length=2)]
Points = Annotated[list[Point], Field(min_length=1), BeforeValidator(_mapping_to_points)]


class Schedule(Section):
    decay: Text = "constant"
    base: float | None = None
    warmup: Whole = 0
    batch_scaling: Literal["linear", "sqrt"] | None = None
    base_batch: Count | None = None

    # Each decay takes some of these.
    start: Whole | None = None
    steps: Count | None = None
    epochs: Count | None = None
    end: Share | None = None
    rate: Positive | None = None
    every: Count | None = None
    at: Annotated[list[Count], Field(min_length=1)] | None = None
    points: Points | None = None
    width: Count | None = None
    arguments: dict[str, Plain] | None = None

    @model_validator(mode="before")
    @classmethod
    @written_as(TEXT)
    def _expand_shorthand(cls, values: Any) -> Any:
        return {"decay": values} if isinstance(values, str) else values

    def curve(
        self, base: float, batch: int, steps_per_epoch: int, load: Callable[[str], Any]
    ) -> Callable[[int], float]:
        """Return the function from the number of completed steps to the next step's value.

        `base` is the value without a schedule. `load` imports a user's decay function.
        """
        schedule = self._in_steps(steps_per_epoch)
        decay = DECAYS.get(self.decay)
        if self.base is not None:
            scale = self.base
        elif decay and decay.is_absolute:
            scale = 1.0
        else:
            scale = base
        if self.base_batch:
            exponent = 0.5 if self.batch_scaling == "sqrt" else 1
            scale *= (batch / self.base_batch) ** exponent
        user_decay: Any = None if decay else load(self.decay)

        def value(step: int) -> float:
            if decay:
                factor = decay.factor(schedule, step)
            else:
                factor = user_decay(step, **(self.arguments or {}))
            warmup = min(1, (step + 1) / (self.warmup or 1))
            return scale * warmup * float(factor)

        return value

    @property
    def states_its_values(self) -> bool:
        """If so, the value that it would otherwise scale has no effect."""
        return self.base is not None or (self.decay in DECAYS and DECAYS[self.decay].is_absolute)

    def levels(self, base: float) -> list[float]:
        """Return the values that the schedule states, for range checks. See `curve` for `base`."""
        if self.points:
            return [(1 if self.base is None else self.base) * level for _, level in self.points]
        return [base if self.base is None else self.base]

    def completed(self, key: str, length: Values, width: Any) -> Self:
        """Check the schedule, and return it with the defaults that come from the job.

        `length` holds the job's `steps` or `epochs`. A run records these defaults, so they don't
        change when the run is extended.
        """
        takes = ("arguments",) if is_function(self.decay) else DECAYS[self.decay].takes
        defaults = {"width": width if type(width) is int else None}
        if not self.steps and not self.epochs:
            defaults |= length
        filled = self.model_copy(
            update={k: getattr(self, k) or v for k, v in defaults.items() if k in takes}
        )
        for name in _DECAY_KEYS:
            if getattr(self, name) is not None and name not in takes:
                hint = f"It takes: {listed(takes)}" if takes else "Name a decay that does"
                raise JobError(
                    f"the decay {self.decay} doesn't take this key. {hint}.", f"{key}.{name}"
                )
        enforce(filled._rules(takes), f"{key}.")
        is_of_the_rate = key == "train.schedule" or key.startswith("train.rate_changes.")
        if is_of_the_rate and (lowest := min(filled.levels(1))) < 0:
            raise JobError(f"this gives a learning rate of {lowest:g}, which is below 0.", key)
        return filled

    def _rules(self, takes: tuple[str, ...]) -> Rules:
        needed = f"the decay {self.decay} needs this key"
        steps = [point[0] for point in self.points or []]
        return [
            ("rate" in takes and not self.rate, "rate",
             f"{needed}: the factor of one drop, like 0.5."),
            ("every" in takes and not self.every and not self.at, "every",
             f"{needed}: the steps from one drop to the next."),
            (self.at and (self.every or self.start is not None), "at",
             "set this, or every and start."),
            ("points" in takes and not self.points, "points",
             f"{needed}, like {{0: 1, 500: 0.1}}."),
            (any(a >= b for a, b in pairwise(steps)), "points", "their steps must rise."),
            ("width" in takes and not self.width, "width", f"{needed}, or hparams.width."),
            (self.decay in ("noam", "inverse_sqrt") and not self.warmup, "warmup",
             f"{needed}, because it falls from that step on."),
            (self.steps and self.epochs, "steps", "set steps or epochs, not both."),
            (self.steps and self.steps <= self._decay_start,
             "warmup" if self.start is None else "start",
             f"this leaves none of the schedule's {self.steps} steps to decay in."),
            (self.batch_scaling and not self.base_batch, "base_batch",
             "batch_scaling needs this key: the batch at which the value is as given."),
            (self.base_batch and not self.batch_scaling, "batch_scaling",
             "base_batch needs this key: linear or sqrt."),
        ]  # fmt: skip

    @property
    def _decay_start(self) -> int:
        return self.warmup if self.start is None else self.start

    def _in_steps(self, steps_per_epoch: int) -> Any:
        steps = self.epochs * steps_per_epoch if self.epochs else self.steps
        return self.model_copy(
            update={"start": self._decay_start, "steps": steps, "end": self.end or 0}
        )


def _constant(schedule: Any, step: int) -> float:
    return 1


def _inverse_sqrt(schedule: Any, step: int) -> float:
    return math.sqrt(schedule.warmup / max(step + 1, schedule.warmup))


def _noam(schedule: Any, step: int) -> float:
    return _inverse_sqrt(schedule, step) / math.sqrt(schedule.width * schedule.warmup)


def _exponential(schedule: Any, step: int) -> float:
    return math.pow(schedule.rate, max(0, step - schedule.start) / schedule.every)


def _step(schedule: Any, step: int) -> float:
    if schedule.at:
        return math.pow(schedule.rate, sum(step >= each for each in schedule.at))
    return math.pow(schedule.rate, max(0, step - schedule.start) // schedule.every)


def _progress(schedule: Any, step: int) -> float:
    return float(min(1, max(0, step - schedule.start) / max(1, schedule.steps - schedule.start)))


def _cosine(schedule: Any, step: int) -> float:
    left = (1 + math.cos(math.pi * _progress(schedule, step))) / 2
    return float(schedule.end + (1 - schedule.end) * left)


def _linear(schedule: Any, step: int) -> float:
    return float(1 - (1 - schedule.end) * _progress(schedule, step))


def _piecewise(schedule: Any, step: int) -> float:
    points = schedule.points
    after = bisect.bisect_right(points, step, key=lambda point: point[0])
    if after in (0, len(points)):
        return float(points[max(0, after - 1)][1])
    (start, first), (stop, last) = points[after - 1 : after + 1]
    return float(first + (last - first) * (step - start) / (stop - start))


@dataclass(frozen=True)
class Decay:
    factor: Callable[[Any, int], float]
    takes: tuple[str, ...]
    about: str
    is_absolute: bool = False  # `factor` gives the value itself, so the default base is 1


_SPAN = ("start", "steps", "epochs", "end")
_DROPS = ("rate", "every", "start")
DECAYS = {
    "constant": Decay(_constant, (), "Only the warm-up."),
    "inverse_sqrt": Decay(_inverse_sqrt, (), "Falls as 1 / sqrt(step) after the warm-up."),
    "noam": Decay(_noam, ("width",), "The rate of the transformer's paper, for a width.", True),
    "exponential": Decay(_exponential, _DROPS, "Falls smoothly, by `rate` in `every` steps."),
    "step": Decay(_step, (*_DROPS, "at"), "Drops by `rate`, `every` so many steps or `at` some."),
    "cosine": Decay(_cosine, _SPAN, "Half a cosine, down to a share `end`."),
    "linear": Decay(_linear, _SPAN, "A straight line, down to a share `end`."),
    "piecewise": Decay(_piecewise, ("points",), "Straight lines between `points`.", True),
}
_DECAY_KEYS = sorted({"arguments", *(name for decay in DECAYS.values() for name in decay.takes)})
