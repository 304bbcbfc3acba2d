"""Inference, as a workload of the driver: evaluating, predicting, decoding and exporting.

The weights never change here, so recovery is simple. An actor that lacks the state loads the
checkpoint, the workers regroup, and the pieces that have no result run again. Nothing is written
to the run's folder, so the run may be training meanwhile.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import Any, TypeVar

from orchestrator.driver import policy
from orchestrator.driver.driver import Driver
from orchestrator.driver.evaluation import EvaluationProgress
from orchestrator.driver.event_log import PrintLog
from orchestrator.driver.loading import SegmentReader
from orchestrator.driver.operation import Operation
from orchestrator.driver.pieces import Piece, PieceQueue
from orchestrator.driver.pool import Member
from orchestrator.driver.retries import EVALUATING, REGROUPING, RESTORING
from orchestrator.errors import OrchError, RunFailed
from orchestrator.protocols import (
    Cluster,
    Decoded,
    ExportTarget,
    Report,
    RoleSpec,
    Saved,
    Score,
    Search,
    Setup,
    TaskInfo,
    WorkerRole,
)
from orchestrator.runs.checkpoints import Checkpoint
from orchestrator.spec import problems

T = TypeVar("T")

_BATCHES_PER_PIECE = 32  # of a prediction
_HYPOTHESES_PER_PIECE = 512  # of a decoding
_CHARACTERS_PER_PIECE = 32_768  # in the inputs of those hypotheses
_BASE64_PER_VECTOR = 512  # roughly: the characters of a file that count as one of text


class Inference:
    """Each request runs the driver until its answer is there. Between requests nothing ticks."""

    def __init__(
        self,
        cluster: Cluster,
        roles: list[RoleSpec],
        setup: Setup,
        checkpoint: Checkpoint,
        read_segment: SegmentReader,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.driver = Driver(self, cluster, roles, setup, PrintLog(), clock)
        self._setup = setup
        self._checkpoint = checkpoint
        self._read_segment = read_segment
        self._task_info: TaskInfo | None = None
        self._evaluation = EvaluationProgress()
        self._queue: PieceQueue[Any] = PieceQueue([])
        # The current request. It is started, or resumed, once the actors are loaded and grouped.
        self._start_request: Callable[[], None] = lambda: None
        self._is_answered: Callable[[], bool] = lambda: True

    # Requests

    def prepare(self) -> TaskInfo:
        """Wait until a worker is ready, and return what it found out."""
        self._run(lambda: None, until=lambda: self._task_info is not None)
        assert self._task_info
        return self._task_info

    def load(self) -> None:
        """Load the checkpoint now, so that the first request doesn't wait for that."""
        self._run(lambda: None, until=lambda: bool(self.driver.group))

    def evaluate(self) -> Score:
        scores: list[Score] = []

        def start() -> None:
            if self._setup.video:  # the video is not among the partial scores
                self._evaluation.discard(shard=0)
            self._evaluation.start(self.driver, self._checkpoint.step, scores.extend)

        self._run(start, until=lambda: bool(scores))
        return scores[0]

    def predict(self) -> Iterator[dict[str, Any]]:
        """Yields the outputs, in the order of the rows."""
        rows = self.prepare().rows
        size = self._setup.spec.train.batch_size * _BATCHES_PER_PIECE

        def piece(start: int, stop: int) -> Piece[dict[str, Any]]:
            description = f"to predict rows {start + 1:,} to {stop:,}"
            return Piece(description, lambda worker: worker.call(WorkerRole.predict, start, stop))

        return self._run_pieces([piece(at, min(at + size, rows)) for at in range(0, rows, size)])

    def decode(self, lines: dict[int, str], search: Search) -> dict[int, Decoded]:
        """Both the lines and their outputs are keyed by the lines' numbers, from 0."""

        def piece(batch: dict[int, str]) -> Piece[list[Decoded]]:
            description = f"to decode line {next(iter(batch)) + 1:,}"
            if len(batch) > 1:
                description += f" and {len(batch) - 1:,} more of similar length"
            return Piece(description, lambda worker: worker.call(WorkerRole.decode, batch, search))

        known = self._setup.spec.problems
        is_media = known and problems.chosen(known, search.problem).origin.medium
        unit = _BASE64_PER_VECTOR if is_media else 1
        batches = _batches_by_length(lines, search.beam_size or 4, unit)
        results = self._run_pieces([piece(batch) for batch in batches])
        return dict(zip(chain(*batches), chain.from_iterable(results), strict=True))

    def examples(self, problem: str) -> list[tuple[str, str]]:
        description = f"to read the evaluation rows of {problem}"
        piece = Piece(description, lambda worker: worker.call(WorkerRole.examples, problem))
        (examples,) = self._run_pieces([piece])
        return examples

    def export(self, target: ExportTarget) -> Saved:
        piece = Piece("to export", lambda worker: worker.call(WorkerRole.export, target))
        (model,) = self._run_pieces([piece])
        return model

    def _run(self, start_request: Callable[[], None], until: Callable[[], bool]) -> None:
        self._start_request = start_request
        self._is_answered = until
        self.driver.run(until)

    def _run_pieces(self, pieces: Sequence[Piece[T]]) -> Iterator[T]:
        queue = PieceQueue(pieces)
        self._queue = queue

        def start() -> None:
            sequences = queue.distribute(self.driver.chosen())
            first_calls = {worker: next(calls) for worker, calls in sequences.items()}
            self.driver.start(policy.RunPieces(), first_calls, lambda _: None, sequences)

        step = self._checkpoint.step
        for piece in pieces:
            self._run(start, until=lambda: queue.has_result)
            for place in piece.description, RESTORING.format(step), REGROUPING.format(step):
                self.driver.retries.forget(place)
            yield queue.take_result()

    # What the driver asks

    is_stopping = False
    group_may_grow = True

    def update(self) -> None:
        pass

    def start_next(self) -> None:
        if self._is_answered():
            return
        driver = self.driver
        chosen = driver.chosen()
        unloaded = [m for m in [*chosen, *driver.services.stateful] if not m.has_state]
        if not driver.provisioner.is_enough(chosen):
            driver.provisioner.wait("Ask for fewer, or try again when the cluster has room.")
        elif unloaded:
            driver.restore(unloaded, self._checkpoint, self._read_segment)
        elif self._needs_regroup(chosen):
            driver.regroup()
        else:
            self._start_request()

    def should_interrupt(self, operation: Operation[Any]) -> bool:
        if isinstance(operation.decision, policy.RunPieces):
            # The running pieces end soon, and then the group can change.
            has_changed = self._needs_regroup(self.driver.chosen())
            if operation.broken or has_changed or self.driver.leavers():
                self._queue.drain()
        return isinstance(operation.decision, policy.Evaluate) and bool(self.driver.leavers())

    def background_calls(self) -> list[Future[Any]]:
        return []

    def releasable(self, leavers: list[Member]) -> list[Member]:
        return leavers

    def _needs_regroup(self, chosen: list[Member]) -> bool:
        """The one worker of an export calls no other actor, so it needs no group."""
        return self._setup.purpose != "export" and not self.driver.is_grouped(chosen)

    # What the driver reports

    def on_report(self, member: Member, report: Report) -> None:
        if member.pool is self.driver.workers and self._evaluation.update(report):
            for place in EVALUATING, RESTORING, REGROUPING:
                self.driver.retries.forget(place.format(self._checkpoint.step))

    def on_ready(self, member: Member, task_info: TaskInfo) -> None:
        if member.pool is not self.driver.workers:
            return
        if self._task_info is None:
            self._task_info = task_info
        elif _fingerprint(task_info) != _fingerprint(self._task_info):
            raise RunFailed(
                f"the input has changed: {member} read other rows than an earlier worker. "
                "Try again once nothing writes to it."
            )

    def on_refused(self, error: OrchError) -> None:
        raise error

    def on_lost(self, member: Member) -> None:
        pass

    def on_broken(self, operation: Operation[Any]) -> None:
        retries = self.driver.retries
        if not isinstance(operation.decision, policy.RunPieces):
            retries.count_broken(operation, self._checkpoint.step, self.driver.provisioner.target)
            return
        for piece, lost in self._queue.blame(operation.lost):
            if lost:
                retries.count_loss(piece.description, lost)
            else:
                retries.count(piece.description, str(operation.broken))

    def on_error(self, error: OrchError) -> None:
        raise error


def _fingerprint(task_info: TaskInfo) -> tuple[int, list[str]]:
    """What identifies the rows that a worker has read."""
    return task_info.rows, sorted(stamp["sha256"] for stamp in task_info.sources.values())


def _batches_by_length(
    lines: dict[int, str], beam_size: int, unit: int = 1
) -> list[dict[int, str]]:
    """Lines of similar length go together. The batches don't depend on the number of workers."""
    batches: list[dict[int, str]] = []
    room = 0
    for number in sorted(lines, key=lambda number: -len(lines[number])):
        if not room:
            fitting = _CHARACTERS_PER_PIECE * unit // len(lines[number])
            hypotheses = min(_HYPOTHESES_PER_PIECE, fitting)
            room = max(1, hypotheses // beam_size)
            batches.append({})
        batches[-1][number] = lines[number]
        room -= 1
    return batches
