"""The driver's part of a checkpoint, when things are due in a run, and what a score changes."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from orchestrator.errors import JobError, nearest
from orchestrator.protocols import Metrics, Pace, Report, TaskInfo
from orchestrator.spec.job import Spec
from orchestrator.spec.sections import Mode
from orchestrator.spec.train import EarlyStopping, Plateau

_DIRECTION = re.compile(
    r"""(?<![a-z])(?:
        (?P<high> acc | accuracy | auc | precision | recall | f1 | fbeta | io_?u | r2 | true
                | similarity | correlation | sensitivity | specificity | return | success )
        | loss | error | crossentropy | r?mse | mae | mape | msle | hinge | divergence | kld
        | padding | poisson | log_?cosh | huber | perplexity | false | (?<=return_)std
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
    """Checkpoints store these fields by their names."""

    step: int = 0
    evaluated: int = 0  # the step that was last scored
    score: Metrics | None = None
    best: dict[str, Any] | None = None  # for `checkpoint.best`: its step, metric and value
    to_beat: float | None = None  # the score that early stopping waits to see beaten
    waited: int = 0  # evaluations since `to_beat` was set
    peak: dict[str, Any] | None = None  # the step that set `to_beat`, and its whole score
    stopped: bool = False
    kept: dict[str, Any] | None = None  # the step and score of the checkpoint that gives the model
    plateau: dict[str, Any] | None = None  # `to_beat`, `waited` and `cooling`, for a plateau
    cuts: int = 0  # how often a plateau has lowered the learning rate
    pending: int = 0  # the step whose score the sidecar owes
    concluded: int = 0  # the step at which callbacks last ended an epoch
    closed: int = 0  # the step at which callbacks ended the run

    @property
    def protected(self) -> set[int]:
        """The steps whose checkpoints may yet be needed."""
        records = [record for record in (self.best, self.peak, self.kept) if record]
        return {self.pending, *(record["step"] for record in records)}

    def after_callbacks(self, finished: bool, report: Report) -> Self:
        """The callbacks have ended an epoch. If one changed the weights, they are scored again."""
        ended = replace(self, concluded=self.step, stopped=self.stopped or report.stopped)
        if not (finished or report.stopped):
            return ended
        return replace(ended, closed=self.step, evaluated=0 if report.moved else self.evaluated)


@dataclass(frozen=True)
class MonitoredMetric:
    """A metric, and what counts as an improvement of it."""

    metric: str
    mode: Mode
    margin: float = 0.0

    @classmethod
    def of(
        cls, metric: str, mode: Mode | None, known: Sequence[str], key: str, margin: float = 0.0
    ) -> Self:
        if metric not in known:
            raise JobError(f"the model reports no metric {metric!r}. {nearest(metric, known)}", key)
        return cls(metric, direction(metric, mode, key), margin)

    def beats(self, score: Metrics, best: float | None) -> bool:
        value = score[self.metric]
        if value is None or not math.isfinite(value):
            return False
        if best is None:
            return True
        improvement = value - best if self.mode == "max" else best - value
        return bool(improvement > self.margin)


@dataclass(frozen=True)
class Every:
    """Something that is due at the end of each round that passes a multiple of its period."""

    period: int
    pace: Pace

    def after(self, step: int) -> int:
        """The first step after that one at which it is due."""
        periods_passed = self.pace.units_at(step) // self.period
        return self.pace.reaching((periods_passed + 1) * self.period)

    def due(self, step: int) -> bool:
        return step > 0 and self.after(step - self.pace.steps) == step


@dataclass(frozen=True)
class RunSchedule:
    """When things happen, in steps."""

    last: int
    evaluations: Every | None  # None: there is nothing to evaluate on
    checkpoints: Every
    best: MonitoredMetric | None = None
    stopping: tuple[MonitoredMetric, EarlyStopping] | None = None
    plateau: tuple[MonitoredMetric, Plateau] | None = None
    enough_return: float | None = None
    has_sidecar: bool = False
    epochs: Every | None = None  # only for callbacks
    details: Every | None = None  # for TensorBoard
    extra_saves: tuple[int, ...] = ()  # where the rate changes; in a replay, the run's own saves

    @classmethod
    def of(cls, spec: Spec, task_info: TaskInfo) -> Self:
        def every(period: int | None) -> Every:
            return Every(period or spec.epoch_length(task_info.steps_per_epoch), task_info.pace)

        def goal_of(rule: EarlyStopping | Plateau, key: str) -> MonitoredMetric:
            return MonitoredMetric.of(
                rule.metric, rule.mode, task_info.metrics, key, rule.min_delta
            )

        last = task_info.pace.reaching(spec.length(task_info.steps_per_epoch))
        if spec.profile and spec.profile.first.start > last:
            key = "profile.steps" if spec.profile.steps else "profile.every"
            raise JobError(f"the run has only {last:,} steps.", key)
        best = stopping = plateau = None
        if metric := spec.checkpoint.best:
            best = MonitoredMetric.of(
                metric, spec.checkpoint.mode, task_info.metrics, "checkpoint.best"
            )
        if stopping_rule := spec.train.early_stopping:
            stopping = goal_of(stopping_rule, "train.early_stopping"), stopping_rule
        if plateau_rule := spec.train.reduce_lr_on_plateau:
            plateau = goal_of(plateau_rule, "train.reduce_lr_on_plateau"), plateau_rule
        return cls(
            last=last,
            evaluations=every(spec.eval.every) if spec.has_eval else None,
            checkpoints=every(spec.checkpoint.every),
            best=best,
            stopping=stopping,
            plateau=plateau,
            enough_return=spec.rl.stop_at_return if spec.rl else None,
            has_sidecar=spec.eval.sidecar,
            epochs=every(None) if spec.train.callbacks else None,
            details=every(spec.tensorboard.every) if spec.tensorboard else None,
        )

    @property
    def periods(self) -> list[Every]:
        return list(filter(None, [self.evaluations, self.checkpoints, self.epochs, self.details]))

    def saves_at(self, step: int) -> bool:
        return self.checkpoints.due(step) or step in self.extra_saves

    def is_settled(self, progress: Progress) -> bool:
        """Is this the state that any run passes through, whether or not it stops at that step?"""
        step = progress.step
        awaits_callbacks = self.epochs and self.epochs.due(step) and progress.concluded != step
        return not (awaits_callbacks or progress.closed == step)

    def scores_at(self, step: int) -> bool:
        return any(every.due(step) for every in filter(None, [self.evaluations, self.epochs]))

    def is_solved(self, score: Metrics) -> bool:
        return self.enough_return is not None and score["return_mean"] >= self.enough_return

    def notes_on(self, before: Progress, after: Progress) -> list[str]:
        """Notes for the user on what a score has changed."""
        if after.stopped and not before.stopped:
            if after.score and self.is_solved(after.score):
                return [f"stopping early: the mean return has reached {self.enough_return:g}"]
            return [f"stopping early: no better score in {after.waited} tries"]
        if after.cuts > before.cuts:
            return [f"a plateau: lowering the learning rate from step {after.step}"]
        return []

    def apply_score(self, progress: Progress, score: Metrics) -> Progress:
        """The progress after a score. That is the pending step's, if any, or else this step's."""
        step = progress.pending or progress.step
        progress = replace(progress, evaluated=step, score=score, pending=0)
        this = {"step": step, "score": score}
        if self.best and self.best.beats(score, progress.best["value"] if progress.best else None):
            best = {"step": step, "metric": self.best.metric, "value": score[self.best.metric]}
            progress = replace(progress, best=best)
        if self.is_solved(score):
            return replace(progress, stopped=True)
        # An extra evaluation at the end doesn't count, or extending a run would change it.
        counts = self.evaluations and self.evaluations.due(step) and progress.closed != step
        if self.plateau and counts:
            progress = _watch_plateau(progress, score, *self.plateau)
        if not self.stopping:
            return progress
        goal, rule = self.stopping
        is_better = goal.beats(score, progress.to_beat)
        if counts and is_better:
            peak = this if rule.restore_best else None
            progress = replace(progress, to_beat=score[goal.metric], waited=0, peak=peak)
        elif counts:
            waited = progress.waited + 1
            progress = replace(progress, waited=waited, stopped=waited >= rule.patience)
        if rule.restore_best:
            return replace(progress, kept=this if is_better else progress.peak)
        # A run that stops on a score keeps the weights that were scored.
        if progress.stopped and step != progress.step:
            return replace(progress, kept=this)
        return progress


def _watch_plateau(
    progress: Progress, score: Metrics, goal: MonitoredMetric, rule: Plateau
) -> Progress:
    """Count the evaluations without improvement, as Keras's ReduceLROnPlateau does."""
    state = dict(progress.plateau or {"to_beat": None, "waited": 0, "cooling": 0})
    state["cooling"] = max(0, state["cooling"] - 1)
    if goal.beats(score, state["to_beat"]):
        state |= {"to_beat": score[goal.metric], "waited": 0}
    elif not state["cooling"]:
        state["waited"] += 1
        if state["waited"] >= rule.patience:
            state |= {"waited": 0, "cooling": rule.cooldown}
            return replace(progress, plateau=state, cuts=progress.cuts + 1)
    return replace(progress, plateau=state)
