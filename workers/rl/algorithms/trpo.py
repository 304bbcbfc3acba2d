"""Trust region policy optimisation (Schulman et al., 2015), with generalised advantage estimates.

In each round the actor takes one step along the natural gradient, as far as a bound on the KL
divergence allows. The gradient, each Fisher-vector product and each trial of the line search are
summed over the shards of the whole round. The critic then takes ordinary optimizer steps.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.protocols import Stage
from workers.rl.agents import ActorCritic, Bound, Goal, Rows, Terms
from workers.rl.algorithms.ppo import gae_estimates
from workers.rl.distributions import Distribution
from workers.rl.learner.program import GradientProgram
from workers.rl.learner.round_means import RoundMeans
from workers.rl.learner.rounds import RoundBatches, RoundFeed
from workers.rl.learner.state import LearnerState
from workers.rl.networks import Network
from workers.rl.returns import Steps

_CONVERGED = 1e-10  # a squared residual below this ends the conjugate gradients


def dot(a: Array, b: Array) -> float:
    """BLAS would round differently on another number of threads."""
    return float(np.sum(a * b, dtype=float))


@dataclass(frozen=True)
class ConjugateGradients:
    """One iterate on the way to solving `A @ solution = b`, where A is positive definite."""

    solution: Array
    residual: Array
    direction: Array

    @classmethod
    def start(cls, b: Array) -> ConjugateGradients:
        return cls(np.zeros_like(b), b, b)

    @property
    def has_converged(self) -> bool:
        return dot(self.residual, self.residual) < _CONVERGED

    def after(self, product: Array) -> ConjugateGradients:
        """The next iterate, given `A @ direction`."""
        error = dot(self.residual, self.residual)
        length = error / dot(self.direction, product)
        residual = self.residual - length * product
        direction = residual + dot(residual, residual) / error * self.direction
        return ConjugateGradients(self.solution + length * self.direction, residual, direction)


def longest_step(direction: Array, product: Array, max_kl: float) -> Array:
    """Scale `direction` so that its KL divergence is `max_kl`, to second order.

    `product` is the Fisher matrix times the direction. With no curvature there is no step, and
    none where a schedule has taken `max_kl` to 0 or below.
    """
    curvature = dot(direction, product)
    if curvature <= 0 or max_kl <= 0:
        return np.zeros_like(direction)
    return direction * math.sqrt(2 * max_kl / curvature)


def surrogate(log_probs: tf.Tensor, old_log_probs: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """Each row's estimate of how much better the policy is than the one that acted."""
    return tf.exp(log_probs - old_log_probs) * advantages


class TRPO(ActorCritic):
    def build_networks(self) -> None:
        """The two share no layer, or the critic's steps would move the policy out of its region."""
        inputs, features = self.blueprint.torso()
        scores = self.blueprint.head(features, self.blueprint.actions.size, gain=0.01)
        actor = Network(inputs, [scores, *self.log_std_for(scores)])
        self.policy = keras.Model(inputs, scores)

        inputs, features = self.blueprint.torso()
        critic = Network(inputs, self.blueprint.head(features, 1, gain=1.0))
        self.networks = {"actor": actor, "critic": critic}
        self.goals = {"critic": Goal(self._critic_terms, ("loss",))}

    def outputs(self, now: Bound, rows: Rows) -> list[tf.Tensor]:
        scores, *log_std = keras.tree.flatten(now["actor"](rows.before))
        return [scores, now["critic"](rows.before), *log_std]

    def estimates(self, steps: Steps, ratios: Array) -> tuple[Array, Array]:
        return gae_estimates(steps, self.hparams.gae_lambda)

    def actor_distribution(self, now: Bound, rows: Rows) -> Distribution:
        scores, *log_std = keras.tree.flatten(now["actor"](rows.before))
        return self.distribution(rows, scores, *log_std)

    def objective(self, distribution: Distribution, rows: Rows) -> tf.Tensor:
        """What the actor's step raises, for each row."""
        log_probs, entropy = distribution.assess(rows.action)
        gain = surrogate(log_probs, rows.log_prob, rows.advantage)
        return gain + self.hparams.entropy_weight * entropy

    def _critic_terms(self, now: Bound, targets: Bound, rows: Rows) -> Terms:
        return Terms(tf.square(now["critic"](rows.before)[:, 0] - rows.target))


