"""Keras's callbacks, with their state in the run's. See `Hooks` for where each hook runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from keras import callbacks as keras_callbacks
from keras.callbacks import Callback

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.protocols import Feedback, Metrics, Setup
from workers.attributes import Attributes
from workers.backend import keras_private
from workers.backend.changes import changes_to_variables
from workers.backend.optimizers import unwrapped
from workers.comm.communicator import Communicator
from workers.features.callback_checks import KEY, checked, overrides
from workers.features.effects import outside_effects
from workers.features.mlflow_run import MlflowRun
from workers.features.schedules import RATE
from workers.protocols import Arrays, Hooks, SavedArrays
from workers.state import TrainState

BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_ON_EVERY_WORKER = ("on_train_begin", *BATCH_HOOKS)  # if the callback has a batch hook
# These change nothing in a run. In a replay they would only overwrite what the run wrote.
_ONLY_WRITE = (
    keras_callbacks.CSVLogger,
    keras_callbacks.ModelCheckpoint,
    keras_callbacks.RemoteMonitor,
)


@dataclass
class _Progress:
    """How far the callbacks have come. Checkpoints hold these fields, in this order."""

    # The step at which each hook last ran, so that none runs twice.
    epoch_begin: int = -1
    batch_begin: int = -1
    epoch_end: int = 0
    train_end: int = -1
    stopped: int = 0
    leader_calls: int = 0
    changed_final_weights: int = 0


class CallbackTask(Protocol):
    """The task whose training the callbacks follow."""

    model_lacks: str  # what the callbacks' model lacks, compared with the exported one

    def call_user_function(self, reference: str) -> Any: ...

    def metrics(self, sums: Array) -> Metrics: ...

    def untracked_variables(self) -> list[Any]: ...


class Callbacks(Hooks):
    def __init__(self, task: CallbackTask, state: TrainState, setup: Setup) -> None:
        spec, model = setup.spec, state.weights.model
        with outside_effects() as effects:
            given = task.call_user_function(spec.train.callbacks or "")
        self._all = checked(given, model, task.model_lacks, spec.train.rate_changes or [])
        model.history = next((c for c in self._all if isinstance(c, keras_callbacks.History)), None)
        if model.history is None:  # as in `fit`, where callbacks may read it
            model.history = keras_callbacks.History()
            self._all.append(model.history)
        self._model = model
        self._state = state
        self._metrics = task.metrics
        self._spec = spec
        self._timeline = state.timeline
        self._progress = _Progress()
        self._sums = np.zeros_like(state.sums)  # of the epoch so far
        self._begun: list[Callback] = []  # those whose on_train_begin has run in this process
        self._batch_callbacks = [each for each in self._all if _watches_batches(each)]
        self._warnings: list[str] = []
        # The indices of the batch callbacks that run on the leader alone. See `_begin_on_leader`.
        self._leader_only = SimpleNamespace(indices=[])
        self._may_single_out = setup.run_format > 1
        self._is_leader = True
        self._has_peers = setup.has_peers
        self._is_replay = setup.is_replay
        self._mlflow = MlflowRun() if any(map(_is_from_mlflow, self._all)) else None
        self._watched: list[Callback] = []  # those whose first outside effect gets a warning
        if setup.has_peers:
            self._watched = list(self._batch_callbacks)
            self._warnings += [
                f"the function in {KEY} {effect}, and every worker calls it. Move that to "
                "on_train_begin of a callback with no hook for batches, which runs on one worker."
                for effect in effects
            ]
        model.stop_training = False
        timeline = state.timeline
        params = {"verbose": 0, "epochs": timeline.epochs, "steps": timeline.turns_per_epoch}
        for each in self._all:
            each.set_model(model)
            each.set_params(dict(params))
            # Keras chooses this on first use, and would then flip the sign of a restored min_delta.
            if getattr(each, "monitor_op", 0) is None:
                keras_private.choose_monitor_direction(each)
        self._attributes = [
            Attributes(each, f"callbacks.{index}.", model, ("params", keras_private.CALLBACK_MODEL))
            for index, each in enumerate(self._all)
            if not isinstance(each, keras_callbacks.CSVLogger)  # its state is its file
        ]
        untracked = {str(index): each for index, each in enumerate(task.untracked_variables())}
        self._attributes.append(Attributes(SimpleNamespace(**untracked), "variables.", model))
        self._attributes.append(Attributes(self._leader_only, "leader_only.", model))
        if self._mlflow:
            self._attributes.append(Attributes(self._mlflow, "mlflow.", model))

    @property
    def leader_calls(self) -> int:
        return self._progress.leader_calls

    @property
    def changed_final_weights(self) -> bool:
        return bool(self._progress.changed_final_weights)

    def get(self) -> Arrays:
        own = {"marks": np.array(astuple(self._progress)), "epoch_sums": self._sums.copy()}
        return own | {key: array for each in self._attributes for key, array in each.get().items()}

    def set(self, arrays: SavedArrays) -> None:
        self._progress = _Progress(*arrays["marks"].tolist())
        self._sums = arrays["epoch_sums"].copy()
        for each in self._attributes:
            each.set(arrays)

    def before_step(self, step: int) -> Callable[[], None] | None:
        def begin() -> None:
            self._is_leader = True
            with self._running(self._all):
                if self._timeline.is_between_epochs(step) and self._progress.epoch_begin < step:
                    self._progress.epoch_begin = step
                    self._sums[:] = 0
                    self._call(self._all, "on_epoch_begin", self._timeline.epoch_after(step), {})
                self._begin_batch(step)
            self._progress.leader_calls += 1

        is_due = self._progress.batch_begin < step and not self._progress.stopped
        return begin if is_due else None

    def after_step(self, step: int, sums: Array) -> None:
        self._sums += sums
        timeline = self._timeline
        is_within_epoch = not timeline.is_between_epochs(step)
        if not self._batch_callbacks:
            if is_within_epoch:
                self._progress.batch_begin = step
            return
        callbacks = self._own_batch_callbacks()
        with self._running(callbacks):
            logs = self._metrics(self._sums)
            self._call(callbacks, "on_train_batch_end", timeline.batch_before(step), logs)
            # The next batch begins now, so that its hook runs with the step or not at all.
            if is_within_epoch and step < timeline.last_step and not self._model.stop_training:
                self._begin_batch(step)

    def is_stopped(self, communicator: Communicator) -> bool:
        self._is_leader = communicator.rank == 0
        if self._batch_callbacks:  # a callback that goes by the clock may stop just one worker
            stopped = communicator.all_gather_rows(np.array([self._progress.stopped]))
            self._progress.stopped = int(stopped.max())
        return bool(self._progress.stopped)

    def at_epoch_end(self, step: int, feedback: Feedback) -> Callable[[], None] | None:
        progress = self._progress
        score = _with_plain_names(feedback.score or {}, self._spec.data.first_set_prefix)
        ends_epoch = progress.epoch_end < step and (
            self._timeline.is_between_epochs(step) or feedback.finished
        )

        def end() -> None:
            logs = self._metrics(self._sums) | {
                f"val_{name}": np.nan if v is None else v for name, v in score.items()
            }
            scored = self._state.weights.fingerprint()
            with self._running(self._all):
                if ends_epoch and score:
                    self._call(self._all, "on_test_begin", {})
                    self._call(self._all, "on_test_end", dict(score))
                if ends_epoch:
                    self._progress.epoch_end = step
                    self._call(self._all, "on_epoch_end", self._timeline.epoch_before(step), logs)
                if feedback.finished or self._model.stop_training:
                    self._progress.train_end = step
                    self._call(self._all, "on_train_end", logs)
                    if self._mlflow:
                        self._mlflow.end()
                    has_changed = self._state.weights.fingerprint() != scored
                    self._progress.changed_final_weights = int(has_changed)
            self._progress.leader_calls += 1

        ends_training = feedback.finished and progress.train_end < step
        return end if ends_epoch or ends_training else None

    def caveats(self) -> list[str]:
        return [
            f"the callback's attribute {name!r} changes, and no checkpoint can hold it. Keep state "
            "in numbers, text, arrays, lists and dicts."
            for each in self._attributes
            for name in each.unsaved()
        ]

    def warnings(self) -> list[str]:
        return list(self._warnings)

    def _begin_batch(self, step: int) -> None:
        self._progress.batch_begin = step
        batch = self._timeline.batch_after(step)
        self._call(self._own_batch_callbacks(), "on_train_batch_begin", batch, {})

    def _own_batch_callbacks(self) -> list[Callback]:
        """Those that run on this worker."""
        return [c for c in self._batch_callbacks if self._is_leader or not self._is_leader_only(c)]

    def _is_leader_only(self, callback: Callback) -> bool:
        return self._all.index(callback) in self._leader_only.indices

    def _call(self, callbacks: list[Callback], hook: str, *arguments: Any) -> None:
        if callbacks:
            with self._state.weights.for_user_code():
                self._call_each(callbacks, hook, *arguments)

    def _call_each(self, callbacks: list[Callback], hook: str, *arguments: Any) -> None:
        for each in callbacks:
            if self._is_replay and (isinstance(each, _ONLY_WRITE) or _is_from_mlflow(each)):
                continue
            if isinstance(each, keras_callbacks.CSVLogger) and hook == "on_epoch_end":
                each.append = True  # another worker may have written since
                each.on_train_begin()
            if self._mlflow and _is_from_mlflow(each):
                self._mlflow.enter()
            is_first = hook == "on_train_begin" and self._progress.epoch_begin < 0
            if is_first and self._may_single_out and each in self._batch_callbacks:
                self._begin_on_leader(each)
            elif hook in BATCH_HOOKS and self._is_leader_only(each):
                self._call_alone(each, hook, *arguments)
            elif (
                hook in _ON_EVERY_WORKER
                and each in self._watched
                and not self._is_leader_only(each)
            ):
                self._call_watched(each, hook, *arguments)
            else:
                getattr(each, hook)(*arguments)

    def _begin_on_leader(self, callback: Callback) -> None:
        """If this hook reaches outside the process, no other worker ever calls that callback."""
        with outside_effects() as effects:
            callback.on_train_begin({})
        if effects or _is_from_mlflow(callback):
            self._leader_only.indices = [*self._leader_only.indices, self._all.index(callback)]

    def _call_alone(self, callback: Callback, hook: str, *arguments: Any) -> None:
        """A hook for a batch, whose changes to the model would not reach the other workers."""
        with changes_to_variables() as changed:
            getattr(callback, hook)(*arguments)
        if changed and self._has_peers:
            raise JobError(
                f"{type(callback).__name__} reaches outside its process in on_train_begin, so it "
                f"runs on one worker. But its {hook} changes {changed[0].name!r}, which must "
                "happen on all. Split it into two callbacks.",
                KEY,
            )

    def _call_watched(self, callback: Callback, hook: str, *arguments: Any) -> None:
        with outside_effects() as effects:
            getattr(callback, hook)(*arguments)
        if effects:
            self._watched.remove(callback)
            self._warnings.append(
                f"{type(callback).__name__}.{hook} {effects[0]}. `fit` would do that in one "
                "process, but a callback with a hook for batches runs on every worker. Move that "
                "to a callback with no such hook, or set cluster.workers to 1."
            )

    @contextmanager
    def _running(self, callbacks: list[Callback]) -> Iterator[None]:
        """Wrap calls to hooks: run `on_train_begin` first, and then check what they changed."""
        model = self._model
        optimizer = model.optimizer
        job_sets_rate = optimizer is not None and RATE in self._state.schedules.now
        self._begin_training([each for each in callbacks if each not in self._begun])
        rate = job_sets_rate and float(unwrapped(optimizer).learning_rate)
        trainable = len(model.trainable_weights)
        model.stop_training = bool(self._progress.stopped)
        yield
        self._progress.stopped = int(bool(model.stop_training))
        if model.optimizer is not optimizer or len(model.trainable_weights) != trainable:
            raise JobError(
                "a callback compiled the model again, or changed what is trainable, which can't "
                "reach the traced step. End the run there, and start another with init_from.",
                KEY,
            )
        if job_sets_rate and float(unwrapped(optimizer).learning_rate) != rate:
            raise JobError(
                "a callback sets the learning rate, and so does the job. Keep one of the two.", KEY
            )

    def _begin_training(self, callbacks: list[Callback]) -> None:
        """Run `on_train_begin`. It opens files, so it must run in each process.

        It also resets state. In a run that has already begun, that state is put back.
        """
        self._begun += callbacks
        if self._progress.epoch_begin < 0:
            self._call(callbacks, "on_train_begin", {})
            return
        callbacks = [each for each in callbacks if not isinstance(each, keras_callbacks.CSVLogger)]
        if callbacks:
            own_state = self.get()
            learned = self._state.get_parts()
            self._call(callbacks, "on_train_begin", {})
            self.set(own_state)
            self._state.set_parts(learned)


def _with_plain_names(score: Metrics, prefix: str) -> Metrics:
    """Callbacks monitor `val_loss` by default. With named sets, that is the first set's."""
    first_set = {name.removeprefix(prefix): value for name, value in score.items()}
    return score | first_set


def _is_from_mlflow(callback: Callback) -> bool:
    return any(kind.__module__.partition(".")[0] == "mlflow" for kind in type(callback).__mro__)


def _watches_batches(callback: Callback) -> bool:
    if isinstance(callback, keras_callbacks.ModelCheckpoint):  # it may only save at an epoch's end
        return False
    return any(overrides(callback, hook) for hook in BATCH_HOOKS)
