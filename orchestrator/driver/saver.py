"""Taking a checkpoint from the workers to the store, while they train on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import asdict, dataclass
from typing import Any

from orchestrator.driver.loading import PieceFile
from orchestrator.driver.operation import CallSequence
from orchestrator.driver.pool import Member
from orchestrator.driver.progress import Progress
from orchestrator.errors import ActorLost, RunFailed
from orchestrator.protocols import Checkpointed, Saved, WorkerRole
from orchestrator.runs.checkpoints import Checkpoint, Checkpoints


@dataclass(frozen=True)
class SaveRequest:
    progress: Progress
    is_interim: bool = False
    is_in_doubt: bool = False  # it may yet fail an audit, so it displaces no earlier checkpoint


class Saver:
    """One checkpoint at a time. Every worker holds a copy, so any survivor can hand it over."""

    def __init__(
        self,
        checkpoints: Checkpoints,
        keep: int,
        writer: Executor,
        on_saved: Callable[[SaveRequest, str], None],
    ) -> None:
        """`on_saved` also gets the digest of the workers' state."""
        self.newest = Progress()  # written, or under way. Interim checkpoints don't count.
        self.request = SaveRequest(self.newest)  # the latest
        self._digest = ""
        self._checkpoints = checkpoints
        self._keep = keep
        self._writer = writer
        self._on_saved = on_saved
        self._worker_calls: dict[Member, Future[Saved]] = {}
        self._service_calls: dict[Member, Future[Saved]] = {}
        self._services: list[Member] = []
        self._events_written: Future[None]
        self._copying: CallSequence | None = None  # a large state's pieces, into `_fetched`
        self._fetched = PieceFile()
        self._writing: Future[bool] | None = None
        self._stored_pieces: set[str] = set()  # written by this driver, and safe from pruning

    @property
    def holders(self) -> list[Member]:
        """The workers whose copies are being collected. The first is asked for the files."""
        return list(self._worker_calls)

    @property
    def needed_actors(self) -> list[Member]:
        """The actors that have yet to hand their part over."""
        return [*self._worker_calls, *self._services] if self.busy else []

    @property
    def busy(self) -> bool:
        return bool(self._worker_calls) or self._writing is not None

    def calls(self) -> list[Future[Any]]:
        calls: list[Future[Any]] = [*self._worker_calls.values(), *self._service_calls.values()]
        calls = [call for call in calls if not call.done()]
        if self._copying and self._copying.call:
            calls.append(self._copying.call)
        if self._writing:
            calls.append(self._writing)
        return calls

    def begin(
        self,
        request: SaveRequest,
        workers: list[Member],
        services: list[Member],
        events_written: Future[None],
    ) -> None:
        """Collect the copies that those actors have just made.

        The checkpoint is written only after the events so far, because a driver that resumes from
        it won't log or score those steps again.
        """
        self.request = request
        if not request.is_interim:
            self.newest = request.progress
        self._fetched = PieceFile()
        self._services = services
        self._events_written = events_written
        self._service_calls = {m: m.call(Checkpointed.collect, True) for m in services}
        self._ask_workers(workers)

    def start_from(self, progress: Progress) -> None:
        """The run has gone back to that checkpoint, perhaps because a stored piece is damaged."""
        self.newest = progress
        self._stored_pieces = set()

    def tick(self) -> None:
        writing = self._writing
        if writing is not None and writing.done():
            self._writing = None
            if writing.result():
                self._on_saved(self.request, self._digest)
        if self._copying and not self._copying.advance():
            return
        self._copying = None
        calls = self._worker_calls | self._service_calls
        if self._worker_calls and all(m.lost or call.done() for m, call in calls.items()):
            self._gather()

    def _gather(self) -> None:
        """If no worker is left, or a service is gone, this checkpoint is given up.

        For a large state this runs twice: to fetch its pieces, and then to have them written.
        """
        calls = self._worker_calls
        copies = {m: copy for m, call in calls.items() if (copy := m.outcome(call))}
        parts = {m: part for m, call in self._service_calls.items() if (part := m.outcome(call))}
        self._worker_calls = {}
        if len({copy.digest for copy in copies.values()}) > 1:
            raise RunFailed(
                f"the workers hold different weights at step {self.request.progress.step}. "
                "Their hardware differs or is faulty, or the optimizer is not deterministic."
            )
        if len(parts) == len(self._service_calls):
            self._take_from(calls, copies, parts)
        if not self._worker_calls:
            self._service_calls = {}

    def _take_from(
        self,
        calls: dict[Member, Future[Saved]],
        copies: dict[Member, Saved],
        parts: dict[Member, Saved],
    ) -> None:
        """Fetch what is missing of the first worker's copy, or else start to write it."""
        source = next(iter(calls))
        if source not in copies:
            self._ask_workers(list(copies))
            return
        copy = copies[source]
        if missing := set(copy.pieces) - self._stored_pieces - self._fetched.checksums:
            self._worker_calls = calls  # so that another can take over from the source
            self._copying = CallSequence(source, self._copy_pieces(source, missing))
        else:
            self._digest = copy.digest
            self._writing = self._writer.submit(self._write, self.request, copy, parts)

    def _ask_workers(self, workers: list[Member]) -> None:
        self._worker_calls = {m: m.call(Checkpointed.collect, m is workers[0]) for m in workers}

    def _copy_pieces(self, worker: Member, checksums: set[str]) -> Iterator[Future[Any]]:
        """Fetch the pieces to this node's disk, so that no worker must outlive a slow upload."""
        for checksum in sorted(checksums):
            fetching = worker.call(WorkerRole.piece, checksum)
            yield fetching
            self._fetched.add(checksum, fetching.result())

    def _write(self, request: SaveRequest, copy: Saved, parts: dict[Member, Saved]) -> bool:
        """Returns False if a service is lost on the way.

        The services hand their segments over in turns, so only one or two of each are in memory.
        """
        fetched, self._fetched = self._fetched, PieceFile()
        for checksum in set(copy.pieces) - self._stored_pieces:
            self._checkpoints.write_segments({checksum: fetched.read(checksum)})
        segments = []
        while parts:
            calls = {m: m.call(Checkpointed.collect, True) for m, p in parts.items() if p.more}
            for part in parts.values():
                self._checkpoints.write_segments(part.files)
                segments += part.segments
            try:
                parts = {service: call.result() for service, call in calls.items()}
            except ActorLost:
                return False
        self._events_written.result()
        progress = request.progress
        checkpoint = Checkpoint(progress.step, asdict(progress), copy.files, segments, copy.pieces)
        destination = self._checkpoints.interim if request.is_interim else self._checkpoints
        destination.write(checkpoint)
        self._stored_pieces = set(copy.pieces)
        if not request.is_in_doubt:
            self._checkpoints.prune(self._keep, progress.protected)
        return True
