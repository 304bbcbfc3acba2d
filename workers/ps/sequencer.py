"""In async mode, the first server hands out batches, and numbers the updates that come back."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.protocols import Metrics

_WINDOWS_KEPT = 256  # for workers that have not sent an update for a while


@dataclass(frozen=True)
class Window:
    """The updates between two logged steps, from all workers."""

    step: int
    time: float
    sums: Array
    metrics: Metrics


@dataclass(frozen=True)
class Admission:
    step: int  # the number of the update
    batch: int | None  # the batch that the worker takes next
    windows: list[Window]


class UpdateSequencer:
    """Rejects an update that is too stale, and the worker computes that batch again.

    So the bound on staleness holds, and no worker ever waits for another.
    """

    def __init__(self, step: int, max_staleness: int, log_every: int) -> None:
        self.step = step
        self._max_staleness = max_staleness
        self._log_every = log_every
        self._windows: deque[Window] = deque(maxlen=_WINDOWS_KEPT)
        self._sums: Array | float = 0.0
        self._staleness: list[int] = []
        self._rejected = 0
        self.reopen()

    def reopen(self) -> None:
        """Start handing out batches again. Call this only when no worker holds one."""
        self._next_batch = self.step
        self._stopping = False

    def claim(self, until: int, stop: bool = False) -> int | None:
        self._stopping |= stop
        if self._stopping or self._next_batch >= until:
            return None
        self._next_batch += 1
        return self._next_batch - 1

    def admit(self, read: int, sums: Array, span: range, last: int, stop: bool) -> Admission | None:
        """Number an update, or return None if it is too stale.

        `read` is the step of the weights that it was computed from. `span` goes from the worker's
        own step to the one at which the workers next stop. `last` is the run's last step.
        """
        staleness = self.step - read
        if staleness > self._max_staleness:
            self._rejected += 1
            self._stopping |= stop
            return None
        self.step += 1
        self._sums = self._sums + sums
        self._staleness.append(staleness)
        if self.step % self._log_every == 0 or self.step == last:
            metrics = {
                "staleness": float(np.mean(self._staleness)),
                "staleness_max": max(self._staleness),
                "recomputed": self._rejected,
            }
            self._windows.append(Window(self.step, time.time(), np.asarray(self._sums), metrics))
            self._sums = 0.0
            self._staleness = []
            self._rejected = 0
        windows = [window for window in self._windows if window.step > span.start]
        return Admission(self.step, self.claim(span.stop, stop), windows)
