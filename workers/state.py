"""All that a worker needs to go on from a step, as the named arrays that a checkpoint holds."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import count
from typing import Any, Protocol

import numpy as np

from workers.comm.communicator import Communicator
from workers.protocols import Arrays, Hooks, SavedArrays, StatePart, digest
from workers.spool import SMALL_BYTES, Spool
from workers.state_file import StateFile
from workers.timeline import Timeline

_HOOKS = "hooks."  # the prefix of their arrays
_LR_REDUCTIONS = "cuts"  # its name in checkpoints


class Weights(StatePart, Protocol):
    """The part of the state that has the model's weights, wherever a kind of job keeps them.

    Callbacks, warm starts and histograms reach the model only through this.
    """

    model: Any  # the `keras.Model` that callbacks are given

    def as_keras(self) -> AbstractContextManager[Any]:
        """Give a `keras.Model` whose variables are the current weights. Changes to them hold."""

    def for_user_code(self) -> AbstractContextManager[Any]:
        """Like `as_keras`, but any use of a weight that this worker lacks is an error."""

    def location(self, variable: Any) -> list[Any]:
        """Where a checkpoint has that variable's value. See `formats/pretrained.py`."""

    def fingerprint(self) -> str:
        """A digest of the weights, without the optimizer's state."""

    def not_finite(self, arrays: SavedArrays) -> str | None:
        """The name of a weight that is NaN or infinite in that copy of the state."""


class Schedules(Protocol):
    now: dict[str, float]  # the values for the coming step

    def set_step(self, done: int, lr_reductions: int = 0) -> None:
        """Move to the values after that many steps (in an RL job, environment steps)."""

    def start_steps(self, done: int) -> None:
        """Make any change that comes once, just before the step after that many."""


class TrainState:
    def __init__(
        self,
        weights: Weights,
        other_parts: Mapping[str, StatePart],
        metric_count: int,
        schedules: Schedules,
        timeline: Timeline,
    ) -> None:
        self.weights = weights
        self.parts: dict[str, StatePart] = {"weights": weights, **other_parts}
        self.hooks = Hooks()
        self.schedules = schedules  # they have no state of their own, and follow the step
        self.timeline = timeline
        self.step = 0
        self.lr_reductions = 0  # how often a plateau has lowered the learning rate
        self.sums = np.zeros(metric_count)  # of the metrics, since they were last logged

    def set_step(self, step: int) -> None:
        self.step = step
        self.schedules.set_step(self.timeline.pace.units_at(step), self.lr_reductions)

    def start_steps(self, lr_reductions: int) -> None:
        """Call this before each stretch of steps."""
        self.lr_reductions = lr_reductions
        self.set_step(self.step)
        self.schedules.start_steps(self.timeline.pace.units_at(self.step))

    def get(self) -> Arrays:
        """Return the whole state, as arrays that no later step changes."""
        counters = {
            "step": np.array(self.step),
            _LR_REDUCTIONS: np.array(self.lr_reductions),
            "sums": self.sums.copy(),
        }
        hooks = {_HOOKS + name: array for name, array in self.hooks.get().items()}
        return self.get_parts() | counters | hooks

    def set(self, arrays: SavedArrays) -> None:
        hook_names = [name for name in arrays if name.startswith(_HOOKS)]
        self.hooks.set({name.removeprefix(_HOOKS): arrays[name] for name in hook_names})
        self.set_parts(arrays)
        self.sums = arrays["sums"].copy()
        self.lr_reductions = int(arrays.get(_LR_REDUCTIONS, 0))  # early checkpoints lack it
        self.set_step(int(arrays["step"]))

    def get_parts(self) -> Arrays:
        """Return what has been learned, without the counters and the hooks."""
        arrays: Arrays = {}
        for part in self.parts.values():
            arrays |= part.get()
        return arrays

    def set_parts(self, arrays: SavedArrays) -> None:
        for part in self.parts.values():
            part.set(arrays)

    def broadcast(self, group: Communicator, leader: int, is_behind: bool) -> None:
        """Every worker calls this. Those that are behind take the leader's state."""
        ours = StateFile.of(self.get()).spool if group.rank == leader else None
        theirs = Spool()
        for start in count(0, SMALL_BYTES):
            block = ours.read(start, start + SMALL_BYTES) if ours else None
            block = group.broadcast(block, leader)
            if is_behind:
                theirs.append(block)
            if len(block) < SMALL_BYTES:
                break
        if is_behind:  # only now that it has arrived whole
            self.set(StateFile(theirs))


def shared_digest(arrays: SavedArrays) -> str:
    """A digest of a copy of the state, which is the same on every worker.

    It leaves out the hooks: a callback that reads the clock differs between workers, harmlessly.
    It leaves out the metric sums too, which begin anew at the end of a run that is then extended.
    """
    return digest(arrays[name] for name in arrays if not name.startswith(_HOOKS) and name != "sums")
