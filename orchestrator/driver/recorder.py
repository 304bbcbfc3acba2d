"""The driver's account of a run: its events, its TensorBoard curves and its current step."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable
from typing import Any

from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from orchestrator.core import events
from orchestrator.core.events import Event
from orchestrator.core.folder import RunFolder
from orchestrator.core.roles import Logged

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
                self._draw(curve, [event for event in batch if event["event"] == kind])
        if self.step != self._published:
            self._folder.write_step(self.step)
            self._published = self.step

    def _draw(self, curve: str, points: list[Event]) -> None:
        if not points:
            return
        writer = RecordWriter(data := io.BytesIO())
        if curve not in self._boards_begun:
            # With this version, TensorBoard drops the points that a rollback supersedes.
            header = event_pb2.Event(wall_time=time.time(), file_version="brain.Event:1")
            writer.write(header.SerializeToString())
            self._boards_begun.add(curve)
        for point in points:
            values = [
                summary_pb2.Summary.Value(tag=name, simple_value=value)
                for name, value in point["metrics"].items()
                if isinstance(value, int | float)
            ]
            summary = summary_pb2.Summary(value=values)
            record = event_pb2.Event(wall_time=point["time"], step=point["step"], summary=summary)
            writer.write(record.SerializeToString())
        self._folder.store.append(f"tensorboard/{curve}/{self._board}", data.getvalue())
