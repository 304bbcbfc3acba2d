"""The state of an RL learner that a checkpoint holds. It is the same on every learner."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from workers.backend.memory import on_host
from workers.protocols import Arrays, SavedArrays
from workers.rl import returns
from workers.rl.agents import Agent
from workers.rl.normalization import RETURN, RunningStats
from workers.rl.rollouts import Position, Rollout, pack_rollouts, transitions, unpack_rollouts


@dataclass(frozen=True)
class Experience:
    """What the agent has collected so far. A round makes a new one, committed when it ends."""

    round: int
    positions: tuple[Position, ...]  # by environment
    scales: RunningStats
    running: Array  # by environment: the discounted return of its episode so far
    acting: Array  # with `rl.weights_every`: the weights that the simulators were last sent
    feedback: Array  # [3, transitions]: environments, places and priorities, for the next round
    top: float  # the highest priority so far, which new transitions get
    waiting: tuple[Rollout, ...] = ()  # the last round's rollouts, if replay has yet to get them

    def after(self, rollouts: list[Rollout], history: int, gamma: float) -> Experience:
        positions = list(self.positions)
        running = self.running.copy()
        rows: dict[str, list[Array]] = {name: [] for name in self.scales.watched}
        for each in rollouts:
            positions[each.env] = each.end
            for name in rows.keys() - {RETURN}:
                rows[name].append(each.slots[name][history:])
            if RETURN in rows:
                at, goes_on = transitions(each.slots, history)
                rewards = each.slots["reward"][at]
                sums, running[each.env] = returns.running(
                    rewards, goes_on, gamma, running[each.env]
                )
                rows[RETURN].append(sums)
        scales = self.scales.updated({name: np.concatenate(parts) for name, parts in rows.items()})
        return replace(self, positions=tuple(positions), scales=scales, running=running)


class LearnerState:
    def __init__(self, agent: Agent, scales: RunningStats) -> None:
        envs = agent.blueprint.rl.envs
        self._acting = f"{agent.actor}.weights"
        self._memory_size = agent.memory_size
        self._slot_type = agent.slot_type
        self.frozen = [
            variable
            for network in agent.networks.values()
            for variable in network.model.non_trainable_variables
            if id(variable) not in network.starts
        ]
        # Flat arrays or tensors: each network's weights, and what its objective adds to them.
        self.learned: dict[str, Any] = {f"{k}.weights": n.flat() for k, n in agent.networks.items()}
        self.experience = Experience(
            round=0,
            positions=(Position(),) * envs,
            scales=scales,
            running=np.zeros(envs),
            acting=np.zeros(0, np.float32),
            feedback=np.zeros((3, 0)),
            top=1.0,
        )

    @property
    def weights(self) -> Array:
        """The flat weights of the network that holds the policy."""
        weights: Array = on_host(self.learned[self._acting])
        return weights

    def get(self) -> Arrays:
        experience = self.experience
        return {
            **{name: np.array(on_host(value)) for name, value in self.learned.items()},
            **{f"frozen.{i}": np.array(variable.numpy()) for i, variable in enumerate(self.frozen)},
            **{f"position.{i}": each.to_array() for i, each in enumerate(experience.positions)},
            **{f"scale.{name}": moments for name, moments in experience.scales.moments.items()},
            **{f"largest.{name}": value for name, value in experience.scales.largest.items()},
            **{name: np.array(getattr(experience, name)) for name in _PLAIN},
            **{_WAITING + key: array for key, array in pack_rollouts(experience.waiting).items()},
        }

    def set(self, arrays: SavedArrays) -> None:
        before = self.experience
        self.learned = {name: arrays[name] for name in self.learned}
        for index, variable in enumerate(self.frozen):
            variable.assign(arrays[f"frozen.{index}"])
        positions = (arrays[f"position.{i}"] for i in range(len(before.positions)))
        waiting = {
            key.removeprefix(_WAITING): arrays[key] for key in arrays if key.startswith(_WAITING)
        }
        self.experience = Experience(
            int(arrays["round"]),
            tuple(Position.from_array(each, self._memory_size) for each in positions),
            RunningStats(
                {name: arrays[f"scale.{name}"] for name in before.scales.moments},
                {name: arrays[f"largest.{name}"] for name in before.scales.largest},
            ),
            arrays["running"],
            arrays["acting"],
            arrays["feedback"],
            float(arrays["top"]),
            tuple(unpack_rollouts(waiting, self._slot_type, self._memory_size)),
        )

    def not_finite(self, arrays: SavedArrays) -> str | None:
        return next((name for name in self.learned if not np.isfinite(arrays[name]).all()), None)


_PLAIN = ("round", "running", "acting", "feedback", "top")
_WAITING = "waiting."
