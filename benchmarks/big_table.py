"""The model and the rows of `parameter_servers.py`: ten ids a row, in one large table."""

import keras
import numpy as np

ROWS = 51_200


def build(hparams):
    ids = keras.Input((10,), dtype="int64")
    x = keras.layers.Flatten()(keras.layers.Embedding(hparams["table"], 32)(ids))
    for _ in range(2):
        x = keras.layers.Dense(64, "relu")(x)
    model = keras.Model(ids, keras.layers.Dense(1)(x))
    model.compile("adam", "mse")
    return model


def rows(hparams):
    ids = np.random.default_rng(0).integers(hparams["table"], size=(ROWS, 10))
    return {"ids": ids, "y": np.sin(ids[:, 0])}
