"""What the driver needs from the work that plugs into it: `Training`, `Inference`, `ScriptFit`."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any, Protocol

from orchestrator.driver.operation import Operation
from orchestrator.driver.pool import Listener, Member
from orchestrator.errors import OrchError


class Workload(Listener, Protocol):
    """It decides what the actors do. Like the driver, it never waits for an actor in a tick."""

    @property
    def is_stopping(self) -> bool:
        """Whether the work is about to end, so that no actor should be started."""

    @property
    def group_may_grow(self) -> bool:
        """Whether a worker without the state may join the group now."""

    def update(self) -> None:
        """Advance whatever runs beside the operations. This is called at every tick."""

    def start_next(self) -> None:
        """Start an operation, wait, or end the driver. This is called when no operation runs."""

    def should_interrupt(self, operation: Operation[Any]) -> bool:
        """Whether the workers should return early from the running operation."""

    def background_calls(self) -> list[Future[Any]]:
        """Calls outside the operation whose end should wake the driver."""

    def releasable(self, leavers: list[Member]) -> list[Member]:
        """Which of these idle actors, that were told to terminate, can go with nothing lost."""

    def on_broken(self, operation: Operation[Any]) -> None:
        """An operation has failed. Count that against the retry budget."""

    def on_error(self, error: OrchError) -> None:
        """A tick raised an error from which the driver can't recover."""
