"""A run's `History`, read without parsing the events that later ones make irrelevant.

Nearly all of a long run's events are steps, evaluations and checkpoints. Of each unbroken stretch
of those, the history needs only the last of each kind, and whichever a rollback goes back to.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from itertools import accumulate

from orchestrator.runs.events import EVENTS, MALFORMED, Event, Tail, parse
from orchestrator.runs.history import History
from orchestrator.storage.store import Store

_ORDINARY_KINDS = (b"step", b"eval", b"checkpoint", b"timing", b"print")
_ORDINARY_LINE = rb'\{"time": [^,\n]*+, "event": "(?:%s)", [^\n]*+(?<=\})\n'
_STRETCH = re.compile(b"(?:%s)*+" % (_ORDINARY_LINE % b"|".join(_ORDINARY_KINDS)))
_TIMING = re.compile(rb', "event": "timing", ([^\n]*+)')

Span = tuple[int, int]  # the offsets of some whole lines


class Skim:
    """It reads each line once, so it is cheap to ask again while a run goes on."""

    def __init__(self, store: Store, with_timings: bool = True) -> None:
        """Without the timings, which must all be parsed, the history lacks its step time."""
        self._store = store
        self._with_timings = with_timings
        self._start_over()

    def history(self) -> History:
        """A copy of the history as it stands now."""
        try:
            self._catch_up()
        except MALFORMED:  # this reads every line, and names the one that is damaged
            self._start_over()
            whole = History()
            Tail(self._store).replay(whole.add)
            return whole
        return self._history.snapshot()

    def _start_over(self) -> None:
        self._history = History()
        self._offset = 0

    def _catch_up(self) -> None:
        text = self._store.read_appended(EVENTS, self._offset)
        parts = list(_parts(text))
        rollbacks = [_rollback_in(event) for _, event in parts]
        if self._offset and min(rollbacks) < math.inf:  # it may go back to lines that were skipped
            self._start_over()
            self._catch_up()
            return
        # For each stretch, the lowest step to which any later event rolls the run back.
        lowest_later = reversed(list(accumulate(reversed(rollbacks), min)))
        for (stretch, event), lowest_rollback in zip(parts, lowest_later, strict=True):
            for each in self._needed_events(text, stretch, lowest_rollback):
                self._history.add(each)
            if event:
                self._history.add(event)
        self._offset += text.rfind(b"\n") + 1

    def _needed_events(self, text: bytes, stretch: Span, lowest_rollback: float) -> list[Event]:
        start, end = stretch
        if start == end:
            return []
        found: dict[int, Event] = {}
        for kind in b"step", b"eval", b"checkpoint":
            for offset, event in _backwards(text, stretch, kind):
                found[offset] = event
                if event["step"] <= lowest_rollback:
                    break
        # The time of the last line tells how long the run has been running. If nothing else of
        # that line is needed, it is added under a kind that `History` doesn't act on.
        last = max(start, text.rfind(b"\n", start, end - 1) + 1)
        found.setdefault(last, {"time": parse(text[last:end])["time"], "event": "skipped"})
        timings = _timings(text, stretch) if self._with_timings else []
        return [*timings, *(found[offset] for offset in sorted(found))]


def _parts(text: bytes) -> Iterator[tuple[Span, Event | None]]:
    """Yield each stretch of ordinary lines, which may be empty, with the event that follows it."""
    start = 0
    while True:
        stretch = _STRETCH.match(text, start)
        assert stretch
        start = text.find(b"\n", stretch.end()) + 1
        line = text[stretch.end() : start]
        yield stretch.span(), parse(line) if line.strip() else None
        if not start:
            return


def _rollback_in(event: Event | None) -> float:
    return float(event["step"]) if event and event["event"] == "rollback" else math.inf


def _backwards(text: bytes, stretch: Span, kind: bytes) -> Iterator[tuple[int, Event]]:
    """Yield the events of one kind with their offsets, from the last."""
    start, end = stretch
    while (mark := text.rfind(b', "event": "%s", ' % kind, start, end)) >= 0:
        end = max(start, text.rfind(b"\n", start, mark) + 1)
        yield end, parse(text[end : text.index(b"\n", mark)])


def _timings(text: bytes, stretch: Span) -> list[Event]:
    """One event that stands for all of the stretch's timings, if it has any."""
    lines = _TIMING.findall(text, *stretch)
    if not lines:
        return []
    joined = b"".join(lines)

    def column(name: str) -> list[bytes]:
        return re.findall(b'"%s": ([^,}]++)' % name.encode(), joined)

    parts = json.loads(b"{" + lines[-1])["seconds"]
    total = {
        "steps": sum(map(int, column("steps"))),
        "seconds": {part: sum(map(float, column(part))) for part in parts},
        **{key: max(map(int, set(column(key)))) for key in ("peak_memory", "peak_gpu_memory")},
    }
    return [{"time": 0, "event": "timing", **total}]
