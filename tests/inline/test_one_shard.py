"""Coupled rows that can't be given the whole batch, or a large gradient, mean fewer shards."""

from unittest import mock

import keras
import numpy as np
import pytest

import orchestrator as orch
from orchestrator import machine
from tests.support.commands import Shell, events_of
from tests.support.inline import assert_close, fitted, linear, weights_of

X = np.random.default_rng(0).uniform(size=(256, 3)).astype("float32")
ROWS = {"x": X, "y": X[:, :1] ** 4}
MODEL = """
import keras

def build():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "dice", run_eagerly=True)
    return model
"""
JOB = """
model: model.py:build
data: {train: rows.npz, label: y, shuffle: false}
train: {batch_size: 128, epochs: 2, shards: 2}
cluster: {workers: 2}
"""


def dice():
    return linear(loss="dice")


def fits_weights():
    return fitted(dice, ROWS["x"], ROWS["y"], batch_size=128, epochs=2).get_weights()


def trained(train, model, shards, whole_batch=False):
    with mock.patch.object(machine, "cores", return_value=4):
        settings = {"batch_size": 128, "epochs": 2, "shards": shards, "whole_batch": whole_batch}
        run = train(model, {"train": ROWS, "shuffle": False}, settings)
    return run, [event["message"] for event in events_of(run, "warning")]


def test_with_the_shards_left_out_it_gets_one_on_any_machine(train):
    run, (warning,) = trained(train, dice, shards=None)
    assert "the loss dice" in warning and "has one shard" in warning
    assert run.folder.spec().train.shards == 1
    assert_close(weights_of(run), fits_weights(), 1e-6)


def test_with_the_shards_set_it_keeps_them_and_is_told_how_it_differs(train):
    run, (warning,) = trained(train, dice, shards=4)
    assert "set train.shards and cluster.workers to 1" in warning
    assert run.folder.spec().train.shards == 4
    with pytest.raises(AssertionError):
        assert_close(weights_of(run), fits_weights(), 1e-6)


def test_a_step_that_cannot_be_split_gets_one_shard_even_if_the_job_sets_more(train):
    run, (warning,) = trained(train, lambda: linear(loss="dice", run_eagerly=True), 4, "auto")
    assert "the loss dice" in warning and "run_eagerly" in warning and "has one shard" in warning
    assert run.folder.spec().train.shards == 1
    assert_close(weights_of(run), fits_weights(), 1e-6)


def test_a_mean_over_rows_keeps_the_shards_that_suit_the_machine(train):
    run, warnings = trained(train, linear, shards=None)
    assert (run.folder.spec().train.shards, warnings) == (4, [])


def wide():
    return linear(keras.layers.Dense(1200), keras.layers.Dense(1200))


def looked_up():
    return linear(keras.layers.Embedding(400_000, 4), keras.layers.Flatten())


@pytest.mark.parametrize(
    "model, settings, wanted",
    [
        (wide, {}, (1, 4)),
        (wide, {"batch_size": 256}, (4, 1)),  # a shard has twice the rows
        (wide, {"shards": 4}, (4, 1)),
        (wide, {"threads": 1}, (4, 1)),
        (looked_up, {}, (4, 1)),  # a table's gradient has only the rows that were looked up
    ],
)
def test_a_large_gradient_on_few_rows_gets_one_shard_with_all_cores(train, model, settings, wanted):
    with mock.patch.object(machine, "cores", return_value=4):
        settings = {"batch_size": 128, "steps": 1, "shards": None} | settings
        run = train(model, {"train": ROWS}, settings)
    chosen = run.folder.spec().train
    assert (chosen.shards, chosen.threads) == wanted
    notes = [event["message"] for event in events_of(run, "note")]
    assert any("one shard for each worker" in note for note in notes) == (chosen.shards == 1)
    assert run.status()["state"] == "succeeded" and not events_of(run, "warning")


@pytest.mark.slow
def test_two_real_workers_become_one_and_the_same_command_finds_its_run(tmp_path, horovod):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "job.yaml").write_text(JOB)
    np.savez(tmp_path / "rows.npz", **ROWS)
    with Shell(tmp_path) as shell:
        assert "has one shard" in shell.orch("submit", "job.yaml", "-o", "run").stderr
        status = shell.json("submit", "job.yaml", "-o", "run")
    assert (status["state"], status["recoveries"]) == ("succeeded", 0)
    run = orch.get_run(tmp_path / "run")
    assert [event["workers"] for event in events_of(run, "regroup")] == [1]
    assert_close(weights_of(run), fits_weights(), 1e-6)
