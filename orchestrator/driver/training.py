"""Training, as a workload of the driver: the state machine of a run.

A run is pending, preparing, running or recovering, and then it ends. Whenever the actors are idle,
`policy.decide` says what comes next, and `Training` starts that and records what came of it.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.driver import policy, resharding
from orchestrator.driver.admission import accept_rate_change, admit
from orchestrator.driver.audits import Audits
from orchestrator.driver.driver import TICK, Driver
from orchestrator.driver.evaluation import EvaluationProgress
from orchestrator.driver.export import FromCheckpoint, ModelExport
from orchestrator.driver.operation import Operation
from orchestrator.driver.pool import Member
from orchestrator.driver.progress import Progress, RunSchedule
from orchestrator.driver.recorder import Recorder
from orchestrator.driver.requests import RequestWatch
from orchestrator.driver.retries import EVALUATING, SCORING
from orchestrator.driver.save_times import SaveTimes
from orchestrator.driver.saver import Saver, SaveRequest
from orchestrator.driver.sidecar import Sidecar
from orchestrator.driver.stalls import StallDetector
from orchestrator.driver.time_budget import TimeBudget
from orchestrator.errors import OrchError
from orchestrator.protocols import (
    DIGEST_DIGITS,
    RUN_FORMAT,
    Checkpointed,
    Cluster,
    Feedback,
    Metrics,
    Report,
    RoleSpec,
    Score,
    Setup,
    StatefulActor,
    TaskInfo,
    WorkerRole,
    coupling_warning,
)
from orchestrator.runs.checkpoints import Checkpoint, Damaged
from orchestrator.runs.events import finite
from orchestrator.runs.folder import SCAN, RunFolder

_LAST_SAVE = 60  # seconds for which a run that has failed waits for a checkpoint under way


class Training:
    """`Training(...).driver.run()` takes a run to its end."""

    def __init__(
        self,
        folder: RunFolder,
        cluster: Cluster,
        roles: list[RoleSpec],
        setup: Setup,
        clock: Callable[[], float] = time.monotonic,
        writer: Executor | None = None,
        exporter: FromCheckpoint | None = None,
    ) -> None:
        """The `writer` writes checkpoints. The `exporter` is used if no worker holds the model."""
        spec = setup.spec
        self._folder = folder
        self._cluster = cluster
        self._spec = spec
        # It is read now, so that a store that fails later doesn't hold up the driver's thread.
        self._stored_job = folder.spec() if spec.train.rate_changes else spec
        self._clock = clock
        self.recorder = Recorder(folder, clock)
        self.driver = Driver(self, cluster, roles, setup, self.recorder, clock)
        history = self.recorder.history
        if history.state == "recovering" and history.plan:  # the job worked under the last driver
            for pool in self.driver.provisioner.pools:
                pool.is_proven = True

        writer = writer or ThreadPoolExecutor(1, "checkpoint")
        self._saver = Saver(folder.checkpoints, spec.checkpoint.keep, writer, self._on_written)
        self._export = ModelExport(self.recorder, writer, exporter, bool(spec.ps))
        self._evaluation = EvaluationProgress()
        self._audits = Audits(spec.cluster, self.driver.provisioner, self.recorder)
        self._time_budget = TimeBudget(spec.train.max_time, self.recorder, clock)
        self._stalls = StallDetector(spec.cluster.stall_warning, self.recorder, clock)
        self._sidecar: Sidecar | None = None
        if evaluators := self.driver.evaluators:
            timeout = spec.cluster.start_timeout
            self._sidecar = Sidecar(evaluators, folder.checkpoints, self.recorder, clock, timeout)

        self._timetable: RunSchedule | None = None
        self._progress = Progress()
        self._written = self._progress  # of the newest checkpoint that is in the store
        self._save_times = SaveTimes(spec, clock)
        self._reading: Future[tuple[Checkpoint | None, list[Damaged]]] | None = None
        self._requests = RequestWatch(self.recorder, self.driver.provisioner)
        self._pending_error: OrchError | None = None  # fails the run once the state is saved
        self._warned_topics: set[str] = set()
        self._steps_per_heartbeat = 0  # a recent maximum

    # What the driver asks

    @property
    def is_stopping(self) -> bool:
        return bool(self._requests.stop or self._pending_error)

    @property
    def group_may_grow(self) -> bool:
        """The group gains nobody while it holds the only copies of a checkpoint."""
        return not self._saver.holders

    def update(self) -> None:
        self._requests.tick()
        self._saver.tick()
        self._time_budget.tick()
        if self._sidecar:
            pending = self._progress.pending
            self._sidecar.tick(pending, is_written=self._written.pending == pending)
        self._watch_for_stalls()

    def start_next(self) -> None:
        if self._audits.has_failed:
            if not self._saver.busy:
                self._audits.discard_spoiled(self._folder.checkpoints)
            return
        decision = policy.decide(self._view())
        if isinstance(decision, policy.Restore | policy.Train | policy.EndEpoch):
            self._evaluation.clear()
        match decision:
            case policy.Wait(for_workers=True):
                self.driver.provisioner.wait("`orch resume` goes on from the last checkpoint.")
            case policy.Restore():
                self._restore()
            case policy.Regroup():
                self.driver.regroup(self._on_grouped)
            case policy.Train():
                self._train(decision)
            case policy.Evaluate():
                self._evaluation.start(self.driver, self._progress.step, self._on_evaluated)
            case policy.StartAsyncEval():
                self._progress = replace(self._progress, pending=self._progress.step)
            case policy.ApplyAsyncEval() if self._sidecar:
                self._apply_score(self._sidecar.scores[self._progress.pending])
            case policy.EndEpoch():
                self._end_epoch(decision)
            case policy.Save():
                self._save(decision)
            case policy.Export():
                self._export_model()
            case policy.End(state):
                self._end(state)

    def should_interrupt(self, operation: Operation[Any]) -> bool:
        return policy.should_interrupt(operation.decision, self._view())

    def background_calls(self) -> list[Future[Any]]:
        return self._saver.calls()

    def releasable(self, leavers: list[Member]) -> list[Member]:
        saving = set(self._saver.needed_actors)
        return [m for m in leavers if m not in saving and not self._holds_unsaved_state(m)]

    # Looking

    def _view(self) -> policy.View:
        driver = self.driver
        chosen = driver.chosen()
        return policy.View(
            self._timetable,
            self._progress,
            saved=self._saver.newest,
            writing=self._saver.busy,
            overdue=self._save_times.is_overdue and self.recorder.step > 0,
            interim_due=self._save_times.is_interim_due(self.recorder.step),
            has_state=driver.has_state,
            grouped=driver.is_grouped(chosen),
            enough_actors=driver.provisioner.is_enough(chosen),
            enough_services=driver.services.are_enough,
            suspect_steps=driver.retries.suspect_steps,
            stop="paused" if self._pending_error else self._requests.stop,
            exported=self._export.is_done,
            out_of_time=self._time_budget.is_spent,
            has_async_score=bool(self._sidecar and self._progress.pending in self._sidecar.scores),
            leaving=bool(driver.leavers()),
        )

    def _holds_unsaved_state(self, member: Member) -> bool:
        """Whether the run would go back to a checkpoint if that actor left now."""
        driver = self.driver
        if not member.has_state or not driver.has_state:
            return False
        has_successor = any(m.has_state and not m.is_leaving for m in driver.workers.members)
        if member.pool is driver.workers and has_successor:
            return False
        return not driver.group or self._written != self._progress

    def _watch_for_stalls(self) -> None:
        operation = self.driver.operation
        busy = self._saver.holders
        if operation:
            busy = [*operation.calls, *operation.services, *busy]
        if not busy and self._sidecar:
            busy = self._sidecar.busy
        if not busy:
            busy = [m for m in self.driver.workers.members if m.preparing and m.report]
        activities = {member.report.activity for member in busy if member.report}
        ticket = operation.ticket if operation else None
        self._stalls.watch((self.recorder.step, ticket, activities), busy)

    # Each operation, followed by what is done with its results

    def _restore(self) -> None:
        """One worker loads the checkpoint. The others take its state in the next regroup."""
        link = self.recorder.link
        checkpoints = self._folder.checkpoints
        if self._reading is None:
            self._reading = link.fetch(checkpoints.recover)
        if not self._reading.done():
            return  # the policy decides the same at the next tick
        checkpoint, damaged = self._reading.result()
        self._reading = None
        for damage in damaged:
            self.recorder.record("warning", message=f"{damage}. It is skipped.")

        self._progress = Progress(**checkpoint.progress) if checkpoint else Progress()
        # A run that stops must leave an ordinary checkpoint, so an interim one counts as none.
        self._written = Progress() if checkpoint and checkpoint.is_interim else self._progress
        self._saver.start_from(self._written)
        self._save_times.start_from(self._progress.step)
        self._audits.start_from(self._progress.step)
        self.recorder.start_from(self._progress.step)
        if self._sidecar:
            self._sidecar.restart(self._progress.pending)
        if checkpoint:
            self.recorder.record("restore", step=checkpoint.step, best=self._progress.best)

        first_worker = self.driver.chosen()[0]
        stateful = self.driver.services.stateful
        for member in *self.driver.workers.members, *stateful:
            member.has_state = False
        read_segment = partial(link.fetch, checkpoints.segment)
        self.driver.restore([first_worker, *stateful], checkpoint, read_segment)

    def _on_grouped(self, step: int) -> None:
        self._set_step(step)
        self.recorder.record_group([member.index for member in self.driver.group])

    def _train(self, decision: policy.Train) -> None:
        step = self._progress.step
        audit = self._audits.share_from(step)
        self.driver.train(decision, step, self._on_trained, self._progress.cuts, audit)

    def _on_trained(self, reports: dict[Member, Report]) -> None:
        if not self._has_failed_audit(self.driver.group, list(reports.values())):
            report = self._record_reports(reports)
            self._set_step(report.step)
            self._progress = replace(self._progress, stopped=report.stopped)

    def _has_failed_audit(self, group: list[Member], reports: list[Report]) -> bool:
        """If so, no worker's state counts any more, and the run goes back to a checkpoint."""
        if not self._audits.review(group, reports):
            return False
        self.recorder.step = max(self.recorder.step, *(report.step for report in reports))
        self.recorder.enter("recovering")
        self.driver.group = []
        for worker in self.driver.workers.members:
            worker.has_state = False
        return True

    def _end_epoch(self, decision: policy.EndEpoch) -> None:
        def on_done(reports: dict[Member, Report]) -> None:
            report = self._record_reports(reports)
            self._progress = self._progress.after_callbacks(decision.finished, report)

        is_scored = self._progress.evaluated == self._progress.step
        feedback = Feedback(self._progress.score if is_scored else None, decision.finished)
        calls = {m: m.call(WorkerRole.end_epoch, feedback) for m in self.driver.group}
        self.driver.start(decision, calls, on_done)

    def _record_reports(self, by_worker: dict[Member, Report]) -> Report:
        """Returns one of the reports. They agree on the step, and on what the callbacks did."""
        reports = list(by_worker.values())
        self.recorder.record_reports(reports)
        for report in reports:
            self._warn_once(report.warnings)
        if reports[0].stopped:
            self.recorder.note("stopping early: a callback has set stop_training")
        return reports[0]

    def _on_evaluated(self, scores: list[Score]) -> None:
        for score in scores:
            self._warn_once(score.warnings)
        metrics = finite(scores[0].metrics)
        self.recorder.record("eval", step=self._progress.step, rows=scores[0].rows, metrics=metrics)
        self._apply_score(metrics)

    def _apply_score(self, score: Metrics) -> None:
        assert self._timetable
        before = self._progress
        self._progress = self._timetable.apply_score(before, score)
        for remark in self._timetable.notes_on(before, self._progress):
            self.recorder.record("note", message=remark)

    def _save(self, decision: policy.Save) -> None:
        """The actors only copy their state here. The saver collects it while they train on."""
        stateful = self.driver.services.stateful
        is_in_doubt = self._audits.is_in_doubt(self._progress.step)
        request = SaveRequest(self._progress, decision.is_interim, is_in_doubt)

        def on_done(results: dict[Member, None]) -> None:
            events_written = self.recorder.write_all()
            self._saver.begin(request, self.driver.group, stateful, events_written)
            self._save_times.on_begun(request)

        save_server = StatefulActor.save_changes if decision.is_interim else StatefulActor.save
        calls = {worker: worker.call(Checkpointed.save) for worker in self.driver.group}
        calls |= {server: server.call(save_server) for server in stateful}
        self.driver.start(decision, calls, on_done)

    def _on_written(self, request: SaveRequest, digest: str) -> None:
        self._save_times.on_written(request)
        if request.is_interim:
            return
        assert self._timetable
        progress = self._written = request.progress
        checks = {"digest": digest[:DIGEST_DIGITS]} if self._timetable.is_settled(progress) else {}
        self.recorder.record("checkpoint", step=progress.step, best=progress.best, **checks)

    def _export_model(self) -> None:
        assert self._timetable
        last_step = self._timetable.last
        if self._export.needs_checkpoint(self._progress):
            self._export.from_checkpoint(self._progress, last_step)
            return
        worker = self.driver.group[0]

        def on_done(_: dict[Member, Any]) -> None:
            self._export.from_worker(self._progress, last_step)

        calls = self._export.calls(worker)
        self.driver.start(policy.Export(), {worker: next(calls)}, on_done, {worker: calls})

    def _end(self, state: str) -> None:
        if self._pending_error and state != "succeeded":
            raise self._pending_error
        if not self.driver.has_state:  # whatever came after the last checkpoint is gone
            self.recorder.start_from(self._folder.checkpoints.newest_step())
        self.recorder.flush(now=True)
        self._folder.end(state, step=self.recorder.step)
        self.driver.ended = True

    def _set_step(self, step: int) -> None:
        self._progress = replace(self._progress, step=step)
        self.recorder.step = step

    def _warn_once(self, warnings: dict[str, str]) -> None:
        for topic, message in warnings.items():
            if topic not in self._warned_topics:
                self._warned_topics.add(topic)
                self.recorder.record("warning", message=message)

    # What the driver reports

    def on_report(self, member: Member, report: Report) -> None:
        driver = self.driver
        self._warn_once(report.warnings)
        if report.activity and not driver.provisioner.has_started:
            self.recorder.note(report.activity)
        if driver.group and member.generation == driver.generation:
            new_steps = report.step - self.recorder.step
            self._steps_per_heartbeat = max(self._steps_per_heartbeat // 2, new_steps)
            self.recorder.step = max(self.recorder.step, report.step)
        if member.pool is driver.workers and self._evaluation.update(report):
            driver.retries.forget(EVALUATING.format(self._progress.step))
        if self._sidecar and self._sidecar.update(member, report):
            driver.retries.forget(SCORING.format(self._progress.pending))
        if member.has_state:
            self.recorder.log(report.logged)
            self.recorder.caveats(*report.caveats)

    def on_ready(self, member: Member, task_info: TaskInfo) -> None:
        if member.pool is self.driver.workers:
            self._admit(task_info)
            if self._sidecar:  # an evaluator gets ready in the same way as a worker
                self._sidecar.pool.is_proven = True
        self.recorder.caveats(*task_info.caveats)

    def _admit(self, task_info: TaskInfo) -> None:
        is_new = not self.recorder.history.plan
        if is_new and resharding.needs_fewer_shards(self._folder, self._spec, task_info):
            provisioner = self.driver.provisioner
            provisioner.dismiss([m for pool in provisioner.pools for m in pool.members])
            self.recorder.flush(now=True)
            raise resharding.NeedsFewerShards(task_info)
        if is_new and (scan := self.driver.scanning.scan):
            self.recorder.link.write(SCAN, scan)
        self._timetable = admit(task_info, self._spec, self._folder, self.recorder)
        self._stored_job = accept_rate_change(
            self._stored_job, self._spec, task_info, self.recorder
        )
        # A run of an earlier format may keep a rule that has since been found wrong.
        if is_new or self._folder.format < RUN_FORMAT:
            self._warn_once({message: message for message in task_info.warnings})
            if task_info.couples_rows:
                self._warn_once({"coupling": coupling_warning(task_info.couples_rows)})

    def on_refused(self, error: OrchError) -> None:
        if not self.driver.has_state:
            raise error
        self._pending_error = self._pending_error or error

    def on_lost(self, member: Member) -> None:
        reason = str(member.lost)
        retries = self.driver.retries
        if member in self._saver.holders[:1]:
            step = self._saver.request.progress.step
            retries.count(f"to save step {step}", reason, extra_tries=1)
        if self._sidecar and member in self._sidecar.busy:
            retries.count(SCORING.format(self._progress.pending), reason)

    def on_broken(self, operation: Operation[Any]) -> None:
        driver = self.driver
        step = max(self.recorder.step, operation.furthest_step)
        self.recorder.step = step
        if driver.provisioner.has_started and self.recorder.history.state != "recovering":
            self.recorder.enter("recovering")
        if isinstance(operation.decision, policy.Train):
            reports = [report for report in operation.results.values() if report]
            self._has_failed_audit(operation.members, reports)
            # With no survivor to tell the step, only the last heartbeat does.
            uncertainty = 0 if operation.furthest_step else self._steps_per_heartbeat
            driver.retries.suspect(step, uncertainty)
        driver.retries.count_broken(operation, step, driver.provisioner.target)

    def on_error(self, error: OrchError) -> None:
        """Fail the run. A checkpoint under way is older than the failure, and worth finishing."""
        self.driver.ended = True
        deadline = self._clock() + _LAST_SAVE
        with suppress(OrchError):  # the first error is the one to report
            while self._saver.busy and self._clock() < deadline:
                self._cluster.wait(self._saver.calls(), TICK)
                self._saver.tick()
        with suppress(OrchError):
            self.recorder.flush(now=True)
        self._folder.fail(error)
