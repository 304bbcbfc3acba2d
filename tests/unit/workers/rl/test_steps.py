"""What an agent's traced functions compute on a shard, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from orchestrator.spec.algorithms import hparams_of
from tests.support import toys
from tests.support.agents import TOYS, job_of
from workers.rl.algorithms import dqn, trpo
from workers.rl.environments import Environments
from workers.rl.learner.on_policy import OnPolicy
from workers.rl.learner.state import LearnerState
from workers.rl.learner.step import Step
from workers.rl.networks import Blueprint
from workers.rl.normalization import RunningStats


def agent_of(kind, algorithm, rl=(), **sections):
    spec = job_of(algorithm, "CartPole-v1", 10_000, rl, **sections).spec
    spaces = Environments(spec, None)
    hparams = hparams_of(algorithm, spec.hparams)
    load = lambda reference: getattr(toys, reference.rpartition(":")[2])  # noqa: E731
    return kind(Blueprint(spec, spec.rl, hparams, spaces.observations, spaces.actions, load))


def test_the_shards_fisher_products_add_up_to_that_of_a_linear_softmax():
    """For each row, the Fisher matrix of the logits is diag(p) - p pᵀ."""
    agent = agent_of(trpo.TRPO, "trpo", hparams={"hidden": []})
    state = LearnerState(agent, RunningStats({}))
    feed = OnPolicy(agent, state, None)
    program = trpo.TrustRegionProgram(agent, state, feed)
    random = np.random.default_rng(0)
    weights, vector = random.normal(size=(2, 10))  # a kernel of [4, 2], and then a bias
    observations = random.normal(size=(7, 4)).astype(np.float32)
    shards = [
        {name: blank[: len(rows)] for name, blank in feed.example().items()}
        | {"before.0": rows, "share": np.full(len(rows), 1 / 7, np.float32)}
        for rows in np.split(observations, [3])
    ]
    stage = next(program._fisher.over(shards, weights, vector))
    found = sum(partial.dense for partial in stage.compute(stage.inputs, None))

    inputs = np.column_stack([observations, np.ones(7)])
    odds = np.exp(inputs @ weights.reshape(5, 2))
    fisher = np.mean(
        [
            np.kron(np.outer(x, x), np.diag(p) - np.outer(p, p))
            for x, p in zip(inputs, odds / odds.sum(1, keepdims=True), strict=True)
        ],
        axis=0,
    )
    np.testing.assert_allclose(found, fisher @ vector, rtol=1e-4, atol=1e-6)


def test_dropout_differs_by_step_and_shard_and_batch_norm_moves_by_the_shards_share():
    """The momentum is 0.9, and the shard is a quarter of the batch. Only `before` counts."""
    agent = agent_of(dqn.DQN, "dqn", {"network": f"{TOYS}:normalizing"})
    before = np.random.default_rng(0).normal(5, 2, (8, 4)).astype(np.float32)
    ones = np.ones(8, np.float32)
    columns = {"before.0": before, "after.0": 100 * before, "action": np.zeros(8, np.int32)}
    columns |= {"reward": ones, "discount": ones, "importance": ones, "share": ones / 32}
    step = Step(agent, [*columns, "shard"])
    traced = tf.function(step.gradient, autograph=False)

    def gradient(at, shard):
        rates = step.rates(range(at, at + 1), 0)[0]
        given = [*step.initial.values(), rates, *columns.values(), np.full(8, shard, np.int32)]
        return traced(*given)[0].numpy()

    first = gradient(0, 0)
    assert (first == gradient(0, 0)).all()
    assert (first != gradient(1, 0)).any() and (first != gradient(0, 1)).any()
    changes = np.concatenate([before.mean(0) - 0, before.var(0) - 1]) * 0.1 / 4
    assert first[-8:] == pytest.approx(changes, rel=1e-4)
