"""TensorFlow's fused kernels for Adam and batch norm, in place of Keras 3's dozen operations each.

The formulas are the same. The kernels are patched in only while a step is traced, so the model
itself does not change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import keras
import tensorflow as tf

from workers.backend import keras_private
from workers.backend.optimizers import unwrapped
from workers.backend.patches import overridden, patched

_BATCH_NORM = keras.layers.BatchNormalization
_MIN_EPSILON = 1.001e-5  # the smallest that cuDNN accepts
_MAY_FUSE = ContextVar("may_fuse", default=True)

# From images, a scale and an offset, to the normalised images, and their mean and variance.
NormKernel = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tuple[tf.Tensor, tuple[Any, Any]]]


@contextmanager
def fused_adam(optimizer: keras.Optimizer) -> Iterator[None]:
    """Use the fused kernel for Adam's update. Keras still does clipping, decay and the rest."""
    adam = unwrapped(optimizer)
    plain = adam.update_step
    if getattr(plain, "__func__", None) is not keras.optimizers.Adam.update_step or adam.amsgrad:
        yield
        return

    beta_1 = keras.ops.cast(adam.beta_1, "float32")
    beta_2 = keras.ops.cast(adam.beta_2, "float32")
    epsilon = keras.ops.cast(adam.epsilon, "float32")

    @cache
    def powers(_graph: tf.Graph) -> dict[str, tf.Tensor]:
        step = tf.cast(adam.iterations + 1, tf.float32)
        return {"beta1_power": tf.pow(beta_1, step), "beta2_power": tf.pow(beta_2, step)}

    def update_step(gradient: Any, weight: tf.Variable, rate: Any) -> None:
        if weight.dtype != tf.float32 or isinstance(gradient, tf.IndexedSlices):
            plain(gradient, weight, rate)
            return
        momentum, velocity = keras_private.adam_slots(adam, weight)
        tf.raw_ops.ResourceApplyAdam(
            var=weight.handle, grad=gradient, lr=keras.ops.cast(rate, "float32"),
            m=momentum.value.handle, v=velocity.value.handle,
            beta1=beta_1, beta2=beta_2, epsilon=epsilon,
            **powers(tf.compat.v1.get_default_graph()),
        )  # fmt: skip

    with overridden(adam, update_step=update_step):
        yield


@contextmanager
def fused_batch_norm(
    is_on_gpu: bool = False, other_kernel: Callable[[Any], NormKernel | None] = lambda layer: None
) -> Iterator[None]:
    """Use the fused kernel for batch norm, when it trains on channels-last images.

    Only a GPU has a quick kernel for mixed precision. `other_kernel` may give a layer one that
    takes its moments from more than this shard.
    """
    dtypes = ("float32", "float16", "bfloat16") if is_on_gpu else ("float32",)
    plain = _BATCH_NORM.call

    def call(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        kernel = other_kernel(layer)
        if not (kernel or layer.synchronized):
            kernel = partial(_fused_kernel, layer.epsilon)
        if not (kernel and training is True and mask is None and _can_fuse(layer, inputs, dtypes)):
            return plain(layer, inputs, training, mask)
        channels = inputs.shape[-1]
        scale = keras.ops.cast(layer.gamma, "float32") if layer.scale else tf.ones(channels)
        offset = keras.ops.cast(layer.beta, "float32") if layer.center else tf.zeros(channels)
        outputs, (mean, variance) = kernel(inputs, scale, offset)
        for moving, new in (layer.moving_mean, mean), (layer.moving_variance, variance):
            moving.assign(moving * layer.momentum + new * (1.0 - layer.momentum))
        return outputs

    with patched(_BATCH_NORM, "call", call):
        yield


@contextmanager
def unfused_batch_norm() -> Iterator[None]:
    """Keep Keras's own batch norm, even inside `fused_batch_norm`."""
    token = _MAY_FUSE.set(False)
    try:
        yield
    finally:
        _MAY_FUSE.reset(token)


def _fused_kernel(
    epsilon: float, images: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor
) -> tuple[tf.Tensor, tuple[tf.Tensor, tf.Tensor]]:
    outputs, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(
        images, scale, offset, epsilon=epsilon
    )
    count = tf.cast(tf.size(images, tf.int64) // images.shape[-1], tf.float32)
    return outputs, (mean, unbiased * (count - 1) / count)


def _can_fuse(layer: Any, inputs: Any, dtypes: tuple[str, ...]) -> bool:
    is_plain = type(layer) is _BATCH_NORM and not layer.renorm
    is_image = tf.is_tensor(inputs) and len(inputs.shape) == 4 and layer.axis in (-1, 3)
    return bool(
        _MAY_FUSE.get()
        and is_plain
        and is_image
        and layer.trainable
        and inputs.shape[-1]
        and inputs.dtype == layer.compute_dtype
        and layer.compute_dtype in dtypes
        and layer.variable_dtype == "float32"
        and layer.epsilon >= _MIN_EPSILON
    )
