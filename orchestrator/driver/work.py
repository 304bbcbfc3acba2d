"""One decision, while the workers carry it out."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from orchestrator.core.errors import GroupBroken
from orchestrator.driver.crew import Crew, Member
from orchestrator.driver.policy import Decision


@dataclass
class Work:
    decision: Decision
    ticket: int
    generation: int
    calls: dict[Member, Future[Any]]  # those that have not ended
    members: list[Member] = field(init=False)
    results: list[Any] = field(default_factory=list)
    broken: str | None = None  # why
    reached: int = 0  # the furthest step of a worker whose group broke
    _interrupted: bool = False

    def __post_init__(self) -> None:
        self.members = list(self.calls)

    @property
    def lost(self) -> list[Member]:
        return [member for member in self.members if member.lost]

    def settle(self, crew: Crew) -> bool:
        """Take what has ended. True once every member has answered, or is lost."""
        trouble = None
        for member, call in list(self.calls.items()):
            if member.lost or call.done():
                del self.calls[member]
                try:
                    self.results.append(crew.outcome(member, call))
                except GroupBroken as error:
                    trouble, self.reached = str(error), max(self.reached, error.step)
        if not self.broken and (trouble or self.lost):
            self.broken = trouble or "a worker was lost"
            for member in self.calls:  # or they would wait in a collective for ever
                member.actor.call("abort", self.generation)
        return not self.calls

    def interrupt(self) -> None:
        if not self._interrupted:
            self._interrupted = True
            for member in self.calls:
                member.actor.call("interrupt", self.ticket)
