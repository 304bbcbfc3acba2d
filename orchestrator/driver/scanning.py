"""Having one worker scan a job's streams, while the others wait for its result."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import replace

from orchestrator.driver.plan import EVALUATOR
from orchestrator.driver.pool import Member
from orchestrator.protocols import Role, Setup, TaskInfo, WorkerRole


class Scanning:
    """If the job streams nothing, or its run has stored a scan, no worker waits."""

    def __init__(self, setup: Setup) -> None:
        self.scan = setup.scan
        self._is_needed = bool(setup.spec.data.stream) and setup.purpose != "export"
        self._waiting: dict[Member, Setup] = {}
        self._scanner: tuple[Member, Future[bytes]] | None = None

    def prepare(self, member: Member, setup: Setup) -> Future[TaskInfo]:
        """Start a member's `prepare`. If that must wait, `tick` replaces the returned future."""
        if not self._is_needed or member.role not in ("worker", EVALUATOR):
            return member.call(Role.prepare, setup)
        if self.scan is not None:
            return member.call(Role.prepare, replace(setup, scan=self.scan))
        self._waiting[member] = setup
        return Future()

    def tick(self) -> None:
        if not self._waiting:
            return
        if self._scanner is None or self._scanner[0].lost:
            self._start()
        if self._scanner and self._scanner[1].done():
            self._finish(*self._scanner)

    def _start(self) -> None:
        self._waiting = {member: each for member, each in self._waiting.items() if not member.lost}
        self._scanner = None
        for member, setup in self._waiting.items():
            if member.report and member.role != EVALUATOR:  # it has been placed
                self._scanner = member, member.call(WorkerRole.scan, setup)
                return

    def _finish(self, scanner: Member, call: Future[bytes]) -> None:
        self._scanner = None
        if error := call.exception():  # its pool treats that as any failure to get ready
            assert scanner.preparing
            scanner.preparing.set_exception(error)
            del self._waiting[scanner]
            return
        self.scan = call.result()
        waiting, self._waiting = self._waiting, {}
        for member, setup in waiting.items():
            if not member.lost:
                member.preparing = self.prepare(member, setup)
