"""The variables of a Keras model and of its optimizers, as a part of the training state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from workers.backend import keras_private
from workers.backend.graphs import tensor_view
from workers.backend.memory import aligned, bytes_of, on_host
from workers.backend.optimizers import unwrapped
from workers.protocols import Arrays, SavedArrays, digest


class KerasWeights:
    """Variables are named by position: their paths change from build to build, and can repeat."""

    def __init__(self, model: keras.Model, optimizers: Sequence[keras.Optimizer] = ()) -> None:
        """`optimizers` are those that the model's own `train_step` calls, if it has one."""
        self.model = model
        self._optimizers = list(optimizers)
        if not optimizers and model.optimizer is not None:
            self._optimizers = [model.optimizer]
        groups = {"model": model.variables}
        for index, optimizer in enumerate(self._optimizers):
            groups[f"optimizer{index or ''}"] = optimizer.variables
        self._variables = {
            f"{group}.{index}": variable
            for group, variables in groups.items()
            for index, variable in enumerate(variables)
        }
        self._names = {id(each): f"model.{index}" for index, each in enumerate(model.variables)}

    def get(self) -> Arrays:
        return {
            name: storable(copy_on_write(variable)) for name, variable in self._variables.items()
        }

    def set(self, arrays: SavedArrays) -> None:
        wanted = {name: tuple(variable.shape) for name, variable in self._variables.items()}
        ours = [name for name in arrays if name.startswith(("model.", "optimizer"))]
        if wanted != {name: arrays[name].shape for name in ours}:
            raise JobError(
                "the model that the function builds now has other variables than the run's. "
                "It must build the same model each time.",
                "model",
            )
        for name, variable in self._variables.items():
            variable.assign(_to_tensor(arrays[name].view(variable.dtype)))

    def as_keras(self) -> AbstractContextManager[keras.Model]:
        return nullcontext(self.model)

    def for_user_code(self) -> AbstractContextManager[Any]:
        return self.as_keras()

    def location(self, variable: keras.Variable) -> list[Any]:
        return [self._names[id(variable)], variable.dtype]

    def fingerprint(self) -> str:
        return weights_digest(self.model)

    def not_finite(self, arrays: SavedArrays) -> str | None:
        for name, variable in self._variables.items():
            is_weight = name.startswith("model.") and variable.trainable
            if is_weight and not np.isfinite(arrays[name].view(variable.dtype)).all():
                return str(variable.path)
        return None

    def untracked(self, variables: Sequence[tf.Variable]) -> list[tf.Variable]:
        """Those that belong to neither this state nor a metric, such as a global `tf.Variable`."""
        own = [*self._variables.values(), *self.model.metrics_variables]
        known = {id(variable.value) for variable in own}
        distinct = {id(variable): variable for variable in variables}
        return [variable for key, variable in distinct.items() if key not in known]

    def holds(self, handles: Sequence[tf.Tensor]) -> bool:
        """Are all those resources variables of this state?"""
        own = {id(variable.value.handle) for variable in self._variables.values()}
        return all(id(handle) in own for handle in handles)

    @contextmanager
    def finalized(self) -> Iterator[None]:
        """Inside, the weights are those that `fit` would end on: with `use_ema`, their averages."""
        averaging = [each for each in self._optimizers if unwrapped(each).use_ema and each.built]
        weights = [w for each in averaging for w in keras_private.optimized_variables(each)]
        before = [weight.numpy() for weight in weights]
        for optimizer in averaging:
            optimizer.finalize_variable_values(keras_private.optimized_variables(optimizer))
        try:
            yield
        finally:
            for weight, value in zip(weights, before, strict=True):
                weight.assign(value)


def weights_digest(model: keras.Model) -> str:
    return digest(bytes_of(copy_on_write(weight)) for weight in model.weights)


def storable(value: Any) -> Array:
    """safetensors needs C order. Its NumPy side has no bfloat16, so that is stored as its bits."""
    array = np.asarray(value, order="C")
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array


def copy_on_write(variable: keras.Variable | tf.Variable) -> Array:
    """The variable's value, with no copy. TensorFlow copies it if it is written meanwhile."""
    view: Array = np.asarray(on_host(tf.convert_to_tensor(variable))).view()
    view.flags.writeable = False
    return view


def _to_tensor(array: Array) -> tf.Tensor:
    """`convert_to_tensor` would hold the GIL while it copies, and so stop the heartbeats.

    The second copy reuses memory that TensorFlow has freed, and which it would not give back.
    """
    copy = aligned(array)
    copy[...] = array
    return tf.raw_ops.DeepCopy(x=tensor_view(copy))
