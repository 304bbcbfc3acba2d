"""Twin delayed DDPG (Fujimoto et al., 2018).

DDPG (Lillicrap et al., 2016) is the same with one critic, no delay and no smoothing.
"""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.rl import acting
from workers.rl.agents import Agent, Bound, Goal, Rows, Terms, critic_values
from workers.rl.networks import Blueprint


def smoothed(actions: tf.Tensor, noise: tf.Tensor, clip: float) -> tf.Tensor:
    """Target policy smoothing: noise keeps the policy from exploiting a critic's narrow peaks."""
    return tf.clip_by_value(actions + tf.clip_by_value(noise, -clip, clip), -1, 1)


def critic_targets(rewards: tf.Tensor, discounts: tf.Tensor, values: list[tf.Tensor]) -> tf.Tensor:
    """TD targets from the lowest of the critics' `values`, since critics tend to overestimate."""
    return rewards + discounts * functools.reduce(tf.minimum, values)


class TD3(Agent):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        inputs, features = blueprint.torso()
        actions = blueprint.head(features, blueprint.actions.size, activation="tanh")
        actor = blueprint.network(inputs, actions)
        self.networks = {"actor": actor, "critics": blueprint.critics(self.hparams.critics)}
        self.policy = actor.model
        self.warming_up = acting.Uniform(self.hparams.noise_correlation)
        self.goals = {
            "critics": Goal(self._critics_terms, ("loss", "q_mean")),
            "actor": Goal(self._actor_terms, ("actor_loss",), self.hparams.policy_delay),
        }

    def exploration(self, weights: Array, env_steps: int) -> acting.Exploration:
        return acting.Perturbed(self.hparams.action_noise, self.hparams.noise_correlation)

    def noise(self, random: np.random.Generator, shape: tuple[int, ...]) -> dict[str, Array]:
        size = (*shape, self.blueprint.actions.size)
        return {"noise": random.normal(0, self.hparams.target_noise, size)}

    def _critics_terms(self, now: Bound, targets: Bound, rows: Rows) -> Terms:
        next_actions = smoothed(
            targets["actor"](rows.after), rows.noise, self.hparams.target_noise_clip
        )
        td_targets = critic_targets(
            rows.reward, rows.discount, critic_values(targets, rows.after, next_actions)
        )
        values = critic_values(now, rows.before, rows.action)
        errors = tf.stack(values) - td_targets
        loss = rows.importance * tf.reduce_sum(tf.square(errors), 0)
        return Terms(loss, {"q_mean": values[0]}, tf.reduce_mean(tf.abs(errors), 0))

    def _actor_terms(self, now: Bound, targets: Bound, rows: Rows) -> Terms:
        return Terms(-critic_values(now, rows.before, now["actor"](rows.before))[0])
