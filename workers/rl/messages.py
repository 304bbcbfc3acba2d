"""The requests and results that pass between learners and simulators."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from orchestrator.formats.arrays import Array
from workers.rl import acting
from workers.rl.acting import Exploration
from workers.rl.actions import Actions
from workers.rl.rollouts import Position, Rollout
from workers.rl.spaces import Normalizer, Stacks


@dataclass(frozen=True)
class RolloutRequest:
    """Asks for a rollout of each environment from its position, whichever simulator ran it last."""

    positions: dict[int, Position]
    steps: int
    round: int
    exploration: Exploration
    normalizer: Normalizer
    memory_size: int = 0  # of a recurrent policy

    # A user's agent may define its exploration inside a function, which only cloudpickle can send.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"exploration": cloudpickle.dumps(self.exploration)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, exploration=cloudpickle.loads(state["exploration"]))


@dataclass(frozen=True)
class EpisodeRequest:
    """Asks for the returns of the greedy policy on new episodes.

    The request is made of units. A unit is one evaluation episode, or one CEM candidate.
    """

    seeds: dict[int, int]  # by unit: the seed of its first episode. Later seeds count up.
    steps: int  # the most steps that a unit takes
    normalizer: Normalizer
    again: bool = False  # whether a unit starts new episodes until its steps are used up
    filmed: int | None = None  # the unit to record on video
    watch: bool = False  # whether to return each unit's observations, for the normaliser
    memory_size: int = 0  # of a recurrent policy
    greedy: Callable[[Array, Actions], Array] = acting.greedy  # from outputs to actions


Request = RolloutRequest | EpisodeRequest


@dataclass(frozen=True)
class ActionRequest:
    """A simulator's request for the policy's outputs. It pauses until the learner answers."""

    units: Array  # for each row: its environment, or its unit of an `EpisodeRequest`
    encoded: list[Array]  # the observation's parts, and then any memory


@dataclass(frozen=True)
class RolloutResult:
    rollouts: list[Rollout]
    caveats: list[str]  # reasons why the run is not reproducible
    warnings: dict[str, str] = field(default_factory=dict)  # the simulator's so far, by topic


@dataclass(frozen=True)
class EpisodeEnd:
    total_reward: float
    length: int
    info: dict[str, float]  # the numbers in its last `info`


@dataclass
class Outcome:
    """The result of one unit of an `EpisodeRequest`."""

    # Each finished episode. If none finished, the one that was cut short.
    episodes: list[EpisodeEnd] = field(default_factory=list)
    frames: Stacks = field(default_factory=list)  # only if the request set `watch`
    video: bytes | None = None
    warnings: dict[str, str] = field(default_factory=dict)  # as in `RolloutResult`

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self.episodes]
