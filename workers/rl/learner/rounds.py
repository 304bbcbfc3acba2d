"""The feed of an RL job. In a round, the environments step, and then the learners update."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.protocols import Pace
from workers.comm.communicator import Communicator
from workers.protocols import Arrays
from workers.rl.acting import Exploration
from workers.rl.agents import Agent
from workers.rl.learner.collecting import Collector
from workers.rl.learner.simulators import Simulators
from workers.rl.learner.state import Experience, LearnerState
from workers.rl.messages import RolloutRequest
from workers.rl.rollouts import Rollout
from workers.rl.spaces import Stacks

CHUNK_BYTES = 32 << 20  # of batches in one call of the graph
Samples = dict[str, Any]  # the values that each metric averages
Collected = tuple[Experience, list[Rollout]]  # a round's rollouts, and the experience after them


@dataclass(frozen=True)
class RoundBatches:
    """A round's batches. Taking a chunk, and calling `conclude`, may each run a collective."""

    chunks: Iterator[Arrays]  # columns of [steps, held shards, rows, ...]
    # Given the errors of [steps, held shards, rows], it returns the experience to commit.
    conclude: Callable[[Array], tuple[Experience, Samples]]
    # Only on-policy: this learner's shards of all the round's rows, taken as one batch.
    whole_round: Callable[[], list[Arrays]] = list


class ShardLayout:
    """Which rows of a batch each shard has. A sequence of rows is never cut between shards.

    All shards have the same size. The rows that pad the last ones repeat others, with a share of 0.
    """

    def __init__(self, rows: int, shards: int, sequence_steps: int) -> None:
        sequences_per_shard = -(-rows // (shards * sequence_steps))
        places = np.arange(shards * sequences_per_shard * sequence_steps).reshape(shards, -1)
        self.places = places % rows  # [shards, rows of a shard]
        self._shares = _to_float32((places < rows) / rows)
        self._shard_indices = (places // places.shape[1]).astype(np.int32)

    def arrange(self, columns: Arrays, held: range) -> Arrays:
        """Reshape flat columns to [steps, held shards, rows, ...], and add the layout's own."""
        shares = self._shares[held]
        chunk = {
            name: _to_float32(array).reshape(-1, *shares.shape, *array.shape[1:])
            for name, array in columns.items()
        }
        shape = chunk["action"].shape[:3]
        chunk["share"] = np.broadcast_to(shares, shape)
        chunk["shard"] = np.broadcast_to(self._shard_indices[held], shape)
        return chunk


class RoundFeed:
    """The number of learners decides only which shards each one gets, never what is in them."""

    LOGGED: tuple[str, ...] = ("return_mean", "policy_lag")
    pace: Pace

    def __init__(self, agent: Agent, state: LearnerState, simulators: Simulators) -> None:
        spec = agent.blueprint.spec
        self._agent = agent
        self._state = state
        self._blueprint = agent.blueprint
        self._hparams = agent.hparams
        self._rl = agent.blueprint.rl
        self._collector = Collector(agent, simulators)
        self._units = self._rl.envs * self._hparams.rollout_steps  # environment steps in a round
        self._batch_size = spec.train.batch_size
        self._shards = spec.train.shards or 1
        self._layout = ShardLayout(self._batch_size, self._shards, agent.sequence_steps)

    def stream(
        self, steps: range, communicator: Communicator
    ) -> Generator[RoundBatches, None, None]:
        for _ in steps[:: self.pace.steps]:
            round_batches = self._round_batches(self._state.experience, communicator)
            if round_batches is None:
                return
            yield round_batches

    def commit(self, feedback: Experience) -> None:
        self._state.experience = replace(feedback, round=feedback.round + 1)

    def example(self) -> Arrays:
        """One shard's columns for one step, for tracing."""
        raise NotImplementedError

    def _round_batches(self, before: Experience, communicator: Communicator) -> RoundBatches | None:
        """Collect a round, and return its batches, or None if that was interrupted."""
        raise NotImplementedError

    def _begin_collecting(
        self, before: Experience, communicator: Communicator, exploration: Exploration | None = None
    ) -> Callable[[], Collected]:
        """Set the simulators going, and return a function that waits for them."""
        every = self._rl.weights_every
        weights = self._state.weights
        if every > 1:
            weights = before.acting if before.round % every else weights
            before = replace(before, acting=weights)
        request = RolloutRequest(
            dict(enumerate(before.positions)),
            self._hparams.rollout_steps,
            before.round - before.round % every,
            exploration or self._agent.exploration(weights, self._env_steps(before)),
            before.scales.normalizer,
            self._agent.memory_size,
        )
        wait = self._collector.begin(request, weights, communicator)

        def finish() -> Collected:
            rollouts = wait()
            return before.after(rollouts, self._rl.history, self._hparams.gamma), rollouts

        return finish

    def _env_steps(self, experience: Experience) -> int:
        return self.pace.lead + experience.round * self.pace.units

    def _samples(self, experience: Experience, rollouts: list[Rollout]) -> Samples:
        returns = np.concatenate([each.returns for each in rollouts])
        lags = [experience.round - each.round for each in rollouts]
        can_lag = self._rl.mode == "async" or self._rl.weights_every > 1
        return {"return_mean": returns, "policy_lag": lags * can_lag}

    @cached_property
    def spans(self) -> list[slice]:
        """The round's steps, in chunks."""
        row_bytes = sum(column.nbytes for column in self.example().values())
        most = max(1, CHUNK_BYTES // (row_bytes * self._shards))
        return [
            slice(start, min(start + most, self.pace.steps))
            for start in range(0, self.pace.steps, most)
        ]

    def _observed(self, name: str, stacks: Stacks, experience: Experience) -> Arrays:
        encoded = self._blueprint.observations.encode(stacks, experience.scales.normalizer)
        return {f"{name}.{index}": array for index, array in enumerate(encoded)}

    def _blank(self, observed: list[str], numbers: list[str], masks: list[str]) -> Arrays:
        blueprint = self._blueprint
        rows = self._layout.places.shape[1]
        parts = list(enumerate(blueprint.observations.blank(rows)))
        noise = self._agent.noise(np.random.default_rng(0), (rows,))
        mask = np.ones((rows, blueprint.actions.choices.options), bool)
        return {
            **{f"{name}.{index}": array for name in observed for index, array in parts},
            **dict.fromkeys([*numbers, "share"], np.zeros(rows, np.float32)),
            **dict.fromkeys(masks if blueprint.masks else [], mask),
            **{name: _to_float32(array) for name, array in noise.items()},
            "shard": np.zeros(rows, np.int32),
            "action": blueprint.actions.blank(rows),
        }


def _to_float32(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype == np.float64 else array
