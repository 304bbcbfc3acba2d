"""Whole runs of the real driver and worker, in this process: what is refused, and what is kept."""

import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import orchestrator as orch
from tests.support.commands import events_of
from tests.support.inline import ROWS, X, linear


def test_a_loss_of_nan_fails_the_run_at_its_step_and_the_last_checkpoint_stays(train):
    poisoned = ROWS | {"y": np.where(np.arange(40) == 35, np.nan, ROWS["y"])}
    run = train(
        data={"train": poisoned, "eval": ROWS, "shuffle": False},
        eval={"every": 1},
        checkpoint={"every": 1, "keep": 1, "best": "loss"},
    )
    with pytest.raises(orch.RunFailed, match="the loss became NaN at step 4"):
        run.wait()
    status = run.status()
    assert status["checkpoints"][-1]["step"] == 3 and np.isfinite(status["best"]["value"])


def test_weights_that_blow_up_are_never_saved(train):
    def build():  # a finite loss, with no finite gradient
        return linear(loss=lambda y, p: keras.ops.sqrt(keras.ops.abs(p - p)))

    run = train(build, train={"steps": 1})
    with pytest.raises(orch.RunFailed, match="became NaN or infinite by step 1"):
        run.wait()
    assert run.status()["checkpoints"] == []


def test_a_loss_that_no_scale_can_save_fails_under_mixed_precision_too(train):
    def build():
        return linear(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 8.0))

    with pytest.raises(orch.RunFailed, match="the loss became NaN at step 4"):
        train(build, {"train": ROWS | {"y": np.full(40, np.nan)}}).wait()


class Largest(keras.metrics.Metric):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.largest = self.add_weight(initializer="zeros", name="largest")

    def update_state(self, y, predicted, sample_weight=None):
        self.largest.assign(keras.ops.maximum(self.largest, keras.ops.max(abs(predicted))))

    def result(self):
        return self.largest


def two_inputs():
    inputs = [keras.Input((3,), name="xs"), keras.Input((1,), name="y")]
    model = keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(inputs)))
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (lambda: None, {}, "must return a compiled keras.Model"),
        (lambda: keras.Sequential([layers.Dense(1)]), {}, "not compiled"),
        (lambda: linear(metrics=[Largest()]), {}, "not a sum over batches"),
        (lambda: linear(), {"label": None, "features": "x"}, "data.label: the model's loss needs"),
        (lambda: linear(), {"train": ROWS | {"id": np.arange(40)}}, r"\(3,\), but .* \(4,\)"),
        (lambda: heads(lambda a, b, _: {"a": a, "b": b}), {"label": ["y", "y"]}, "has no order"),
        (lambda: linear(shape=(2, 3)), {"train": ROWS | {"x": np.ones((40, 3, 2))}}, r"\(3, 2\)"),
        (two_inputs, {}, "no feature 'xs'. Did you mean 'x'"),
        (
            lambda: linear(),
            {"train": lambda: {"x": X, "ys": X}},
            "no column 'y'. Did you mean 'ys'",
        ),
        (lambda: linear(), {"train": lambda: (X, X)}, "gives a tuple"),
        (
            lambda: linear(),
            {"train": ROWS | {"y": ["1"] * 6 + ["oops"] * 34}},
            "row 7, holds 'oops'",
        ),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_its_first_step(train, model, data, message):
    with pytest.raises(orch.JobError, match=message):
        train(model, data).wait()


def test_an_error_shows_the_users_frames_and_none_of_ours(train):
    def transform(batch, rng, training):
        return batch if not training else batch["absent"]

    with pytest.raises(orch.RunFailed) as raised:
        train(data={"transform": transform}).wait()
    message = str(raised.value)
    assert 'batch["absent"]' in message and message.endswith("KeyError: 'absent'")
    assert message.count("File ") == 1


