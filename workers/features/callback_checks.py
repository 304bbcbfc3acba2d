"""Refusing the callbacks that a job can't run, before its first step."""

from __future__ import annotations

from typing import Any

from keras import callbacks as keras_callbacks
from keras.callbacks import Callback

from orchestrator.errors import JobError
from orchestrator.spec.train import RateChange

KEY = "train.callbacks"
_BUILT_IN = {
    "BackupAndRestore": "orch resumes from its own checkpoints",
    "OrbaxCheckpoint": "orch writes its own checkpoints",
    "ProgbarLogger": "orch shows its own progress",
    "SwapEMAWeights": "orch already evaluates the averaged weights",
    "TensorBoard": "orch writes tensorboard/ itself, and takes the keys tensorboard and profile",
}


def checked(given: Any, model: Any, lacking: str, rate_changes: list[RateChange]) -> list[Callback]:
    """Check what the job's function has returned. `lacking` is the task's `model_lacks`."""
    callbacks = [given] if isinstance(given, Callback) else given
    _check_can_run(callbacks)
    _check_supported(callbacks, model, lacking)
    _check_rate_changes(callbacks, rate_changes)
    return list(callbacks)


def overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def _check_can_run(given: Any) -> None:
    """Refuse what is no callback, what orch does itself, and what can't run on several workers."""
    if not isinstance(given, list | tuple) or not all(isinstance(c, Callback) for c in given):
        raise JobError(
            f"the function must return a list of Keras callbacks, not {given!r:.60}.", KEY
        )
    for each in given:
        name = type(each).__name__
        for kind in type(each).__mro__:
            if kind.__module__.startswith("keras.") and kind.__name__ in _BUILT_IN:
                raise JobError(f"leave {name} out: {_BUILT_IN[kind.__name__]}.", KEY)
        if isinstance(each, keras_callbacks.ModelCheckpoint) and each.save_freq != "epoch":
            message = (
                f"{name} would write on every worker. Use save_freq='epoch', or checkpoint.every."
            )
            raise JobError(message, KEY)
        for hook in "on_test_batch_begin", "on_test_batch_end":
            if overrides(each, hook):
                raise JobError(
                    f"{name}.{hook} can't be called, since workers score their batches in "
                    "parallel. Use on_test_end.",
                    KEY,
                )


def _check_supported(callbacks: list[Callback], model: Any, lacking: str) -> None:
    """Refuse Keras's callbacks if they need a part that this model lacks."""
    for each in callbacks:
        name = type(each).__name__
        if isinstance(each, keras_callbacks.ModelCheckpoint) and lacking:
            message = f"{name} would save the model without {lacking}. Use checkpoint.best."
            raise JobError(message, KEY)
        sets_rate = keras_callbacks.LearningRateScheduler | keras_callbacks.ReduceLROnPlateau
        if isinstance(each, sets_rate) and model.optimizer is None:
            raise JobError(
                f"{name} needs a Keras optimizer, which this model doesn't have. In an RL job, use "
                "train.schedule or train.reduce_lr_on_plateau.",
                KEY,
            )


def _check_rate_changes(callbacks: list[Callback], changes: list[RateChange]) -> None:
    """Refuse a new learning rate that one of Keras's callbacks would overwrite."""
    if not changes:
        return
    has_schedule = any(change.schedule for change in changes)
    for each in callbacks:
        sets_rate = isinstance(each, keras_callbacks.LearningRateScheduler)
        lowers_rate = isinstance(each, keras_callbacks.ReduceLROnPlateau)
        if sets_rate or (lowers_rate and has_schedule):
            raise JobError(
                f"the callback {type(each).__name__} sets the learning rate too. To go on with "
                "another, start a new run with init_from.",
                "train.rate_changes",
            )
