"""The base classes of algorithms. An algorithm has networks, losses, and a way to explore."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.rl import acting
from workers.rl.actions import Actions
from workers.rl.distributions import Distribution
from workers.rl.distributions import categorical as categorical  # users' agents import these here
from workers.rl.distributions import chosen as chosen
from workers.rl.distributions import gaussian as gaussian
from workers.rl.networks import Blueprint, Network
from workers.rl.recurrent import Core, build_core, unroll
from workers.rl.returns import Steps
from workers.rl.rollouts import slot_type

Bound = dict[str, Callable[..., Any]]  # the networks by name, each bound to its weights
# A shard's columns as attributes. An observation is a list, with a tensor for each part.
Rows = Any


@dataclass(frozen=True)
class Terms:
    """The result of a loss function. Each tensor has one value for each row."""

    loss: tf.Tensor
    logged: dict[str, tf.Tensor] = field(default_factory=dict)
    errors: tf.Tensor | None = None  # TD errors, from which replay computes priorities


@dataclass(frozen=True)
class Goal:
    """The loss that one network minimises.

    `terms` is called with the current networks, the target networks, and a shard's rows. Only
    the goal's own network is in training mode.
    """

    terms: Callable[[Bound, Bound, Rows], Terms]
    logged: tuple[str, ...]  # the name of its loss, and then those of `Terms.logged`
    every: int = 1  # the network is updated once in this many steps


class Agent:
    networks: dict[str, Network]  # the first one holds the policy's layers
    policy: keras.Model  # from encoded observations to scores, or to actions from -1 to 1
    goals: dict[str, Goal]  # by network
    warming_up = acting.Uniform()  # the exploration that fills replay before learning starts
    greedy = staticmethod(acting.greedy)  # from the outputs of `acting_model` to the best actions
    core: Core | None = None  # of a recurrent policy

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint = blueprint
        self.hparams = blueprint.hparams

    @property
    def actor(self) -> str:
        """The name of the network that holds the policy."""
        return next(iter(self.networks))

    @property
    def acting_model(self) -> keras.Model:
        """The model whose outputs the exploration takes."""
        return self.policy

    @property
    def memory_size(self) -> int:
        return self.core.memory_size if self.core else 0

    @property
    def sequence_steps(self) -> int:
        """The consecutive steps that stay together in a batch."""
        return self.hparams.sequence_steps if self.core else 1

    @property
    def slot_type(self) -> np.dtype[Any]:
        blueprint = self.blueprint
        is_masked = blueprint.masks is not None
        return slot_type(blueprint.observations, blueprint.actions, is_masked, self.memory_size)

    def exploration(self, weights: Array, env_steps: int) -> acting.Exploration:
        """How to explore, given the actor's flat weights and the environment steps so far."""
        raise NotImplementedError

    def noise(self, random: Any, shape: tuple[int, ...]) -> dict[str, Array]:
        """Random columns that the losses need, for rows of that shape."""
        return {}


