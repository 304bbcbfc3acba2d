"""Preparing rows and weights for a probe, and comparing its results.

Constant rows and zero weights would hide real differences between a batch and its shards, so they
are perturbed.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend import keras_private, tf_private
from workers.backend.patches import patched

_COARSER = {"float16": 10, "bfloat16": 50}  # how much larger the tolerances are in these types


@contextmanager
def perturbed_weights(model: keras.Model, seed: int) -> Iterator[None]:
    """Temporarily add noise to each trainable weight whose elements are all equal."""
    before = [
        (weight, tf.identity(weight.value))
        for weight in model.trainable_weights
        if keras.backend.is_float_dtype(weight.dtype)
        and tf.reduce_min(weight.value) == tf.reduce_max(weight.value)
    ]
    try:
        for index, (weight, value) in enumerate(before):
            fan_in = np.prod(weight.shape[:-1])
            deviation = fan_in**-0.5 if weight.ndim > 1 else 0.1
            noise = tf.random.stateless_normal(weight.shape, [seed, index], stddev=deviation)
            weight.assign(value + tf.cast(noise, weight.dtype))
        yield
    finally:
        for weight, value in before:
            weight.assign(value)


@contextmanager
def zero_scalars_read(model: keras.Model) -> Iterator[list[tf.Variable]]:
    """After the block, the list has the scalar variables that it read, and that are zero."""
    read: dict[int, tf.Variable] = {}
    zeros: list[tf.Variable] = []
    thread = threading.get_ident()

    def on_use(handle: tf.Tensor, variable: tf.Variable | None) -> None:
        if variable is not None and threading.get_ident() == thread:
            read[id(variable)] = variable

    usual_value = keras_private.TensorFlowVariable.value.fget

    def value(variable: keras.Variable) -> Any:
        """An eager operation may read the result without asking for its handle."""
        on_use(None, keras_private.stored_value(variable))
        return usual_value(variable)

    with (
        tf_private.watching_resources(on_use),
        patched(keras_private.TensorFlowVariable, "value", value),
    ):
        yield zeros
    for metric in model.metrics:
        for variable in metric.variables:
            read.pop(id(keras_private.stored_value(variable)), None)
    zeros += [each for each in read.values() if each.shape == () and each.numpy() == 0]


@contextmanager
def raised(zeros: Iterable[tf.Variable]) -> Iterator[None]:
    """Temporarily give these scalars what a loss's weight, or a count of steps, may later be."""
    with ExitStack() as stack:
        for variable in zeros:
            stack.callback(variable.assign, tf.zeros((), variable.dtype))
            variable.assign(tf.cast(0.5 if variable.dtype.is_floating else 100, variable.dtype))
        yield


@contextmanager
def magnified_gradients() -> Iterator[None]:
    """Inside, tapes give the gradients of weights a million times as large."""
    usual = tf.GradientTape.gradient

    def magnified(source: Any, gradient: Any) -> Any:
        is_weight = isinstance(source, keras.Variable | tf.Variable)
        return tf.scalar_mul(1e6, gradient) if is_weight and gradient is not None else gradient

    def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        plain = usual(tape, target, sources, *args, **kwargs)
        flat = map(magnified, tf.nest.flatten(sources), tf.nest.flatten(plain))
        return tf.nest.pack_sequence_as(plain, list(flat))

    with patched(tf.GradientTape, "gradient", gradient):
        yield


def may_be_padded(array: Array) -> bool:
    is_ids = array.dtype.kind in "iu" and array.ndim == 2 and array.shape[1] > 1
    return is_ids and bool(array.all())


def padded(array: Array) -> Array:
    """Sequences of ids that have no zero yet, with the later rows cut to half their length."""
    if not may_be_padded(array):
        return array
    shorter = array.copy()
    shorter[len(array) // 2 :, array.shape[1] // 2 :] = 0
    return shorter


def perturbed_rows(
    rows: list[Array], is_input: list[bool], generator: np.random.Generator
) -> list[Array]:
    return [
        perturbed_input(array, generator) if each else perturbed_label(array)
        for array, each in zip(rows, is_input, strict=True)
    ]


def perturbed_input(array: Array, generator: np.random.Generator) -> Array:
    """Make the rows differ from each other. Values only shrink, so ids stay in their range."""
    if array.dtype.kind not in "fiu":
        return array
    factors = generator.uniform(0.5, 1, array.shape) * row_scales(array)
    if array.dtype.kind == "f":
        return np.asarray(array * factors if array.any() else factors, array.dtype)
    if (array == array[0]).all():  # rounded up, since a zero may be taken for padding
        return np.asarray(np.ceil(array * factors), array.dtype)
    return array


def perturbed_label(array: Array) -> Array:
    """Make the labels vary, but make the two on either side of the middle equal.

    The batch is cut at the middle. With many classes, a few rows may have no equal labels across
    the cut, and a triplet loss would then be 0 both for the batch and for its parts.
    """
    varied = array.copy()
    middle = len(array) // 2
    if array.dtype.kind in "fiub" and (array == array[0]).all():
        varied[1::2] = array[1::2] == 0
    varied[middle] = varied[middle - 1]
    return varied


def row_scales(array: Any) -> Array:
    """A factor for each row. The factors decrease, so the first rows differ from the last."""
    return np.geomspace(1, 0.1, array.shape[0]).reshape(-1, *[1] * (len(array.shape) - 1))


def differ(first: Any, second: Any, tolerance: float) -> bool:
    first, second = np.ravel(first), np.ravel(second)
    if np.isnan(second.astype(float)).any() and np.isfinite(first.astype(float)).all():
        return True  # a ratio is 0 / 0 on a part that has none of the rows that it counts
    is_finite = np.isfinite(first) & np.isfinite(second)  # a scaled loss may overflow
    first, second = first[is_finite].astype(float), second[is_finite].astype(float)
    # One number may be near zero by cancellation, while its rounding error is not.
    least = 1e-2 if first.size == 1 else 1e-5
    size = max(float(np.linalg.norm(first)), float(np.linalg.norm(second)), least)
    return bool(np.linalg.norm(first - second) > max(tolerance, 1e-6) * size)


def tolerance_factor(model: keras.Model) -> float:
    """How much coarser than float32 the model computes."""
    dtypes = {layer.compute_dtype for layer in keras_private.all_layers(model)}
    if tf.config.get_visible_devices("GPU"):  # TF32 has the precision of float16
        dtypes.add("float16")
    return max(_COARSER.get(dtype, 1) for dtype in dtypes)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
