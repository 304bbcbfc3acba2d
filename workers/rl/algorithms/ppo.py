"""Proximal policy optimisation (Schulman et al., 2017), with generalised advantage estimates."""

from __future__ import annotations

import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.rl.agents import ActorCritic, Bound, Goal, Rows, Terms
from workers.rl.networks import Blueprint
from workers.rl.returns import Steps, gae


def surrogate(ratios: tf.Tensor, advantages: tf.Tensor, clip: float) -> tf.Tensor:
    """Each row's clipped surrogate loss. Moving a ratio more than `clip` from 1 gains nothing."""
    bound = advantages + clip * tf.abs(advantages)
    return -tf.minimum(ratios * advantages, bound)


def standardized(advantages: Array) -> Array:
    scaled: Array = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return scaled


def gae_estimates(steps: Steps, decay: float) -> tuple[Array, Array]:
    """Standardised advantages, and targets for the values."""
    advantages = gae(steps, decay)
    return standardized(advantages), steps.values + advantages


class PPO(ActorCritic):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.goals = {"model": Goal(self._terms, ("loss", "value_loss", "entropy", "kl"))}

    def estimates(self, steps: Steps, ratios: Array) -> tuple[Array, Array]:
        return gae_estimates(steps, self.hparams.gae_lambda)

    def _terms(self, now: Bound, targets: Bound, rows: Rows) -> Terms:
        hparams = self.hparams
        values, log_probs, entropy = self.assess(now, rows)
        log_ratios = log_probs - rows.log_prob
        ratios = tf.exp(log_ratios)
        value_loss = tf.square(values - rows.target)
        loss = surrogate(ratios, rows.advantage, hparams.clip) + hparams.value_weight * value_loss
        if hparams.entropy_weight:
            loss -= hparams.entropy_weight * entropy
        return Terms(
            loss, {"value_loss": value_loss, "entropy": entropy, "kl": ratios - 1 - log_ratios}
        )
