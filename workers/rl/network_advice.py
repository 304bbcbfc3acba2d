"""Warnings about layers in a user's network that won't behave as the user may expect."""

from __future__ import annotations

from collections.abc import Iterator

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
    found: dict[str, str] = {}  # by problem: the first layer that has it
    for layer in inner:
        for problem in _problems(layer, kinds, training_rows):
            found.setdefault(problem, layer.name)
    return [f"{name!r} in rl.network {problem}" for problem, name in found.items()]


def _problems(layer: keras.Layer, input_kinds: set[str], training_rows: int) -> Iterator[str]:
    if isinstance(layer, _NEED_TRAINING_MODE) and layer.trainable and not training_rows:
        yield (
            "always runs as in inference, for acting and learning must agree. Drop it, or use "
            "LayerNormalization."
        )
    has_few_rows = 0 < training_rows < FEWEST_ROWS
    if isinstance(layer, layers.BatchNormalization) and layer.trainable and has_few_rows:
        yield (
            f"takes its statistics from one shard, which has only {training_rows} rows. Raise "
            "train.batch_size, or lower train.shards."
        )
    if any(variable.regularizer for variable in keras_private.own_trainable_variables(layer)):
        yield "has a regularizer, which is not applied."
    is_rescaled_image = isinstance(layer, layers.Rescaling) and "image" in input_kinds
    if is_rescaled_image and np.max(layer.scale) < 0.01:
        yield "scales what is already from 0 to 1."
    has_only_one_hot = "classes" in input_kinds and "whole" not in input_kinds
    if isinstance(layer, layers.Embedding) and has_only_one_hot:
        yield "is given classes one-hot. Use a Dense layer in its place."
