"""The fused kernels, against the Keras code that they stand in for."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf

from workers.backend.fused import fused_adam, fused_batch_norm


def kernels(function, *given):
    graph = tf.function(function).get_concrete_function(*given).graph
    return {operation.type for operation in graph.get_operations()}


@pytest.mark.parametrize(
    ("settings", "is_fused"),
    [({}, True), ({"scale": False, "center": False}, True), ({"axis": 1}, False)],
)
def test_batch_norm_gives_keras_outputs_gradients_and_statistics(settings, is_fused):
    x, pull = tf.random.stateless_normal([2, 3, 2, 2, 4], [0, 0], 3, 2)

    def trained(swapped):
        layer = keras.layers.BatchNormalization(momentum=0.5, **settings)
        layer.build(x.shape)
        with tf.GradientTape() as tape, swapped:
            tape.watch(x)
            assert ("FusedBatchNormV3" in kernels(lambda: layer(x, training=True))) == (
                is_fused and swapped is not plain
            )
            loss = tf.reduce_sum(pull * (y := layer(x, training=True)))
        return [y, *tape.gradient(loss, [x, *layer.trainable_weights]), *layer.get_weights()]

    plain = nullcontext()
    for ours, theirs in zip(trained(fused_batch_norm()), trained(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_for_a_gpu_batch_norm_is_fused_in_mixed_precision_too(policy):
    x = tf.random.stateless_normal([3, 2, 2, 4], [0, 0], 3, 2)
    fused, plain = (keras.layers.BatchNormalization(momentum=0.5, dtype=policy) for _ in range(2))
    x = tf.cast(x, plain.compute_dtype)
    with fused_batch_norm(is_on_gpu=True):
        y = fused(x, training=True)
        assert "FusedBatchNormV3" in kernels(lambda: fused(x, training=True))
    expected = plain(x, training=True)
    assert y.dtype == expected.dtype
    np.testing.assert_allclose(tf.cast(y, "float32"), tf.cast(expected, "float32"), atol=2e-2)
    np.testing.assert_allclose(fused.get_weights(), plain.get_weights(), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "is_fused"),
    [("Adam", {"beta_1": 0.5, "epsilon": 0.1}, True), ("AdamW", {"clipnorm": 1.0}, True),
     ("Adam", {"amsgrad": True}, False)],
)  # fmt: skip
def test_adam_takes_keras_steps(kind, settings, is_fused):
    def trained(swap):
        optimizer = getattr(keras.optimizers, kind)(0.1, **settings)
        weight = keras.Variable([1.0, 2.0])
        optimizer.build([weight])

        @tf.function
        def learn(gradient):
            with swap(optimizer):
                optimizer.apply([gradient], [weight])

        for step in range(5):
            learn(tf.constant([step - 2.0, 0.3]))
        found = kernels(learn.python_function, tf.ones(2))
        return weight.numpy(), "ResourceApplyAdam" in found

    (ours, was_fused), (theirs, _) = trained(fused_adam), trained(nullcontext)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert was_fused == is_fused
