"""A lone worker takes several steps in one call, and ends on the bits of single steps."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

from orchestrator.errors import RunFailed
from orchestrator.runs.folder import RunFolder
from tests.support.inline import linear
from workers.comm.tree import tree_sum
from workers.programs import looping, step_loop

RANDOM = np.random.default_rng(0)
NUMBERS = RANDOM.normal(size=(95, 3)).astype("float32")  # the last batch of 10 is short
IDS = RANDOM.integers(9, size=(95, 3))
TRAIN = {"steps": 30, "log_every": 7, "whole_batch": False}  # shards that meet have no loop


def normalized():
    middle = layers.Dense(8, "gelu"), layers.BatchNormalization(), layers.Dropout(0.2)
    return linear(*middle, optimizer="adamw", metrics=["mae"])


def recurrent():
    return linear(layers.Embedding(9, 4), layers.GRU(4), optimizer="rmsprop")


def halving():
    def halve(batch, logs):
        optimizer = callback.model.optimizer
        optimizer.learning_rate = optimizer.learning_rate * (0.5 if logs["loss"] < 3 else 0.9)

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=halve)
    return [callback]


def outcome(run):
    logged = [(e["step"], e["metrics"]) for e in run.events() if e["event"] == "step"]
    return logged, run.folder.checkpoints.at(run.wait().step).digest


@pytest.mark.parametrize(
    ("model", "x", "settings", "longest"),
    [
        (normalized, NUMBERS, {"shards": 2}, 7),
        (normalized, NUMBERS, {"shards": 3, "clip_norm": 0.5}, 7),
        pytest.param(normalized, NUMBERS, {"shards": 2, "xla": True}, 7, marks=pytest.mark.slow),
        pytest.param(recurrent, IDS, {"shards": 4}, 7, marks=pytest.mark.slow),
        (normalized, NUMBERS, {"shards": 1, "schedule": {"warmup": 20}}, 1),
    ],
)
def test_the_state_and_the_metrics_are_those_of_single_steps(
    train, turns, monkeypatch, model, x, settings, longest
):
    data = {"train": {"x": x, "y": x.sum(axis=1).astype("float32")}}
    looped = train(model, data, TRAIN | settings)
    assert max(turns) == longest and sum(turns) > 18

    turns.clear()
    monkeypatch.setattr(looping, "_TRIAL_STEPS", 999)
    assert outcome(train(model, data, TRAIN | settings)) == outcome(looped)
    assert not turns


def test_a_callback_still_acts_after_each_step(train, turns, monkeypatch):
    settings = TRAIN | {"callbacks": halving}
    looped = train(train=settings).wait()
    assert set(turns) == {1}
    monkeypatch.setattr(looping, "_TRIAL_STEPS", 999)
    assert train(train=settings).wait().weights_sha256 == looped.weights_sha256


def test_a_loss_that_overflows_within_a_turn_is_named_by_its_own_step(train, turns):
    y = NUMBERS.sum(axis=1)
    y[73] = 1e30  # in the eighth batch
    with pytest.raises(RunFailed, match="became infinite at step 8"):
        train(data={"train": {"x": NUMBERS, "y": y}, "shuffle": False}, train={"steps": 9}).wait()
    assert turns


def test_a_loop_that_has_other_bits_is_not_used(train, turns, monkeypatch):
    monkeypatch.setattr(step_loop, "_ordered_sum", lambda leaves: leaves[0] + leaves[1] * 1.000001)
    assert train(train=TRAIN).wait().state == "succeeded"
    assert not turns


class Counting(keras.optimizers.SGD):
    """It counts its updates in a variable that no checkpoint has."""

    def build(self, variables):
        super().build(variables)
        Counting.updates = tf.Variable(0)

    def apply(self, *arguments):
        Counting.updates.assign_add(1)
        super().apply(*arguments)


def test_an_update_that_writes_to_other_variables_is_never_repeated(train, turns):
    assert train(lambda: linear(optimizer=Counting()), train=TRAIN).wait().state == "succeeded"
    assert not turns


def test_a_run_of_format_1_keeps_to_single_steps(train, turns, monkeypatch):
    monkeypatch.setattr(RunFolder, "format", 1)
    assert train(train=TRAIN).wait().state == "succeeded"
    assert not turns


@given(st.integers(2, 9), st.integers(0, 1000))
def test_the_graphs_sum_is_numpys_even_through_denormal_numbers(shards, seed):
    random, tiny = np.random.default_rng(seed), np.finfo("float32").tiny
    magnitudes = random.uniform(1, 2, (shards, 200)) * np.where(np.arange(200) % 2, tiny, 1e20)
    leaves = (magnitudes * random.choice([-1, 1], magnitudes.shape)).astype("float32")
    expected = tree_sum(range(shards), iter(leaves))
    expected[np.abs(expected) < tiny] = 0  # as the update reads it
    total = step_loop._ordered_sum(list(map(tf.constant, leaves))).numpy()
    np.testing.assert_array_equal(total, expected)