class ActorCritic(Agent):
    """A stochastic policy and a value function, for the algorithms that learn on-policy."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self._log_std_layer: _LogStd | None = None
        self.build_networks()

    def build_networks(self) -> None:
        """One network, in which the policy and the value share the torso, and any memory."""
        blueprint = self.blueprint
        next_memory = []
        if blueprint.rl.recurrent:
            self.core = build_core(blueprint)
            memory = keras.Input((self.core.memory_size,))
            inputs = [*self.core.encoder.inputs, memory]
            features, *next_memory = self.core.cell([*self.core.encoder.outputs, memory])
        else:
            inputs, features = blueprint.torso()
        scores = blueprint.head(features, blueprint.actions.size, gain=0.01)
        outputs = [scores, blueprint.head(features, 1, gain=1.0), *self.log_std_for(scores)]
        self.networks = {"model": Network(inputs, outputs)}
        self.policy = keras.Model(inputs, [scores, *next_memory] if next_memory else scores)
        self._heads = keras.Model(features, outputs) if self.core else None

    def log_std_for(self, scores: Any) -> list[Any]:
        """A symbol for the learned log deviations, in a list that is empty if there is no Box."""
        if not self.blueprint.actions.numbers:
            return []
        self._log_std_layer = _LogStd(_initial_log_std(self.blueprint.actions))
        return [self._log_std_layer(scores)]

    def exploration(self, weights: Array, env_steps: int) -> acting.Exploration:
        actions = self.blueprint.actions
        if actions.discrete:
            return acting.Categorical()
        log_std = np.zeros(0)
        if self._log_std_layer is not None:
            log_std = self.networks[self.actor].value(self._log_std_layer.log_std, weights)
        return (
            acting.Factored(actions.choices, log_std)
            if actions.choices
            else acting.Gaussian(log_std)
        )

    def assess(self, now: Bound, rows: Rows) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """For each row: the value, the log-probability of its action, and the entropy."""
        scores, values, *log_std = self.outputs(now, rows)
        log_probs, entropy = self.distribution(rows, scores, *log_std).assess(rows.action)
        return tf.reshape(values, [-1]), log_probs, entropy

    def outputs(self, now: Bound, rows: Rows) -> list[tf.Tensor]:
        """The policy's outputs, the values, and any log deviations."""
        model = now["model"]
        if not self.core:
            return list(model(rows.before))
        if not hasattr(rows, "continues"):  # each row stands alone, with its recorded memory
            return list(model([*rows.before, rows.memory]))
        encoded = keras.tree.flatten(model(rows.before, self.core.encoder))
        cell = partial(model, part=self.core.cell)
        features = unroll(cell, encoded, rows.memory, rows.continues, self.sequence_steps)
        return list(model(features, self._heads))

    def distribution(
        self, rows: Rows, scores: tf.Tensor, log_std: tf.Tensor | None = None
    ) -> Distribution:
        mask = rows.mask if self.blueprint.masks else None
        return Distribution.of(self.blueprint.actions, scores, log_std, mask)

    def estimates(self, steps: Steps, ratios: Array) -> tuple[Array, Array]:
        """Advantages, and targets for the values."""
        raise NotImplementedError


def rows_of(columns: dict[str, tf.Tensor]) -> Rows:
    """Columns such as `before.0` and `before.1` become the list `before`."""
    fields: dict[str, Any] = {}
    for key, column in columns.items():
        name, dot, _ = key.partition(".")
        fields[name] = [*fields.get(name, []), column] if dot else column
    return SimpleNamespace(**fields)


def critic_values(
    networks: Bound, observed: list[tf.Tensor], actions: tf.Tensor
) -> list[tf.Tensor]:
    """Each critic's Q-values, from a network that `Blueprint.critics` has built."""
    return list(keras.tree.flatten(networks["critics"]([*observed, actions])))


def annealed(start: float, end: float, env_steps: int, over: int) -> float:
    return start + (end - start) * min(1, env_steps / over)


def _initial_log_std(actions: Actions) -> Array:
    """The initial log standard deviation of each number of an action.

    With a deviation of 1, a third of a bounded number's samples are clipped, which pulls its mean
    towards a bound. So bounded integers start narrower. Floats keep 1, because the weights of
    existing runs depend on it.
    """
    return np.where(actions.whole & actions.bounded, -1.0, 0.0)


class _LogStd(keras.Layer):
    """A learned log standard deviation, which is the same for every observation."""

    def __init__(self, initial: Array) -> None:
        super().__init__()
        self._initial = initial

    def build(self, shape: tuple[int, ...]) -> None:
        self.log_std = self.add_weight(self._initial.shape, "zeros")
        self.log_std.assign(self._initial)

    def call(self, outputs: tf.Tensor) -> tf.Tensor:
        means = outputs[:, -len(self._initial) :]
        return keras.ops.zeros_like(means) + self.log_std
