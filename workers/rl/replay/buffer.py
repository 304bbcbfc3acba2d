"""Prioritised replay, with a ring buffer of slots for each environment. See `rollouts.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from workers.protocols import Arrays
from workers.rl.replay.sum_tree import SumTrees
from workers.rl.returns import n_step
from workers.rl.rollouts import frame_fields, stacks_at


def draws(totals: Array, uniform: Array) -> tuple[Array, Array]:
    """Turn uniform numbers of [batches, rows] into rings, and offsets into their priorities.

    The sampling is stratified: each row of a batch comes from its own equal slice of the total
    priority.
    """
    ends = np.cumsum(totals)
    rows = uniform.shape[1]
    points = (np.arange(rows) + uniform) / rows * ends[-1]
    rings = np.minimum(np.searchsorted(ends, points, "right"), np.flatnonzero(totals)[-1])
    return rings, np.maximum(0, points - (ends - totals)[rings])


def priorities(errors: Array, alpha: float) -> Array:
    """Priorities from TD errors (Schaul et al., 2016). All are above 0, so any can be drawn."""
    return (np.abs(errors, dtype=float) + 1e-6) ** alpha


def importance(drawn: Array, beta: float) -> Array:
    """Importance-sampling weights for priorities of [batches, rows]. A batch's largest is 1."""
    weights: Array = (drawn.min(1, keepdims=True) / drawn) ** beta
    return weights


@dataclass(frozen=True)
class NStepSettings:
    """The settings by which slots are read as n-step transitions."""

    history: int
    n_step: int
    gamma: float


class RingBuffers:
    def __init__(
        self, rings: int, capacity: int, slot: np.dtype[Any], settings: NStepSettings
    ) -> None:
        self.capacity = capacity
        self._settings = settings
        self.slots = np.zeros((rings, capacity), slot)  # memory is only taken as it is written
        self.heads = np.zeros(rings, np.int64)  # the slots ever written to each ring
        self.priorities = SumTrees(rings, capacity)  # 0 where no transition can be read

    def add(self, rollouts: list[tuple[int, Array]], priority: float) -> None:
        """Add each rollout's slots to its ring."""
        history = self._settings.history
        changes = []
        for ring, slots in rollouts:
            weights = priority * (slots["age"] > 0)
            if self._continues_ring(ring, slots[history - 1 : history + 1]):
                slots, weights = slots[history:], weights[history:]
            else:
                # The rollout doesn't continue the ring. Store its history frames too, with ages
                # that make them look like the start of an episode.
                slots = slots.copy()
                weights[:history] = 0
                slots["age"][:history] = np.minimum(slots["age"][:history], np.arange(history))
            self.write(ring, int(self.heads[ring]), slots)
            # The next `history` transitions have had their frames overwritten: zero them too.
            places = np.arange(self.heads[ring] - len(slots), self.heads[ring] + history)
            rings = np.full(len(places), ring)
            changes.append(
                (rings, places % self.capacity, np.concatenate([weights, np.zeros(history)]))
            )
        if changes:
            self.priorities.set(*map(np.concatenate, zip(*changes, strict=True)))

    def write(self, ring: int, start: int, slots: Array) -> None:
        self.slots[ring, np.arange(start, start + len(slots)) % self.capacity] = slots
        self.heads[ring] = start + len(slots)

    def read(self, ring: int, start: int) -> Array:
        """A copy of the ring's slots from number `start` on."""
        return np.asarray(self.slots[ring, np.arange(start, self.heads[ring]) % self.capacity])

    def sample(self, rings: Array, offsets: Array) -> Arrays:
        """The transitions at those offsets into their rings' total priorities."""
        at = self.priorities.find(rings, offsets)
        slots = self.slots
        settings = self._settings
        steps = np.arange(settings.n_step)
        ahead = rings[:, None], (at[:, None] + steps) % self.capacity
        written = steps <= ((self.heads[rings] - 1 - at) % self.capacity)[:, None]
        inside = written & (slots["age"][ahead] > 0)
        rewards, taken = n_step(slots["reward"][ahead], inside, settings.gamma)
        last = (at + taken - 1) % self.capacity
        before = stacks_at(slots, (at - 1) % self.capacity, settings.history, rings)
        after = stacks_at(slots, last, settings.history, rings)
        has_masks = "mask" in (slots.dtype.names or ())
        return {
            **({"next_mask": slots["mask"][rings, last]} if has_masks else {}),
            **{f"before.{part}": array for part, array in enumerate(before)},
            **{f"after.{part}": array for part, array in enumerate(after)},
            "action": slots["action"][rings, at],
            "reward": rewards,
            "discount": settings.gamma**taken * ~slots["terminal"][rings, last],
            "place": at,
            "priority": self.priorities.get(rings, at),
        }

    def _continues_ring(self, ring: int, seam: Array) -> bool:
        """Whether a rollout can be appended without its history frames.

        `seam` holds the rollout's last history slot and its first new slot.
        """
        last = self.slots[ring, (self.heads[ring] - 1) % self.capacity]
        before, first = seam
        names = ["age", *frame_fields(seam)]
        is_last = self.heads[ring] and all(last[n].tobytes() == before[n].tobytes() for n in names)
        return bool(is_last or first["age"] == 0)
