"""Which kernels TensorFlow runs for a residual block. The race itself is too rare to test for."""

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from workers.backend.graphs import Graph


def test_a_convolution_is_not_fused_with_a_residual_sum():
    convolution = keras.layers.Conv2D(8, 3, padding="same")
    images = np.ones((2, 4, 4, 8), "float32")
    convolution.build(images.shape)
    graph = Graph(lambda x: [tf.tanh(x + convolution(tf.tanh(x)))], [tf.TensorSpec(images.shape)])
    context.enable_run_metadata()
    try:
        graph(images)
        (function,) = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    nodes = [node for part in function.partition_graphs for node in part.node]
    fused = [list(node.attr["fused_ops"].list.s) for node in nodes if "fused_ops" in node.attr]
    assert any("Conv2D" in node.op for node in nodes) and [b"BiasAdd", b"Add"] not in fused
