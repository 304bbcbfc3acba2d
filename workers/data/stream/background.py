"""The threads that fetch a worker's streams, and their reports of a store that fails or is slow."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from orchestrator.errors import OrchError
from orchestrator.storage import in_place

T = TypeVar("T")

SLOW_SECONDS = 10.0  # of waiting, within any stretch of `_STRETCHES` times as long
_STRETCHES = 5
_FETCH_THREADS = 8


class Background:
    def __init__(self, note: Callable[[str], None] = lambda activity: None) -> None:
        self.warnings: dict[str, str] = {}  # by topic. Heartbeats read it on their own thread.
        self.fetching = ThreadPoolExecutor(_FETCH_THREADS, "stream")
        self.joining = ThreadPoolExecutor(1, "stream-join")  # a join briefly doubles its window
        self._is_closed = False
        self._note = note
        self._stretch_began = time.monotonic()
        self._waited = 0.0

    def close(self, wait: bool = False) -> None:
        """Start no further request."""
        self._is_closed = True
        for threads in self.fetching, self.joining:
            threads.shutdown(wait, cancel_futures=True)

    def on_retry(self, problem: str) -> None:
        if self._is_closed:
            raise OrchError(problem)
        message = f"{problem}. A read is tried again for {in_place.PATIENCE:g} s."
        self.warnings = {"failing store": message} | self.warnings
        self._note(f"trying again: {problem}")

    def awaited(self, window: Future[T]) -> T:
        """The window, once it has been fetched. A long wait is reported while it lasts."""
        while not window.done():
            began = time.monotonic()
            if began - self._stretch_began > _STRETCHES * SLOW_SECONDS:
                self._stretch_began, self._waited = began, 0.0
            futures.wait([window], SLOW_SECONDS / 10)
            self._waited += time.monotonic() - began
            if self._waited > SLOW_SECONDS:
                self.warnings = {"slow store": self._slow_warning()} | self.warnings
        return window.result()

    def _slow_warning(self) -> str:
        return (
            f"a worker has waited for the stream for {self._waited:.0f} of the last "
            f"{time.monotonic() - self._stretch_began:.0f} s, which counts as `data` in the step's "
            "time. Use more nodes, a bucket in their region, or a data.cache_limit that holds more."
        )
