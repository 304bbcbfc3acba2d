"""The format of experience, as simulators send it and as replay stores it.

Each environment produces a sequence of slots, one for each observation. A slot also holds the
action that led to the observation, and the reward that came with it. Its age is the number of steps
since the episode began: a slot of age 0 begins an episode, and every other slot ends a transition.
So each frame is stored once, including an episode's last. Frame stacks and n-step returns use the
ages to stop at an episode's boundary.

If the job has them, a slot ends with what the policy acts on besides the observation: the action
mask, and a recurrent policy's memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from workers.protocols import Arrays
from workers.rl.actions import Actions
from workers.rl.spaces import Observations, Stacks


def slot_type(
    observations: Observations, actions: Actions, is_masked: bool = False, memory_size: int = 0
) -> np.dtype[Any]:
    return np.dtype(
        [
            ("age", "int32"),
            ("action", actions.dtype, actions.shape),
            ("log_prob", "float32"),  # of the action, under the policy that chose it
            ("reward", "float32"),
            ("terminal", "bool"),  # the episode terminated, and was not merely truncated
            *((part.name, part.dtype, part.shape) for part in observations.parts),
            *([("mask", "bool", (actions.choices.options,))] if is_masked else []),
            *([("memory", "float32", (memory_size,))] if memory_size else []),
        ]
    )


def frame_fields(slots: Array) -> list[str]:
    """The names of the fields that hold the observation's parts."""
    return [name for name in slots.dtype.names or () if name.startswith("observation")]


def transitions(slots: Array, history: int) -> tuple[Array, Array]:
    """The indices of the slots that end transitions, and whether each one's episode goes on."""
    ends_transition = slots["age"][history:] > 0
    next_ends_transition = np.append(ends_transition[1:], True)
    return history + np.flatnonzero(ends_transition), next_ends_transition[ends_transition]


def stacks_at(slots: Array, at: Array, history: int, row: Array | None = None) -> Stacks:
    """The last `history` frames up to each slot in `at`, padded with the episode's first frame.

    `slots` has shape [time], or [rings, time] if `row` gives each index's ring. Time wraps around.
    """
    if row is None:
        slots = slots[None]
        row = np.zeros_like(at)
    back = np.minimum(np.arange(history)[::-1], slots["age"][row, at][:, None])
    times = (at[:, None] - back) % slots.shape[1]
    return [slots[name][row[:, None], times] for name in frame_fields(slots)]


@dataclass(frozen=True)
class Position:
    """All that restores an environment: the episode, which fixes the seed, and its actions."""

    time: int = 0  # the steps taken, over all episodes
    episode: int = -1
    age: int = 0  # the steps taken in this episode
    checksum: int = 0  # of the last frame
    action_log: bytes = b""  # the episode's actions. Empty once there are too many to keep.
    # A recurrent policy's, as float32. It is no part of where the environment stands.
    memory: bytes = field(default=b"", compare=False)

    def to_array(self) -> Array:
        numbers = np.array([self.time, self.episode, self.age, self.checksum], np.int64)
        return np.frombuffer(numbers.tobytes() + self.memory + self.action_log, np.uint8)

    @classmethod
    def from_array(cls, array: Array, memory_size: int = 0) -> Position:
        time, episode, age, checksum = np.frombuffer(array[:32].tobytes(), np.int64).tolist()
        memory, action_log = np.split(array[32:], [4 * memory_size])
        return cls(time, episode, age, checksum, action_log.tobytes(), memory.tobytes())


@dataclass(frozen=True)
class Rollout:
    env: int
    round: int  # the round whose weights chose the actions
    slots: Array  # the first `history` slots repeat the frames from before the rollout
    end: Position
    returns: Array  # of the episodes that ended in it


def pack_rollouts(rollouts: Iterable[Rollout]) -> Arrays:
    """The rollouts as plain arrays, four for each, so that learners can all-gather them."""
    arrays: Arrays = {}
    for index, rollout in enumerate(rollouts):
        fields = (
            np.array([rollout.env, rollout.round]),
            rollout.slots.view(np.uint8),
            rollout.end.to_array(),
            rollout.returns,
        )
        arrays |= {f"{index}.{i}": array for i, array in enumerate(fields)}
    return arrays


def unpack_rollouts(arrays: Arrays, slot: np.dtype[Any], memory_size: int) -> list[Rollout]:
    rollouts = []
    for index in range(len(arrays) // 4):
        numbers, slots, end, returns = (arrays[f"{index}.{i}"] for i in range(4))
        env, round_ = numbers.tolist()
        position = Position.from_array(end, memory_size)
        rollouts.append(Rollout(env, round_, slots.view(slot), position, returns))
    return rollouts
