"""Finding objectives that couple the rows of a batch, and no others.

These jobs turn `train.whole_batch` off, so that all that is found is reported.
"""

import math
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import orchestrator as orch
from tests.support import cases, learners, spelling
from tests.support.commands import events_of
from tests.support.inline import ROWS, X, assert_close, fitted, linear, weights_of
from tests.support.pool import setup_of
from workers.checks.whole_batch import Choice
from workers.tasks.supervised import SupervisedTask
from workers.worker import Worker

CONSTANT = {"x": np.ones((40, 3), "float32"), "y": np.zeros(40, "float32")}
IDS = {"x": np.random.default_rng(0).integers(0, 9, (40, 3)), "y": ROWS["y"]}


def task_info_of(model, rows=ROWS, train=None, **sections):
    data = {"train": lambda: rows, "label": "y" if "y" in rows else None}
    train = {"steps": 1, "batch_size": 20, "shards": 2, "whole_batch": False} | (train or {})
    return prepared(orch.Job(model=model, data=data, train=train, **sections))


def prepared(job):
    worker = Worker()
    try:
        return worker.prepare(setup_of(job))
    finally:
        worker.close()
        keras.config.set_dtype_policy("float32")


def in_batch_negatives(z):
    logits = ops.matmul(z, ops.transpose(z))
    labels = ops.arange(ops.shape(z)[0])
    return ops.mean(keras.losses.sparse_categorical_crossentropy(labels, logits, True))


class Penalised(layers.Layer):
    def __init__(self, penalty):
        super().__init__()
        self.penalty = penalty

    def call(self, x, training=False):
        if training:
            self.add_loss(self.penalty(x))
        return x


class Counting(layers.Layer):
    def build(self, shape):
        self.seen = self.add_weight((), "zeros", trainable=False, name="seen")

    def call(self, x):
        self.seen.assign_add(ops.sum(x))
        return x


class Mixing(layers.Layer):
    def call(self, x):
        return ops.where(keras.random.uniform(()) < 0.5, (x + ops.flip(x, 0)) / 2, x)


def warming_up():
    weight = keras.Variable(0.0, trainable=False)
    return linear(Penalised(lambda x: weight * in_batch_negatives(x)))


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.sqrt(ops.mean(ops.square(y_pred[:, 0] - y)))


def own_loss():
    model = OwnLoss([keras.Input((3,)), layers.Dense(1, kernel_initializer="zeros")])
    model.compile("sgd")
    return model


def stepping(loss_of, *middle, adjust=lambda gradients: gradients):
    """A model whose own step descends that function of its outputs, which start at zero."""

    class Stepping(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = loss_of(self(keras.tree.flatten(data)[0], training=True))
            gradients = adjust(tape.gradient(loss, self.trainable_weights))
            self.optimizer.apply(gradients, self.trainable_weights)
            return {"cost": loss}

    model = Stepping([keras.Input((3,)), *middle, layers.Dense(3, kernel_initializer="zeros")])
    model.compile("sgd")
    return model


def squared(z):
    return ops.mean(ops.square(z - 1))


def noise():
    return [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5), cases.Jitter()]


