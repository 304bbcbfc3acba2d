"""Random models and losses: each trains as in `fit`, or orch says that it differs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import orchestrator as orch
from tests.support import coupled
from tests.support.whole_batch import fit, largest_difference, model_of, oracle_of, worker_of

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS, WIDTH = 6, 4
ARRAYS = coupled.rows()["x"], coupled.rows()["other"]


class Applying(layers.Layer):
    def __init__(self, change=lambda x: x, penalty=None):
        super().__init__()
        self.change, self.penalty = change, penalty

    def call(self, x):
        if self.penalty:
            self.add_loss(0.1 * self.penalty(x))
        return self.change(x)


def errors(y, z):
    return ops.mean(ops.square(y - z), -1)


def positions(x):
    return ops.cast(ops.arange(ops.shape(x)[0]), "float32")[:, None]


BLOCKS = [
    lambda x: layers.Dense(WIDTH, "tanh")(x),
    lambda x: x + layers.Dense(WIDTH, "elu", activity_regularizer="l2")(x),
    lambda x: layers.LayerNormalization(epsilon=0.1)(x),
    lambda x: Applying(penalty=lambda z: ops.mean(ops.square(z)))(x),
    lambda x: layers.BatchNormalization(epsilon=0.01)(x),
    # The rest couple rows.
    lambda x: layers.BatchNormalization(epsilon=0.01, synchronized=True)(x),
    lambda x: x - 0.5 * ops.mean(x, 0),
    lambda x: Applying(lambda z: z + 0.2 * ops.roll(z, 1, 0))(x),
    lambda x: Applying(lambda z: z / (1 + ops.logsumexp(z * z, 0)))(x),
    lambda x: Applying(lambda z: z + 0.02 * positions(z) * z)(x),
    lambda x: Applying(lambda z: ops.softmax(z @ ops.transpose(z)) @ z)(x),
    lambda x: Applying(penalty=lambda z: -ops.mean(ops.var(z, 0)))(x),
    lambda x: Applying(penalty=lambda z: 0.1 * ops.sum(ops.square(z)))(x),
]
ROW_WISE_BLOCKS = 4
LOSSES = [
    errors,
    lambda y, z: ops.mean(ops.log1p(errors(y, z))),
    # The rest couple rows.
    coupled.negatives,
    lambda y, z: ops.sqrt(ops.mean(errors(y, z))),
    lambda y, z: (
        ops.sum(errors(y, z) * ops.cast(y[:, 0] > 0, "float32")) / (1 + ops.sum(y[:, 0] ** 2))
    ),
    lambda y, z: ops.logsumexp(errors(y, z)),
    lambda y, z: ops.mean(errors(y, z)) + ops.mean(ops.square(ops.mean(z, 0) - ops.mean(y, 0))),
]
ROW_WISE_LOSSES = 2
ADJUSTMENTS = [
    None,  # the compiled step
    lambda gradients: gradients,
    lambda gradients: [0.5 * each for each in gradients],
    # The rest couple rows.
    lambda gradients: tf.clip_by_global_norm(gradients, 0.3)[0],
    lambda gradients: [tf.clip_by_value(each, -1.5, 1.5) for each in gradients],
]
ROW_WISE_ADJUSTMENTS = 3


def drawn(seed):
    """A function that builds a model, and whether nothing in that couples rows."""
    random = np.random.default_rng(seed)
    is_plain = seed % 3 == 0

    def index(choices, row_wise):
        return random.integers(row_wise if is_plain or random.random() < 0.4 else len(choices))

    blocks = [BLOCKS[index(BLOCKS, ROW_WISE_BLOCKS)] for _ in range(random.integers(1, 4))]
    loss = LOSSES[index(LOSSES, ROW_WISE_LOSSES)]
    adjust = ADJUSTMENTS[index(ADJUSTMENTS, ROW_WISE_ADJUSTMENTS)]

    class Stepping(keras.Model):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                cost = self.compute_loss(x, y, self(x, training=True))
            gradients = adjust(tape.gradient(cost, self.trainable_weights))
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"cost": cost}

    def build():
        inputs = keras.Input((6,))
        x = layers.Dense(WIDTH)(inputs)
        for block in blocks:
            x = block(x)
        model = (Stepping if adjust else keras.Model)(inputs, layers.Dense(WIDTH)(x))
        model.compile(keras.optimizers.SGD(0.03), loss)
        return model

    return build, is_plain


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed > 1 else ()) for seed in range(24)]
)
def test_no_model_differs_from_fit_silently(seed):
    build, is_plain = drawn(seed)
    random = np.random.default_rng([seed, 1])
    batch_size, shards = int(random.choice([24, 33, 64])), int(random.integers(2, 8))
    job = orch.Job(
        model=build,
        data={
            "train": lambda: dict(zip("xy", ARRAYS, strict=True)),
            "label": "y",
            "shuffle": False,
        },
        train={"steps": STEPS, "batch_size": batch_size, "shards": shards},
    )
    with worker_of(job) as (worker, task_info):
        initial = model_of(worker).get_weights()
        worker.run(STEPS, 1)
        ours = model_of(worker).get_weights()
    oracle = oracle_of(build, ARRAYS, initial)
    fit(oracle, ARRAYS, STEPS, batch_size)

    assert task_info.couples_rows == ""  # none needs to fall back to one shard
    is_reported = any("from each shard's" in note for note in task_info.notes)
    assert is_reported != (largest_difference(ours, oracle.get_weights()) < 1e-5)
    if is_plain:  # it pays nothing
        assert task_info.notes == [] and "the whole batch for" not in task_info.platform
