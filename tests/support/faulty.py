"""A model whose workers can be made slow or corrupt, through files named for their pids."""

import os
import threading
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

_ONE_CORE = threading.Lock()  # so a worker's shards take their turns


@keras.saving.register_keras_serializable()
class Hardware(keras.Layer):
    """An identity, whose gradient takes `seconds`, or three times that on a slow worker."""

    def __init__(self, folder, seconds, **settings):
        super().__init__(**settings)
        self.folder = folder
        self.seconds = seconds

    def get_config(self):
        return super().get_config() | {"folder": self.folder, "seconds": self.seconds}

    def call(self, x):
        def backward(gradient):
            done = tf.numpy_function(self._pass_back, [gradient], gradient.dtype, stateful=False)
            return tf.ensure_shape(done, gradient.shape)

        return tf.custom_gradient(lambda x: (tf.identity(x), backward))(x)

    def _is(self, state):
        return Path(self.folder, f"{state}-{os.getpid()}").exists()

    def _pass_back(self, gradient):
        with _ONE_CORE:
            time.sleep(self.seconds * (3 if self._is("slow") else 1))
        gradient = gradient.copy()
        if self._is("corrupt") and gradient.size:
            gradient.view(np.uint32).flat[np.abs(gradient).argmax()] ^= 1 << 12
        return gradient * np.float32(np.nan if self._is("wrecked") else 1)


def rows():
    random = np.random.default_rng(0)
    x = random.normal(size=(2048, 8))
    return {"x": x, "id": random.integers(50, size=len(x)), "y": np.sin(x[:, 0])}


def build(hparams):
    x, ids = keras.Input((8,), name="x"), keras.Input((), dtype="int32", name="id")
    hidden = layers.Dense(16)(layers.Concatenate()([x, layers.Embedding(50, 4)(ids)]))
    if hparams.get("norm"):
        hidden = layers.BatchNormalization(synchronized=True)(hidden)
    hidden = Hardware(hparams["folder"], hparams.get("seconds", 0.0))(hidden)
    model = keras.Model({"x": x, "id": ids}, layers.Dense(1)(layers.Dropout(0.1)(hidden)))
    model.compile("adam", "mse")
    return model


def settings(folder, train, hparams=(), **sections):
    return {
        "model": f"{__file__}:build",
        "hparams": {"folder": str(folder), **dict(hparams)},
        "data": {"train": f"{__file__}:rows", "label": "y"},
        "train": {"batch_size": 64} | train,
        **sections,
    }


def make(folder, state, pid):
    """Returns the file. Deleting it mends the worker."""
    (file := Path(folder, f"{state}-{pid}")).touch()
    return file
