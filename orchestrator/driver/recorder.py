"""The driver's account of a run: its events, its TensorBoard curves and its current step."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from orchestrator.core import events
from orchestrator.core.events import Event
from orchestrator.core.folder import RunFolder
from orchestrator.core.roles import Logged, Metrics, Report

_CURVES = {"step": "train", "eval": "eval"}


class Recorder:
    """It buffers, because on an object store each write is a request."""

    def __init__(self, folder: RunFolder, clock: Callable[[], float]) -> None:
        self.history = folder.history()
        self.cursor = self.history.logged  # steps are logged once, whichever worker reports them
        self.step = self.history.step
        self._folder, self._clock = folder, clock
        self._events: list[Event] = []
        self._flushed, self._published = -folder.store.pace, -1
        self._board = f"events.out.tfevents.{int(time.time())}.orch.{os.getpid()}"
        self._noted: set[str] = set()
        self._boards_begun: set[str] = set()

    def record(self, kind: str, **fields: Any) -> None:
        self._events.append(event := events.event(kind, **fields))
        self.history.add(event)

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
                self.record("step", time=entry.time, step=entry.step, metrics=entry.metrics)

    def stretch(self, reports: list[Report]) -> None:
        """What the workers say at the end of a stretch of steps."""
        for report in reports:
            self.log(report.logged)
            self.caveats(*report.caveats)
            for name, data in report.files.items():
                self._folder.store.write(name, data)
            if report.details:
                self.flush(now=True)  # TensorBoard takes a step out of order for a rollback
                self._add_to(
                    "train",
                    [(time.time(), report.step, summary_pb2.Summary.FromString(report.details))],
                )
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
            )

    def start_from(self, step: int) -> None:
        if step < max(self.step, self.history.step):
            self.record("rollback", step=step)
        self.step, self.cursor = step, min(self.cursor, step)

    def flush(self, now: bool = False) -> None:
        if not now and self._clock() - self._flushed < self._folder.store.pace:
            return
        self._flushed = self._clock()
        if batch := self._events:
            self._events = []
            events.write(self._folder.store, batch)
            for kind, curve in _CURVES.items():
                points = [
                    (e["time"], e["step"], _scalars(e["metrics"]))
                    for e in batch
                    if e["event"] == kind
                ]
                self._add_to(curve, points)
        if self.step != self._published:
            self._folder.write_step(self.step)
            self._published = self.step

    def _add_to(self, curve: str, points: list[tuple[float, int, Any]]) -> None:
        """Each point is a time, a step and a summary."""
        if not points:
            return
        writer = RecordWriter(data := io.BytesIO())
        if curve not in self._boards_begun:
            # With this version, TensorBoard drops the points that a rollback supersedes.
            header = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:1")
            writer.write(header.SerializeToString())
            self._boards_begun.add(curve)
        for when, step, summary in points:
            writer.write(
                event_pb2.Event(wall_time=when, step=step, summary=summary).SerializeToString()
            )
        self._folder.store.append(f"tensorboard/{curve}/{self._board}", data.getvalue())


def _scalars(metrics: Metrics) -> Any:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    return summary_pb2.Summary(value=[{"tag": k, "simple_value": v} for k, v in numbers.items()])
