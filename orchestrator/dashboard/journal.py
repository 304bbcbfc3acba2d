"""A run's events, indexed for the pages, with a cursor so that a page fetches only new ones."""

from __future__ import annotations

import secrets
from contextlib import suppress
from typing import Any

import numpy as np

from orchestrator.dashboard.audits import PassedAudits
from orchestrator.dashboard.clock import TrainingClock
from orchestrator.dashboard.parsing import BULK, MOST_PRINTS, Points, parse
from orchestrator.dashboard.series import Series, Zoom
from orchestrator.runs.events import MALFORMED, Event, describe
from orchestrator.runs.history import ENDED, History

_RATE_WINDOW = 30  # seconds over which the step rate is measured


class Journal:
    def __init__(self) -> None:
        self.offset = 0  # how many bytes of `events.jsonl` have been parsed
        self.history = History()
        self.series = {kind: Series() for kind in BULK}
        self.audits = PassedAudits()
        self.updated: float | None = None  # the time of the latest event
        self.state_changed = 0.0  # the time of the latest `state` event
        self._clock = TrainingClock()
        self._events: list[Event] = []  # those whose kind is not in BULK
        self._prints = 0  # how many of those are `print` events
        self._generation = secrets.token_hex(4)  # changes at a rollback, to void cursors
        self._attempt_began = 0.0

    def add(self, text: bytes) -> None:
        """Parse the file's bytes from `offset` on. An incomplete last line is left for later."""
        for item in parse(text):
            if isinstance(item, Points):
                self.series[item.kind].extend(item)
                self.audits.extend(item)
            else:
                with suppress(*MALFORMED):
                    self._add_event(item)
        self.offset += text.rfind(b"\n") + 1

    def _add_event(self, event: Event) -> None:
        if event["event"] == "trial":
            event["value"] = None if event["value"] is None else float(event["value"])
        if event.get("submitted") and self.updated:
            event["idle"] = event["time"] - self.updated
        is_while_idle = event["event"] == "settings" and self.history.state in ENDED
        self.history.add(event)
        if not is_while_idle:
            self.updated = max(self.updated or 0, event["time"])
        self._clock.add(event["time"], self.history.ran)
        if event["event"] == "state":
            self.state_changed = event["time"]
        if event["event"] == "attempt":
            self._attempt_began = event["time"]
        if event["event"] == "rollback":
            self._generation = secrets.token_hex(4)
            for series in self.series.values():
                series.roll_back(event["step"])
            self.audits.roll_back(event["step"])
            # The history sees only the last evaluation of each block, so it can't roll back alone.
            self.history.metrics["eval"] = self.series["eval"].latest()
        if event["event"] == "print":
            self._prints += 1
        if event["event"] not in BULK:
            position = {"last_step": self.history.step, "ran": self.history.ran}
            self._events.append(event | position | {"text": describe(event)})

    @property
    def checkpoint_version(self) -> tuple[int, int]:
        """A value that changes with every event that may add or remove a checkpoint."""
        return len(self._events) - self._prints, len(self.series["checkpoint"])

    @property
    def metrics(self) -> dict[str, Any]:
        return {"train": self.series["step"].latest(), "eval": self.history.metrics["eval"]}

    @property
    def pace(self) -> float | None:
        """The recent number of steps per second. For a sweep, it is trials per second."""
        if self.history.trials:
            return self.history.step / self.history.ran if self.history.ran else None
        step, time = self.series["step"].step, self.series["step"].time
        if len(step) < 2:
            return None
        # The window holds at least two points, but none from before the current attempt.
        window_start = min(time[-1] - _RATE_WINDOW, time[-2])
        first = np.searchsorted(time, max(self._attempt_began, window_start))
        if first >= len(time) or time[first] >= time[-1]:
            return None
        return float((step[-1] - step[first]) / (time[-1] - time[first]))

    def since(self, cursor: str, zoom: Zoom) -> dict[str, Any]:
        """Return the events and points that were added since the answer that gave `cursor`.

        If the cursor is empty or out of date, return everything, and set `whole`. `zoom` limits
        the curves to a range, but not the checkpoints, which the timeline always needs.
        """
        generation, *counts = cursor.split(".")
        sizes = [len(self._events), *map(len, self.series.values())]
        whole = generation != self._generation or len(counts) != len(sizes)
        events, *points = [0] * len(sizes) if whole else map(int, counts)
        return {
            "cursor": ".".join(map(str, [self._generation, *sizes])),
            "whole": whole,
            "events": _without_old_prints(self._events[events:]),
            "series": {
                kind: series.downsampled(
                    seen, Zoom() if kind == "checkpoint" else zoom, self._clock
                )
                for (kind, series), seen in zip(self.series.items(), points, strict=True)
            },
        }


def _without_old_prints(events: list[Event]) -> list[Event]:
    prints = [index for index, event in enumerate(events) if event["event"] == "print"]
    old = set(prints[:-MOST_PRINTS])
    return [event for index, event in enumerate(events) if index not in old]
