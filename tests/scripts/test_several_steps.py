"""A script's lone worker takes several steps in one call, and ends on the bits of single steps."""

import keras
import numpy as np
import pytest

from tests.support.scripts import classifier, rows
from workers.programs import looping

X, Y = rows(405)  # the last batch is short


def script(act=lambda model, batch: None):
    middle = keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)
    model = classifier(*middle, optimizer="adamw")
    logged = []

    def after(batch, logs):
        logged.append(dict(logs))
        act(model, batch)

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=after)
    model.fit(X, Y, 8, epochs=3, verbose=0, callbacks=[callback])
    return logged, [
        np.asarray(each).tobytes() for each in model.weights + model.optimizer.variables
    ]


def halve_now_and_then(model, batch):
    if batch == 30:
        model.optimizer.learning_rate = model.optimizer.learning_rate * 0.5


@pytest.mark.slow
@pytest.mark.parametrize("is_disturbed", [False, True])
def test_the_weights_and_each_batchs_logs_are_those_of_single_steps(
    execute, cluster, turns, monkeypatch, is_disturbed
):
    def act(model, batch):
        halve_now_and_then(model, batch)
        if is_disturbed and batch == 40:
            cluster.kill_worker()

    looped = execute(lambda: script(act), cluster__max_tries=9, train__whole_batch=False)
    assert sum(turns) > 100 and max(turns) > 1

    turns.clear()
    monkeypatch.setattr(looping, "_TRIAL_STEPS", 10**6)
    assert execute(lambda: script(halve_now_and_then), train__whole_batch=False) == looped
    assert not turns
