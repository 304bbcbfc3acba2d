"""An agent's networks as Keras models, for callbacks, warm starts and histograms.

A learner keeps each network as one flat vector. The networks' Keras variables are only brought up
to date while something looks at them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras

from workers.backend.memory import on_host
from workers.protocols import Arrays, SavedArrays, digest
from workers.rl.agents import Agent
from workers.rl.learner.state import LearnerState


class _AllNetworks(keras.Model):
    """It only holds the networks, so that their layers can be listed together."""

    def __init__(self, models: list[keras.Model]) -> None:
        super().__init__(name="networks")
        self.models = models
        self.built = True


class AgentWeights:
    def __init__(self, agent: Agent, state: LearnerState) -> None:
        self._networks = agent.networks
        self._state = state
        self._all = _AllNetworks([network.model for network in agent.networks.values()])
        self.model = agent.policy
        self.model.optimizer = None

    def get(self) -> Arrays:
        return self._state.get()

    def set(self, arrays: SavedArrays) -> None:
        self._state.set(arrays)

    @contextmanager
    def as_keras(self) -> Iterator[keras.Model]:
        learned = self._state.learned
        for name, network in self._networks.items():
            network.assign(on_host(learned[f"{name}.weights"]))
        yield self._all
        weights = {f"{name}.weights": network.flat() for name, network in self._networks.items()}
        self._state.learned = self._state.learned | weights

    def for_user_code(self) -> AbstractContextManager[Any]:
        return self.as_keras()

    def location(self, variable: keras.Variable) -> list[Any]:
        for name, network in self._networks.items():
            if (start := network.starts.get(id(variable))) is not None:
                return [f"{name}.weights", variable.dtype, start, list(variable.shape)]
        index = [id(each) for each in self._state.frozen].index(id(variable))
        return [f"frozen.{index}", variable.dtype]

    def fingerprint(self) -> str:
        return digest(on_host(self._state.learned[f"{name}.weights"]) for name in self._networks)

    def not_finite(self, arrays: SavedArrays) -> str | None:
        return self._state.not_finite(arrays)
