"""One call of `fit` under `orch run`.

Keras's own `fit` runs, in the script's process: it reads the input, validates, and keeps the
history. Only its `train_function` is replaced, by one that takes each step on the workers.
`DistributedFit` is the one callback that Keras sees, and it calls the script's own.

To resume, the same `fit` is **replayed**. It reads its input as before, but takes no step and calls
no callback, until it reaches the place of its checkpoint.
"""

from __future__ import annotations

import hashlib
import json
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf

from orchestrator.errors import JobError, OrchError, listed
from orchestrator.formats import pipelines
from orchestrator.protocols import ExportTarget
from orchestrator.runs.fits import FitRun
from workers.attributes import Attributes
from workers.backend import keras_private, random_state, tf_private
from workers.backend.passes import ContinuedPasses
from workers.features.export import saved_files
from workers.programs.variables import weights_digest
from workers.protocols import Arrays
from workers.script import fit_identity, randomness
from workers.script.batches import BatchStructure, ReadAhead
from workers.script.building import check_distributable
from workers.script.callbacks import ScriptCallbacks
from workers.script.checkpoint import FitProgress, SavedFit
from workers.script.training import RemoteTraining

Logs = dict[str, Any]

_BAR_SECONDS = 0.05  # between two updates of the progress bar, as in Keras
_RANDOM = "random."  # the prefix of the generators' states in a checkpoint

# In a notebook, a fit resumes on the very model that it has partly trained. So this keeps a
# model's initial digest and learning rate, by the folder of each of its fits.
_starts: WeakKeyDictionary[keras.Model, dict[str, tuple[str, float | None]]] = WeakKeyDictionary()


class _NoHistory(keras.callbacks.History):
    """Given no `History`, Keras adds one, which would take the place of the script's."""

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        pass


