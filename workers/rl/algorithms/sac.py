"""Soft actor-critic (Haarnoja et al., 2018), with a learned temperature."""

from __future__ import annotations

import math

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.rl import acting
from workers.rl.agents import Agent, Bound, Goal, Rows, Terms, critic_values
from workers.rl.networks import Blueprint, Network


def squashed_sample(
    means: tf.Tensor, log_std: tf.Tensor, noise: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Actions tanh(mean + std * noise) and their log-densities, from three of [rows, size]."""
    log_std = tf.clip_by_value(log_std, *acting.LOG_STD_RANGE)
    raw = means + tf.exp(log_std) * noise
    gaussian = -0.5 * tf.square(noise) - log_std - 0.5 * math.log(2 * math.pi)
    # This is log(1 - tanh(raw)²), in a form that stays finite where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - raw - tf.nn.softplus(-2 * raw))
    return tf.tanh(raw), tf.reduce_sum(gaussian - log_slope, 1)


def soft_values(q_values: list[tf.Tensor], log_probs: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """The lowest of the critics' values, with a bonus for entropy at the temperature `alpha`."""
    return tf.reduce_min(tf.stack(q_values), 0) - alpha * log_probs


def temperature_loss(log_alpha: tf.Tensor, log_probs: tf.Tensor, target: float) -> tf.Tensor:
    """Its gradient raises the temperature while the policy's entropy is below the target."""
    return -log_alpha * (log_probs + target)


class SAC(Agent):
    greedy = staticmethod(acting.squashed_means)

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        size = blueprint.actions.size
        inputs, features = blueprint.torso()
        outputs = blueprint.head(features, 2 * size)  # the means, and then the log deviations
        self.policy = keras.Model(inputs, keras.ops.tanh(outputs[:, :size]))
        any_rows = keras.Input(())
        log_alpha = _Scalar(math.log(self.hparams.initial_temperature))(any_rows)
        self.networks = {
            "actor": blueprint.network(inputs, outputs),
            "critics": blueprint.critics(self.hparams.critics),
            "temperature": Network(any_rows, log_alpha),
        }
        every = self.hparams.policy_delay
        self.goals = {
            "critics": Goal(self._critics_terms, ("loss", "q_mean")),
            "actor": Goal(self._actor_terms, ("actor_loss", "entropy"), every),
            "temperature": Goal(
                self._temperature_terms, ("temperature_loss", "temperature"), every
            ),
        }

    @property
    def acting_model(self) -> keras.Model:
        return self.networks["actor"].model

    def exploration(self, weights: Array, env_steps: int) -> acting.Exploration:
        return acting.SquashedGaussian()

    def noise(self, random: np.random.Generator, shape: tuple[int, ...]) -> dict[str, Array]:
        size = (2, *shape, self.blueprint.actions.size)
        noise, next_noise = random.standard_normal(size, np.float32)
        return {"noise": noise, "next_noise": next_noise}

    def _critics_terms(self, now: Bound, targets: Bound, rows: Rows) -> Terms:
        next_actions, next_log_probs = _sample(now, rows.after, rows.next_noise)
        next_q_values = critic_values(targets, rows.after, next_actions)
        next_values = soft_values(next_q_values, next_log_probs, _alpha(now, rows))
        values = critic_values(now, rows.before, rows.action)
        errors = tf.stack(values) - (rows.reward + rows.discount * next_values)
        loss = rows.importance * 0.5 * tf.reduce_sum(tf.square(errors), 0)
        return Terms(loss, {"q_mean": values[0]}, tf.reduce_mean(tf.abs(errors), 0))

    def _actor_terms(self, now: Bound, targets: Bound, rows: Rows) -> Terms:
        actions, log_probs = _sample(now, rows.before, rows.noise)
        q_values = critic_values(now, rows.before, actions)
        return Terms(-soft_values(q_values, log_probs, _alpha(now, rows)), {"entropy": -log_probs})

    def _temperature_terms(self, now: Bound, targets: Bound, rows: Rows) -> Terms:
        _, log_probs = _sample(now, rows.before, rows.noise)
        log_alpha = now["temperature"](rows.reward)
        loss = temperature_loss(log_alpha, log_probs, self._target_entropy)
        return Terms(loss, {"temperature": tf.exp(log_alpha)})

    @property
    def _target_entropy(self) -> float:
        given: float | str = self.hparams.target_entropy
        return -self.blueprint.actions.size if isinstance(given, str) else given


def _sample(now: Bound, observed: list[tf.Tensor], noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    means, log_std = tf.split(now["actor"](observed), 2, axis=1)
    return squashed_sample(means, log_std, noise)


def _alpha(now: Bound, rows: Rows) -> tf.Tensor:
    return tf.exp(now["temperature"](rows.reward))


class _Scalar(keras.Layer):
    """One learned number, which it gives for each row of its input."""

    def __init__(self, initial: float) -> None:
        super().__init__(name="log_temperature", dtype="float32")
        self.value = self.add_weight((1,), keras.initializers.Constant(initial), name="value")

    def call(self, rows: tf.Tensor) -> tf.Tensor:
        return keras.ops.zeros_like(rows) + self.value
