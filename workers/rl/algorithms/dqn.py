"""Deep Q-learning (Mnih et al., 2015): double, dueling, with n-step returns.

In async mode it is Ape-X (Horgan et al., 2018). Where an action is several choices, its value is
the mean of their options' values, so each choice is made on its own (Seyde et al., 2023).
"""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.rl import acting
from workers.rl.agents import Agent, Bound, Goal, Rows, Terms, annealed
from workers.rl.distributions import chosen, score_table
from workers.rl.networks import Blueprint, dense


def dueling(values: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """Q-values from [rows, 1] and [rows, actions] (Wang et al., 2016)."""
    return values + advantages - keras.ops.mean(advantages, 1, keepdims=True)


def q_targets(
    rewards: tf.Tensor, discounts: tf.Tensor, choosing: tf.Tensor, valuing: tf.Tensor
) -> tf.Tensor:
    """TD targets. The Q-values `choosing` select the next action, and `valuing` evaluate it.

    In double Q-learning (van Hasselt et al., 2016) the two differ, which reduces overestimation.
    """
    return rewards + discounts * chosen(valuing, tf.argmax(choosing, -1))


def huber(errors: tf.Tensor, delta: float) -> tf.Tensor:
    """Quadratic up to `delta`, and linear beyond."""
    slopes = tf.stop_gradient(tf.clip_by_value(errors, -delta, delta))
    return slopes * (errors - 0.5 * slopes)


def epsilons(base: float, spread: float, envs: int) -> Array:
    """From `base` for the first environment to `base ** (1 + spread)` (Horgan et al., 2018)."""
    return base ** (1 + spread * np.linspace(0, 1, envs))


class DQN(Agent):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        inputs, features = blueprint.torso()
        hidden = blueprint.hidden(features)
        scores = dense(hidden, blueprint.actions.size)
        values = dueling(dense(hidden, 1), scores) if self.hparams.dueling else scores
        self.networks = {"q": blueprint.network(inputs, values)}
        self.policy = keras.Model(inputs, scores)
        self.goals = {"q": Goal(self._terms, ("loss", "q_mean"))}
        self._is_plain_discrete = blueprint.actions.discrete and not blueprint.masks
        if not self._is_plain_discrete:
            self.warming_up = acting.UniformChoices(choices=blueprint.actions.choices)

    def exploration(self, weights: Array, env_steps: int) -> acting.Exploration:
        hparams = self.hparams
        base = annealed(
            hparams.epsilon_start, hparams.epsilon_end, env_steps, hparams.epsilon_steps
        )
        by_env = epsilons(base, hparams.epsilon_spread, self.blueprint.rl.envs)
        if self._is_plain_discrete:
            return acting.EpsilonGreedy(by_env)
        return acting.EpsilonGreedyChoices(by_env, self.blueprint.actions.choices)

    def _terms(self, now: Bound, targets: Bound, rows: Rows) -> Terms:
        choices = self.blueprint.actions.choices
        next_mask = rows.next_mask if self.blueprint.masks else None
        valuing = score_table(targets["q"](rows.after), choices, next_mask)
        choosing = valuing
        if self.hparams.double:
            choosing = score_table(now["q"](rows.after, inference=True), choices, next_mask)
        by_choice = q_targets(rows.reward[:, None], rows.discount[:, None], choosing, valuing)
        td_targets = tf.stop_gradient(tf.reduce_mean(by_choice, 1))

        options = tf.reshape(rows.action, [-1, len(choices)])
        values = tf.reduce_mean(chosen(score_table(now["q"](rows.before), choices), options), 1)
        errors = values - td_targets
        loss = rows.importance * huber(errors, self.hparams.huber_delta)
        return Terms(loss, {"q_mean": values}, errors)
