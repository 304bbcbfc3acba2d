"""What `fit` does and orch doesn't gets a warning, and the warning's fix gives `fit`'s result."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from uuid import uuid4

import keras
import numpy as np
import pytest
from keras import callbacks, layers

import orchestrator as orch
from tests.support import learners
from tests.support.batches import task_of
from tests.support.commands import events_of
from tests.support.inline import ROWS, Positions, X, assert_close, fitted, linear, weights_of
from tests.support.pool import setup_of
from workers.checks import probes
from workers.worker import Worker


def warnings_of(run):
    return [event["message"] for event in events_of(run, "warning")]


class Task(keras.Sequential):
    """Like a task of KerasHub, it preprocesses in `fit`, and not when it is called."""

    preprocessor = None

    def preprocess_samples(self, x, y, sample_weight=None):
        return self.preprocessor(x), y

    def fit(self, x, y, **settings):
        return super().fit(*self.preprocess_samples(x, y), **settings)


def task(preprocessor):
    model = Task([keras.Input((3,)), layers.Dense(1)])
    model.preprocessor = preprocessor
    model.compile("sgd", "mse")
    return model


def halved(x):
    return x / 2


def test_a_tasks_preprocessor_runs_after_the_transform_as_in_fit(train):
    def transform(batch, rng, training):
        return batch | {"x": batch["x"] + 1}

    run = train(lambda: task(halved), {"transform": transform, "shuffle": False}, {"epochs": 1})
    assert warnings_of(run) == []
    assert_close(weights_of(run), fitted(lambda: task(halved), X + 1, ROWS["y"]).get_weights())


def test_a_position_embedding_learns_as_in_fit_and_a_repeated_id_gets_a_warning(train):
    def build():
        return linear(Positions([0, 1, 2]), optimizer=keras.optimizers.Adam(0.1))

    run = train(build, {"shuffle": False}, {"epochs": 1})
    assert warnings_of(run) == []
    assert_close(weights_of(run), fitted(build, X, ROWS["y"]).get_weights())

    (warning,) = warnings_of(train(lambda: linear(Positions([0, 1, 0]), optimizer="adam")))
    assert "a lookup with repeated ids" in warning


class OwnFit(keras.Sequential):
    def fit(self, x, y, **settings):
        return super().fit(halved(x), y, **settings)


def test_a_models_own_fit_gets_a_warning(train):
    def build():
        (model := OwnFit([keras.Input((3,)), layers.Dense(1)])).compile("sgd", "mse")
        return model

    (warning,) = warnings_of(train(build))
    assert warning.startswith("OwnFit has its own `fit`")


class WithoutFlag(keras.Model):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.resize = layers.Resizing(2, 2)
        self.flip = layers.RandomFlip(name="flip")
        self.inner = keras.Sequential([layers.RandomRotation(0.1, name="turn"), layers.Flatten()])
        self.dense = layers.Dense(1)

    def call(self, x):
        return self.dense(self.inner(self.flip(self.resize(x))))


class WithFlag(WithoutFlag):
    def call(self, x, training=None):
        return super().call(x)


class TurnedOff(WithoutFlag):
    def call(self, x):
        return self.dense(self.inner(self.flip(self.resize(x), training=False), training=False))


class OwnSteps(WithoutFlag):
    def test_step(self, data):
        x, y = data
        return {"loss": self.compute_loss(x, y, self(x, training=False))}

    def predict_step(self, data):
        return self(data[0], training=False)


@pytest.mark.parametrize("kind", [WithoutFlag, WithFlag, TurnedOff, OwnSteps])
def test_augmentation_that_stays_on_at_inference_gets_a_warning(kind):
    def build():
        (model := kind()).compile("sgd", "mse")
        return model

    images = X[:32].reshape(8, 2, 2, 3)
    task = task_of(build, {"x": images, "y": X[:8, 0]}, label="y")
    warnings = probes.augmented_at_inference(task._built.bound)
    if kind is WithoutFlag:
        (warning,) = warnings
        assert "as they do in Keras: flip, turn." in warning
        assert warning in task.info().warnings
    else:
        assert warnings == []
    predicted, exported = task._model.predict_step((images,)), task._model(images, training=False)
    assert np.array_equal(predicted, exported) == (not warnings)


def hook_warnings(make, has_peers=True):
    """Those of one worker, after an epoch."""
    job = orch.Job(
        model=learners.line,
        data={"train": learners.rows, "label": "y"},
        train={"epochs": 1, "batch_size": 10, "shards": 1, "callbacks": make},
    )
    with closing(Worker()) as worker:
        worker._group.load = lambda note: None  # it trains alone, and needs no Horovod
        worker.prepare(replace(setup_of(job), has_peers=has_peers))
        return list(worker.run(4, 1).warnings.values())


def test_hooks_that_reach_outside_on_every_worker_get_a_warning(tmp_path):
    def write(*_, **__):
        (tmp_path / "log").write_text("begun")

    def connect(*_, **__):
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).close()

    def read(*_, **__):
        (tmp_path / "log").read_text()

    def together():
        return [
            callbacks.LambdaCallback(on_train_begin=write, on_train_batch_end=read),
            callbacks.LambdaCallback(on_train_batch_end=connect),
        ]

    def apart():
        return [
            callbacks.LambdaCallback(on_train_begin=write, on_epoch_begin=connect),
            callbacks.LambdaCallback(on_train_batch_end=read),
            callbacks.CSVLogger(tmp_path / "log.csv"),
            learners.Cycle(),
        ]

    (warning,) = hook_warnings(together)  # the first callback runs on the leader alone
    assert warning.startswith("LambdaCallback.on_train_batch_end connects to ('127.0.0.1'")
    assert hook_warnings(apart) == hook_warnings(together, has_peers=False) == []

    (warning,) = hook_warnings(lambda: write() or [])
    assert warning.startswith("the function in train.callbacks writes to")


def test_a_callback_from_mlflow_logs_to_one_run_across_a_pause_and_ends_it(train, monkeypatch):
    mlflow = SimpleNamespace(active=None, logged=[])

    def start_run(run_id):
        mlflow.active = SimpleNamespace(info=SimpleNamespace(run_id=run_id or uuid4().hex))
        return mlflow.active

    mlflow.start_run = start_run
    mlflow.active_run = lambda: mlflow.active
    mlflow.end_run = lambda: setattr(mlflow, "active", None)
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)

    class MlflowCallback(callbacks.Callback):
        __module__ = "mlflow.keras"

        def on_train_batch_end(self, batch, logs=None):
            mlflow = sys.modules["mlflow"]
            mlflow.logged.append(mlflow.active.info.run_id)

    def make():
        sys.modules["mlflow"].active = None  # as in a new process
        return [MlflowCallback()]

    run = train(train={"callbacks": make}, pauses=[3])
    assert (len(mlflow.logged), len(set(mlflow.logged)), mlflow.active) == (6, 1, None)
    assert warnings_of(run) == []


def test_a_backend_that_the_code_or_the_job_asks_for_gets_a_warning(train, monkeypatch):
    def build():
        os.environ.setdefault("KERAS_BACKEND", "jax")
        return linear()

    monkeypatch.setenv("KERAS_BACKEND", "")  # so that it is put back
    monkeypatch.delenv("KERAS_BACKEND")
    (warning,) = warnings_of(train(build))
    assert warning.startswith("KERAS_BACKEND is 'jax' in the environment or the job's code")
    (warning,) = warnings_of(train(environment={"variables": {"KERAS_BACKEND": "torch"}}))
    assert warning.startswith("KERAS_BACKEND is 'torch' in environment.variables")
    assert warnings_of(train(environment={"variables": {"KERAS_BACKEND": "tensorflow"}})) == []


SCRIPT = """
import keras

def rows():
    return {"x": [1.0, 2.0], "y": [2.0, 4.0]}

def build():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model
"""


@pytest.mark.slow
@pytest.mark.parametrize("place", ["the environment", "keras.json"])
def test_a_process_that_starts_with_another_backend_trains_and_warns(tmp_path, place):
    environment = {k: v for k, v in os.environ.items() if k != "KERAS_BACKEND"}
    if place == "keras.json":
        (tmp_path / "keras.json").write_text(json.dumps({"backend": "jax"}))
        environment["KERAS_HOME"] = str(tmp_path)
    else:
        environment["KERAS_BACKEND"] = "jax"
    (tmp_path / "m.py").write_text(SCRIPT)
    job = {"model": "m.py:build", "data": {"train": "m.py:rows", "label": "y"}}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"train": {"epochs": 1}}))
    orch_command = os.path.join(os.path.dirname(sys.executable), "orch")
    done = subprocess.run(
        [orch_command, "submit", "--dry-run", "job.yaml"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    (warning,) = (line for line in (done.stdout + done.stderr).splitlines() if "'jax'" in line)
    assert place in warning and "orch trains on TensorFlow" in warning
