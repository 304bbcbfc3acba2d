"""Steps under XLA: as a job with GPUs has them, though on the CPU; and where a CPU gains."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from orchestrator.errors import JobError, RunFailed
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.job import Spec
from tests.support.inline import ROWS, assert_close, fitted, linear, weights_of
from workers.failures import reports_errors

GPU = {"gpus_per_worker": 1}
NCCL = GPU | {"collectives": "nccl"}
IDS = np.random.default_rng(0).integers(0, 9, (25, 3))  # the last batch is short
TOKENS = {"train": {"x": IDS, "y": IDS.mean(axis=1)}, "shuffle": False}


@pytest.fixture(autouse=True)
def needs_no_gpu():
    tf.zeros(1)  # a worker looks for a GPU only if TensorFlow has yet to start


def warnings_of(run):
    return [event["message"] for event in run.events() if event["event"] == "warning"]


def compiled(run):
    assert run.wait().state == "succeeded"
    return run.folder.history().plan["platform"]["XLA for"]


def recurrent():
    return linear(layers.Embedding(9, 4), layers.GRU(4), optimizer="rmsprop")


@keras.saving.register_keras_serializable("test_xla")
class Own(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def own_step():
    model = Own([keras.Input((3,)), layers.Dense(1)])
    model.compile("nadam", "mse")
    return model


@pytest.mark.parametrize(
    "optimizer", ["sgd", "adam", pytest.param("adagrad", marks=pytest.mark.slow)]
)
def test_on_a_gpu_batch_norm_and_an_embedding_train_as_in_fit(train, optimizer):
    def build():
        middle = layers.Embedding(9, 4), layers.BatchNormalization(), layers.Flatten()
        return linear(*middle, optimizer=optimizer)

    run = train(build, TOKENS, {"shards": 1}, cluster=GPU)
    assert compiled(run) == "shards" and warnings_of(run) == []
    assert_close(weights_of(run), fitted(build, *TOKENS["train"].values(), epochs=2).get_weights())


def test_each_shard_and_step_draws_its_own_dropout(train):
    def build():
        ones = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((400,)), layers.Dropout(0.5), ones])
        model.compile(keras.optimizers.SGD(1.0), lambda _, y: -y)
        return model

    rows = {"x": np.ones((2, 400)), "y": np.ones(2)}
    (kept,) = weights_of(train(build, {"train": rows}, {"batch_size": 2, "steps": 2}, cluster=GPU))
    assert set(kept.ravel().tolist()) == {0, 1, 2, 3, 4}  # of 4 independent masks


@pytest.mark.parametrize(
    ("build", "cluster", "setting", "expected"),
    [
        (linear, GPU, "auto", "shards and update"),
        (linear, GPU, False, "nothing"),
        (linear, {}, True, "shards"),
        (linear, {}, "auto", "nothing"),
        (own_step, NCCL, "auto", "shards and update"),
        (own_step, {}, True, "shards"),
    ],
)
def test_what_is_compiled_is_recorded_and_computes_what_fit_does(
    train, build, cluster, setting, expected
):
    run = train(lambda: build(), {"shuffle": False}, {"xla": setting, "steps": 4}, cluster=cluster)
    assert compiled(run) == expected
    assert_close(weights_of(run), fitted(build, *ROWS.values()).get_weights())


@pytest.mark.parametrize(
    ("cluster", "expected"), [({}, "nothing"), (GPU, "nothing"), (NCCL, "shards")]
)
def test_a_run_of_format_1_keeps_its_own_rule(train, monkeypatch, cluster, expected):
    monkeypatch.setattr(RunFolder, "format", 1)
    assert compiled(train(recurrent, TOKENS, {"steps": 1}, cluster=cluster)) == expected


@pytest.mark.slow
def test_on_a_cpu_a_narrow_recurrent_layer_is_compiled_and_trains_as_in_fit(train):
    run = train(recurrent, TOKENS, {"shards": 1})
    assert compiled(run) == "shards"
    oracle = fitted(recurrent, *TOKENS["train"].values(), epochs=2)
    assert_close(weights_of(run), oracle.get_weights())


@keras.saving.register_keras_serializable("test_xla")
class Trimmed(keras.Layer):
    """It drops the padding that all rows share."""

    def call(self, ids):
        return ids[:, : tf.reduce_max(tf.math.count_nonzero(ids, axis=1))]

    def compute_output_shape(self, shape):
        return shape[0], None


def test_on_a_cpu_a_shape_that_follows_the_data_rules_it_out(train):
    def build():
        return linear(Trimmed(), layers.Embedding(9, 4), layers.GRU(4))

    assert compiled(train(build, TOKENS, {"shards": 1, "steps": 2})) == "nothing"


@pytest.mark.parametrize("last", [lambda: layers.GRU(512), lambda: layers.Conv1D(1, 3)])
def test_on_a_cpu_large_products_and_convolutions_are_not(train, last):
    def build():
        narrow = layers.GRU(4, return_sequences=True)
        return linear(layers.Embedding(9, 4), narrow, last(), layers.Flatten())

    assert compiled(train(build, TOKENS, {"steps": 1})) == "nothing"


@pytest.mark.parametrize("is_label", [False, True])
def test_on_a_cpu_an_index_out_of_range_is_still_an_error(train, is_label):
    def build():
        model = keras.Sequential([keras.Input((3,)), layers.Embedding(9, 2), layers.Flatten()])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    def spoil(batch, random, training):
        column = "y" if is_label else "x"
        return batch | {column: np.where(batch[column] == 5, 77, batch[column])}

    x = np.arange(40)[:, None].repeat(3, 1) // 35 * 5  # only the last rows have a 5
    rows = {"train": {"x": x, "y": x[:, 0]}, "shuffle": False, "transform": spoil}
    with pytest.raises((RunFailed, JobError), match="77"):
        train(build, rows, {"xla": True}).wait()


@keras.saving.register_keras_serializable("test_xla")
class ThroughText(layers.Layer):
    def call(self, x):
        return tf.strings.to_number(tf.strings.as_string(x))


@keras.saving.register_keras_serializable("test_xla")
class RateThroughText(keras.optimizers.SGD):
    def update_step(self, gradient, variable, rate):
        super().update_step(gradient, variable, ThroughText().call(rate))


@pytest.mark.parametrize(
    ("build", "part", "expected"),
    [
        (lambda: linear(ThroughText()), "step", "update"),
        (lambda: linear(optimizer=RateThroughText()), "update", "shards"),
    ],
)
def test_what_xla_cannot_take_runs_without_it_and_says_so(train, build, part, expected):
    run = train(build, {"shuffle": False}, {"steps": 4}, cluster=GPU)
    assert compiled(run) == expected
    assert warnings_of(run) == [f"the {part} runs without XLA: XLA has no AsString operation."]
    assert_close(weights_of(run), fitted(build, *ROWS.values()).get_weights())


def test_a_job_that_asks_for_it_in_vain_is_refused(train):
    with pytest.raises(JobError, match="can't run under XLA: XLA has no AsString"):
        train(lambda: linear(ThroughText()), train={"xla": True}).wait()


def resizing():
    middle = layers.Dense(4), layers.Reshape((2, 2, 1)), layers.Resizing(3, 3, "nearest", name="up")
    return linear(*middle, layers.Flatten())


def test_a_kernel_that_is_not_deterministic_is_named_and_may_be_allowed(train):
    with pytest.raises(JobError, match=r"deterministic: .* ResizeNearestNeighborGrad, at '.*/up"):
        train(resizing, cluster=GPU).wait()
    status = train(resizing, train={"deterministic": False}, cluster=GPU).status()
    assert (status["state"], status["reproducible"]) == ("succeeded", False)


def test_tensorflows_own_refusal_of_a_kernel_gets_the_same_fix():
    @reports_errors
    def call(role):
        said = "Determinism is not yet supported in GPU implementation of DenseBincount."
        raise tf.errors.UnimplementedError(None, None, f"{{{{function_node f}}}} {said} [Op:D]")

    with pytest.raises(JobError, match=r'"Determinism .* DenseBincount\." Set this to false'):
        call(None)


@pytest.mark.parametrize(
    ("gpus", "more", "fix"),
    [(0, {}, "gpus_per_worker to 1"), (0.5, {}, "a whole GPU"), (1, {"ps": {}}, "Leave this out")],
)
def test_a_job_that_nccl_cannot_serve_is_refused(gpus, more, fix):
    job = {"model": "m.py:f", "data": {"train": "t.csv"}, "train": {"steps": 1}} | more
    with pytest.raises(JobError, match=fix) as refusal:
        Spec.parse(job | {"cluster": {"collectives": "nccl", "gpus_per_worker": gpus}})
    assert refusal.value.key == "cluster.collectives"
