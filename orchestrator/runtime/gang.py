"""Places for the actors that a job starts with: one for each of them, or none at all.

Otherwise two jobs could each hold half of what both need, and wait for ever. One placement group
with a bundle for each actor has that property, but Ray can't give back a part of one. So the gang
waits for such a joint group, and then swaps it for a group for each actor, on the same nodes.
Another job may take some of the room during the swap. The gang then gives back the rest, and waits
for a joint group again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from orchestrator.runtime.resources import Resources

if TYPE_CHECKING:  # it imports Ray, whose settings must be made first
    from orchestrator.runtime.places import PlacementGroup, RayScheduler

# Seconds in which a swap must place one more group. Ray tries a group again at least each second.
SWAP_PATIENCE = 5


class Gang:
    def __init__(
        self, scheduler: RayScheduler, bundle: Resources, spread: bool, clock: Callable[[], float]
    ) -> None:
        self._scheduler = scheduler
        self._bundle = bundle
        self._spread = spread
        self._clock = clock
        self._size = 0
        self._joint: PlacementGroup | None = None
        self._singles: list[PlacementGroup] = []
        self._placed = 0  # how many of the singles, from the first on, are known to be placed
        self._progress_at = 0.0

    def advance(self, size: int) -> list[PlacementGroup] | None:
        """Take the next step, without waiting. Once all are placed, return a group for each."""
        if size != self._size:
            self.give_back()
            self._size = size
        if self._singles:
            return self._check_swap()
        if self._joint is None:
            self._joint = self._scheduler.reserve_together(self._bundle, size, self._spread)
        elif nodes := self._joint.nodes():
            self.give_back()
            self._singles = [self._scheduler.reserve_one(self._bundle, node) for node in nodes]
            self._progress_at = self._clock()
        return None

    def give_back(self) -> None:
        if self._joint:
            self._joint.remove()
        for single in self._singles:
            single.remove()
        self._joint = None
        self._singles = []
        self._placed = 0

    def _check_swap(self) -> list[PlacementGroup] | None:
        while self._placed < self._size and self._singles[self._placed].nodes():
            self._placed += 1
            self._progress_at = self._clock()
        if self._placed == self._size:
            return self._singles
        if self._clock() - self._progress_at > SWAP_PATIENCE:
            self.give_back()
        return None
