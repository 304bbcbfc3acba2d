"""What the jobs of `fleet_chaos.py` are made of. They dawdle on a node that has the file PACE."""

import os
import time

import numpy as np

PACE = "/tmp/orch-chaos-pace"


def dawdle(seconds):
    if os.path.exists(PACE):
        is_slow = os.path.exists(f"{PACE}-slow-{os.getpid()}")
        time.sleep(seconds * (3 if is_slow else 1))


def rows():
    random = np.random.default_rng(0)
    x = random.normal(size=(6400, 8))
    return {"x": x, "id": random.integers(500, size=len(x)), "y": np.sin(x[:, 0])}


def build():
    import keras
    from keras import layers

    x, ids = keras.Input((8,), name="x"), keras.Input((), dtype="int32", name="id")
    hidden = layers.Dense(32)(layers.Concatenate()([x, layers.Embedding(500, 4)(ids)]))
    hidden = layers.Dropout(0.2)(layers.ReLU()(layers.BatchNormalization()(hidden)))
    model = keras.Model({"x": x, "id": ids}, layers.Dense(1)(hidden))
    model.compile("adam", "mse")
    return model


def augment(batch, rng, training):
    dawdle(0.04 * training)
    return batch | {"x": batch["x"] + training * rng.normal(0, 0.1, batch["x"].shape)}


def paced(env):
    import gymnasium as gym

    def observe(observation):
        dawdle(0.01)
        return observation

    return gym.wrappers.TransformObservation(env, observe, env.observation_space)
