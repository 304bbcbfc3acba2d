"""A run's training time, which stands still while it starts, recovers or is paused."""

from __future__ import annotations

import numpy as np

from orchestrator.dashboard.parsing import Column


class TrainingClock:
    """Interpolates between readings of `History.ran`."""

    def __init__(self) -> None:
        self._times = [0.0]  # Unix times, in order
        self._seconds = [0.0]

    def add(self, time: float, seconds: float) -> None:
        if time > self._times[-1]:
            self._times.append(time)
            self._seconds.append(seconds)

    def seconds_at(self, times: Column) -> Column:
        return np.interp(times, self._times, self._seconds)
