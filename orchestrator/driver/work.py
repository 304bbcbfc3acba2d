"""One decision, while the workers carry it out."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.errors import GroupBroken
from orchestrator.driver.crew import Member
from orchestrator.driver.policy import Decision


@dataclass
class Work:
    decision: Decision
    ticket: int
    generation: int
    calls: dict[Member, Future[Any]]  # those that have not ended
    began: float
    relies_on: list[Member] = field(default_factory=list)  # the services that the workers call
    sequels: dict[Member, Iterator[Future[Any]]] = field(default_factory=dict)  # further calls
    members: list[Member] = field(init=False)
    results: list[Any] = field(default_factory=list)
    broken: str | None = None  # why
    reached: int = 0  # the furthest step of a worker whose group broke
    _interrupted: bool = False

    def __post_init__(self) -> None:
        self.members = list(self.calls)

    @property
    def lost(self) -> list[Member]:
        return [m for m in self.members + self.relies_on if m.lost and not m.is_dismissed]

    def settle(self) -> bool:
        """Take what has ended. True once every member has answered, or is lost."""
        trouble = None
        for member, call in list(self.calls.items()):
            if member.lost or call.done():
                del self.calls[member]
                try:
                    self.results.append(member.outcome(call))
                except GroupBroken as error:
                    trouble, self.reached = str(error), max(self.reached, error.step)
                    self._drop(error)
                if not member.lost and (sequel := next(self.sequels.get(member, iter([])), None)):
                    self.calls[member] = sequel
        if not self.broken and (trouble or self.lost):
            self.broken = trouble or f"{self.lost[0]} was lost"
            for member in self.calls:  # or they would wait for it for ever
                if member.role == "worker":
                    member.actor.call("abort", self.generation)
        return not self.calls

    def interrupt(self) -> None:
        if not self._interrupted:
            self._interrupted = True
            for member in self.calls:
                member.actor.call("interrupt", self.ticket)

    def _drop(self, error: GroupBroken) -> None:
        """A worker may find a service dead before the heartbeat does."""
        for member in self.relies_on:
            if (member.role, member.index) == error.lost and not member.lost:
                member.crew.drop(member, str(error))
