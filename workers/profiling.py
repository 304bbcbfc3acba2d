"""Measuring a worker: where its time goes, its peak memory, and TensorFlow's traces."""

from __future__ import annotations

import re
import resource
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal, TypeVar

from orchestrator.protocols import Files, ShardTime, Usage
from orchestrator.spec.train import Profile
from workers.comm.group import Group

T = TypeVar("T")


class Stopwatch:
    """Divides the time since the last `read` into data, compute, exchange and waiting."""

    def __init__(self, group: Group, server_seconds: Callable[[], float]) -> None:
        self._group = group
        self._server_seconds = server_seconds
        self._seconds: dict[str, float] = defaultdict(float)
        self.steps = 0

    @property
    def worked(self) -> float:
        """A clock that stands still in collectives, and in calls to parameter servers."""
        return time.perf_counter() - self._group.spent - self._server_seconds()

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Count a block as `part`, less its time in collectives and in parameter-server calls."""
        before = self._now()
        yield
        elapsed, in_collectives, transfer, in_servers = (
            end - start for start, end in zip(before, self._now(), strict=True)
        )
        self._seconds[part] += elapsed - in_collectives - in_servers
        self._seconds["exchange"] += transfer + in_servers
        self._seconds["waiting"] += in_collectives - transfer

    def awaiting(self, items: Iterator[T]) -> Iterator[T]:
        """Yield the iterator's items, and count the wait for each as time spent on data."""
        while True:
            with self.timing("data"):
                found = list(islice(items, 1))
            if not found:
                return
            yield found[0]

    def read(self) -> Usage:
        seconds = {part: self._seconds[part] for part in ("data", "compute", "exchange", "waiting")}
        usage = Usage(self.steps, seconds, _peak_memory(), _peak_gpu_memory())
        self._seconds.clear()
        self.steps = 0
        return usage

    def _now(self) -> tuple[float, ...]:
        return time.perf_counter(), self._group.spent, self._group.moving, self._server_seconds()


class ShardTimer:
    """Measures how long a worker's own shards take it, so that the driver can move them."""

    def __init__(self, stopwatch: Stopwatch, feed_seconds: Callable[[], float]) -> None:
        self.total = ShardTime()  # heartbeats read it on their thread
        self._stopwatch = stopwatch
        self._feed_seconds = feed_seconds
        self.restart()

    def restart(self) -> None:
        """Call this before the first step of a stretch."""
        self._computed = 0.0
        self._fed = self._feed_seconds()
        self._began = time.perf_counter()

    @contextmanager
    def computing(self) -> Iterator[None]:
        before = self._stopwatch.worked
        yield
        self._computed += self._stopwatch.worked - before

    def end_turn(self) -> None:
        """Batches are made while the last ones are computed, so the slower of the two counts."""
        on_shards = max(self._computed, self._feed_seconds() - self._fed)
        in_all = time.perf_counter() - self._began
        total = self.total
        self.total = ShardTime(total.turns + 1, total.on_shards + on_shards, total.in_all + in_all)
        self.restart()


class Tracer:
    """Records a TensorFlow trace of the steps that `profile` names. Leaving the context ends it."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._first = self._last = 0
        self._files: Files = {}

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._folder:
            with self._folder as folder:
                self._folder = None
                sys.modules["tensorflow"].profiler.experimental.stop()
                destination = (
                    f"tensorboard/profile/plugins/profile/steps-{self._first}-{self._last}"
                )
                self._files |= {
                    f"{destination}/{p.name}": p.read_bytes() for p in Path(folder).rglob("*.pb")
                }

    def at(self, done: int, wanted: Profile | Literal[False] | None) -> None:
        """Start or stop tracing before a step. `done` is the number of steps already finished."""
        start = wanted.start_of(done + 1) if wanted else None
        if start is None or start == done + 1:
            self.__exit__()
        if start is not None and not self._folder:
            self._folder = tempfile.TemporaryDirectory()
            self._first = done + 1
            sys.modules["tensorflow"].profiler.experimental.start(self._folder.name)
        self._last = done + 1

    def files(self) -> Files:
        """The trace files written since the last call."""
        files, self._files = self._files, {}
        return files


def _peak_memory() -> int:
    """The peak resident memory in bytes. `getrusage` would include the parent process's peak."""
    found = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1] if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _peak_gpu_memory() -> int:
    tf = sys.modules["tensorflow"]
    if not tf.config.get_visible_devices("GPU"):
        return 0
    return int(tf.config.experimental.get_memory_info("GPU:0")["peak"])
