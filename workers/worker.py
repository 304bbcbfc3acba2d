"""The worker actor: it answers the driver's calls. `orchestrator/protocols.py` describes each."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from orchestrator.protocols import (
    EVENLY,
    STATE,
    Decoded,
    ExportTarget,
    Feedback,
    Files,
    PartialScore,
    RankAssignment,
    Report,
    Saved,
    Score,
    Search,
    Setup,
    ShardTime,
    Sharing,
    TaskInfo,
)
from orchestrator.runs.folder import MODEL
from workers.actor import BaseRole
from workers.backend import device
from workers.comm import build, reachability
from workers.comm.communicator import Communicator, GroupCommunicator, LocalCommunicator
from workers.comm.group import Group
from workers.failures import reports_errors
from workers.features.digests import Digests
from workers.features.evaluation import Evaluation
from workers.loop import Diverged, MetricLog, TrainingLoop
from workers.profiling import ShardTimer, Stopwatch, Tracer
from workers.protocols import Arrays
from workers.services import Services
from workers.spool import Spool
from workers.state import TrainState, shared_digest
from workers.state_file import StateFile
from workers.updaters.audit import AuditFailed

if TYPE_CHECKING:
    from workers.assemble import TrainingParts
    from workers.tasks.base import Task


class Worker(BaseRole):
    # `prepare` sets these.
    _task: Task
    _state: TrainState
    _loop: TrainingLoop
    _communicator: Communicator

    def __init__(self) -> None:
        super().__init__()
        self._is_prepared = False
        self._group = Group()
        self._services = Services(self._note)
        self._stopwatch = Stopwatch(self._group, lambda: self._services.waited["ps"])
        self._tracer = Tracer()
        self._parts: TrainingParts | None = None  # a worker that only uses a checkpoint has none
        self._counts: tuple[int, ...] = ()  # of each rank's shards, unless they are shared evenly
        self._interrupted = 0  # the highest ticket of a call that the driver has interrupted
        self._log = MetricLog()
        self._checkpoint = StateFile.of({})  # the copy of the state that `save` last made
        self._outgoing = Spool()  # the checkpoint or the model whose pieces the driver is fetching
        self._incoming = Spool()  # the pieces of a checkpoint that is being loaded
        self._evaluation = Evaluation()

    @property
    def step(self) -> int:
        return self._state.step if self._is_prepared else 0

    @step.setter
    def step(self, step: int) -> None:
        self._state.set_step(step)

    # Getting ready

    @reports_errors
    def scan(self, setup: Setup) -> bytes:
        from workers.data.sources import scanned

        self._enter(setup)
        return scanned(setup, self._note)

    @reports_errors
    def prepare(self, setup: Setup) -> TaskInfo:
        load = self._enter(setup)
        if setup.has_peers:  # before the data is prepared, which may take long
            build.check_can_build(device.needs_nccl(setup))
        self._note("loading TensorFlow")
        device.configure(setup)
        from workers.assemble import assemble  # it imports TensorFlow, which had to be set up first

        assembly = assemble(setup, load, self._services, self._group, self._note)
        self._task, self._state = assembly.task, assembly.state
        if assembly.training:
            self._loop = self._training_loop(assembly.training, assembly.info)
        self._parts = assembly.training
        self._is_prepared = True
        self._group.with_nccl = device.needs_nccl(setup)
        if setup.has_peers:
            self._group.load(self._note)
        self._communicator = LocalCommunicator(self._shards)
        self._note("")
        variables = setup.spec.environment.variables
        # A script's own process warns of its backend.
        about_backend = [] if setup.script else device.backend_warnings(variables)
        return replace(
            assembly.info,
            platform=device.platform(setup) | assembly.info.platform | self._platform,
            caveats=[*assembly.info.caveats, *device.caveats(setup)],
            warnings=[*assembly.info.warnings, *about_backend],
        )

    def _training_loop(self, parts: TrainingParts, info: TaskInfo) -> TrainingLoop:
        spec, task = self._setup.spec, self._task
        weight_bytes = sum(4 * math.prod(each.shape) for each in info.parameters)
        return TrainingLoop(
            spec,
            parts.feed,
            parts.program,
            parts.updater,
            self._state,
            task.metrics,
            self._log,
            Digests(task.weights, weight_bytes, is_on_gpu=spec.cluster.gpus_per_worker > 0),
            self._stopwatch,
            ShardTimer(self._stopwatch, lambda: task.feed_seconds),
            self._tracer,
        )

    @reports_errors
    def take_piece(self, index: int, piece: bytes) -> None:
        if index == 0:
            self._incoming = Spool()
        self._incoming.append(piece)

    @reports_errors
    def load(self, files: Files | None) -> int:
        if files is not None:
            spool = Spool.of([files[STATE]]) if STATE in files else self._incoming
            self._incoming = Spool()
            self._state.set(StateFile(spool))
            self._log.keep(until=self.step)
            if self._parts and self._parts.diagnosis:
                self._parts.diagnosis.cause = ""
        elif self.step:
            self.prepare(self._setup)
        return self.step

    @reports_errors
    def assign(self, assignment: RankAssignment) -> int:
        self._services.join(assignment)
        self._group.join(assignment)
        self._share_shards(())
        if self._parts:
            self._parts.updater.is_owed = True

        progress = self.step + self._state.hooks.leader_calls if assignment.has_state else -1
        everyones = self._communicator.all_gather_rows(np.array([progress]))
        if everyones.min() < everyones.max():
            leader = int(everyones.argmax())
            self._state.broadcast(self._communicator, leader, is_behind=progress < everyones.max())
            self._log.keep(until=self.step)
        self.step = self._task.synchronize(self.step)
        return self.step

    def close(self) -> None:
        if self._is_prepared:
            self._task.close()
        self._services.leave()
        self._services.warnings = {}
        self._log.keep(until=0)
        super().close()

    def _share_shards(self, counts: tuple[int, ...]) -> None:
        self._counts = counts
        if self._group.size > 1:
            self._communicator = GroupCommunicator(self._shards, self._group, counts=counts)
        else:
            self._communicator = LocalCommunicator(self._shards)

    @property
    def _shards(self) -> int:
        return self._setup.spec.train.shards or 1

    # Training

    @reports_errors
    def run(
        self, until: int, ticket: int, lr_reductions: int = 0, sharing: Sharing = EVENLY
    ) -> Report:
        def is_interrupted() -> bool:
            return ticket <= self._interrupted

        self._services.interrupted = is_interrupted
        self._state.start_steps(lr_reductions)
        if sharing.counts != self._counts:
            self._share_shards(sharing.counts)
        assert self._parts
        audits, diagnosis = self._parts.updater, self._parts.diagnosis
        audits.plan(until, sharing)
        if diagnosis:
            diagnosis.plan()
        try:
            self._loop.run(until, self._step_communicator(), is_interrupted)
        except AuditFailed as failure:
            return replace(self._report(), audited=audits.last_passed_step, dispute=failure.dispute)
        except Diverged as error:
            if 0 < sharing.audit < 1 and self._group.size > 1:  # a bad worker may be the cause
                return replace(self._report(), audited=audits.last_passed_step, has_diverged=True)
            raise self._with_cause(error) from None
        self.step = self._task.synchronize(self.step)
        details = b""
        if (wanted := self._setup.spec.tensorboard) and self._communicator.rank == 0:
            from workers.features import summaries  # TensorBoard is slow to import

            details = summaries.if_due(wanted, self._state, self._loop.program, self._task.pictures)
        return replace(
            self._training_report(),
            usage=self._stopwatch.read(),
            audited=audits.last_passed_step,
            audits_passed=audits.passed_count,
            details=details,
            files=self._tracer.files(),
        )

    @reports_errors
    def end_epoch(self, feedback: Feedback) -> Report:
        self._loop.end_epoch(feedback, self._communicator)
        return self._training_report()

    def _step_communicator(self) -> Communicator:
        """The sums of training steps are made on the GPU, if there is one.

        A run of format 1 began with that only under NCCL. An agent's networks are too small.
        """
        setup, cluster = self._setup, self._setup.spec.cluster
        is_on_gpu = cluster.gpus_per_worker and setup.run_format > 1 and not setup.spec.rl
        if not (is_on_gpu or cluster.has_nccl):
            return self._communicator
        from workers.comm.on_device import DeviceCommunicator, add_on_device

        if cluster.has_nccl or self._communicator.size == 1:
            return DeviceCommunicator(self._shards, self._communicator, self._group, self._counts)
        return GroupCommunicator(self._shards, self._group, add_on_device, self._counts)

    def _with_cause(self, error: Diverged) -> Diverged:
        diagnosis = self._parts.diagnosis if self._parts else None
        return Diverged(f"{error}\n{diagnosis.cause}") if diagnosis and diagnosis.cause else error

    def _training_report(self) -> Report:
        hooks, report = self._state.hooks, self._report()
        return replace(
            report,
            stopped=hooks.is_stopped(self._communicator),
            moved=hooks.changed_final_weights,
            caveats=[*report.caveats, *hooks.caveats(), *self._task.caveats()],
            warnings=report.warnings | {message: message for message in hooks.warnings()},
        )

    # Checkpoints

    @reports_errors
    def save(self) -> None:
        self._checkpoint, self._outgoing = StateFile.of({}), Spool()  # free the disk first
        self._checkpoint = StateFile.of(self._state.get())

    @reports_errors
    def collect(self, with_files: bool) -> Saved:
        arrays = self._checkpoint
        if weight := self._state.weights.not_finite(arrays):
            message = (
                f"the weight {weight} became NaN or infinite by step {arrays['step']}. Lower the "
                "learning rate, or clip the gradients. Earlier checkpoints are kept."
            )
            raise self._with_cause(Diverged(message))
        digest = shared_digest(arrays)
        if not with_files:
            return Saved(digest, {})
        if arrays.spool.is_small:
            return Saved(digest, {STATE: arrays.spool.read()})
        self._outgoing = arrays.spool
        return Saved(digest, {}, pieces=arrays.cut())

    @reports_errors
    def piece(self, checksum: str) -> bytes:
        return self._outgoing.piece(checksum)

    # Using the model

    @reports_errors
    def evaluate(self, ticket: int, scored: dict[int, PartialScore] | None = None) -> Score | None:
        def is_interrupted() -> bool:
            self._group.raise_if_aborted()
            return ticket <= self._interrupted

        self._evaluation = Evaluation(ticket, scored, is_interrupted)
        return self._task.evaluate(self._communicator, self._evaluation)

    @reports_errors
    def predict(self, start: int, stop: int) -> Arrays:
        return self._task.predict(start, stop)

    @reports_errors
    def decode(self, lines: dict[int, str], search: Search) -> list[Decoded]:
        return self._task.decode(lines, search)

    @reports_errors
    def examples(self, problem: str | None) -> list[tuple[str, str]]:
        return list(self._task.examples(problem))

    @reports_errors
    def take(self, unit: int, segment: bytes) -> None:
        self._task.take_segment(unit, segment)

    @reports_errors
    def export(self, target: ExportTarget) -> Saved:
        model = self._task.export(target)
        return Saved(model.digest, {name: file.read() for name, file in model.files.items()})

    @reports_errors
    def export_in_pieces(self) -> Saved:
        model = self._task.export(ExportTarget())
        self._outgoing = model.files[MODEL]
        return Saved(model.digest, {}, pieces=self._outgoing.cut())

    # The control thread calls these, while the other threads are busy

    def poll(self, cursor: int) -> Report:
        self._log.keep(after=cursor)
        evaluation = self._evaluation
        return replace(self._report(), evaluation=evaluation.ticket, scored=evaluation.news())

    def _report(self) -> Report:
        return replace(
            super()._report(),
            logged=self._log.entries(),
            in_collective=self._group.waited,
            shard_time=self._loop.timer.total if self._parts else ShardTime(),
            caveats=self._services.caveats,
            warnings=self._services.warnings | (self._task.warnings() if self._is_prepared else {}),
        )

    def interrupt(self, ticket: int) -> None:
        self._interrupted = max(self._interrupted, ticket)

    def abort(self, generation: int) -> None:
        self._group.abort(generation)
        self._services.abort(generation)

    # The probe thread calls these

    def listen(self, node: str) -> int:
        return reachability.listen(node)

    def unreachable(self, ports: dict[str, int], seconds: float) -> list[str]:
        return reachability.unreachable(ports, seconds)
