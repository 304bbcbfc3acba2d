"""The driver's own part of a checkpoint, and how a score changes it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from orchestrator.core.errors import JobError, nearest
from orchestrator.core.roles import Facts, Metrics
from orchestrator.core.spec import Mode, Spec

_DIRECTION = re.compile(
    r"""(?<![a-z])(?:
        (?P<high> acc | accuracy | auc | precision | recall | f1 | fbeta | io_?u | r2 | true
                | similarity | correlation | sensitivity | specificity )
        | loss | error | crossentropy | r?mse | mae | mape | msle | hinge | divergence | kld
        | poisson | log_?cosh | huber | perplexity | false
    )(?![a-z])""",
    re.VERBOSE | re.IGNORECASE,
)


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
        words = list(_DIRECTION.finditer(metric))  # the last decides, as in "accuracy_head_loss"
        if not mode and not words:
            message = (
                f"can't tell whether more {metric!r} is better. Add `mode: max` or `mode: min`."
            )
            raise JobError(message, key)
        return cls(metric, mode or ("max" if words[-1]["high"] else "min"))

    def beats(self, score: Metrics, best: float | None) -> bool:
        value = score[self.metric]
        if value is None or not math.isfinite(value):
            return False
        return best is None or bool(value > best if self.mode == "max" else value < best)


@dataclass(frozen=True)
class Schedule:
    """When things happen, in steps."""

    last: int
    eval_every: int | None  # None: there is nothing to evaluate on
    checkpoint_every: int
    best: Goal | None = None
    stopping: Goal | None = None
    patience: int = 0

    @classmethod
    def of(cls, spec: Spec, facts: Facts) -> Self:
        epoch, best, stop = facts.steps_per_epoch, spec.checkpoint.best, spec.train.early_stopping
        return cls(
            spec.train.length(epoch),
            (spec.eval.every or epoch) if spec.data.has_eval else None,
            spec.checkpoint.every or epoch,
            Goal.of(best, spec.checkpoint.mode, facts.metrics, "checkpoint.best") if best else None,
            Goal.of(stop.metric, stop.mode, facts.metrics, "train.early_stopping")
            if stop
            else None,
            stop.patience if stop else 0,
        )

    def scored(self, progress: Progress, score: Metrics) -> Progress:
        step = progress.step
        progress = replace(progress, evaluated=step, score=score)
        if self.best and self.best.beats(score, progress.best["value"] if progress.best else None):
            best = {"step": step, "metric": self.best.metric, "value": score[self.best.metric]}
            progress = replace(progress, best=best)
        # The extra evaluation at the end doesn't count, or extending a run would change it.
        if not self.stopping or step % (self.eval_every or 1):
            return progress
        if self.stopping.beats(score, progress.to_beat):
            return replace(progress, to_beat=score[self.stopping.metric], waited=0)
        waited = progress.waited + 1
        return replace(progress, waited=waited, stopped=waited >= self.patience)
