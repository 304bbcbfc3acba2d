"""Telling bad luck from a fault that will happen every time."""

from __future__ import annotations

from collections import Counter

from orchestrator.core.errors import RunFailed


class Repeats:
    def __init__(self, max_tries: int) -> None:
        self.suspect = range(0)
        self._max_tries = max_tries
        self._counts: Counter[str] = Counter()

    def note(self, where: str, reason: str, leeway: int = 0) -> None:
        """Count a fault. `where` completes "gave up after 3 tries ...", and is what must repeat."""
        self._counts[where] += 1
        if self._counts[where] >= self._max_tries + leeway:
            raise RunFailed(
                f"gave up after {self._counts[where]} tries {where}: {reason}. Code that exits, "
                "crashes or runs out of memory does this: see `orch logs`. For more tries, raise "
                "cluster.max_tries."
            )

    def forget(self, where: str) -> None:
        del self._counts[where]

    def watch(self, step: int, stride: int) -> None:
        """A worker died somewhere in the `stride` steps after `step`, or while it read ahead."""
        self.suspect = range(step, step + 2 * stride + 4)
