"""Taking a checkpoint from the workers to the store, while they train on."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import asdict
from typing import Any

from orchestrator.core.checkpoints import Checkpoint, Checkpoints
from orchestrator.core.errors import RunFailed
from orchestrator.core.roles import Files
from orchestrator.driver.crew import Crew, Member
from orchestrator.driver.progress import Progress


class Saver:
    """One checkpoint at a time. Every worker holds a copy, so any survivor can hand it over."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        keep: int,
        crew: Crew,
        writer: Executor,
        on_saved: Callable[[Progress], None],
    ) -> None:
        self.newest = Progress()  # written, or under way
        self._checkpoints, self._keep, self._crew = checkpoints, keep, crew
        self._writer, self._on_saved = writer, on_saved
        self._collecting: dict[Member, Future[Any]] = {}
        self._writing: Future[None] | None = None

    @property
    def holders(self) -> list[Member]:
        """Those whose copies are being collected. The first is asked for the files."""
        return list(self._collecting)

    @property
    def busy(self) -> bool:
        return bool(self._collecting) or self._writing is not None

    def calls(self) -> list[Future[Any]]:
        return [*self._collecting.values(), *filter(None, [self._writing])]

    def begin(self, progress: Progress, holders: list[Member]) -> None:
        self.newest = progress
        self._ask(holders)

    def tick(self) -> None:
        if self._writing is not None and self._writing.done():
            written, self._writing = self._writing, None
            written.result()
            self._on_saved(self.newest)
        if self._collecting and all(m.lost or c.done() for m, c in self._collecting.items()):
            calls = self._collecting
            copies = list(filter(None, (self._crew.outcome(m, c) for m, c in calls.items())))
            self._collecting = {}
            if len({copy.digest for copy in copies}) > 1:
                raise RunFailed(
                    f"the workers hold different weights at step {self.newest.step}. Their "
                    "hardware differs or is faulty, or the optimizer is not deterministic."
                )
            if files := next((copy.files for copy in copies if copy.files), None):
                self._writing = self._writer.submit(self._write, self.newest, files)
            else:  # with no survivor at all, the run goes back to the last checkpoint
                self._ask([member for member in calls if not member.lost])

    def _ask(self, holders: list[Member]) -> None:
        self._collecting = {m: m.actor.call("collect", m is holders[0]) for m in holders}

    def _write(self, progress: Progress, files: Files) -> None:
        self._checkpoints.write(Checkpoint(progress.step, asdict(progress), files))
        self._checkpoints.prune(self._keep, progress.best["step"] if progress.best else None)
