"""The driver's own part of a checkpoint, and how a score changes it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from orchestrator.core.errors import JobError, nearest
from orchestrator.core.roles import Facts, Metrics, Pace
from orchestrator.core.sections import Mode
from orchestrator.core.spec import Spec

_DIRECTION = re.compile(
    r"""(?<![a-z])(?:
        (?P<high> acc | accuracy | auc | precision | recall | f1 | fbeta | io_?u | r2 | true
                | similarity | correlation | sensitivity | specificity | return )
        | loss | error | crossentropy | r?mse | mae | mape | msle | hinge | divergence | kld
        | padding | poisson | log_?cosh | huber | perplexity | false
    )(?![a-z])""",
    re.VERBOSE | re.IGNORECASE,
)


def direction(metric: str, mode: Mode | None, key: str) -> Mode:
    """The mode that is given, or that the metric's name implies."""
    words = list(_DIRECTION.finditer(metric))  # the last decides, as in "accuracy_head_loss"
    if not mode and not words:
        message = f"can't tell whether more {metric!r} is better. Add `mode: max` or `mode: min`."
        raise JobError(message, key)
    return mode or ("max" if words[-1]["high"] else "min")


@dataclass(frozen=True)
class Progress:
    step: int = 0
    evaluated: int = 0  # the step that was last scored
    score: Metrics | None = None
    best: dict[str, Any] | None = None  # for `checkpoint.best`: its step, metric and value
    to_beat: float | None = None  # for early stopping
    waited: int = 0  # evaluations since that was set
    stopped: bool = False


@dataclass(frozen=True)
class Goal:
    metric: str
    mode: Mode

    @classmethod
    def of(cls, metric: str, mode: Mode | None, known: Sequence[str], key: str) -> Self:
        if metric not in known:
            raise JobError(f"the model reports no metric {metric!r}. {nearest(metric, known)}", key)
        return cls(metric, direction(metric, mode, key))

    def beats(self, score: Metrics, best: float | None) -> bool:
        value = score[self.metric]
        if value is None or not math.isfinite(value):
            return False
        return best is None or bool(value > best if self.mode == "max" else value < best)


@dataclass(frozen=True)
class Every:
    """Something that is due at the end of each round that passes a multiple of its period."""

    period: int
    pace: Pace

    def after(self, step: int) -> int:
        return self.pace.reaching((self.pace.units_at(step) // self.period + 1) * self.period)

    def due(self, step: int) -> bool:
        return step > 0 and self.after(step - self.pace.steps) == step


@dataclass(frozen=True)
class Timetable:
    """When things happen, in steps."""

    last: int
    evaluations: Every | None  # None: there is nothing to evaluate on
    checkpoints: Every
    best: Goal | None = None
    stopping: Goal | None = None
    patience: int = 0
    enough_return: float | None = None

    @classmethod
    def of(cls, spec: Spec, facts: Facts) -> Self:
        epoch, best, stop = facts.steps_per_epoch, spec.checkpoint.best, spec.train.early_stopping
        return cls(
            facts.pace.reaching(spec.length(epoch)),
            Every(spec.eval.every or epoch, facts.pace) if spec.has_eval else None,
            Every(spec.checkpoint.every or epoch, facts.pace),
            Goal.of(best, spec.checkpoint.mode, facts.metrics, "checkpoint.best") if best else None,
            Goal.of(stop.metric, stop.mode, facts.metrics, "train.early_stopping")
            if stop
            else None,
            stop.patience if stop else 0,
            spec.rl.stop_at_return if spec.rl else None,
        )

    def is_solved(self, score: Metrics) -> bool:
        return self.enough_return is not None and score["return_mean"] >= self.enough_return

    def why_stopped(self, progress: Progress) -> str:
        if progress.score and self.is_solved(progress.score):
            return f"the mean return has reached {self.enough_return:g}"
        return f"no better score in {progress.waited} tries"

    def scored(self, progress: Progress, score: Metrics) -> Progress:
        step = progress.step
        progress = replace(progress, evaluated=step, score=score)
        if self.best and self.best.beats(score, progress.best["value"] if progress.best else None):
            best = {"step": step, "metric": self.best.metric, "value": score[self.best.metric]}
            progress = replace(progress, best=best)
        if self.is_solved(score):
            return replace(progress, stopped=True)
        # The extra evaluation at the end doesn't count, or extending a run would change it.
        if not (self.stopping and self.evaluations and self.evaluations.due(step)):
            return progress
        if self.stopping.beats(score, progress.to_beat):
            return replace(progress, to_beat=score[self.stopping.metric], waited=0)
        waited = progress.waited + 1
        return replace(progress, waited=waited, stopped=waited >= self.patience)
