"""A stochastic policy's distribution of actions, in TensorFlow. `acting.py` samples from it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from keras import ops

from workers.rl.actions import Actions, Choices

ILLEGAL = -1e9  # the score of an illegal option. Infinity would make a gradient NaN.


def score_table(outputs: Any, choices: Choices, mask: Any = None) -> Any:
    """The scores as [rows, choices, most options], of tensors or of Keras's symbols."""
    scores = legal_scores(outputs, choices, mask)
    if choices.are_alike:
        return ops.reshape(scores, (-1, *choices.grid.shape))
    padded = ops.pad(scores, [(0, 0), (0, 1)], constant_values=ILLEGAL)
    return ops.take(padded, choices.grid, axis=1)


def legal_scores(outputs: Any, choices: Choices, mask: Any = None) -> Any:
    """The scores among a policy's outputs, with `ILLEGAL` wherever the mask is 0."""
    scores = outputs if outputs.shape[1] == choices.options else outputs[:, : choices.options]
    return scores if mask is None else ops.where(ops.cast(mask, "bool"), scores, ILLEGAL)


def chosen(scores: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """The score of each action. A gather would have a sparse gradient, which is slower."""
    return tf.reduce_sum(scores * tf.one_hot(actions, scores.shape[-1]), -1)


def categorical(logits: tf.Tensor, actions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Log-probabilities and entropies, from [..., options] and [...]."""
    log_probs = tf.nn.log_softmax(logits)
    return chosen(log_probs, actions), -tf.reduce_sum(tf.exp(log_probs) * log_probs, -1)


def gaussian(
    means: tf.Tensor, log_std: tf.Tensor, actions: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Log-probabilities and entropies, from three arrays of [rows, size]."""
    constant = tf.reduce_sum(log_std + 0.5 * math.log(2 * math.pi), 1)
    distances = tf.reduce_sum(tf.square((actions - means) * tf.exp(-log_std)), 1)
    return -0.5 * distances - constant, constant + 0.5 * means.shape[1]


def categorical_kl(old_logits: tf.Tensor, new_logits: tf.Tensor) -> tf.Tensor:
    """KL(old ‖ new), over the last axis."""
    old = tf.nn.log_softmax(old_logits)
    new = tf.nn.log_softmax(new_logits)
    return tf.reduce_sum(tf.exp(old) * (old - new), -1)


def gaussian_kl(
    old_means: tf.Tensor, old_log_std: tf.Tensor, new_means: tf.Tensor, new_log_std: tf.Tensor
) -> tf.Tensor:
    """KL(old ‖ new) of diagonal Gaussians, from four arrays of [rows, size]."""
    spread = tf.exp(2 * old_log_std) + tf.square(old_means - new_means)
    terms = new_log_std - old_log_std + 0.5 * spread * tf.exp(-2 * new_log_std) - 0.5
    return tf.reduce_sum(terms, 1)


@dataclass(frozen=True)
class Distribution:
    """A categorical for each choice, and a Gaussian for each number. All are independent."""

    logits: tf.Tensor | None  # [rows, options] for a Discrete; or else a `score_table`, if any
    means: tf.Tensor | None  # [rows, numbers], if there are numbers
    log_std: tf.Tensor | None

    @classmethod
    def of(
        cls, actions: Actions, outputs: tf.Tensor, log_std: tf.Tensor | None, mask: tf.Tensor | None
    ) -> Distribution:
        choices = actions.choices
        if not choices:
            return cls(None, outputs, log_std)
        if actions.discrete:
            return cls(legal_scores(outputs, choices, mask), None, None)
        means = outputs[:, choices.options :] if actions.numbers else None
        return cls(score_table(outputs, choices, mask), means, log_std)

    def assess(self, actions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For each row: the log-probability of its stored action, and the entropy."""
        if self.logits is None:
            return gaussian(self.means, self.log_std, actions)
        if self.logits.shape.rank == 2:
            return categorical(self.logits, actions)
        count = self.logits.shape[1]
        log_probs, entropy = categorical(self.logits, tf.cast(actions[:, :count], tf.int32))
        log_probs = tf.reduce_sum(log_probs, 1)
        entropy = tf.reduce_sum(entropy, 1)
        if self.means is None:
            return log_probs, entropy
        more_log_probs, more_entropy = gaussian(self.means, self.log_std, actions[:, count:])
        return log_probs + more_log_probs, entropy + more_entropy

    def kl_to(self, new: Distribution) -> tf.Tensor:
        """Each row's KL(self ‖ new)."""
        terms = []
        if self.logits is not None:
            kl = categorical_kl(self.logits, new.logits)
            terms.append(kl if kl.shape.rank == 1 else tf.reduce_sum(kl, 1))
        if self.means is not None:
            terms.append(gaussian_kl(self.means, self.log_std, new.means, new.log_std))
        return tf.add_n(terms)
