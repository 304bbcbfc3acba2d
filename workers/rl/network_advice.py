"""Warnings about layers in a user's network that won't behave as the user may expect."""

from __future__ import annotations

import keras
import numpy as np
from keras import layers

from workers.backend import keras_private
from workers.rl.spaces import Part

FEWEST_ROWS = 16  # batch norm's statistics over fewer are too noisy
_NEED_TRAINING_MODE = (
    layers.BatchNormalization,
    layers.Dropout,
    layers.GaussianNoise,
    layers.GaussianDropout,
)


def misfits(model: keras.Model, parts: list[Part], training_rows: int = 0) -> list[str]:
    """`training_rows` are those of a shard, if the model learns in training mode."""
    inner = [layer for layer in keras_private.all_layers(model) if layer not in model.layers]
    kinds = {"whole" if part.whole else part.kind for part in parts}
    checks = {
        "always runs as in inference, for acting and learning must agree. Drop it, or use "
        "LayerNormalization.": lambda x: (
            isinstance(x, _NEED_TRAINING_MODE) and x.trainable and not training_rows
        ),
        f"takes its statistics from one shard, which has only {training_rows} rows. Raise "
        "train.batch_size, or lower train.shards.": lambda x: (
            isinstance(x, layers.BatchNormalization)
            and x.trainable
            and 0 < training_rows < FEWEST_ROWS
        ),
        "has a regularizer, which is not applied.": lambda x: any(
            variable.regularizer for variable in keras_private.own_trainable_variables(x)
        ),
        "scales what is already from 0 to 1.": lambda x: (
            isinstance(x, layers.Rescaling) and "image" in kinds and np.max(x.scale) < 0.01
        ),
        "is given classes one-hot. Use a Dense layer in its place.": lambda x: (
            isinstance(x, layers.Embedding) and "classes" in kinds and "whole" not in kinds
        ),
    }
    found = {text: next(filter(check, inner), None) for text, check in checks.items()}
    return [f"{layer.name!r} in rl.network {text}" for text, layer in found.items() if layer]
