"""Parsing `events.jsonl` into columns and events, at a million lines a second.

Nearly every line of a long run is a point on a curve. Arrow parses those straight into columns, and
only the rest become Python objects. Malformed lines are skipped, and so are old prints.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray

from orchestrator import machine
from orchestrator.runs.events import Event, finite

Column = NDArray[np.float64]

# The events that come in bulk, the commonest first, and the field that holds each one's values.
BULK = {"step": "metrics", "eval": "metrics", "timing": "seconds", "checkpoint": None}

# In a column, NaN means that the event lacks the value. This means that the event has it as `null`.
NOT_FINITE = np.inf

MOST_PRINTS = 100  # that a page shows; a job may print at every step, and the logs have it all

_PRINT = r'^\{"time": ?[^,]*, ?"event": ?"print"'
_CHUNK = 2 << 20  # bytes
_USAGE = ("steps", "peak_memory", "peak_gpu_memory")
_AUDITS = ("audits_passed", "last_audited")  # a `timing` event has them only if an audit passed
_NULL = type(None)
_ACTOR = {"role": str, "index": int}
_DEPARTURE = _ACTOR | {"step": int | _NULL, "reason": str | _NULL}
_FIELDS: dict[str, dict[str, Any]] = {  # the fields that the pages rely on, with their types
    "step": {"step": int, "metrics": dict},
    "eval": {"step": int, "metrics": dict},
    "checkpoint": {"step": int, "best": dict | _NULL},
    "restore": {"step": int, "best": dict | _NULL},
    "rollback": {"step": int},
    "regroup": {"step": int, "workers": int},
    "state": {"state": str, "reason": str | _NULL},
    "plan": {"steps": int},
    "settings": {"step": int, "changes": dict},
    "rebalance": {"step": int, "shards": list, "members": list},
    "export": {"weights_sha256": str, "metrics": dict | _NULL},
    "trial": {"trial": int, "state": str, "params": dict, "scores": list},
    "irreproducible": {"reason": str},
    "actor": _ACTOR,
    "fault": _DEPARTURE,
    "retire": _DEPARTURE,
    "straggler": _ACTOR | {"node": str, "slowness": float | _NULL},
}


@dataclass(frozen=True)
class Points:
    """Events of one kind, as columns of one length. A value that is missing is NaN."""

    kind: str
    line: NDArray[np.intp]
    step: Column
    time: Column
    values: dict[str, Column]
    usage: dict[str, Column]  # the fields in `_USAGE` and `_AUDITS`; only `timing` events have any

    def between(self, first_line: int, end_line: int) -> Points:
        rows = slice(*np.searchsorted(self.line, [first_line, end_line]))
        values = {name: column[rows] for name, column in self.values.items()}
        usage = {name: column[rows] for name, column in self.usage.items()}
        return Points(self.kind, self.line[rows], self.step[rows], self.time[rows], values, usage)

    def summary_event(self, last: Event) -> Event:
        """Return one event that has the same effect on a `History` as all of these points."""
        if self.kind != "timing":
            return last
        steps = self.usage["steps"]
        seconds = {part: float(np.nansum(each * steps)) for part, each in self.values.items()}
        peaks = {name: int(self.usage[name].max()) for name in _USAGE}
        return last | peaks | {"steps": int(steps.sum()), "seconds": seconds}


def parse(text: bytes) -> Iterator[Points | Event]:
    """Parse the complete lines of `text`. Each `Points` is followed by its summary event.

    Points of different kinds may be reordered, but never across an event that is not in `BULK`.
    """
    with ThreadPoolExecutor(machine.cores(), "parse") as pool:
        for items in pool.map(_parse_chunk, _chunks(text)):
            yield from items


def _chunks(text: bytes) -> Iterator[memoryview]:
    """Split the complete lines of `text` into chunks of about `_CHUNK` bytes."""
    start = 0
    complete = text.rfind(b"\n") + 1
    while start < complete:
        newline = text.find(b"\n", start + _CHUNK)
        end = newline + 1 if newline >= 0 else complete
        yield memoryview(text)[start:end]
        start = end


def _parse_chunk(chunk: memoryview) -> list[Points | Event]:
    # Take out the lines of each bulk kind, and parse them as columns.
    lines = _split_lines(chunk)
    rest = lines
    numbers = np.arange(len(lines))  # the line number of each line in `rest`
    bulk: list[Points] = []
    for kind in BULK:
        matches = pc.match_substring_regex(rest, f'"event": ?"{kind}"')
        mask = matches.to_numpy(zero_copy_only=False)
        bulk += _parse_points(kind, rest.filter(matches), numbers[mask])
        rest = rest.filter(pc.invert(matches))
        numbers = numbers[~mask]

    # Each remaining line splits the columns, which is slow if there is a print at every step.
    is_needed = ~_is_old_print(rest)
    rest = rest.filter(is_needed)
    numbers = numbers[is_needed]

    # Put each remaining event after the points that precede it. An empty last line flushes those
    # at the end of the chunk.
    items: list[Points | Event] = []
    start = 0
    for end, line in zip([*numbers, len(lines)], [*rest.to_pylist(), b""], strict=True):
        if start < end:
            for points in bulk:
                items += _with_summary(points.between(start, end), lines)
        if event := _parse_event(line):
            items.append(event)
        start = end + 1
    return items


def _is_old_print(lines: pa.Array) -> NDArray[np.bool_]:
    """Mark the prints that no page shows, and whose time doesn't matter.

    The last print before another event is kept. If the driver was killed after it, that print is
    the only sign of how long the run had trained.
    """
    is_print = pc.match_substring_regex(lines, _PRINT).to_numpy(zero_copy_only=False)
    old = np.flatnonzero(is_print)[:-MOST_PRINTS]
    is_old = np.zeros(len(lines), np.bool_)
    is_old[old] = is_print[old + 1]
    return is_old


def _with_summary(points: Points, lines: pa.Array) -> list[Points | Event]:
    if not len(points.line):
        return []
    last = _parse_event(lines[points.line[-1]].as_py())
    return [points, points.summary_event(last)] if last else [points]


def _split_lines(chunk: memoryview) -> pa.Array:
    """Split a chunk into lines without copying it. Each line keeps its newline."""
    ends = np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n")) + 1
    buffers = [None, pa.py_buffer(np.concatenate([[0], ends])), pa.py_buffer(chunk)]
    return pa.Array.from_buffers(pa.large_binary(), len(ends), buffers)


def _parse_points(kind: str, lines: pa.Array, numbers: NDArray[np.intp]) -> list[Points]:
    """Parse lines of one kind. Arrow rejects all if one is bad, so bisect to drop just that one."""
    if not len(lines):
        return []
    try:
        return [_to_points(kind, lines, numbers)]
    except (pa.ArrowException, KeyError, TypeError, ValueError):
        if not (half := len(lines) // 2):
            return []
        first = _parse_points(kind, lines[:half], numbers[:half])
        return first + _parse_points(kind, lines[half:], numbers[half:])


def _read_table(lines: pa.Array) -> pa.Table:
    _, offsets, data = lines.buffers()
    start, end = np.frombuffer(offsets, np.int64)[[lines.offset, lines.offset + len(lines)]]
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=end - start)
    return pyarrow.json.read_json(pa.BufferReader(data[start:end]), options)


def _to_points(kind: str, lines: pa.Array, numbers: NDArray[np.intp]) -> Points:
    table = _read_table(lines)
    step, time = _floats(table["step"]), _floats(table["time"])
    if len(table) != len(numbers) or not np.isfinite(step + time).all():
        raise ValueError("not one event a line, each with its step and time")
    values = {}
    usage = {}
    if field := BULK[kind]:
        for each, column in zip(table[field].type, table[field].flatten(), strict=True):
            if each.type in (pa.float64(), pa.int64(), pa.null()):
                values[each.name] = _metric_column(each.name, column, lines)
    if kind == "timing":  # convert the totals to seconds per step
        names = [*_USAGE, *(name for name in _AUDITS if name in table.column_names)]
        usage = {name: np.nan_to_num(_floats(table[name])) for name in names}
        values = {part: seconds / np.maximum(1, usage["steps"]) for part, seconds in values.items()}
    return Points(kind, numbers, step, time, values, usage)


def _metric_column(name: str, column: pa.ChunkedArray, lines: pa.Array) -> Column:
    """Arrow reads a missing key and a `null` alike, so the lines' text tells them apart."""
    values = _floats(column)
    if not column.null_count:
        return values
    is_null = pc.match_substring(lines, f"{json.dumps(name)}: null").to_numpy(zero_copy_only=False)
    return np.where(is_null & np.isnan(values), NOT_FINITE, values)


def _floats(column: pa.ChunkedArray) -> Column:
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy())


def _parse_event(line: bytes) -> Event | None:
    try:
        event: Event = finite(json.loads(line))
        fields = {"time": int | float, "event": str} | _FIELDS.get(event["event"], {})
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return event if all(isinstance(event.get(k), type_) for k, type_ in fields.items()) else None