def test_an_error_inside_the_graph_is_cut_to_its_message(train):
    def build():
        return linear(loss="sparse_categorical_crossentropy")

    with pytest.raises(orch.RunFailed, match="label value of 7") as raised:
        train(build, {"train": ROWS | {"y": np.arange(40) // 39 * 7}, "shuffle": False}).wait()
    assert len(str(raised.value).splitlines()) < 6


class Unseeded(layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))


@pytest.mark.parametrize(
    ("model", "transform", "reason"),
    [
        (lambda: linear(Unseeded()), None, "tf.random"),
        (lambda: linear(Unseeded(), run_eagerly=True), None, "tf.random"),
        (lambda: linear(), lambda b, *_: b if np.random.rand() < 2 else None, "data.transform"),
        (
            lambda: linear(),
            lambda b, rng, _: b | {"x": b["x"] + np.random.rand()},
            "data.transform",
        ),
    ],
)
def test_a_run_that_cannot_keep_the_promise_works_and_says_so(train, model, transform, reason):
    status = train(model, {"transform": transform}).status()
    assert (status["state"], status["reproducible"]) == ("succeeded", False), status
    assert reason in status["reproducible_reason"]


def test_build_may_adapt_to_the_data_and_take_text(train):
    def build(hparams, data):
        word, x = keras.Input((), dtype="string", name="word"), keras.Input((3,), name="x")
        lookup = layers.StringLookup(vocabulary=data.vocabularies["word"], output_mode="one_hot")
        norm = layers.Normalization()
        norm.adapt(data.sample["x"])
        joined = layers.Concatenate()([lookup(word), norm(x)])
        model = keras.Model({"word": word, "x": x}, layers.Dense(1)(joined))
        model.compile(keras.optimizers.SGD(hparams["lr"]), "mse")
        return model

    rows = {"x": X, "word": ["up", "down"] * 20, "y": [1.0, -1.0] * 20}
    run = train(build, {"train": rows}, {"steps": 100}, hparams={"lr": 0.1})
    inputs = {"word": tf.constant(["down", "up"]), "x": tf.constant(X[:2])}
    np.testing.assert_allclose(run.wait().load_model()(inputs), [[-1], [1]], atol=0.01)


def test_a_model_with_no_labels_or_stated_input_trains_on_add_loss(train):
    class Autoencoder(keras.Model):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.dense = layers.Dense(3)

        def call(self, x):
            self.add_loss(keras.ops.mean((self.dense(x) - x) ** 2))
            return x

    def build():
        model = Autoencoder()
        model.compile(keras.optimizers.SGD(0.5))
        return model

    run = train(build, {"train": {"x": X}, "label": None}, {"steps": 100})
    assert run.wait().metrics["train"]["loss"] < 1e-4


def heads(structure, loss="mse"):
    x = keras.Input((3,))
    outputs = [layers.Dense(1, name=name)(x) for name in ("up", "down", "spare")]
    model = keras.Model(x, structure(*outputs))
    model.compile(keras.optimizers.SGD(0.2), loss)
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "label", "weight", "expected"),
    [
        (lambda: heads(lambda *all_: [*all_[:2]]), ["down", "y"], ["half", "ones"], [1, -1]),
        (lambda: heads(lambda *all_: [*all_], ["mse", "mse", None]), ["y", "down"], None, [1, -1]),
        (lambda: heads(lambda up, _, spare: {"a": up, "b": spare}, {"a": "mse"}), "y", None, [1]),
        (lambda: heads(lambda *all_: [*all_[:2]]), "down", None, [-1, -1]),
    ],
)
def test_labels_and_weights_reach_their_own_outputs(train, model, label, weight, expected):
    half = np.arange(40) % 2
    # Where `half` is 0, the label `down` is wrong, unless no weight is given.
    down = np.where(half | (weight is None), -ROWS["y"], 50)
    rows = ROWS | {"down": down, "half": half, "ones": np.ones(40)}
    data = {"train": rows, "features": "x", "label": label, "weight": weight}
    outputs = train(model, data, {"steps": 120}).wait().load_model()(np.array([[1.0, 0, 0]]))
    found = [float(output[0, 0]) for output in keras.tree.flatten(outputs)]
    assert found[: len(expected)] == pytest.approx(expected, abs=0.01)