class TrustRegionProgram(GradientProgram):
    LOGGED = ("kl", "improvement", "step_share")

    def __init__(self, agent: TRPO, state: LearnerState, feed: RoundFeed) -> None:
        super().__init__(agent, state, feed)
        self._agent = agent
        self._actor = agent.networks["actor"]
        self._gradient = RoundMeans(self._shard_policy_gradient, feed.example(), self._actor, 1)
        self._fisher = RoundMeans(self._shard_fisher_product, feed.example(), self._actor, 2)
        self._trial = RoundMeans(self._shard_trial, feed.example(), self._actor, 2)

    def opening_stages(self, batch: RoundBatches) -> Iterator[Stage]:
        """The actor's step. If no trial is better and inside the region, the actor stays."""
        hparams = self._agent.hparams
        weights = self._state.weights
        shards = batch.whole_round()

        def damped_fisher_times(vector: Array) -> Generator[Stage, None, Array]:
            product = yield from self._fisher.over(shards, weights, vector)
            return np.asarray(product + hparams.cg_damping * vector)

        gradient = yield from self._gradient.over(shards, weights)
        search = ConjugateGradients.start(gradient)
        for _ in range(hparams.cg_steps):
            if search.has_converged:
                break
            search = search.after((yield from damped_fisher_times(search.direction)))
        # The residual is the gradient less the damped Fisher matrix times the solution.
        step = longest_step(search.solution, gradient - search.residual, hparams.max_kl)

        self.samples = {"kl": 0.0, "improvement": 0.0, "step_share": 0.0}
        for tried in range(hparams.line_search_steps):
            fraction = hparams.line_search_shrink**tried
            trial = (weights + fraction * step).astype(np.float32)
            improvement, kl = yield from self._trial.over(shards, weights, trial, may_fail=True)
            if improvement > 0 and kl <= hparams.max_kl:
                self.draft["actor.weights"] = trial
                self.samples = {"kl": kl, "improvement": improvement, "step_share": fraction}
                break

    # Each of these gives one shard's part of a mean over the round.

    def _shard_policy_gradient(self, rows: Rows, weights: tf.Tensor) -> tf.Tensor:
        objective = self._agent.objective(self._distribution(rows, weights), rows)
        return tf.gradients(objective, weights, rows.share)[0]

    def _shard_fisher_product(self, rows: Rows, weights: tf.Tensor, vector: tf.Tensor) -> tf.Tensor:
        """The Fisher matrix is the Hessian of the KL divergence, where the two policies agree."""
        old = self._distribution(rows, tf.stop_gradient(weights))
        kl = old.kl_to(self._distribution(rows, weights))
        (slope,) = tf.gradients(kl, weights, rows.share)
        return tf.gradients(slope, weights, vector)[0]

    def _shard_trial(self, rows: Rows, weights: tf.Tensor, trial: tf.Tensor) -> tf.Tensor:
        """The improvement of the objective, and the KL divergence."""
        old = self._distribution(rows, weights)
        new = self._distribution(rows, trial)
        improvement = self._agent.objective(new, rows) - self._agent.objective(old, rows)
        return tf.reduce_sum(tf.stack([improvement, old.kl_to(new)]) * rows.share, 1)

    def _distribution(self, rows: Rows, weights: tf.Tensor) -> Distribution:
        now: Bound = {"actor": self._actor.bound(self._actor.split(weights))}
        return self._agent.actor_distribution(now, rows)
