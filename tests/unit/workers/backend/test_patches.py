"""What is swapped in while a step is traced must not show in the thread that prefetches."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf

from workers.backend.fused import fused_batch_norm
from workers.backend.patches import overridden
from workers.programs.intercept import ShadowScope, call_step


def beside_a_step(act):
    """What `act` gives in another thread, while this one is inside a model's own step."""
    results, updates = [], []

    def step(_):
        with fused_batch_norm(), ThreadPoolExecutor(1) as thread:
            results.append(thread.submit(act).result())
        return {}

    with ShadowScope(tf.zeros(2, tf.int64), [], []):
        call_step(step, None, updates)
    assert updates == []
    return results[0]


def test_another_thread_draws_from_tf_random_by_its_own_seed():
    def draw():
        tf.random.set_seed(1)
        kinds = tf.random.normal, tf.random.truncated_normal, tf.random.uniform
        return [float(kind([], seed=2)) for kind in kinds]

    assert beside_a_step(draw) == draw()


def test_another_thread_has_a_working_optimizer():
    def descend():
        weight = keras.Variable(1.0)
        keras.optimizers.SGD(0.25).apply([tf.constant(1.0)], [weight])
        return float(weight.numpy())

    assert beside_a_step(descend) == 0.75


def test_another_thread_has_the_batch_norm_of_keras():
    def operations():
        layer = keras.layers.BatchNormalization()
        with tf.Graph().as_default() as graph:
            layer(tf.constant(np.ones((2, 2, 2, 1), "float32")), training=True)
        return {operation.type for operation in graph.get_operations()}

    assert beside_a_step(operations) == operations()


def test_a_function_that_was_kept_from_inside_a_step_is_the_usual_one_afterwards():
    kept = []
    call_step(lambda _: kept.append(tf.random.normal) or {}, None, [])
    draws = []
    for normal in kept[0], tf.random.normal:
        tf.random.set_seed(1)
        draws.append(float(normal([], seed=2)))
    assert draws[0] == draws[1]


def test_an_override_gives_back_a_method_that_the_user_has_set_on_the_object():
    layer = keras.layers.Identity()
    layer.call = np.negative
    with overridden(layer, call=np.square):
        assert layer.call(3) == 9
    assert layer.call(3) == -3
