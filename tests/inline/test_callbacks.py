"""Keras's callbacks, and those that are built in, against `model.fit`."""

import csv
from collections import Counter

import keras
import pytest
import tensorflow as tf
from keras import callbacks

import orchestrator as orch
from tests.support import learners
from tests.support.commands import events_of
from tests.support.inline import ROWS, X, assert_close, fitted, weights_of

HALVED = ROWS | {"y": ROWS["y"] / 2}  # the score on these is best halfway, and then gets worse
DATA = {"shuffle": False, "eval": HALVED}


def slow():
    (model := learners.line()).optimizer.learning_rate = 0.01
    return model


def oracle(given, epochs):
    return fitted(
        slow, X, ROWS["y"], epochs=epochs, validation_data=(X, HALVED["y"]), callbacks=given
    )


def stock():
    return [
        callbacks.ReduceLROnPlateau(factor=0.5, patience=2, cooldown=2, min_lr=0.003),
        callbacks.EarlyStopping(patience=9, min_delta=0.01, restore_best_weights=True),
    ]


@pytest.mark.parametrize("make", [stock, learners.callbacks])
@pytest.mark.slow
def test_callbacks_act_as_in_fit_and_keep_their_state_through_pauses(train, make):
    settings = {"epochs": 30, "callbacks": make}
    whole, paused = (train(slow, DATA, settings, pauses=pauses) for pauses in ([], [6, 40]))
    model = oracle(make(), 30)
    assert_close(weights_of(whole), model.get_weights())
    assert whole.wait().step == 4 * len(model.history.epoch)
    assert whole.wait().weights_sha256 == paused.wait().weights_sha256
    assert paused.status()["reproducible"]
    scored = model.evaluate(X, HALVED["y"], verbose=0)  # after on_train_end has moved the weights
    assert paused.wait().metrics["eval"]["loss"] == pytest.approx(scored, 1e-4)


def test_the_built_in_ones_act_as_kerass(train, tmp_path):
    settings = {
        "epochs": 30,
        "log_every": 4,
        "reduce_lr_on_plateau": {"factor": 0.5, "patience": 2, "cooldown": 2, "min_lr": 0.003},
        "early_stopping": {"patience": 9, "min_delta": 0.01, "restore_best": True},
    }
    run = train(slow, DATA, settings, pauses=[42], checkpoint={"keep": 1})
    model = oracle(stock(), 30)
    rates = [event["metrics"]["learning_rate"] for event in events_of(run, "step")]
    assert rates == pytest.approx(model.history.history["learning_rate"]) and rates[-1] == 0.003
    assert_close(weights_of(run), model.get_weights())
    assert run.wait().metrics["eval"]["loss"] == pytest.approx(
        model.evaluate(X, HALVED["y"], verbose=0), 1e-4
    )
    (exported,) = events_of(run, "export")
    assert run.folder.checkpoints.choose(None, []).step == exported["step"] < run.wait().step


def test_each_hook_runs_once_and_files_are_written_whole(train, tmp_path):
    def make():
        def noting(hook):
            def note(*_, **__):
                with open(tmp_path / "hooks", "a") as file:
                    file.write(f"{hook}\n")

            return note

        hooks = ["on_epoch_begin", "on_epoch_end", "on_train_batch_end", "on_train_end"]
        return [
            callbacks.LambdaCallback(**{hook: noting(hook) for hook in hooks}),
            callbacks.CSVLogger(tmp_path / "log.csv"),
            callbacks.ModelCheckpoint(str(tmp_path / "{epoch}.keras")),
            callbacks.TerminateOnNaN(),
        ]

    train(slow, DATA, {"epochs": 3, "callbacks": make}, pauses=[2, 4, 9]).wait()
    assert Counter((tmp_path / "hooks").read_text().split()) == {
        "on_epoch_begin": 3, "on_epoch_end": 3, "on_train_batch_end": 12, "on_train_end": 1
    }  # fmt: skip
    history = oracle([], 3).history.history
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    for name in "loss", "val_loss":
        assert [float(row[name]) for row in rows] == pytest.approx(history[name], 1e-4)
    assert keras.saving.load_model(tmp_path / "3.keras").optimizer.iterations == 12


def annealed():
    model, weight = learners.line(), tf.Variable(1.0, trainable=False)
    model.compile("sgd", lambda y, predicted: weight * (y - predicted[:, 0]) ** 2)
    model.loss_weight = weight  # Keras doesn't track it
    return model


class Annealing(callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.seeds, self.mean = keras.random.SeedGenerator(0), learners.line()

    def on_epoch_end(self, epoch, logs=None):
        self.model.loss_weight.assign(keras.random.uniform((), seed=self.seeds))
        pairs = zip(self.mean.get_weights(), self.model.get_weights(), strict=True)
        self.mean.set_weights([(epoch * old + new) / (epoch + 1) for old, new in pairs])

    def on_train_end(self, logs=None):
        assert len(self.model.history.history["loss"]) == 3
        self.model.set_weights(self.mean.get_weights())


@pytest.mark.filterwarnings("ignore")
def test_a_callbacks_layers_and_seeds_and_the_variables_that_it_sets_are_saved(train):
    settings = {"epochs": 3, "callbacks": lambda: [Annealing()]}
    whole, paused = (train(annealed, {}, settings, pauses=p).status() for p in ([], [6]))
    assert paused["reproducible"] and paused["weights_sha256"] == whole["weights_sha256"]


class Stopper(callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = batch == 2


class Opaque(callbacks.Callback):
    def __init__(self):
        self.state = bytearray()

    def on_epoch_end(self, epoch, logs=None):
        self.state.append(1)


def test_a_callback_may_stop_in_mid_epoch_and_state_that_cannot_be_saved_is_named(train):
    status = train(slow, DATA, {"callbacks": lambda: [Stopper(), Opaque()]}).status()
    assert (status["state"], status["step"], status["reproducible"]) == ("succeeded", 3, False)
    assert "attribute 'state' changes" in status["reproducible_reason"]


class Freezer(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.trainable = False


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: None, {}, "must return a list of Keras callbacks"),
        (lambda: [callbacks.BackupAndRestore("b")], {}, "leave BackupAndRestore out"),
        (lambda: [callbacks.ModelCheckpoint("m.keras", save_freq=2)], {}, "on every worker"),
        (lambda: [Freezer()], {}, "changed what is trainable"),
        (lambda: [learners.Cycle()], {"schedule": "cosine"}, "and so does the job"),
    ],
)
def test_a_callback_that_cannot_work_is_refused(train, make, settings, message):
    with pytest.raises(orch.JobError, match=message):
        train(slow, DATA, {"callbacks": make} | settings).wait()
