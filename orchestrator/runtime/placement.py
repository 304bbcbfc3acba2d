"""Which place each of a job's actors has. Each has its own, so it can give that back, or move."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.protocols import RoleSpec
from orchestrator.runtime.gang import Gang
from orchestrator.runtime.resources import Resources

if TYPE_CHECKING:  # it imports Ray, whose settings must be made first
    from orchestrator.runtime.places import PlacementGroup, RayScheduler

Slot = tuple[str, int]  # a role's name and an index: an actor, and each that replaces it


@dataclass(frozen=True)
class _Request:
    role: RoleSpec
    index: int
    start: Callable[[PlacementGroup], None]


class Placement:
    def __init__(
        self,
        scheduler: RayScheduler,
        bundle_of: Callable[[RoleSpec], Resources],
        is_shared: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`is_shared` says that other jobs may want the same room, and that nodes may leave."""
        self._scheduler = scheduler
        self._bundle_of = bundle_of
        self._is_shared = is_shared
        self._clock = clock
        self._places: dict[Slot, PlacementGroup] = {}
        self._next_places: dict[Slot, PlacementGroup] = {}  # what `relocate` has asked for
        self._gangs: dict[str, Gang] = {}  # of the roles that wait for their first places
        self._started_roles: set[str] = set()
        self._waiting: dict[Slot, _Request] = {}  # in a gang, or behind one

    def request(self, role: RoleSpec, index: int, start: Callable[[PlacementGroup], None]) -> None:
        """Call `start` with the actor's place: now, or in a later `advance`.

        Actors that the job can do without wait for the gangs, whose room they could else take.
        """
        is_required = index < role.at_start
        needs_gang = self._is_shared and role.at_start > 1 and role.name not in self._started_roles
        if is_required and needs_gang and role.name not in self._gangs:
            spread = role.keeps_state  # to use several nodes' memory
            self._gangs[role.name] = Gang(
                self._scheduler, self._bundle_of(role), spread, self._clock
            )
        must_wait = role.name in self._gangs if is_required else bool(self._gangs)
        if must_wait:
            self._waiting[role.name, index] = _Request(role, index, start)
        else:
            start(self._choose_place(role, index))

    def advance(self) -> None:
        """Start the waiting actors that can be started. This never waits for room."""
        for name in list(self._gangs):
            self._advance_gang(name)
        if not self._gangs:
            for slot in list(self._waiting):
                request = self._waiting.pop(slot)
                request.start(self._choose_place(request.role, request.index))

    def relocate(self, role: RoleSpec, index: int) -> None:
        slot = role.name, index
        if self._is_shared and slot in self._places and slot not in self._next_places:
            self._next_places[slot] = self._scheduler.reserve_one(self._bundle_of(role))

    def release(self, slot: Slot) -> None:
        self._waiting.pop(slot, None)
        for places in self._next_places, self._places:
            if place := places.pop(slot, None):
                place.remove()

    def on_draining_nodes(self, slots: list[Slot]) -> list[Slot]:
        draining = self._scheduler.draining_nodes() if self._is_shared and slots else set()
        if not draining:
            return []
        placed = [slot for slot in slots if slot in self._places]
        return [slot for slot in placed if draining.intersection(self._places[slot].nodes())]

    def close(self) -> None:
        while self._gangs:
            self._gangs.popitem()[1].give_back()
        for slot in [*self._waiting, *self._places]:
            self.release(slot)
        self._started_roles.clear()

    def _advance_gang(self, name: str) -> None:
        members = [
            request
            for request in self._waiting.values()
            if request.role.name == name and request.index < request.role.at_start
        ]
        if not members:  # all were released while they waited
            self._gangs.pop(name).give_back()
        elif places := self._gangs[name].advance(len(members)):
            del self._gangs[name]
            self._started_roles.add(name)
            for request, place in zip(members, places, strict=True):
                del self._waiting[name, request.index]
                self._places[name, request.index] = place
                request.start(place)

    def _choose_place(self, role: RoleSpec, index: int) -> PlacementGroup:
        """Keep the best place that the slot has, or ask for one, and give back any other.

        The place that `relocate` asked for is best. But while that has found no room, the old one
        is kept if its node is staying: were it given back, another job could take it.
        """
        slot = role.name, index
        held = [places.pop(slot) for places in (self._next_places, self._places) if slot in places]
        usable = held
        if self._is_shared and held:
            draining = self._scheduler.draining_nodes()
            nodes = {place: place.nodes() for place in held}
            usable = [place for place in held if not draining.intersection(nodes[place])]
            usable.sort(key=lambda place: not nodes[place])
        chosen = usable[0] if usable else self._scheduler.reserve_one(self._bundle_of(role))
        for place in held:
            if place is not chosen:
                place.remove()
        self._places[slot] = chosen
        return chosen
