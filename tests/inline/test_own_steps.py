"""Models with their own train_step, users' objectives and optimizers, and recomputing."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import orchestrator as orch
from tests.support import learners
from tests.support.commands import events_of
from tests.support.inline import ROWS, X, assert_close, fitted, linear, weights_of

UNLABELLED = {"train": {"x": X}, "label": None, "shuffle": False}


@pytest.mark.filterwarnings("ignore")
def test_a_gan_with_two_optimizers_trains_as_in_fit(train):
    run = train(learners.gan, UNLABELLED, {"epochs": 2, "shards": 3, "log_every": 4})
    oracle = fitted(learners.gan, X, epochs=2)
    assert_close(weights_of(run), oracle.get_weights(), 1e-4)
    logged = [event["metrics"]["critic_loss"] for event in events_of(run, "step")]
    assert logged == pytest.approx(oracle.history.history["critic_loss"], 1e-4)


@pytest.mark.slow
def test_a_gan_that_draws_from_tf_random_keeps_the_promise(train):
    whole, paused = (
        train(learners.gan, UNLABELLED, hparams={"noise": "tf"}, pauses=p).status()
        for p in ([], [3])
    )
    assert whole["reproducible"] and whole["weights_sha256"] == paused["weights_sha256"] is not None


class Wrapping(keras.Sequential):
    def train_step(self, data):
        return super().train_step((2 * data[0], data[1]))

    def test_step(self, data):
        return super().test_step((2 * data[0], data[1]))


def wrapping():
    model = Wrapping([keras.Input((3,)), layers.Dense(4), layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"])
    return model


def test_steps_that_call_kerass_own_train_and_score_as_in_fit(train):
    run = train(wrapping, {"eval": ROWS, "shuffle": False}, {"epochs": 2, "shards": 3})
    oracle = fitted(wrapping, X, ROWS["y"], epochs=2)
    assert_close(weights_of(run), oracle.get_weights())
    assert run.wait().metrics["eval"] == pytest.approx(
        oracle.evaluate(X, ROWS["y"], verbose=0, return_dict=True), 1e-5
    )


class Clipping(keras.Sequential):
    """It sets weights between two updates, and reads them in a function of its own."""

    @tf.function
    def gradients(self, x, y):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=y, y_pred=self(x))
        gradients = tape.gradient(loss, self.trainable_weights)
        if loss > 1e9:  # on a tensor, so it needs AutoGraph
            gradients = [0 * each for each in gradients]
        return gradients

    def train_step(self, data):
        for _ in range(2):
            self.optimizer.apply(self.gradients(*data), self.trainable_weights)
            for weight in self.trainable_weights:
                weight.assign(ops.clip(weight, -0.4, 0.4))
        self.metrics[1].update_state(data[1], self(data[0]))
        return {metric.name: metric.result() for metric in self.metrics}


@pytest.mark.slow
def test_a_step_may_assign_weights_and_call_its_own_tf_functions(train):
    def build(run_eagerly=False):
        model = Clipping([keras.Input((3,)), layers.Dense(1)])
        model.compile("sgd", "mse", metrics=["mae"], run_eagerly=bool(run_eagerly))
        return model

    run = train(build, {"shuffle": False}, {"epochs": 1})
    oracle = fitted(lambda: build(run_eagerly=True), X, ROWS["y"])
    assert_close(weights_of(run), oracle.get_weights())
    assert run.wait().metrics["train"] == pytest.approx(
        {name: values[0] for name, values in oracle.history.history.items()}, 1e-4
    )


class Branching(keras.Sequential):
    def train_step(self, data):
        step = super().train_step
        return tf.cond(tf.reduce_sum(data[1]) > 0, lambda: step(data), lambda: step(data))


def branching():
    (model := Branching([keras.Input((3,)), layers.Dense(1)])).compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("build", "data", "settings", "message"),
    [
        (branching, {}, {}, "calls an optimizer inside tf.cond"),
        (
            learners.gan,
            UNLABELLED,
            {"clip_norm": 1},
            "train.clip_norm: .* its own train_step calls others",
        ),
        (learners.gan, UNLABELLED | {"eval_fraction": 0.5}, {}, "needs its own test_step"),
        (learners.line, {}, {"objective": lambda model: 1}, "has no method compute"),
    ],
)
def test_what_cannot_be_kept_in_sync_is_refused(train, build, data, settings, message):
    with pytest.raises(orch.JobError, match=message):
        train(build, data, settings).wait()


def test_an_objective_needs_no_gradients_and_its_state_is_saved(train):
    settings = {"objective": learners.Median, "batch_size": 40, "steps": 24, "log_every": 2}
    whole, paused = (train(learners.line, {"eval": ROWS}, settings, pauses=p) for p in ([], [3, 9]))
    low, high = np.sort(ROWS["y"])[19:21]
    assert low <= (median := weights_of(whole)[1][0]) <= high
    assert whole.wait().metrics == paused.wait().metrics
    assert whole.wait().weights_sha256 == paused.wait().weights_sha256
    assert whole.wait().metrics["eval"]["loss"] == pytest.approx(np.abs(ROWS["y"] - median).mean())
    assert events_of(whole, "step")[0]["metrics"] == {"stride": 0.75}


class SignDescent(keras.optimizers.Optimizer):
    def build(self, variables):
        super().build(variables)
        self.means = [self.add_variable_from_reference(each, "mean") for each in variables]

    def update_step(self, gradient, variable, learning_rate):
        mean = self.means[self._get_variable_index(variable)]
        self.assign(mean, 0.5 * mean + gradient)
        self.assign_sub(variable, learning_rate * ops.sign(mean))


def test_a_custom_optimizer_trains_as_in_fit_through_a_pause(train):
    def build():
        return linear(optimizer=SignDescent(0.1))

    run = train(build, {"shuffle": False}, {"epochs": 3}, pauses=[5])
    assert_close(weights_of(run), fitted(build, X, ROWS["y"], epochs=3).get_weights())


@pytest.mark.slow
def test_recomputing_runs_layers_twice_and_learns_the_same(train, monkeypatch):
    from workers.programs import compiled

    def build():
        blocks = (
            [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.2)]
            for _ in range(5)
        )
        return linear(*(layer for block in blocks for layer in block))

    def watched(loss, count):
        recompute(loss, count)
        again.extend(op.type for op in loss.graph.get_operations() if op.name.startswith("again/"))

    again, recompute = [], compiled.recompute
    monkeypatch.setattr(compiled, "recompute", watched)
    runs = [train(build, train={"recompute": on, "xla": False}) for on in (False, True)]
    assert_close(*map(weights_of, runs))
    assert "Tanh" in again


def test_precision_is_set_before_the_model_is_built(train):
    model = train(train={"precision": "mixed_float16"}).wait().load_model()
    assert model.layers[0].compute_dtype == "float16"
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
