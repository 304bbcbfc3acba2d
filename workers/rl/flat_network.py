"""A Keras model as a function of one flat vector of weights."""

from __future__ import annotations

import math
import zlib
from itertools import accumulate
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend import keras_private


class Network:
    """A model as a function of one flat vector. An update is then a few large operations.

    If it `has_training_mode`, the vector ends with the model's moving statistics, such as batch
    norm's. So they go wherever the weights go: to the targets, the policy and the checkpoints.
    """

    def __init__(self, inputs: Any, outputs: Any, has_training_mode: bool = False) -> None:
        self.model = keras.Model(inputs, outputs)
        self.has_training_mode = has_training_mode
        # Sizes divisible by 16 come first, since TensorFlow takes aligned slices without a copy.
        self.trainable = sorted(self.model.trainable_variables, key=lambda v: _size(v) % 16 > 0)
        self.statistics = _statistics(self.model) if has_training_mode else []
        self.seeds = _seeds(self.model) if has_training_mode else []
        self.variables = self.trainable + self.statistics
        self.trainable_size = sum(map(_size, self.trainable))
        *starts, self.size = accumulate(map(_size, self.variables), initial=0)
        self.starts = dict(zip(map(id, self.variables), starts, strict=True))  # in the flat vector

    def flat(self) -> Array:
        return np.concatenate([variable.numpy().reshape(-1) for variable in self.variables])

    def value(self, variable: keras.Variable, flat: Array) -> Array:
        """One variable's value within the flat vector."""
        start = self.starts[id(variable)]
        return flat[start : start + _size(variable)].reshape(variable.shape)

    def assign(self, flat: Array) -> None:
        for variable in self.variables:
            variable.assign(self.value(variable, flat))

    def pieces(self, flat: tf.Tensor) -> list[tf.Tensor]:
        """Split the flat vector into a tensor for each variable."""
        slices = (tf.slice(flat, [self.starts[id(v)]], [_size(v)]) for v in self.variables)
        return [tf.reshape(each, v.shape) for each, v in zip(slices, self.variables, strict=True)]

    def split(self, flat: tf.Tensor) -> list[tf.Tensor]:
        """The same as `pieces`, for taking a gradient with respect to the flat vector."""
        slices = tf.split(flat, [_size(variable) for variable in self.variables])
        return [tf.reshape(each, v.shape) for each, v in zip(slices, self.variables, strict=True)]

    def bound(self, pieces: list[tf.Tensor], model: Any = None) -> BoundNetwork:
        """A function that calls the model with the weights `pieces`, in inference mode.

        If `model` is given, it is called instead. It must be made of this network's layers.
        """
        return BoundNetwork(model or self.model, list(zip(self.variables, pieces, strict=True)))

    def bound_for_training(
        self, pieces: list[tf.Tensor], name: str, key: tf.Tensor
    ) -> BoundNetwork:
        """As `bound`, but in training mode if it has one. The integer `key` seeds its dropout."""
        values = list(zip(self.variables, pieces, strict=True))
        for index, seed in enumerate(self.seeds):
            own_key = zlib.crc32(f"{name} {index}".encode()) >> 2
            values.append((seed, tf.cast(tf.stack([key, own_key]), seed.dtype)))
        return BoundNetwork(self.model, values, self.has_training_mode)


class BoundNetwork:
    """A model, with tensors in place of its variables. Calls in training mode update those."""

    def __init__(
        self, model: keras.Model, values: list[tuple[keras.Variable, Any]], training: bool = False
    ) -> None:
        self._model = model
        self._values = values
        self._training = training

    def __call__(self, inputs: Any, part: Any = None, inference: bool = False) -> Any:
        """Call the model, or a `part` of it, in the mode it was bound in, or in `inference`."""
        training = self._training and not inference
        with keras.StatelessScope(self._values) as scope:
            outputs = (part or self._model)(inputs, training=training)
        if training:
            self._values = [(each, scope.get_current_value(each)) for each, _ in self._values]
        return outputs

    def value_of(self, variable: keras.Variable) -> tf.Tensor:
        return next(value for each, value in self._values if each is variable)


def _statistics(model: keras.Model) -> list[keras.Variable]:
    """The weights that a call in training mode may move. A frozen layer's stay as they are."""
    frozen = {
        id(weight)
        for layer in keras_private.all_layers(model)
        if not layer.trainable and not keras_private.direct_sublayers(layer)
        for weight in layer.weights
    }
    floats = [each for each in model.non_trainable_weights if each.dtype == "float32"]
    return [each for each in floats if id(each) not in frozen]


def _seeds(model: keras.Model) -> list[keras.Variable]:
    """The states of the model's seed generators, and of the one that unseeded draws use."""
    own = [each for each in model.variables if each.name == keras_private.SEED_VARIABLE_NAME]
    return [*own, keras_private.global_seed_generator().state]


def _size(variable: keras.Variable) -> int:
    return math.prod(variable.shape)