def segmenter(loss, precision="float32"):
    keras.config.set_dtype_policy(precision)
    blocks = [layers.Conv2D(4, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
    last = layers.Conv2D(1, 1, activation="sigmoid")
    model = keras.Sequential([keras.Input((16, 16, 1)), layers.RandomFlip(), *blocks, last])
    model.compile("sgd", loss)
    return model


PIXELS = np.random.default_rng(0).random((40, 16, 16, 1), "float32")
MASKS = {"x": PIXELS, "y": (PIXELS > 0.5).astype("float32")}


def mean_over_labelled(y, predicted):
    is_labelled = ops.cast(ops.ravel(y) >= 0, "float32")
    errors = is_labelled * ops.square(predicted[:, 0] - ops.ravel(y))
    return ops.sum(errors) / ops.maximum(ops.sum(is_labelled), 1)


LAST_UNLABELLED = {"x": X, "y": np.where(np.arange(40) < 37, np.abs(ROWS["y"]), -1)}


def triplets(ids, z):
    """The mean over all anchors, each with a row of its own class and one of another."""
    ids = ops.reshape(ids, (-1, 1))
    same = ops.cast(ops.equal(ids, ops.transpose(ids)), "float32")
    is_triplet = (same - tf.eye(tf.shape(z)[0]))[:, :, None] * (1 - same)[:, None]
    distances = ops.sum(ops.square(z[:, None] - z[None]), -1)
    losses = ops.relu(distances[:, :, None] - distances[:, None] + 0.2)
    return ops.divide_no_nan(ops.sum(is_triplet * losses), ops.sum(is_triplet))


class AddsTriplets(layers.Layer):
    def call(self, ids, z):
        self.add_loss(triplets(ids, ops.tanh(z) / 10))
        return z


def triplets_by_a_feature():
    x, ids = keras.Input((3,), name="x"), keras.Input((), dtype="int32", name="id")
    model = keras.Model({"x": x, "id": ids}, AddsTriplets()(ids, layers.Dense(2)(x)))
    model.compile("sgd")
    return model


MANY_CLASSES = {"x": X, "y": np.arange(40) // 2}

COUPLED = {
    "triplets": (lambda: linear(loss=triplets), MANY_CLASSES, "the loss triplets"),
    "circle": (lambda: linear(loss="circle"), MANY_CLASSES, "the loss circle"),
    "triplets by a feature": (
        triplets_by_a_feature,
        {"x": X, "id": np.arange(40)},
        "add_loss",
    ),
    "unlabelled rows": (lambda: linear(loss=mean_over_labelled), LAST_UNLABELLED, "the loss mean"),
    "dice": (lambda: segmenter("dice"), MASKS, "the loss dice"),
    "dice in bfloat16": (lambda: segmenter("dice", "mixed_bfloat16"), MASKS, "the loss dice"),
    "dice, on rows of one class": (lambda: linear(loss="dice"), CONSTANT, "the loss dice"),
    "a loss that sums": (
        lambda: linear(loss=lambda y, p: ops.sum(ops.square(p[:, 0] - ops.ravel(y)))),
        ROWS,
        "the loss",
    ),
    "a small add_loss, with noise": (
        lambda: linear(*noise(), Penalised(lambda x: 1e-5 * ops.sum(ops.square(x)))),
        CONSTANT,
        "add_loss",
    ),
    "mixing now and then": (lambda: linear(Mixing()), ROWS, "loss"),
    "a term that warms up": (warming_up, ROWS, "add_loss"),
    "compute_loss": (own_loss, CONSTANT, "the model's loss"),
    "state": (lambda: linear(Counting()), ROWS, "seen"),
    "synchronized": (
        lambda: linear(layers.BatchNormalization(synchronized=True, name="norm")),
        CONSTANT,
        "'norm' has synchronized=True",
    ),
    "in-batch negatives": (lambda: stepping(in_batch_negatives), CONSTANT, "train_step"),
    "negatives, with noise": (lambda: stepping(in_batch_negatives, *noise()), ROWS, "train_step"),
    "shuffled negatives": (
        lambda: stepping(lambda z: ops.mean(z * keras.random.shuffle(z))),
        ROWS,
        "train_step",
    ),
    "a step that sums": (lambda: stepping(lambda z: ops.sum(z)), ROWS, "train_step"),
    "a step that clips": (
        lambda: stepping(squared, adjust=lambda g: tf.clip_by_global_norm(g, 0.01)[0]),
        ROWS,
        "train_step",
    ),
    "the hardest rows": (
        lambda: stepping(lambda z: ops.mean(ops.top_k(z[:, 0], 5)[0])),
        ROWS,
        "runs on 7 rows, but not on 3",
    ),
}


def with_slow(names, quick):
    return [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in names]


@pytest.mark.parametrize(
    "name",
    with_slow(
        COUPLED,
        {
            "dice",
            "triplets",
            "unlabelled rows",
            "compute_loss",
            "synchronized",
            "in-batch negatives",
        },
    ),
)
def test_what_couples_rows_is_named(name):
    build, rows, cause = COUPLED[name]
    task_info = task_info_of(build, rows)
    assert cause in task_info.couples_rows
    assert [
        each for each in task_info.warnings if "train.shards" in each
    ] == []  # the driver's to say


def frozen_synchronized():
    return linear(layers.BatchNormalization(synchronized=True, trainable=False))


def sampled(z):
    """With draws of several kinds, whose rows are not all on the first axis."""
    rows = ops.shape(z)[0]
    drawn = z + tf.random.normal((4, rows, 3)) * keras.random.beta((rows, 1), 1.0, 2.0)
    chosen = keras.random.categorical(z, 1, "int32") + keras.random.randint((rows, 1), 0, 3)
    return ops.mean(ops.square(drawn - ops.cast(chosen, "float32")))


NOT_COUPLED = {
    "dice for each row": (lambda: segmenter(keras.losses.Dice(axis=(1, 2, 3))), MASKS),
    "bfloat16": (lambda: segmenter("binary_crossentropy", "mixed_bfloat16"), MASKS),
    "noise and batch norm": (lambda: linear(*noise(), Penalised(squared)), CONSTANT),
    "hinge": (lambda: linear(loss="hinge"), CONSTANT),
    "frozen and synchronized": (frozen_synchronized, ROWS),
    "a step with noise": (lambda: stepping(sampled, *noise()), ROWS),
    "a GAN": (lambda: learners.gan({"noise": "keras"}), {"x": X}),
}


@pytest.mark.parametrize("name", with_slow(NOT_COUPLED, {"noise and batch norm", "a GAN"}))
def test_a_mean_over_rows_keeps_its_shards(name):
    task_info = task_info_of(*NOT_COUPLED[name])
    assert task_info.couples_rows == ""
    assert [each for each in task_info.warnings if "train.shards" in each] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["digits", "gan", "mixture", "tabular"])
def test_the_examples_keep_their_shards(name):
    folder = Path(__file__).parents[2] / "examples" / name
    assert (
        prepared(
            orch.Job.from_yaml(folder, {"train.shards": 2, "train.whole_batch": False})
        ).couples_rows
        == ""
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlp", "wide_and_deep", "resnet"])
def test_the_built_in_models_keep_their_shards(name):
    rows = {"x": PIXELS if name == "resnet" else X, "y": np.arange(40) % 3}
    assert task_info_of(name, rows).couples_rows == ""


@pytest.mark.slow
def test_synchronized_batch_norm_is_found_in_a_sequence_model():
    def build(data):
        inputs = [keras.Input((None,), dtype="int32", name=n) for n in ("source", "target")]
        source, target = map(layers.Embedding(data.vocab_size, 4), inputs)
        context = layers.GlobalAveragePooling1D(keepdims=True)(source)
        context = layers.BatchNormalization(synchronized=True)(context)
        return keras.Model(inputs, layers.Dense(data.vocab_size)(target + context))

    (note,) = prepared(orch.Job(**spelling.settings(model=build))).notes
    assert "synchronized=True. So batch norm takes its statistics from the whole batch" in note


class Centring:
    def __init__(self, model):
        pass

    def compute(self, batch, rng):
        return {"rows": len(batch["y"]), "spread": np.square(batch["x"] - batch["x"].mean(0)).sum()}

    def apply(self, step, total):
        pass


@pytest.mark.parametrize(("objective", "cause"), [(Centring, "'spread'"), (learners.Median, "")])
def test_an_objective_must_return_sums_over_rows(objective, cause):
    task_info = task_info_of(learners.line, CONSTANT, train={"objective": objective})
    assert task_info.couples_rows.partition(" ")[0] == cause


@pytest.mark.slow
@pytest.mark.parametrize(
    ("penalty", "mode", "couples", "warned"),
    [
        (lambda z: ops.mean(z * ops.flip(z, 0)), "sync", True, []),
        (in_batch_negatives, "async", False, ["loss"]),
        (squared, "sync", False, []),
    ],
)
def test_a_model_with_tables_on_parameter_servers_is_probed(penalty, mode, couples, warned):
    def build():
        table, ids = layers.Embedding(9, 4), keras.Input((3,), dtype="int32")
        hidden = Penalised(penalty)(layers.Flatten()(table(ids)))
        model = keras.Model(ids, layers.Dense(1)(hidden))
        model.compile("sgd", "mse")
        return model

    task_info = task_info_of(build, IDS, ps={"shards": 1, "mode": mode})
    assert bool(task_info.couples_rows) == couples
    assert [
        each.partition(":")[0] for each in task_info.warnings if "train.shards" in each
    ] == warned


def test_a_metric_that_couples_rows_only_gets_a_warning():
    def largest(y, predicted):
        return ops.max(predicted)

    task_info = task_info_of(lambda: linear(*noise(), metrics=["mae", largest]))
    assert task_info.couples_rows == ""
    assert [each.partition(":")[0] for each in task_info.warnings if "shards" in each] == [
        "largest"
    ]


def test_a_model_that_refuses_the_probes_weights_is_said_to_be_unchecked():
    class Checked(layers.Dense):
        def call(self, x):
            tf.debugging.assert_equal(tf.reduce_min(self.bias), tf.reduce_max(self.bias))
            return super().call(x)

    task_info = task_info_of(lambda: linear(Checked(2)))
    assert task_info.couples_rows == ""
    assert any("could not check" in each and "train.shards" in each for each in task_info.warnings)


@pytest.mark.slow
def test_batch_norm_on_few_rows_gets_a_warning_whose_fix_gives_fits_weights(train):
    def build():
        return linear(layers.BatchNormalization(name="norm"))

    (warning,) = task_info_of(build, train={"shards": 5}).warnings
    assert "batch norm (norm)" in warning and "only 4" in warning and "train.shards" in warning
    run = train(build, {"shuffle": False}, {"epochs": 1, "shards": 1})
    assert events_of(run, "warning") == []
    assert_close(weights_of(run), fitted(build, X, ROWS["y"]).get_weights())


@pytest.mark.filterwarnings("ignore")
def test_one_shard_gives_fits_loss_for_in_batch_negatives(train):
    def build():
        return stepping(in_batch_negatives)

    data = {"train": {"x": np.ones((64, 3), "float32")}, "label": None}
    run = train(build, data, {"epochs": 1, "batch_size": 64, "shards": 1})
    history = fitted(build, data["train"]["x"], batch_size=64).history.history
    assert run.wait().metrics["train"]["cost"] == pytest.approx(history["cost"][0])
    assert history["cost"][0] == pytest.approx(math.log(64))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["noise and batch norm", "a step with noise"])
def test_the_probe_changes_no_bit_of_a_run(train, monkeypatch, name):
    build, rows = NOT_COUPLED[name]
    probed = train(build, {"train": rows}, {"whole_batch": False}).wait()
    monkeypatch.setattr(SupervisedTask, "_choose_whole_batch", lambda _: Choice())
    unprobed = train(build, {"train": rows}, {"whole_batch": False}).wait()
    assert (probed.weights_sha256, probed.metrics) == (unprobed.weights_sha256, unprobed.metrics)


def test_a_model_with_large_activations_is_probed_on_few_rows():
    from workers.checks.coupling import _larger_sample

    def rows_for(depth):
        convolutions = [layers.Conv2D(16, 1) for _ in range(depth)]
        model = keras.Sequential([keras.Input((64, 64, 3)), *convolutions])
        return _larger_sample(model, [np.zeros((7, 64, 64, 3))], 64)

    assert (rows_for(2), rows_for(17), rows_for(100)) == (64, 31, 0)
