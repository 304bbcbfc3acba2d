"""Models that one row of their data turns to NaN, each in its own way."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

ROW = 418  # counted from 1, as messages do


def rows():
    random = np.random.default_rng(0)
    x = random.uniform(1, 2, size=(600, 3))
    x[ROW - 1] = 0
    return {"x": x, "id": random.integers(9, size=len(x)), "y": x.sum(axis=1)}


class OwnStep(keras.Model):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x, training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class RootOfWeight(keras.Layer):
    def build(self, shape):
        self.scale = self.add_weight((), "ones", name="scale")

    def call(self, x):
        return ops.sqrt(x * self.scale)


def relative_error(y, guess):
    return ops.abs(y - guess) / y


def build(hparams):
    way = hparams["way"]
    x, ids = keras.Input((3,), name="x"), keras.Input((), dtype="int32", name="id")
    if way == "gradient":  # the root of 0 is finite, and its slope is not
        hidden = layers.Dense(3, use_bias=False, kernel_initializer="ones")(x)
        hidden = layers.Lambda(ops.sqrt, name="culprit")(hidden)
    elif way == "weight":
        hidden = RootOfWeight(name="culprit")(x)
    elif way == "loss":
        hidden = x
    else:
        hidden = layers.Lambda(ops.log, name="culprit")(x)
    if way == "log_before_norm":
        hidden = layers.BatchNormalization(synchronized=True)(hidden)
    hidden = layers.Concatenate()([hidden, layers.Embedding(9, 2)(ids)])
    kind = OwnStep if way == "own_step" else keras.Model
    model = kind({"x": x, "id": ids}, layers.Dense(1, name="last")(hidden))
    model.compile(keras.optimizers.Adam(1e-4), relative_error if way == "loss" else "mse")
    return model


def settings(way, shards=2, data=(), train=(), **sections):
    return {
        "model": f"{__file__}:build",
        "hparams": {"way": way},
        "data": {"train": f"{__file__}:rows", "label": "y", **dict(data)},
        "train": {"epochs": 2, "batch_size": 40, "shards": shards, **dict(train)},
        **sections,
    }
