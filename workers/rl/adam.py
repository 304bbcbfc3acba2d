"""Keras's Adam, as pure functions of flat vectors."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from orchestrator.core.tables.arrays import Array

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7


def rates(lr: float, updates: Array) -> Array:
    """The step sizes of those updates, counted from 1, corrected for the moments' start at 0."""
    corrected: Array = lr * np.sqrt(1 - BETA_2**updates) / (1 - BETA_1**updates)
    return corrected


def step(
    weights: tf.Tensor,
    mean: tf.Tensor,
    square: tf.Tensor,
    gradient: tf.Tensor,
    rate: tf.Tensor,
    norm: float,
) -> list[tf.Tensor]:
    """The weights and both moments, after it. A `norm` other than 0 clips the gradient."""
    if norm:
        gradient *= norm / tf.maximum(tf.sqrt(2 * tf.nn.l2_loss(gradient)), norm)
    mean += (gradient - mean) * (1 - BETA_1)
    square += (tf.square(gradient) - square) * (1 - BETA_2)
    return [weights - mean * rate / (tf.sqrt(square) + EPSILON), mean, square]
