"""What a job's `train` section changes in the optimizer that its model was compiled with."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import keras
from keras import optimizers

from orchestrator.errors import JobError, nearest
from orchestrator.spec.train import Train
from workers.backend import keras_private


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer that updates the weights: the inner one, if this is a LossScaleOptimizer."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def configure(model: keras.Model, train: Train) -> None:
    if train.optimizer:
        compiled = unwrapped(model.optimizer)
        given = train.optimizer
        if train.uses_kfac:  # see `KfacOptimizer`
            if compiled is not model.optimizer:
                message = "kfac has no loss scale. Use float32 or mixed_bfloat16."
                raise JobError(message, "train.optimizer")
            given = {"name": "sgd"} | {key: given[key] for key in ("learning_rate", "momentum")}
        rate = keras_private.learning_rate_source(compiled)
        if isinstance(rate, keras.Variable):
            rate = float(str(rate.numpy()))  # through text, so that a float32 0.001 stays 0.001
        new = named({"learning_rate": rate} | given, "train.optimizer")
        if compiled is not model.optimizer:  # keep the loss scaling that wrapped it
            scaling = model.optimizer.get_config()
            del scaling["inner_optimizer"]
            new = optimizers.LossScaleOptimizer(new, **scaling)
        model.optimizer = new
    # Without this, a saved model would load with no loss scale, and lose its optimizer's state.
    keras_private.compile_arguments(model)["optimizer"] = model.optimizer

    optimizer = unwrapped(model.optimizer)
    if train.clip_norm or train.clip_value:
        optimizer.clipnorm = None
        optimizer.global_clipnorm = train.clip_norm
        optimizer.clipvalue = train.clip_value
    if train.weight_decay is not None:
        optimizer.weight_decay = train.weight_decay


def named(given: Mapping[str, Any], key: str) -> keras.Optimizer:
    """Build an optimizer from the `name` and the arguments that the job gives at `key`.

    The learning rate may be a schedule, written as `{KerasSchedule: arguments}`.
    """
    settings = dict(given)
    name = str(settings.pop("name")).lower()
    kind = next(getattr(optimizers, each) for each in dir(optimizers) if each.lower() == name)
    known = set(inspect.signature(kind).parameters) - {"kwargs", "name"}
    if unknown := settings.keys() - known:
        message = f"{kind.__name__} takes no such setting. {nearest(min(unknown), sorted(known))}"
        raise JobError(message, f"{key}.{min(unknown)}")
    try:
        if isinstance(rate := settings.get("learning_rate"), dict):
            ((schedule, config),) = rate.items()
            settings["learning_rate"] = getattr(optimizers.schedules, schedule)(**config)
        elif isinstance(rate, int | str):
            settings["learning_rate"] = float(rate)
        return kind(**settings)
    except (TypeError, ValueError, AttributeError) as error:
        raise JobError(f"Keras refuses it: {error}", key) from None
