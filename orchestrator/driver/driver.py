"""The control loop that keeps a job's actors alive, loaded and grouped.

A `Workload` decides what the actors do: training, inference or a script's fit. A `tick` reads the
heartbeats and the results that have come, and lets the workload start its next operation. A tick
never waits for an actor, so a test can step the driver with fake actors. The driver is not in the
path of a training step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from orchestrator.driver import policy
from orchestrator.driver.balance import Balance
from orchestrator.driver.event_log import EventLog
from orchestrator.driver.loading import SegmentReader, piece_calls
from orchestrator.driver.operation import Operation
from orchestrator.driver.plan import EVALUATOR, needs_collectives, shards_side_by_side
from orchestrator.driver.pool import ActorPool, Member
from orchestrator.driver.provisioner import Provisioner
from orchestrator.driver.retries import PREPARING, RetryBudget
from orchestrator.driver.scanning import Scanning
from orchestrator.driver.services import ServicePools
from orchestrator.driver.stragglers import Stragglers
from orchestrator.driver.workload import Workload
from orchestrator.errors import OrchError
from orchestrator.protocols import (
    Cluster,
    RankAssignment,
    Report,
    RoleSpec,
    Setup,
    Sharing,
    StatefulActor,
    TaskInfo,
    WorkerRole,
)
from orchestrator.runs.checkpoints import Checkpoint

T = TypeVar("T")

TICK = 0.05  # the longest wait between two ticks, in seconds
# Only this many calls can end a wait early. If all could, each answer would cost a look at all.
_WATCHED_CALLS = 8
_STUCK_TIMEOUTS = 6  # heartbeat timeouts for which a collective may move no data
_SECONDS_PER_WORKER = 0.02  # a regroup gets this much longer for each worker


class Driver:
    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        roles: list[RoleSpec],
        setup: Setup,
        log: EventLog,
        clock: Callable[[], float],
    ) -> None:
        """`roles` is what `plan` returns. No actor is started before the first tick."""
        self._workload = workload
        self._cluster = cluster
        self._setup = setup
        self._log = log
        self._clock = clock
        settings = setup.spec.cluster
        is_training = setup.purpose == "train"
        self.uses_nccl = settings.has_nccl and is_training

        self.scanning = Scanning(setup)
        prepare = self.scanning.prepare
        pools = [
            ActorPool(cluster, role, setup, self, clock, prepare)
            for role in roles
            if role.name != EVALUATOR
        ]
        self.workers = pools[0]
        self.services = ServicePools(pools[1:])
        self.evaluators: ActorPool | None = None
        if roles[-1].name == EVALUATOR:
            evaluation = replace(setup, purpose="evaluate")
            self.evaluators = ActorPool(cluster, roles[-1], evaluation, self, clock, prepare)
        self.provisioner = Provisioner(
            cluster, settings, self.workers, self.services, self.evaluators, log, clock
        )
        self.retries = RetryBudget(settings.max_tries, has_logs=is_training)
        balance = Balance(setup.spec.train.shards or 1, shards_side_by_side(setup))
        self._stragglers = Stragglers(balance, log, clock)

        self.ended = False  # the workload sets this
        self.operation: Operation[Any] | None = None
        self.ticket = 0  # of the running operation, or of the one that is being started
        self.generation = 0  # counts the regroups
        self.group: list[Member] = []  # in the order of their ranks; empty while it is broken
        self._invited: list[Member] = []  # the workers that were last asked to form the group
        self._known_services: list[Member] = []  # the services whose handles the group holds
        self._unbroken_at = clock()  # when the operation had last lost no actor

    # The loop

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        """Tick until the workload ends the driver, or the condition holds."""
        self.provisioner.restart_timeout()  # the time between two runs was not spent waiting
        while not self.ended and not until():
            self.tick()
            if not self.ended and not until():
                self._wait()

    def tick(self) -> None:
        try:
            self.scanning.tick()
            for pool in self.provisioner.pools:
                pool.watch(self._log.cursor)
            self._workload.update()
            if self.provisioner.links.tick():
                self._drop_unreachable_workers()
            operation = self.operation
            is_finished = operation and operation.collect()
            self._record_printed()
            if operation and is_finished:
                self._finish(operation)
            self._release_leavers()
            if self.uses_nccl and self.operation:
                self._replace_workers_stuck_in_nccl(self.operation)
            if self.operation:
                self._supervise(self.operation)
            else:
                self.ticket += 1
                self._workload.start_next()
            if not self.ended:
                self.provisioner.adjust(not self._workload.is_stopping, self._in_use)
                self._log.flush()
        except OrchError as error:
            self._record_printed()
            self._workload.on_error(error)

    def _record_printed(self) -> None:
        if lines := self._cluster.take_printed():
            self._log.record("print", text="\n".join(lines))

    def _wait(self) -> None:
        calls = self._workload.background_calls()
        if self.operation:
            calls = [*calls, *self.operation.calls.values()]
        self._cluster.wait(calls[-_WATCHED_CALLS:], TICK)

    # What a workload may ask

    @property
    def has_state(self) -> bool:
        """Whether some worker holds the state, and every stateful service holds its part."""
        return self.workers.has_state and self.services.have_state

    def chosen(self) -> list[Member]:
        """The workers that should form the group."""
        return self.provisioner.choose_workers(self._workload.group_may_grow)

    def is_grouped(self, chosen: list[Member]) -> bool:
        """Whether exactly those workers form the group, and it knows every ready service."""
        return {*self.group, *self._known_services} == {*chosen, *self.services.ready}

    def leavers(self) -> list[Member]:
        """The workers and services that have had notice. Nobody waits for an evaluator."""
        return [m for m in [*self.workers.members, *self.services.ready] if m.is_leaving]

    # What a workload may start

    def start(
        self,
        decision: policy.Decision,
        calls: dict[Member, Future[T]],
        on_done: Callable[[dict[Member, T]], None],
        follow_ups: dict[Member, Iterator[Future[T]]] | None = None,
    ) -> None:
        """Make these calls the running operation. `on_done` gets their results if all succeed."""
        self.operation = Operation(
            decision, self.ticket, self.generation, self._clock(), calls, on_done, follow_ups or {}
        )
        self._unbroken_at = self._clock()
        if isinstance(decision, policy.Train | policy.Evaluate | policy.RunPieces):
            self.operation.services = self._known_services
            self.provisioner.has_started = True
            self._log.enter("running")

    def train(
        self,
        decision: policy.Train,
        step: int,
        on_done: Callable[[dict[Member, Report]], None],
        lr_reductions: int = 0,
        audit: float = 0.0,
    ) -> None:
        """Have the group train on from that step, each worker on its share of the shards."""
        counts = self._stragglers.counts_for(self.group, step)
        sharing = Sharing(counts, audit)
        arguments = decision.until, self.ticket, lr_reductions, sharing
        self.start(decision, {m: m.call(WorkerRole.run, *arguments) for m in self.group}, on_done)

    def restore(
        self, members: list[Member], checkpoint: Checkpoint | None, read_segment: SegmentReader
    ) -> None:
        """Load a checkpoint, or with None the initial state, into workers and stateful services."""

        def on_done(results: dict[Member, Any]) -> None:
            for member in members:
                member.has_state = True

        self.group = []
        sequences = {m: self._restore_calls(m, checkpoint, read_segment) for m in members}
        first_calls = {member: next(calls) for member, calls in sequences.items()}
        self.start(policy.Restore(), first_calls, on_done, sequences)

    def _restore_calls(
        self, member: Member, checkpoint: Checkpoint | None, read_segment: SegmentReader
    ) -> Iterator[Future[Any]]:
        """Segments go one at a time, so the driver holds at most one for each actor."""
        segments = checkpoint.segments if checkpoint else []
        if member.pool is self.workers:
            if checkpoint:
                yield from piece_calls(member, checkpoint, read_segment)
            yield member.call(WorkerRole.load, checkpoint.files if checkpoint else None)
            # An export has no parameter servers. Its one worker assembles their tables.
            if not (self._setup.purpose == "export" and self._setup.spec.ps):
                return
        else:
            yield member.call(StatefulActor.clear)
            count = member.pool.role.count
            segments = [(unit, sha) for unit, sha in segments if unit % count == member.index]
        for unit, checksum in segments:
            reading = read_segment(checksum)
            yield reading
            yield member.call(StatefulActor.take, unit, reading.result())

    def regroup(self, on_grouped: Callable[[int], None] | None = None) -> None:
        """Give the chosen workers their ranks. `on_grouped` gets the step that they agree on.

        If a link between them is under suspicion, this only starts a probe. Call it again.
        """
        if not self.provisioner.links.clear_suspects():
            return
        chosen = _by_node(self.chosen())
        self.group = []
        self.generation += 1
        self._invited = chosen
        self._known_services = self.services.ready

        def on_done(steps: dict[Member, int]) -> None:
            self.group = chosen
            for member in chosen:
                member.generation = self.generation
            for member in self.workers.members:
                member.has_state = member.generation == self.generation
            if on_grouped:
                on_grouped(steps[chosen[0]])

        rendezvous = self._cluster.rendezvous()
        services = self.services.handles()
        # Workers that exchange nothing each form a group of one, which needs no Horovod.
        size = len(chosen) if needs_collectives(self._setup.purpose) else 1
        calls = {}
        for position, member in enumerate(chosen):
            assignment = RankAssignment(
                generation=self.generation,
                rank=position % size,
                size=size,
                rendezvous=rendezvous,
                node=member.node,
                has_state=member.has_state,
                services=services,
            )
            calls[member] = member.call(WorkerRole.assign, assignment)
        self.start(policy.Regroup(), calls, on_done)

    # Looking after the operation and the actors

    def _finish(self, operation: Operation[Any]) -> None:
        self.operation = None
        if not operation.broken:
            operation.on_done(operation.results)
            return
        self.group = []
        if not operation.lost:
            self.provisioner.links.suspect(operation.members)
        self._workload.on_broken(operation)

    def _supervise(self, operation: Operation[Any]) -> None:
        if self._workload.should_interrupt(operation):
            operation.interrupt()
        if isinstance(operation.decision, policy.Train) and not operation.broken:
            self._outrun_stragglers(operation)
        stuck = operation.stuck_for(self._clock())
        timeout = self._setup.spec.cluster.heartbeat_timeout
        bound = _STUCK_TIMEOUTS * timeout
        if isinstance(operation.decision, policy.Regroup):
            bound += _SECONDS_PER_WORKER * len(operation.members)
        if stuck > timeout and not operation.broken:
            self.provisioner.links.check()
        if stuck > bound:  # the probe found no dead link, so new connections may help
            operation.abort(f"no data moved between the workers for {bound:.0f} s")

    def _outrun_stragglers(self, operation: Operation[Any]) -> None:
        ps = self._setup.spec.ps
        if ps and ps.mode == "async":  # no worker waits for another
            return
        self._stragglers.watch()
        self._stragglers.swap(self.provisioner.has_spare)
        if self._stragglers.wants_move:
            operation.interrupt()

    def _in_use(self) -> set[Member]:
        busy = self.operation.members if self.operation else []
        return {*self.group, *self.chosen(), *busy}

    def _drop_unreachable_workers(self) -> None:
        """Their replacements stay out of the group until the links are back."""
        for member, reason in self.provisioner.links.excluded().items():
            if member in self._invited:
                self.workers.drop(member, reason)

    def _release_leavers(self) -> None:
        """An actor that has had notice leaves once it is idle and its state is safe."""
        leavers = [m for pool in self.provisioner.pools for m in pool.members if m.is_leaving]
        if not leavers:
            return
        if self.operation:
            busy = {*self.operation.members, *self.group, *self._known_services}
            leavers = [member for member in leavers if member not in busy]
        for member in self._workload.releasable(leavers):
            self.provisioner.dismiss([member], reason=member.notice)

    def _replace_workers_stuck_in_nccl(self, operation: Operation[Any]) -> None:
        """An abort ends most waits in NCCL, but not all: `ncclCommInitRank` ignores it."""
        if not operation.broken:
            self._unbroken_at = self._clock()
            return
        bound = self._setup.spec.cluster.heartbeat_timeout
        if self._clock() - self._unbroken_at > bound:
            waiting = [m for m in operation.calls if m.report and m.report.in_collective]
            self.provisioner.dismiss(waiting, reason=f"NCCL ignored an abort for {bound:g} s")

    # What the pools report

    def on_report(self, member: Member, report: Report) -> None:
        if member.report is None:
            self._log.record(
                "actor", role=member.role, index=member.index, pid=report.pid, node=report.node
            )
        self._workload.on_report(member, report)

    def on_ready(self, member: Member, task_info: TaskInfo) -> None:
        self._workload.on_ready(member, task_info)
        self.retries.forget(PREPARING.format(member))

    def on_refused(self, error: OrchError) -> None:
        self._workload.on_refused(error)

    def on_lost(self, member: Member) -> None:
        reason = str(member.lost)
        self._log.record("fault", role=member.role, index=member.index, reason=reason)
        self._workload.on_lost(member)
        if member.preparing and len(member.pool.ready) < self.provisioner.needed(member.pool):
            self.retries.count(PREPARING.format(member), reason)


def _by_node(workers: list[Member]) -> list[Member]:
    """Give each node's workers consecutive ranks, so that they can sum their shards first."""
    nodes: dict[str, list[Member]] = {}
    for worker in workers:
        nodes.setdefault(worker.node, []).append(worker)
    return [worker for neighbours in nodes.values() for worker in neighbours]
