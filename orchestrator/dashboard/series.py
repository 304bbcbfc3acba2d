"""All the points of a run's curves, and their downsampling for a chart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.dashboard.buckets import Buckets
from orchestrator.dashboard.clock import TrainingClock
from orchestrator.dashboard.parsing import Column, Points

BUCKETS = 600  # about one for each pixel across a chart


@dataclass(frozen=True)
class Zoom:
    """The part of a run that the charts show, as ranges that include both ends."""

    steps: tuple[float, float] | None = None
    seconds: tuple[float, float] | None = None  # of training time


class Series:
    """The events of one kind, as columns. The columns have spare capacity, so appends are cheap."""

    def __init__(self) -> None:
        self._size = 0
        self._step, self._time = np.empty(0), np.empty(0)
        self._values: dict[str, Column] = {}

    def __len__(self) -> int:
        return self._size

    @property
    def step(self) -> Column:
        return self._step[: self._size]

    @property
    def time(self) -> Column:
        return self._time[: self._size]

    def extend(self, points: Points) -> None:
        rows = slice(self._size, self._size + len(points.step))
        if rows.stop > len(self._step):
            self._grow(2 * rows.stop)
        for name in points.values:
            if name not in self._values:
                self._values[name] = np.full(len(self._step), np.nan)
        for name, column in self._values.items():
            column[rows] = points.values.get(name, np.nan)
        self._step[rows] = points.step
        self._time[rows] = points.time
        self._size = rows.stop

    def roll_back(self, step: int) -> None:
        """Drop the trailing points whose steps are later than `step`."""
        kept = np.flatnonzero(self.step <= step)
        self._size = int(kept[-1]) + 1 if len(kept) else 0

    def latest(self) -> dict[str, float]:
        return self._row(self._size - 1) if self._size else {}

    def at(self, step: int) -> tuple[float | None, dict[str, float]]:
        """Return the time and the values of the last point at `step`, if there is one."""
        row = int(np.searchsorted(self.step, step, "right")) - 1
        if row < 0 or self._step[row] != step:
            return None, {}
        return float(self._time[row]), self._row(row)

    def column(self, name: str) -> list[float]:
        return self._values[name][: self._size].tolist() if name in self._values else []

    def last_points(self) -> dict[str, dict[str, Any]]:
        """Return each name's last value and its step. The last event may not have every name."""
        points = {}
        for name, column in self._values.items():
            if len(rows := np.flatnonzero(~np.isnan(column[: self._size]))):
                points[name] = self._point(name, rows[-1])
        return points

    def extremes(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Return each name's finite "min" and "max", with their steps."""
        points = {}
        for name, column in self._values.items():
            if len(rows := np.flatnonzero(np.isfinite(column[: self._size]))):
                points[name] = {
                    "min": self._point(name, rows[column[rows].argmin()]),
                    "max": self._point(name, rows[column[rows].argmax()]),
                }
        return points

    def downsampled(self, skip: int, zoom: Zoom, clock: TrainingClock) -> dict[str, Any]:
        """Return the points after the first `skip` and within `zoom`, in at most `BUCKETS` buckets.

        A bucket's `step`, `time` and `seconds` are those of its last point.
        """
        step = self.step[skip:]
        seconds = clock.seconds_at(self.time[skip:])
        first, end = 0, len(step)
        for axis, limits in (step, zoom.steps), (seconds, zoom.seconds):
            if limits:
                first = max(first, int(np.searchsorted(axis, limits[0])))
                end = min(end, int(np.searchsorted(axis, limits[1], "right")))
        step = step[first:end]
        seconds = seconds[first:end]
        rows = slice(skip + first, skip + end)
        buckets = Buckets(step, seconds, BUCKETS)
        return {
            "step": step[buckets.lasts].tolist(),
            "time": self._time[rows][buckets.lasts].tolist(),
            "seconds": seconds[buckets.lasts].tolist(),
            "first_step": step[buckets.firsts].tolist(),
            "size": buckets.sizes.tolist(),
            "values": {name: buckets.summarize(each[rows]) for name, each in self._values.items()},
        }

    def _point(self, name: str, row: int) -> dict[str, Any]:
        return {"value": float(self._values[name][row]), "step": int(self._step[row])}

    def _row(self, row: int) -> dict[str, float]:
        values = {name: float(column[row]) for name, column in self._values.items()}
        return {name: value for name, value in values.items() if not np.isnan(value)}

    def _grow(self, capacity: int) -> None:
        def enlarged(column: Column) -> Column:
            larger = np.empty(capacity)
            larger[: self._size] = column[: self._size]
            return larger

        self._step, self._time = enlarged(self._step), enlarged(self._time)
        self._values = {name: enlarged(column) for name, column in self._values.items()}
