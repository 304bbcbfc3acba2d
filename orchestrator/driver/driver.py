"""The state machine of a run: pending, preparing, running and recovering, then an end.

Each `tick` looks at the workers, asks `decide` what comes next, and starts that. It never waits on
an actor, so a test can step it with fake roles. It is not in the path of a training step.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator.core.checkpoints import Damaged
from orchestrator.core.errors import OrchError, RunFailed
from orchestrator.core.events import finite
from orchestrator.core.folder import MODEL, RunFolder, Wanted
from orchestrator.core.roles import Cluster, Facts, Report, RoleSpec, Seat, Setup
from orchestrator.driver import policy
from orchestrator.driver.admission import admit
from orchestrator.driver.crew import Crew, Member
from orchestrator.driver.progress import Progress, Schedule
from orchestrator.driver.recorder import Recorder
from orchestrator.driver.repeats import Repeats
from orchestrator.driver.saver import Saver
from orchestrator.driver.stalls import Stalls
from orchestrator.driver.work import Work

_TICK = 0.05  # seconds, at most
_PLACING = 10  # seconds in which Ray starts an actor that has room
_CUT_OFF = 6  # heartbeat timeouts, in which any one collective should be done
_WARMING = "to get worker {} ready"


class Driver:
    def __init__(
        self,
        folder: RunFolder,
        cluster: Cluster,
        role: RoleSpec,
        setup: Setup,
        clock: Callable[[], float] = time.monotonic,
        writer: Executor | None = None,
    ) -> None:
        self.ended = False
        self.recorder = Recorder(folder, clock)
        self._folder, self._cluster, self._spec, self._clock = folder, cluster, setup.spec, clock
        self._crew = Crew(cluster, role, setup, self, clock)
        writer = writer or ThreadPoolExecutor(1, "checkpoint")
        keep = setup.spec.checkpoint.keep
        self._saver = Saver(folder.checkpoints, keep, self._crew, writer, self._on_saved)
        self._repeats = Repeats(setup.spec.cluster.max_tries)
        self._stalls = Stalls(setup.spec.cluster.stall_warning, self.recorder, clock)

        self._schedule: Schedule | None = None
        self._progress = Progress()
        self._wanted = Wanted()
        self._group: list[Member] = []
        self._work: Work | None = None
        self._doom: OrchError | None = None  # to fail with, once the state is saved
        self._ticket = self._generation = self._stride = 0
        self._started = self._exported = False
        self._heard = -folder.store.pace
        self._saved_at = self._staffed_at = clock()

    def run(self) -> None:
        while not self.ended:
            self.tick()
            calls = [*self._saver.calls(), *(self._work.calls.values() if self._work else [])]
            if not self.ended:
                self._cluster.wait(calls, _TICK)

    def tick(self) -> None:
        try:
            self._listen()
            self._crew.watch(self.recorder.cursor)
            self._saver.tick()
            if self._work and self._work.settle(self._crew):
                work, self._work = self._work, None
                (self._on_broken if work.broken else self._on_done)(work)
            if self._work:
                self._oversee(self._work)
            else:
                self._carry_out(policy.decide(self._view()))
            if not self.ended:
                self._staff()
                self._watch_for_stalls()
                self.recorder.flush()
        except OrchError as error:
            self._fail(error)

    # Looking

    def _listen(self) -> None:
        if self._clock() - self._heard >= self._folder.store.pace:
            before, self._wanted, self._heard = self._wanted, self._folder.wanted(), self._clock()
            if self._wanted != before:
                self.recorder.record("asked", stop=self._wanted.stop, workers=self._wanted.workers)

    @property
    def _target(self) -> int:
        return self._wanted.workers or self._spec.cluster.most

    @property
    def _needed(self) -> int:
        fewest = self._spec.cluster.fewest if self._started else self._crew.role.at_start
        return min(fewest, self._target)

    def _chosen(self) -> list[Member]:
        """The group that is wanted. While it holds a checkpoint's only copies, it gains nobody."""
        ready = sorted(self._crew.ready, key=lambda member: (not member.has_state, member.index))
        if self._saver.holders:
            return [member for member in ready if member.has_state]
        return ready[: self._target]

    def _view(self) -> policy.View:
        return policy.View(
            self._schedule,
            self._progress,
            saved=self._saver.newest,
            writing=self._saver.busy,
            overdue=self._clock() - self._saved_at >= self._spec.checkpoint.interval,
            has_state=any(member.has_state for member in self._crew.members),
            grouped=set(self._group) == set(self._chosen()),
            enough=len(self._chosen()) >= self._needed,
            suspect=self._repeats.suspect,
            stop="paused" if self._doom else self._wanted.stop,
            exported=self._exported,
        )

    # Acting

    def _carry_out(self, decision: policy.Decision) -> None:
        self._ticket += 1
        match decision:
            case policy.Wait(for_workers=True):
                self._wait_for_workers()
            case policy.Restore():
                self._restore(decision)
            case policy.Regroup():
                self._regroup(decision)
            case policy.Train(until):
                self._start(decision, self._group, "run", until, self._ticket)
            case policy.Evaluate():
                self._start(decision, self._group, "evaluate", self._ticket)
            case policy.Save():
                self._start(decision, self._group, "save")
            case policy.Export():
                self._start(decision, self._group[:1], "export", False)
            case policy.End(state):
                self._end(state)

    def _start(self, what: policy.Decision, who: list[Member], method: str, *given: Any) -> None:
        calls = {member: member.actor.call(method, *given) for member in who}
        self._work = Work(what, self._ticket, self._generation, calls)
        if isinstance(what, policy.Train | policy.Evaluate):
            self._started = True
            self.recorder.enter("running")

    def _restore(self, decision: policy.Restore) -> None:
        def skipped(step: int, damage: Damaged) -> None:
            self.recorder.record("warning", message=f"{damage}. It is skipped.")
            self._folder.checkpoints.set_aside(step)

        checkpoint = self._folder.checkpoints.latest(skipped)
        self._progress = Progress(**checkpoint.progress) if checkpoint else Progress()
        self._saver.newest, self._saved_at, self._group = self._progress, self._clock(), []
        self.recorder.start_from(self._progress.step)
        if checkpoint:
            self.recorder.record("restore", step=checkpoint.step, best=self._progress.best)
        self._start(decision, self._chosen()[:1], "load", checkpoint and checkpoint.files)

    def _regroup(self, decision: policy.Regroup) -> None:
        chosen, self._group = self._chosen(), []
        self._generation += 1
        rendezvous, calls = self._cluster.rendezvous(), {}
        for rank, member in enumerate(chosen):
            node = member.report.node if member.report else ""
            seat = Seat(self._generation, rank, len(chosen), rendezvous, node, member.has_state)
            calls[member] = member.actor.call("assign", seat)
        self._work = Work(decision, self._ticket, self._generation, calls)

    def _oversee(self, work: Work) -> None:
        if policy.should_interrupt(work.decision, self._view()):
            work.interrupt()
        waits = [member.report.in_collective for member in work.members if member.report]
        if not work.broken and min(waits) > _CUT_OFF * self._spec.cluster.heartbeat_timeout:
            # All answer us, and all wait for each other. Which link is down, nobody can tell.
            self._crew.drop(work.members[-1], "the workers can't reach each other")

    def _watch_for_stalls(self) -> None:
        busy = [*(self._work.calls if self._work else []), *self._saver.holders]
        busy = busy or [m for m in self._crew.members if m.warming and m.report]
        activities = {member.report.activity for member in busy if member.report}
        self._stalls.watch((self.recorder.step, self._work and self._work.ticket, activities), busy)

    def _staff(self) -> None:
        size = self._target + self._spec.cluster.spares
        if self._crew.placed >= self._needed:
            self._staffed_at = self._clock()
        if not self._wanted.stop and not self._doom:
            self._crew.grow(size)
        busy = self._work.members if self._work else []
        for member in self._crew.shrink(size, keep=[*self._group, *self._chosen(), *busy]):
            self.recorder.record("retire", role=self._crew.role.name, index=member.index)

    def _wait_for_workers(self) -> None:
        waited, reason = self._clock() - self._staffed_at, None
        if self._started or waited > _PLACING:
            reason = f"waiting for workers: {len(self._crew.ready)} of {self._needed} are ready"
            reason += f"; {self._cluster.shortage(self._crew.role)}" if waited > _PLACING else ""
        if waited > self._spec.cluster.start_timeout:
            raise RunFailed(
                f"only {self._crew.placed} of {self._needed} workers had room after {waited:.0f} s "
                f"(cluster.start_timeout): {self._cluster.shortage(self._crew.role)}. "
                "`orch resume` goes on from the last checkpoint."
            )
        early = "preparing" if self._crew.placed >= self._needed else "pending"
        self.recorder.enter("recovering" if self._started else early, reason)

    def _end(self, state: str) -> None:
        if self._doom and state != "succeeded":
            raise self._doom
        if not self._view().has_state:  # whatever came after the last checkpoint is gone
            self.recorder.start_from(max(self._folder.checkpoints.steps(), default=0))
        self.recorder.flush(now=True)
        self._folder.end(state, step=self.recorder.step)
        self.ended = True

    def _fail(self, error: OrchError) -> None:
        """A checkpoint that was under way is older than the failure, and worth finishing."""
        self.ended, deadline = True, self._clock() + 60
        with suppress(OrchError):  # the first error is the one to report
            while self._saver.busy and self._clock() < deadline:
                self._cluster.wait(self._saver.calls(), _TICK)
                self._saver.tick()
            self.recorder.flush(now=True)
        self._folder.fail(error)

    # Hearing back

    def _on_done(self, work: Work) -> None:
        result = work.results[0]
        match work.decision:
            case policy.Restore():
                work.members[0].has_state = True
            case policy.Regroup():
                self._group = work.members
                for member in self._crew.members:
                    member.has_state = member in self._group
                self._reach(result)
                self.recorder.record("regroup", step=result, workers=len(self._group))
            case policy.Train():
                for report in work.results:
                    self.recorder.log(report.logged)
                self._reach(result.step)
            case policy.Evaluate() if result and self._schedule:
                step, metrics = self._progress.step, finite(result.metrics)
                self._progress = self._schedule.scored(self._progress, metrics)
                self.recorder.record("eval", step=step, rows=result.rows, metrics=metrics)
                if self._progress.stopped:
                    message = f"stopping early: no better score in {self._progress.waited} tries"
                    self.recorder.record("note", message=message)
            case policy.Save():
                self._saver.begin(self._progress, work.members)
                self._saved_at = self._clock()
            case policy.Export():
                self._folder.store.write(MODEL, result.files[MODEL])
                self.recorder.record(
                    "export", step=self._progress.step, weights_sha256=result.digest
                )
                self._exported = True

    def _reach(self, step: int) -> None:
        self._progress, self.recorder.step = replace(self._progress, step=step), step

    def _on_broken(self, work: Work) -> None:
        self._group = []
        step = self.recorder.step = max(self.recorder.step, work.reached)
        if self._started and self.recorder.history.state != "recovering":
            self.recorder.enter("recovering")
        reason = f"worker {work.lost[0].index} was lost: {work.lost[0].lost}" if work.lost else ""
        if isinstance(work.decision, policy.Train):
            self._repeats.watch(step, 0 if work.reached else self._stride)
            self._repeats.note(f"at step {step + 1}", reason or str(work.broken))
        elif isinstance(work.decision, policy.Regroup) and work.lost:
            # A host that dies takes its workers one by one, through as many regroups.
            self._repeats.note(f"to regroup at step {step}", reason, leeway=self._target)
        else:
            doing = type(work.decision).__name__.lower()
            self._repeats.note(f"to {doing} at step {step}", reason or str(work.broken))

    def _on_saved(self, progress: Progress) -> None:
        self.recorder.record("checkpoint", step=progress.step, best=progress.best)

    def on_report(self, member: Member, report: Report) -> None:
        if member.report is None:
            role, where = self._crew.role.name, {"pid": report.pid, "node": report.node}
            self.recorder.record("actor", role=role, index=member.index, **where)
        if report.activity and not self._started:
            self.recorder.note(report.activity)
        if member in self._group:
            self._stride = max(self._stride // 2, report.step - self.recorder.step)
            self.recorder.step = max(self.recorder.step, report.step)
        if member.has_state:
            self.recorder.log(report.logged)

    def on_ready(self, member: Member, facts: Facts) -> None:
        self._schedule = admit(facts, self._spec, self._folder, self.recorder)
        self._repeats.forget(_WARMING.format(member.index))

    def on_refused(self, error: OrchError) -> None:
        if not self._view().has_state:
            raise error
        self._doom = self._doom or error

    def on_lost(self, member: Member) -> None:
        role, reason = self._crew.role.name, str(member.lost)
        self.recorder.record("fault", role=role, index=member.index, reason=reason)
        if member in self._saver.holders[:1]:
            self._repeats.note(f"to save step {self._saver.newest.step}", reason, leeway=1)
        if member.warming and len(self._crew.ready) < self._needed:
            self._repeats.note(_WARMING.format(member.index), reason)
