"""The script's own callbacks, with Keras's progress bar and history, and their saved state."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import keras
from keras.callbacks import Callback, CallbackList

from workers.attributes import Attributes
from workers.backend import keras_private
from workers.backend.patches import patched
from workers.features.callbacks import BATCH_HOOKS
from workers.protocols import Arrays

# The state of these is on the screen, in a file, or in the run itself.
_NOT_SAVED = (keras.callbacks.ProgbarLogger, keras.callbacks.CSVLogger)


class _InOrder(Callback):
    """Unless some callback has these hooks, Keras calls them on other threads, in any order."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        pass

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        pass


class ScriptCallbacks:
    def __init__(self, given: Any, model: keras.Model, params: dict[str, Any]) -> None:
        """Set the callbacks up as `fit` does."""
        self._model = model
        if isinstance(given, CallbackList):
            self.hooks = given
            own = list(given.callbacks)
        else:
            own = keras.tree.flatten(given) if given else []
            shows_bar = params["verbose"] != 0
            self.hooks = CallbackList(
                [*own, _InOrder()], add_history=True, add_progbar=shows_bar, model=model, **params
            )
        self.watches_batches = any(map(_watches_batches, own))
        self._attributes: dict[Callback, Attributes] = {}

    def note_initial_state(self) -> None:
        """Call this before any hook. An attribute that keeps this value is not saved."""
        ignored = "params", keras_private.CALLBACK_MODEL
        for each in self.hooks.callbacks:
            if not isinstance(each, _NOT_SAVED):
                prefix = f"callbacks.{self._name(each)}."
                self._attributes[each] = Attributes(each, prefix, self._model, ignored)

    def get(self) -> Arrays:
        return {key: a for each in self._attributes.values() for key, a in each.get().items()}

    def set(self, arrays: Arrays) -> None:
        for callback, attributes in self._attributes.items():
            # Keras chooses this on first use, and would then flip the sign of a restored min_delta.
            if getattr(callback, "monitor_op", 0) is None:
                keras_private.choose_monitor_direction(callback)
            attributes.set(arrays)

    def unsaved(self) -> dict[str, list[str]]:
        """By a callback's name, its attributes that have changed and that can't be saved."""
        found = (
            (self._name(each), self._attributes[each].unsaved())
            for each in self.hooks.callbacks
            if each in self._attributes and not type(each).__module__.startswith("keras.")
        )
        return {name: attributes for name, attributes in found if attributes}

    def begin_again(self) -> None:
        """Call `on_train_begin` in a new process, so that the callbacks open their files."""
        for each in self.hooks.callbacks:
            if isinstance(each, keras.callbacks.CSVLogger):
                each.append = True
        # The run's own checkpoint takes the place of that callback's backup.
        with patched(keras.callbacks.BackupAndRestore, "on_train_begin", lambda *_, **__: None):
            self.hooks.on_train_begin()

    def enter_epoch_again(self, epoch: int, batches: int, with_unsaved: Container[str]) -> None:
        """Move the progress bar to that batch. Other callbacks have seen the epoch begin before.

        They see it again only if their name is in `with_unsaved`, to make that state anew.
        """
        for each in self.hooks.callbacks:
            if isinstance(each, keras.callbacks.ProgbarLogger):
                each.on_epoch_begin(epoch, {})
                each.on_train_batch_end(batches - 1, {})
            elif self._name(each) in with_unsaved:
                each.on_epoch_begin(epoch, {})

    def _name(self, callback: Callback) -> str:
        """It stays the same when the script gains or loses a callback of another class."""
        kind = type(callback).__name__
        alike = [each for each in self.hooks.callbacks if type(each).__name__ == kind]
        return f"{kind}.{alike.index(callback)}"


def _watches_batches(callback: Callback) -> bool:
    if type(callback) is keras.callbacks.ModelCheckpoint:
        return bool(callback.save_freq != "epoch")
    return any(
        getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)
        for hook in BATCH_HOOKS
    )
