"""What training writes about a run: its events, its TensorBoard curves and its current step."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from statistics import fmean
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from orchestrator.driver.store_link import open_link
from orchestrator.protocols import Logged, Metrics, Report
from orchestrator.runs import events
from orchestrator.runs.events import Event
from orchestrator.runs.folder import STEP, RunFolder
from orchestrator.spec import jobfile
from orchestrator.spec.job import Spec

_CURVES = {"step": "train", "eval": "eval"}  # TensorBoard's folder for each kind of event
_AT_THE_CURRENT_STEP = ("fault", "retire")
_URGENT = ("state", "plan", "rollback", "settings")  # these events are written at once
# TensorBoard's files are written this many times less often than events, and with each checkpoint.
_BOARD_PACES = 10


class Recorder:
    """It buffers its writes, because on an object store each write is a request."""

    def __init__(self, folder: RunFolder, clock: Callable[[], float]) -> None:
        self.history = folder.history()
        self.cursor = self.history.logged  # steps are logged once, whichever worker reports them
        self.step = self.history.step
        self.link = open_link(folder, clock)
        self._pace = folder.store.pace  # seconds between two writes
        self._clock = clock
        self._events: list[Event] = []
        self._is_urgent = False
        self._flushed = -self._pace  # when the events were last written
        self._published = -1  # the step that the folder's step file holds
        self._curves: dict[str, io.BytesIO] = {}  # what TensorBoard's files have yet to get
        self._curves_flushed = clock()
        self._board = f"events.out.tfevents.{int(time.time())}.orch.{os.getpid()}"
        self._noted: set[str] = set()
        self._boards_begun: set[str] = set()

    def write_job(self, spec: Spec) -> None:
        self.link.write("job.yaml", jobfile.dump(spec.values()).encode())

    def record(self, kind: str, **fields: Any) -> None:
        if kind in _AT_THE_CURRENT_STEP:
            fields.setdefault("step", self.step)
        event = events.event(kind, **fields)
        self._events.append(event)
        self.history.add(event)
        self._is_urgent |= kind in _URGENT
        if kind in _CURVES:
            self._add_point(_CURVES[kind], event["time"], event["step"], _scalars(event["metrics"]))

    def enter(self, state: str, reason: str | None = None) -> None:
        if (state, reason) != (self.history.state, self.history.reason):
            self.record("state", state=state, reason=reason)

    def caveats(self, *reasons: str) -> None:
        for reason in reasons:
            if reason not in self.history.caveats:
                self.record("irreproducible", reason=reason)

    def note(self, message: str) -> None:
        """Say what the workers are doing, once, however many of them do it."""
        if message not in self._noted:
            self._noted.add(message)
            self.record("note", message=message)

    def log(self, logged: list[Logged]) -> None:
        for entry in logged:
            if entry.step > self.cursor:
                self.cursor = entry.step
                checks = {"checksums": entry.checksums, "digest": entry.digest}
                checks = {name: value for name, value in checks.items() if value}
                self.record(
                    "step", time=entry.time, step=entry.step, metrics=entry.metrics, **checks
                )

    def record_group(self, members: list[int]) -> None:
        """Record that the workers with those indices have formed the group."""
        self.record("regroup", step=self.step, workers=len(members), members=members)

    def record_reports(self, reports: list[Report]) -> None:
        """Record what the workers returned from `run` or `end_epoch`."""
        for report in reports:
            self.log(report.logged)
            self.caveats(*report.caveats)
            for name, data in report.files.items():
                self.link.write(name, data)
            if report.details:
                details = summary_pb2.Summary.FromString(report.details)
                self._add_point("train", time.time(), report.step, details)
        if used := [report.usage for report in reports if report.usage and report.usage.steps]:
            self.record(
                "timing",
                step=reports[0].step,
                steps=max(each.steps for each in used),
                seconds={
                    part: round(fmean(e.seconds[part] for e in used), 6) for part in used[0].seconds
                },
                peak_memory=max(each.peak_memory for each in used),
                peak_gpu_memory=max(each.peak_gpu_memory for each in used),
                **_passed_audits(reports[0]),
            )

    def start_from(self, step: int) -> None:
        if step < max(self.step, self.history.step):
            self.record("rollback", step=step)
        self.step = step
        self.cursor = min(self.cursor, step)

    def flush(self, now: bool = False) -> None:
        """Hand the link what has been recorded. With `now`, also wait until it is written."""
        if now:
            self.write_all().result()
            return
        is_due = self._is_urgent or self._clock() - self._flushed >= self._pace
        if is_due and not self.link.is_writing:
            self._flush_events()
            if self._clock() - self._curves_flushed >= _BOARD_PACES * self._pace:
                self._flush_curves()

    def write_all(self) -> Future[None]:
        """Hand the link everything at once. The future ends when that is in the store."""
        self._flush_events()
        self._flush_curves()
        return self.link.written()

    def _flush_events(self) -> None:
        batch = self._events
        self._events = []
        self._flushed = self._clock()
        self._is_urgent = False
        if batch:
            self.link.append(events.EVENTS, events.encode(batch))
        self._publish_step(is_in_events=any(event["event"] == "step" for event in batch))

    def _publish_step(self, is_in_events: bool) -> None:
        """Readers take the later of this step and the events', so a rollback must lower it."""
        is_lower = self.step < self._published or self._published < 0
        if is_lower or (self.step > self._published and not is_in_events):
            self.link.write(STEP, b"%d" % self.step, durable=False)
            self._published = self.step

    def _flush_curves(self) -> None:
        curves = self._curves
        self._curves = {}
        self._curves_flushed = self._clock()
        for curve, records in curves.items():
            self.link.append(f"tensorboard/{curve}/{self._board}", records.getvalue())

    def _add_point(self, curve: str, when: float, step: int, summary: Any) -> None:
        writer = RecordWriter(self._curves.setdefault(curve, io.BytesIO()))
        if curve not in self._boards_begun:
            # With this version, TensorBoard drops the points that a rollback supersedes.
            header = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:1")
            writer.write(header.SerializeToString())
            self._boards_begun.add(curve)
        point = event_pb2.Event(wall_time=when, step=step, summary=summary)
        writer.write(point.SerializeToString())


def _passed_audits(report: Report) -> dict[str, int]:
    """Every worker takes part in every audit, so one report stands for all."""
    if not report.audits_passed:
        return {}
    return {"audits_passed": report.audits_passed, "last_audited": report.audited}


def _scalars(metrics: Metrics) -> Any:
    numbers = events.scalars(metrics)
    return summary_pb2.Summary(value=[{"tag": k, "simple_value": v} for k, v in numbers.items()])
