"""The layers that K-FAC preconditions, and their factors over one shard's rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from keras.layers import Conv2D, Dense

from workers.backend.patches import patched

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Call:
    layer: Dense | Conv2D
    inputs: tf.Tensor
    outputs: tf.Tensor  # before the activation


@contextmanager
def recording(calls: list[Call]) -> Iterator[None]:
    """Inside, each call of a layer that K-FAC can precondition is added to `calls`."""

    def recorder(plain: Callable[..., Any]) -> Callable[..., Any]:
        def call(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not _is_supported(layer):
                return plain(layer, inputs, *args, **kwargs)
            activation = layer.activation

            def activate(outputs: tf.Tensor) -> Any:
                calls.append(Call(layer, inputs, outputs))
                return activation(outputs) if activation else outputs

            vars(layer)["activation"] = activate  # `setattr` would make Keras track it
            try:
                return plain(layer, inputs, *args, **kwargs)
            finally:
                vars(layer)["activation"] = activation

        return call

    with ExitStack() as patches:
        for kind in Dense, Conv2D:
            patches.enter_context(patched(kind, "call", recorder(kind.call)))
        yield


def _is_supported(layer: keras.Layer) -> bool:
    """A subclass may compute anything, so it is left to the other optimizer."""
    if type(layer) not in (Dense, Conv2D) or layer.lora_enabled or layer.quantization_mode:
        return False
    if isinstance(layer, Conv2D) and (layer.groups > 1 or layer.data_format != "channels_last"):
        return False
    return all(weight.trainable for weight in Block.weights_of(layer))


class Block:
    """One layer's weights, as a matrix of [inputs, outputs]. A bias is its last row."""

    def __init__(self, layer: Dense | Conv2D, max_factor_size: int) -> None:
        self.layer = layer
        self.weights = self.weights_of(layer)
        *window, self._outputs = layer.kernel.shape
        self._inputs = math.prod(window)

        def shape(size: int) -> Shape:
            return (size,) if size > max_factor_size else (size, size)  # a large one is diagonal

        self.factor_shapes = [shape(self._inputs + layer.use_bias), shape(self._outputs)]

    @staticmethod
    def weights_of(layer: Dense | Conv2D) -> list[keras.Variable]:
        return [layer.kernel, layer.bias] if layer.use_bias else [layer.kernel]

    def sums(self, calls: Sequence[tuple[Call, tf.Tensor]], dtype: str) -> list[tf.Tensor]:
        """The number of input vectors, and the sums of outer products that make A and G.

        Each call comes with the gradient at its outputs. Every position of an image or a sequence
        counts as one vector.
        """
        inputs = tf.concat([self._vectors(tf.cast(call.inputs, dtype)) for call, _ in calls], 0)
        if self.layer.use_bias:
            inputs = tf.pad(inputs, [[0, 0], [0, 1]], constant_values=1)
        gradients = [tf.reshape(tf.cast(each, dtype), [-1, self._outputs]) for _, each in calls]
        of_inputs, of_gradients = self.factor_shapes
        return [
            tf.cast(tf.shape(inputs)[0], dtype),
            _outer_products(inputs, of_inputs),
            _outer_products(tf.concat(gradients, 0), of_gradients),
        ]

    def as_matrix(self, gradients: Sequence[Any]) -> tf.Tensor:
        """Join the kernel's gradient and the bias's."""
        return tf.concat([tf.reshape(each, [-1, self._outputs]) for each in gradients], 0)

    def as_weights(self, matrix: tf.Tensor) -> list[tf.Tensor]:
        kernel = tf.reshape(matrix[: self._inputs], self.layer.kernel.shape)
        return [kernel, matrix[-1]] if self.layer.use_bias else [kernel]

    def _vectors(self, inputs: tf.Tensor) -> tf.Tensor:
        """What the kernel multiplies. For a convolution, that is each patch of each image."""
        if isinstance(layer := self.layer, Conv2D):
            inputs = tf.image.extract_patches(
                inputs,
                sizes=[1, *layer.kernel_size, 1],
                strides=[1, *layer.strides, 1],
                rates=[1, *layer.dilation_rate, 1],
                padding=layer.padding.upper(),
            )
        return tf.reshape(inputs, [-1, self._inputs])


def _outer_products(vectors: tf.Tensor, shape: Shape) -> tf.Tensor:
    if len(shape) == 1:
        return tf.reduce_sum(tf.square(vectors), 0)
    return tf.matmul(vectors, vectors, transpose_a=True)
