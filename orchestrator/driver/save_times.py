"""When the clock, and not the step, calls for a checkpoint."""

from __future__ import annotations

from collections.abc import Callable

from orchestrator.driver.saver import SaveRequest
from orchestrator.spec.job import Spec

# Interim checkpoints are further apart than this many times what the last one took to write. So a
# slow store, or tables that change fast, can't keep the servers busy with nothing else.
_REST = 4


class SaveTimes:
    def __init__(self, spec: Spec, clock: Callable[[], float]) -> None:
        self._interval = spec.checkpoint.interval
        self._interim = spec.interim_seconds
        self._clock = clock
        self._writing_seconds = 0.0  # of the last interim checkpoint
        self.start_from(0)

    @property
    def is_overdue(self) -> bool:
        return self._clock() - self._saved_at >= self._interval

    def is_interim_due(self, step: int) -> bool:
        if self._interim is None or step <= self._last_step:
            return False
        return self._clock() - self._last_at >= max(self._interim, _REST * self._writing_seconds)

    def start_from(self, step: int) -> None:
        self._saved_at = self._clock()  # of the last ordinary checkpoint
        self._last_at = self._clock()  # of the last one of either kind
        self._last_step = step

    def on_begun(self, request: SaveRequest) -> None:
        self._last_at = self._clock()
        self._last_step = request.progress.step
        if not request.is_interim:
            self._saved_at = self._clock()

    def on_written(self, request: SaveRequest) -> None:
        if request.is_interim:
            self._writing_seconds = self._clock() - self._last_at