class Factors(keras.Model):
    """It has no `get_config`, unpacks a tuple, and has a layer that only training uses."""

    def __init__(self, table):
        super().__init__()
        self.table, self.extra = table, layers.Dense(1)

    def call(self, inputs, training=False):
        user, item = inputs
        if training:
            self.add_loss(0.1 * keras.ops.mean(self.extra(self.table(user)) ** 2))
        return keras.ops.sum(self.table(user) * self.table(item), axis=1)


class Falling(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 2 / (1 + 0.1 * keras.ops.cast(step, "float32"))


@pytest.mark.filterwarnings("ignore")
def test_a_subclass_that_keras_cannot_describe_trains_as_in_fit_and_comes_back(train):
    def build():
        model = Factors(layers.Embedding(9, 4, "glorot_uniform"))
        model.compile(keras.optimizers.SGD(Falling()), "mse")
        return model

    rows = {"user": np.arange(40) % 4, "item": 4 + np.arange(40) % 5, "y": X[:, 0] / 4}
    run = train(build, {"train": rows, "shuffle": False}, {"steps": 8})
    keras.utils.set_random_seed(0)
    oracle = build()
    oracle.fit((rows["user"], rows["item"]), rows["y"], 10, epochs=2, shuffle=False, verbose=0)
    np.testing.assert_allclose(run.wait().load_model().weights[0], oracle.weights[0], atol=1e-5)
    assert "only weights" in events_of(run, "warning")[1]["message"]


class Branching(layers.Layer):
    def call(self, x):
        is_finite = keras.ops.all(keras.ops.isfinite(x))  # the same branch, however rows are split
        x = keras.ops.cond(is_finite, lambda: keras.random.dropout(x, 0.5), lambda: x)
        return keras.random.dropout(x, 0.5)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize(
    ("model", "warned"),
    [
        (lambda: linear(loss="dice"), ["the loss dice"]),
        (lambda: linear(Branching(), metrics=["mae"]), []),
    ],
)
def test_a_loss_that_depends_on_the_split_gets_a_warning(train, model, warned):
    run = train(model, {"train": ROWS | {"y": np.abs(ROWS["y"])}}, {"whole_batch": False})
    assert run.status()["reproducible"] and run.wait().state == "succeeded"
    assert [
        event["message"].partition(" is not a mean")[0] for event in events_of(run, "warning")
    ] == warned


def test_tensorboard_shows_the_curves_of_the_events(train):
    run = train(data={"eval_fraction": 0.25}, train={"log_every": 2})
    for curve, kind, steps in ("train", "step", [2, 4, 6]), ("eval", "eval", [3, 6]):
        points = EventAccumulator(f"{run.output}/tensorboard/{curve}").Reload().Scalars("loss")
        assert [point.step for point in points] == steps
        losses = [event["metrics"]["loss"] for event in events_of(run, kind)]
        assert [point.value for point in points] == pytest.approx(losses)


def test_variables_reach_user_code_and_a_missing_secret_is_named(train, monkeypatch):
    def build():
        import os

        return linear(layers.Dense(int(os.environ["WIDTH"])))

    monkeypatch.setenv("WIDTH", "")
    assert train(build, environment={"variables": {"WIDTH": 3}}).wait().state == "succeeded"
    with pytest.raises(orch.JobError, match="NO_SUCH_KEY is not set"):
        train(environment={"secrets": ["NO_SUCH_KEY"]}).wait()


def test_a_run_folder_of_a_later_format_is_refused(train, tmp_path):
    train()
    about = tmp_path / "run/run.json"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"format": 99}))
    with pytest.raises(orch.JobError, match="newer orch"):
        orch.get_run(tmp_path / "run")


def test_a_run_records_the_kernels_in_use_and_not_a_setting_that_came_too_late(train, monkeypatch):
    in_use = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "0")
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", str(1 - int(in_use)))
    assert f'"TF_ENABLE_ONEDNN_OPTS": "{in_use}"' in json.dumps(train().events())
