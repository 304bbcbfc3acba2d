"""Which kernels TensorFlow runs for a residual block. The race itself is too rare to test for."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

from workers.backend import residuals, tf_private
from workers.backend.graphs import Graph

IMAGES = np.random.default_rng(0).normal(size=(2, 4, 4, 8)).astype("float32")


def convolve(x, kernel, bias):
    return tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias)


def in_a_loop(conv, x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + conv(y)), (0, x))[1]


def in_a_branch(conv, x):
    return tf.cond(tf.reduce_max(x) > 0, lambda: x + conv(x), lambda: x)


BLOCKS = {
    "plain": lambda conv, x: x + conv(x),
    "through an idle dropout": lambda conv, x: x + tf.identity(conv(x)),
    "through a stopped gradient": lambda conv, x: x + tf.stop_gradient(conv(x)),
    "through a custom gradient": lambda conv, x: x + tf.identity_n([conv(x)])[0],
    "in a loop": in_a_loop,
    "in a branch": in_a_branch,
    "in a loop in a function": lambda conv, x: tf.function(lambda y: in_a_loop(conv, y))(x),
    "out of a function": lambda conv, x: (
        x + tf.function(convolve)(x, *map(tf.identity, conv.weights))
    ),
    "into a function": lambda conv, x: tf.function(lambda a, b: a + b)(x, conv(x)),
}


def run(block, conv):
    """The block's result, and whether TensorFlow fused a convolution with its sum."""
    graph = Graph(lambda x: [tf.tanh(block(conv, tf.tanh(x)))], [tf.TensorSpec(IMAGES.shape)])
    context.enable_run_metadata()
    try:
        (result,) = graph(IMAGES)
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    nodes = [node for each in functions for part in each.partition_graphs for node in part.node]
    fused = [list(node.attr["fused_ops"].list.s) for node in nodes if "fused_ops" in node.attr]
    assert any("Conv2D" in node.op for node in nodes)
    return result, [b"BiasAdd", b"Add"] in fused


@pytest.mark.parametrize("name", BLOCKS)
def test_a_convolution_is_not_fused_with_a_residual_sum(name, monkeypatch):
    conv = keras.layers.Conv2D(8, 3, padding="same", bias_initializer="ones")
    conv.build(IMAGES.shape)
    result, is_fused = run(BLOCKS[name], conv)
    assert not is_fused

    monkeypatch.setattr(residuals, "keep_unfused", lambda _: None)
    expected, would_be_fused = run(BLOCKS[name], conv)
    assert would_be_fused == tf_private.uses_onednn()
    np.testing.assert_allclose(result, expected, atol=1e-5)
