"""Random gradients at a model's outputs, whose second moment is the curvature of its loss.

They are the gradients that labels would give if they were drawn from the model's own predictions.
Propagated back, they give the true Fisher matrix, which for these losses is the Gauss-Newton one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf
from keras import losses

from workers.backend import keras_private
from workers.programs.losses import LossTerm

# From a term and a seed: the outputs in which the loss is convex, and the gradient to give them.
Draw = Callable[[LossTerm, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


def has_true_fisher(terms: Sequence[LossTerm]) -> bool:
    return bool(terms) and all(map(_draw_for, terms))


def sampled_gradients(
    loss: tf.Tensor, terms: Sequence[LossTerm], sources: list[tf.Tensor], key: tf.Tensor
) -> tuple[list[tf.Tensor | None], tf.Tensor]:
    """The random gradient at each of the `sources`, and the part of `loss` that the terms make."""
    # How much each value counts: this has its mask, its sample weight and the loss's reduction.
    shares = tf.gradients(loss, [term.values for term in terms], unconnected_gradients="zero")
    outputs, gradients, parts = [], [], []
    for index, (term, share) in enumerate(zip(terms, shares, strict=True)):
        draw = _draw_for(term)
        assert draw
        seed = key - tf.constant([1 + index, 0], tf.int64)  # layers and weight noise add to the key
        output, gradient = draw(term, seed)
        share = tf.reshape(tf.cast(share, gradient.dtype), [-1, 1])
        outputs.append(output)
        weighted = tf.sqrt(tf.maximum(share, 0)) * gradient
        gradients.append(tf.cast(tf.reshape(weighted, tf.shape(output)), output.dtype))
        parts.append(tf.reduce_sum(tf.cast(share, tf.float64) * _by_value(term, term.values)))
    return tf.gradients(outputs, sources, gradients), tf.add_n(parts)


def _draw_for(term: LossTerm) -> Draw | None:
    draw = _DRAWS.get(getattr(term.loss, "fn", None))
    return draw if draw and term.loss.get_config().get("axis", -1) == -1 else None


def _categorical(term: LossTerm, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    output = _logits(term, tf.math.log)
    logits = _by_value(term, output)
    labels = tf.random.stateless_categorical(logits, 1, seed)[:, 0]
    return output, tf.nn.softmax(logits) - tf.one_hot(labels, tf.shape(logits)[1], dtype=tf.float64)


def _binary(term: LossTerm, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    output = _logits(term, lambda chance: tf.math.log(chance) - tf.math.log1p(-chance))
    chances = tf.sigmoid(_by_value(term, output))
    return output, _signs(chances, seed) * tf.sqrt(chances * (1 - chances) / _width(chances))


def _squared_error(term: LossTerm, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    outputs = _by_value(term, term.predicted)
    return term.predicted, _signs(outputs, seed) * tf.sqrt(2 / _width(outputs))


def _logits(term: LossTerm, invert: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    if term.loss.get_config().get("from_logits"):  # not every loss has it as an attribute
        return term.predicted
    if (logits := keras_private.get_logits(term.predicted)) is not None:
        return logits
    return invert(tf.clip_by_value(term.predicted, 1e-7, 1 - 1e-7))


def _signs(like: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Of all draws with a variance of 1, random signs give the least noisy estimate."""
    bits = tf.random.stateless_uniform(tf.shape(like), seed, 0, 2, tf.int32)
    return tf.cast(2 * bits - 1, like.dtype)


def _by_value(term: LossTerm, tensor: tf.Tensor) -> tf.Tensor:
    """A matrix with one row for each of the term's values."""
    return tf.reshape(tf.cast(tensor, tf.float64), [tf.size(term.values), -1])


def _width(matrix: tf.Tensor) -> tf.Tensor:
    """These losses are means over a row's outputs."""
    return tf.cast(tf.shape(matrix)[1], matrix.dtype)


_DRAWS: dict[object, Draw] = {
    losses.sparse_categorical_crossentropy: _categorical,
    losses.categorical_crossentropy: _categorical,
    losses.binary_crossentropy: _binary,
    losses.mean_squared_error: _squared_error,
}
