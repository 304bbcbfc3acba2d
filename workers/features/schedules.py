"""The values that follow a job's schedules. They depend on the step alone, so none is saved."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError
from orchestrator.spec.job import Spec
from orchestrator.spec.schedules import Schedule
from orchestrator.spec.train import RateChange
from workers.backend import keras_private
from workers.backend.optimizers import unwrapped
from workers.features.scheduled import Scheduled

RATE = "learning_rate"
_COMPILED_SCHEDULE = (
    "the optimizer follows a Keras schedule, so it has no learning rate to set. To go on with "
    "another, start a new run with init_from. A rate that follows train.schedule can be changed."
)

Followed = dict[str, tuple[Callable[[int], float], Any]]  # by name: a curve, and any variable


class Schedules:
    def __init__(self, spec: Spec, load: Load, steps_per_epoch: int) -> None:
        self.now: dict[str, float] = {}  # for the coming step
        self.hparams = dict(spec.hparams)  # for the model; scheduled ones are `Scheduled`
        self._spec, self._load, self._steps_per_epoch = spec, load, steps_per_epoch
        self._schedules: Followed = {}
        self._unread: set[str] = set()
        self.first_rate: float | None = None  # before any schedule or change
        self._rate_variable: tf.Variable | None = None
        self._rate_curves: dict[int, Callable[[int], float]] = {}  # by the step of each change
        self.has_new_schedule = False  # a change of the rate has brought a schedule
        for name, schedule in (spec.train.schedules or {}).items():
            self._add_hparam(name, schedule)

    @property
    def plain(self) -> dict[str, Any]:
        """The hyperparameters as plain numbers, at their current values."""
        return self._spec.hparams | {
            name: self.now[name] for name in self._spec.train.schedules or {}
        }

    def drive(self, optimizer: keras.Optimizer) -> None:
        """Let `train.schedule`, plateaus and `train.rate_changes` set the learning rate."""
        key = self._spec.train.first_set("schedule", "reduce_lr_on_plateau", "rate_changes")
        if not key:
            return
        rate = keras_private.learning_rate_source(unwrapped(optimizer))
        if not isinstance(rate, keras.Variable):
            if key == "train.rate_changes":
                raise JobError(_COMPILED_SCHEDULE, key)
            raise JobError("the optimizer has a schedule of its own. Keep one of the two.", key)
        self.add_rate(float(str(rate.numpy())), rate.value)  # 0.001, not 0.0010000000475

    def add_rate(self, base: float, variable: tf.Variable | None = None) -> None:
        train = self._spec.train
        self.first_rate = base
        self._rate_variable = variable
        if train.schedule or train.reduce_lr_on_plateau:
            self._schedules[RATE] = self._curve(train.schedule, base), variable
        for change in train.rate_changes or []:
            rate = base if change.learning_rate is None else change.learning_rate
            self._rate_curves[change.step] = self._curve(change.schedule, rate)
        # A run's initial state is compared at each resume, so it must not have a change at step 0.
        self._assign(self._schedules, 0, 0)

    def set_step(self, done: int, lr_reductions: int = 0) -> None:
        """Move to the values for the step that follows `done` steps."""
        change = self._change_at(done)
        self.has_new_schedule = bool(change and change.schedule)
        if change is None:
            self._assign(self._schedules, done, lr_reductions)
            return
        followed = self._schedules | {RATE: (self._rate_curves[change.step], self._rate_variable)}
        if self._is_left_to_callbacks(change):
            del followed[RATE]
        self._assign(followed, done, max(0, lr_reductions - change.lr_reductions))

    def start_steps(self, done: int) -> None:
        """Call this before a stretch of steps, once the callbacks have ended the last one."""
        change = self._change_at(done)
        if change and change.step == done and self._is_left_to_callbacks(change):
            assert self._rate_variable is not None
            self._rate_variable.assign(self._rate_curves[done](done))

    def _change_at(self, done: int) -> RateChange | None:
        """The entry of `train.rate_changes` that is in force after that many steps."""
        has_begun = self._rate_curves and done >= min(self._rate_curves)
        return self._spec.train.rate_at(done) if has_begun else None

    def _is_left_to_callbacks(self, change: RateChange) -> bool:
        """A constant rate is then set only once, since ReduceLROnPlateau may go on to lower it."""
        train = self._spec.train
        is_constant = not (change.schedule or train.reduce_lr_on_plateau)
        return bool(is_constant and train.callbacks and self._rate_variable is not None)

    def _assign(self, schedules: Followed, done: int, lr_reductions: int) -> None:
        self.now = {name: curve(done) for name, (curve, _) in schedules.items()}
        if lr_reductions and (plateau := self._spec.train.reduce_lr_on_plateau):
            rate = self.now[RATE]
            self.now[RATE] = max(rate * plateau.factor**lr_reductions, min(rate, plateau.min_lr))
        for name, (_, variable) in schedules.items():
            if not math.isfinite(self.now[name]):
                raise JobError(f"the schedule of {name} gives {self.now[name]} at step {done}.")
            if variable is not None:
                variable.assign(self.now[name], read_value=False)

    def check_read(self) -> None:
        """Refuse a schedule that the step never reads. Call this once the step is traced."""
        for name in sorted(self._unread):
            advice = (
                "For the learning rate, use train.schedule"
                if "lr" in name.split("_") or name == RATE
                else "Hand it to a layer, a loss or keras.ops as it is, with no float(), math or "
                "NumPy on the way, and no run_eagerly"
            )
            message = f"no step reads hparams.{name}, so its schedule would do nothing. {advice}."
            raise JobError(message, f"train.schedules.{name}")

    def _add_hparam(self, name: str, schedule: Schedule) -> None:
        variable = tf.Variable(0.0, trainable=False, dtype=tf.float64)

        def read() -> tf.Tensor:
            if tf.inside_function():
                self._unread.discard(name)
            return variable.read_value()

        curve = self._curve(schedule, self.hparams[name])
        self._schedules[name] = curve, variable
        # A layer built with a value of 0 may skip its work for good, so it gets the largest value.
        steps = [0, schedule.warmup, *(int(step) for step, _ in schedule.points or [])]
        self.hparams[name] = Scheduled(max(map(curve, steps), key=abs) or self.hparams[name], read)
        self._unread.add(name)
        self.set_step(0)

    def _curve(self, schedule: Schedule | None, base: float) -> Callable[[int], float]:
        if schedule is None:
            return lambda _: base
        batch = self._spec.train.batch_tokens or self._spec.train.batch_size
        return schedule.curve(base, batch, self._steps_per_epoch, self._load)
