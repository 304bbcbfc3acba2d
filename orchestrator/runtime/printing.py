"""What the user's code prints in an actor, on its way to the run's console.

Every worker builds the model, so each would print the same. A line is therefore numbered by how
often its actor has printed it at that step, and the driver shows each numbered line once.
"""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from orchestrator.user_code import is_user_code

LONGEST_LINE = 2000  # characters
_BURST = 2000  # lines that an actor may print at once
_LINES_PER_SECOND = 20  # that it may print in the long run
_REMEMBERED = 100_000  # lines, by the driver
_RAYS_OWN = (":actor_name:", ":task_name:", ":job_id:", ":task_attempt_")  # for its log monitor
TOO_MANY = "orch: some lines come too fast to be shown here. `orch logs` has them all."


class Line(NamedTuple):
    step: int
    text: str
    repeat: int  # how often its actor has printed that text at that step before


class Capture:
    """It copies the lines that go through Python's streams. They still reach the actor's log."""

    def __init__(
        self, step: Callable[[], int], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._step = step
        self._clock = clock
        self._lock = threading.RLock()  # a signal's handler may print
        self._streams: list[_Tee] = []
        self._lines: list[Line] = []
        self._counted_step = 0
        self._counts = Counter[str]()
        self._allowance = float(_BURST)
        self._allowed_at = clock()

    def install(self) -> None:
        self._streams = _tee_streams(self.add)

    def add(self, text: str) -> None:
        with self._lock:
            if (step := self._step()) != self._counted_step:
                self._counted_step = step
                self._counts.clear()
            now = self._clock()
            earned = _LINES_PER_SECOND * (now - self._allowed_at)
            self._allowance = min(_BURST, self._allowance + earned)
            self._allowed_at = now
            if self._allowance >= 1:
                self._allowance -= 1
                self._lines.append(Line(step, text, self._counts[text]))
                self._counts[text] += 1
            elif (notice := Line(0, TOO_MANY, 0)) not in self._lines[-1:]:
                self._lines.append(notice)

    def take(self) -> list[Line]:
        """The lines since the last call, and any that the calling thread has left unfinished."""
        for stream in self._streams:
            stream.finish_line()
        with self._lock:
            lines = self._lines
            self._lines = []
            return lines


class Console:
    """The driver's side. Actors' lines arrive on Ray's threads."""

    def __init__(self) -> None:
        self._arrived: deque[Line] = deque()
        self._shown: OrderedDict[Line, None] = OrderedDict()

    def add(self, lines: Iterable[Line]) -> None:
        self._arrived.extend(lines)

    def take(self) -> list[str]:
        """The lines that have arrived, without those that were shown before."""
        texts = []
        while self._arrived:
            line = self._arrived.popleft()
            if line not in self._shown:
                self._shown[line] = None
                texts.append(line.text)
            if len(self._shown) > _REMEMBERED:
                self._shown.popitem(last=False)
        return texts


@contextmanager
def copied_to(path: Path, redact: Callable[[str], str]) -> Iterator[None]:
    """Copy this process's printed lines to a file. Each is written at once, in case of a kill."""
    usual = sys.stdout, sys.stderr
    with path.open("a", buffering=1, encoding="utf-8", errors="replace") as file:
        streams = _tee_streams(lambda line: print(redact(line), file=file))
        try:
            yield
        finally:
            for stream in streams:
                stream.finish_line()
            sys.stdout, sys.stderr = usual


def _tee_streams(on_line: Callable[[str], None]) -> list[_Tee]:
    """Libraries fill stderr with their own notices, so only the user's part of it is taken."""
    streams = [
        _Tee(sys.stdout, on_line, is_wanted=lambda: True),
        _Tee(sys.stderr, on_line, _is_in_user_code),
    ]
    sys.stdout, sys.stderr = streams
    return streams


class _Tee:
    def __init__(
        self, stream: TextIO, on_line: Callable[[str], None], is_wanted: Callable[[], bool]
    ) -> None:
        self._stream = stream
        self._on_line = on_line
        self._is_wanted = is_wanted
        self._threads = threading.local()  # each has its `unfinished` line

    def write(self, text: str) -> int:
        written = self._stream.write(text)
        if self._is_wanted():
            *lines, rest = (getattr(self._threads, "unfinished", "") + text).split("\n")
            self._threads.unfinished = rest[-10 * LONGEST_LINE :]
            for line in lines:
                if not line.startswith(_RAYS_OWN):
                    self._on_line(_as_shown(line))
        return written

    def finish_line(self) -> None:
        if unfinished := vars(self._threads).pop("unfinished", ""):
            self._on_line(_as_shown(unfinished))

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _as_shown(line: str) -> str:
    """A progress bar draws over its line, so only its last state is kept."""
    line = line.rstrip("\r").rpartition("\r")[2].replace("\b", "")
    return line if len(line) <= LONGEST_LINE else f"{line[:LONGEST_LINE]}..."


def _is_in_user_code() -> bool:
    return any(is_user_code(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