class DistributedFit(keras.callbacks.Callback):
    # Keras's `fit` leads to these being set.
    _callbacks: ScriptCallbacks
    _batches: ReadAhead

    def __init__(self, model: keras.Model, arguments: dict[str, Any], run: FitRun) -> None:
        super().__init__()
        check_distributable(model)
        self.set_model(model)
        self._arguments = arguments
        self._has_stateful_input = fit_identity.has_stateful_input(arguments)
        self._run = run
        self._cleanup = ExitStack()
        self._training: RemoteTraining | None = None  # until the first batch
        # Keras keeps the dict that a step returns, so a resumed fit fills this one in place.
        self._logs = SimpleNamespace(batch={}, epoch=None)
        self._saved_logs = Attributes(self._logs, "logs.", model)
        self._has_new_logs = False
        self._next_bar = 0.0
        self._random_states: Arrays = {}  # after each hook that drew from a global generator
        self._train_function = self._take_steps
        self._test_function = model.test_function

        identity: dict[str, Any] = {
            "arguments": fit_identity.plain_arguments(arguments),
            "arrays": fit_identity.checksum_of_arrays(arguments),
            "callbacks": fit_identity.callback_classes(arguments["callbacks"]),
            "weights": weights_digest(model),
        }
        checkpoint = run.open(json.dumps(identity))
        starts = _starts.setdefault(model, {})
        if not checkpoint or run.folder.location not in starts:
            starts[run.folder.location] = identity["weights"], fit_identity.learning_rate(model)
        identity["weights"], self._initial_rate = starts[run.folder.location]
        self._progress = FitProgress(identity=identity, code=run.code)
        # While this is set, the fit is being replayed.
        self._resume_from = SavedFit.of(checkpoint) if checkpoint else None
        if self._resume_from:
            for key, value in identity.items():
                self._resume_from.compare(key, value, run)

    def run(self, usual_fit: Callable[..., Any]) -> Any:
        model = self.model
        with self._cleanup as cleanup:
            cleanup.enter_context(tf_private.op_determinism())
            cleanup.enter_context(keras_private.replacing_dataset(model, self._adopt_input))
            cleanup.callback(setattr, model, "train_function", model.train_function)
            model.train_function = self._train_function
            cleanup.callback(self._end_replay)
            if self._resume_from:
                model.test_function = self._skip_validation_steps
            arguments = self._arguments | {"callbacks": [self, _NoHistory()], "verbose": 0}
            try:
                history = usual_fit(model, **arguments)
            except Exception as error:
                if self._training and not isinstance(error, OrchError):
                    with suppress(OrchError):  # the script may catch its error, and use the model
                        self._training.fetch_all()
                raise
            self._finish()
        return history

    # What Keras calls in place of its own functions

    def _adopt_input(self, dataset: tf.data.Dataset) -> Any:
        self._batches = ReadAhead(BatchStructure(dataset.element_spec))
        # Keras's own shuffle of arrays is left as `fit` has it under the script's own seed.
        is_users = isinstance(self._arguments["x"], tf.data.Dataset)
        may_renew = is_users or not randomness.script_has_own_seed()
        if may_renew and pipelines.has_stateful_draws(dataset):
            return ContinuedPasses(dataset)
        return dataset.with_options(tf.data.Options())  # so that it is optimised anew, in order

    def _take_steps(self, iterator: Iterator[Any]) -> Logs:
        training = self._training or self._begin_training(iterator)
        take = self._skip_step if self._resume_from else training.take_step
        taken = 0
        while taken < self.model.steps_per_execution and take(iterator):
            taken += 1
        if not taken:
            raise StopIteration
        self._progress.batch += taken
        is_wanted = (
            self._callbacks.watches_batches
            or not self._batches.coming
            or self.model.stop_training
            or (self._arguments["verbose"] in (1, "auto") and time.monotonic() > self._next_bar)
        )
        self._has_new_logs = bool(is_wanted) and not self._resume_from
        if self._has_new_logs:
            self._logs.batch = training.logs()
            self._next_bar = time.monotonic() + _BAR_SECONDS
        logs: Logs = self._logs.batch
        return logs

    def _begin_training(self, iterator: Iterator[Any]) -> RemoteTraining:
        if not self._batches.read(iterator):
            raise StopIteration
        self._training = RemoteTraining(self.model, self._run, self._batches, self._cleanup)
        identity = {
            "variables": hashlib.sha256(
                json.dumps(self._training.variable_types).encode()
            ).hexdigest(),
            "step": [self._training.shipper.fingerprint, self._initial_rate],
        }
        self._progress.identity |= identity
        if self._resume_from:
            for key, value in identity.items():
                self._resume_from.compare(key, value, self._run)
        self._record_plan(self.params["steps"])
        return self._training

    def _skip_step(self, iterator: Iterator[Any]) -> bool:
        while self._batches.read(iterator):
            pass
        return bool(self._batches.coming and self._batches.take())

    def _skip_validation_steps(self, iterator: Iterator[Any]) -> Logs:
        next(iterator)
        for _ in range(self.model.steps_per_execution - 1):
            next(iterator, None)
        return {}

    # Keras's hooks

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        own = params | {"verbose": self._arguments["verbose"]}
        self._callbacks = ScriptCallbacks(self._arguments["callbacks"], self.model, own)

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._callbacks.note_initial_state()
        with self._user_hook("train") as hooks:
            if hooks:
                hooks.on_train_begin(logs)
            elif self._resume_from and not self._resume_from.progress.is_finished:
                self._callbacks.begin_again()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._progress.epoch = epoch
        self._batches.begin_epoch(self._epoch_length())
        with self._user_hook(f"{epoch}.begin") as hooks:
            if hooks:
                hooks.on_epoch_begin(epoch, logs)

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if self._callbacks.watches_batches and not self._resume_from:
            self._callbacks.hooks.on_train_batch_begin(batch, logs)
        if self.model.train_function is not self._train_function:
            raise JobError(
                "a callback compiled the model again, which can't reach the workers' step. End "
                "this fit there, compile the model, and call fit again."
            )

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if self._has_new_logs:
            self._callbacks.hooks.on_train_batch_end(batch, logs)
        self._after_hooks()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        assert logs is not None
        with self._user_hook(f"{epoch}.end") as hooks:
            if hooks:
                self._record_epoch(logs)
                self._logs.epoch = logs
                hooks.on_epoch_end(epoch, logs)
        self._progress.epoch = epoch + 1
        self._progress.batch = 0
        self._after_hooks()

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._resume_from and not self._resume_from.progress.is_finished:
            self._restore(self._resume_from)  # the input has become shorter
        if not self._resume_from:
            self._callbacks.hooks.on_train_end(self._logs.epoch)

    def on_test_begin(self, logs: Logs | None = None) -> None:
        if not self._resume_from:
            self._callbacks.hooks.on_test_begin(logs)

    def on_test_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        if not self._resume_from:
            self._callbacks.hooks.on_test_batch_begin(batch, logs)

    def on_test_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if not self._resume_from:
            self._callbacks.hooks.on_test_batch_end(batch, logs)

    def on_test_end(self, logs: Logs | None = None) -> None:
        if not self._resume_from:
            self._callbacks.hooks.on_test_end(logs)

    @contextmanager
    def _user_hook(self, name: str) -> Iterator[keras.callbacks.CallbackList | None]:
        """Give the script's callbacks, or None in a replay.

        The input may draw from the same global generator as a callback does. So a replay sets the
        generators to the states in which that hook left them.
        """
        key = _RANDOM + name
        before = random_state.get()
        yield None if self._resume_from else self._callbacks.hooks
        if self._resume_from:
            random_state.put(self._resume_from.arrays.get(key, before))
        elif (after := random_state.get()).tobytes() != before.tobytes():
            self._random_states[key] = after

    # Checkpoints

    def _after_hooks(self) -> None:
        """Between two steps, and between two epochs: go on from a checkpoint, or write one."""
        run, progress, training = self._run, self._progress, self._training
        if self._resume_from:
            self._follow_replay(self._resume_from)
            if run.wants_stop:
                run.stop()
            return
        if self.model.stop_training and not progress.stopped_at:
            progress.stopped_at = progress.place
        if training is None:
            return
        wants_stop = run.wants_stop
        is_due = wants_stop or run.is_checkpoint_due
        training.steps.is_draining = is_due and training.steps.is_ahead
        if progress.batch == 0 or (is_due and not training.steps.is_ahead):
            self._save(training)
            if wants_stop:
                run.stop()

    def _follow_replay(self, saved: SavedFit) -> None:
        stored, place = saved.progress, self._progress.place
        if not stored.is_finished:
            if place >= stored.place:
                self._restore(saved)
        elif not self._has_stateful_input or (stored.stopped_at and place >= stored.stopped_at):
            self.model.stop_training = True

    def _save(self, training: RemoteTraining) -> None:
        progress = self._progress
        progress.step = self._run.step
        progress.identity["batches"] = self._batches.checksum
        progress.unsaved = self._callbacks.unsaved()
        arrays = training.get() | self._callbacks.get() | self._saved_logs.get()
        arrays |= self._random_states | randomness.get()
        self._run.save(SavedFit(deepcopy(progress), arrays).checkpoint)

    def _restore(self, saved: SavedFit) -> None:
        stored, arrays, progress = saved.progress, saved.arrays, self._progress
        if self._training is None:
            raise JobError(f"the fit has no batch, but {self._run.folder.location} has trained.")
        if not stored.is_finished or self._has_stateful_input:
            saved.compare("batches", self._batches.checksum, self._run)
        if stored.batch and not stored.is_finished:
            self._callbacks.enter_epoch_again(progress.epoch, progress.batch, stored.unsaved)
        self._callbacks.set(arrays)
        self._training.set(arrays)
        self._saved_logs.set(arrays)
        randomness.put(arrays)
        self._random_states = {k: state for k, state in arrays.items() if k.startswith(_RANDOM)}
        self._batches.checksum = stored.identity["batches"]
        self.model.stop_training = bool(stored.stopped_at)
        self._progress = replace(progress, stopped_at=stored.stopped_at)
        self._end_replay()
        if stored.unsaved:
            names = listed(name for each in stored.unsaved.values() for name in each)
            self._run.say(
                f"warning: no checkpoint can hold the callbacks' attributes {names}, so they start "
                "anew. Keep their state in numbers, text, arrays, lists and dicts."
            )

    def _end_replay(self) -> None:
        if self._resume_from:
            self._resume_from = None
            self.model.test_function = self._test_function
            self.model.make_test_function()

    def _finish(self) -> None:
        model, run, training = self.model, self._run, self._training
        if self._resume_from:
            self._restore(self._resume_from)
            run.say(f"it has finished before, so its result is restored from step {run.step:,}.")
        elif training:
            training.fetch_all()
            self._record_plan(None, steps=run.step)
            self._export()
            self._progress.is_finished = True
            self._save(training)
        if training:
            run.succeed(weights_digest(model))

    def _export(self) -> None:
        try:
            with warnings.catch_warnings(action="ignore"), randomness.isolated(0):
                files = saved_files(self.model, ExportTarget())
        except Exception as error:  # a script need not be able to save its model
            cause = " ".join(str(error).split())
            self._run.record("warning", message=f"the fit has no model.keras: {cause:.300}")
            return
        for name, spool in files.items():
            self._run.folder.store.write(name, spool.read())

    # Events

    def _record_epoch(self, logs: Logs) -> None:
        if self._training:
            self._training.record_step()
            if not self.params["steps"]:
                self._record_plan(self._progress.batch)
        scores = {name[4:]: value for name, value in logs.items() if name.startswith("val_")}
        if scores:
            self._run.record_eval(scores)

    def _record_plan(self, steps_per_epoch: int | None, steps: int | None = None) -> None:
        epochs = self.params["epochs"] - self._arguments["initial_epoch"]
        if steps_per_epoch:
            self._run.plan(steps=epochs * steps_per_epoch, steps_per_epoch=steps_per_epoch)
        else:
            self._run.plan(steps=steps)

    def _epoch_length(self) -> int | None:
        """Keras calls `train_function` for a whole number of executions."""
        steps, per_execution = self.params["steps"], self.model.steps_per_execution
        return -(-steps // per_execution) * per_execution if steps else None
