"""Adam's step as one kernel for each weight, where Keras has a dozen."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import keras
import tensorflow as tf

from workers.training.optimizers import unwrapped


@contextmanager
def fused(optimizer: keras.Optimizer) -> Iterator[None]:
    """While `apply` is traced. The formula is the same, and all around it stays Keras's."""
    adam = unwrapped(optimizer)
    plain = adam.update_step
    if getattr(plain, "__func__", None) is not keras.optimizers.Adam.update_step or adam.amsgrad:
        yield
        return

    @cache
    def powers(_graph: tf.Graph) -> dict[str, tf.Tensor]:
        step = tf.cast(adam.iterations + 1, tf.float32)
        return {"beta1_power": tf.pow(betas[0], step), "beta2_power": tf.pow(betas[1], step)}

    def update_step(gradient: Any, weight: tf.Variable, rate: Any) -> None:
        if weight.dtype != tf.float32 or isinstance(gradient, tf.IndexedSlices):
            plain(gradient, weight, rate)
            return
        index = adam._get_variable_index(weight)
        tf.raw_ops.ResourceApplyAdam(
            var=weight.handle, grad=gradient, lr=keras.ops.cast(rate, "float32"),
            m=adam._momentums[index].value.handle, v=adam._velocities[index].value.handle,
            beta1=betas[0], beta2=betas[1], epsilon=epsilon,
            **powers(tf.compat.v1.get_default_graph()),
        )  # fmt: skip

    *betas, epsilon = (
        keras.ops.cast(x, "float32") for x in (adam.beta_1, adam.beta_2, adam.epsilon)
    )
    vars(adam)["update_step"] = update_step
    try:
        yield
    finally:
        del vars(adam)["update_step"]
