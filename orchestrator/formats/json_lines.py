"""Reading JSON Lines: one object on each line."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from orchestrator.errors import JobError
from orchestrator.formats import cells, decoding
from orchestrator.formats.cells import Hints
from orchestrator.formats.chunking import chunked
from orchestrator.formats.files import File

_HEAD_BYTES = 1 << 16
_SAVE_AS_LINES = (
    'Save one object a line, as pandas does with to_json(orient="records", lines=True).'
)


class JsonLines:
    def __init__(self, file: File, chunk_bytes: int) -> None:
        self._file = file
        self._chunk_bytes = chunk_bytes
        self.seen: set[str] = set()  # the keys of all the rows that `chunks` has read

    def names(self) -> list[str]:
        for first, lines in self._line_blocks(_HEAD_BYTES):
            table = self._parse(lines, first)
            is_frame = all(map(pa.types.is_struct, table.schema.types)) and len(table) == 1
            if is_frame and self._file.found_kind:  # pandas's default layout, in a .json file
                raise JobError(f"{self._file.name} is one JSON object. {_SAVE_AS_LINES}")
            return list(table.column_names)
        raise JobError(f"{self._file.name} is empty.")

    def chunks(self, columns: Sequence[str], hints: Hints) -> Iterator[pa.Table]:
        """Infer types for each chunk alone, so a column may turn from integers to floats late."""
        for first, lines in self._line_blocks(self._chunk_bytes):
            table = self._parse(lines, first)
            self.seen.update(table.column_names)
            found = dict.fromkeys(columns, pa.nulls(table.num_rows))
            for name in found.keys() & table.column_names:
                found[name] = table[name]
                if self._file.run_format > 1:
                    found[name] = self._reparse_if_altered(name, table[name], lines, first, hints)
            yield pa.table(found)

    def _line_blocks(self, size: int) -> Iterator[tuple[int, list[str]]]:
        """Yield blocks of just over `size` characters, as (first line number, lines)."""
        first = 1
        for lines in chunked(decoding.lines(self._file), len, size):
            if any(map(str.strip, lines)):
                yield first, lines
            first += len(lines)

    def _parse(self, lines: list[str], first: int) -> pa.Table:
        data = "".join(map(_without_nan, lines)).strip().encode()
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        try:
            return pyarrow.json.read_json(io.BytesIO(data), options)
        except pa.ArrowInvalid as error:
            raise self._parse_error(lines, first, error) from None

    def _reparse_if_altered(
        self, name: str, column: pa.ChunkedArray, lines: list[str], first: int, hints: Hints
    ) -> pa.Array | pa.ChunkedArray:
        """Parse a column again with Python's parser, if Arrow may have changed its values.

        Arrow rounds integers beyond int64 to floats, and takes text like a date for a timestamp.
        """
        leaves = (
            pc.list_flatten(column, recursive=True) if pa.types.is_list(column.type) else column
        )
        is_date_text = pa.types.is_timestamp(leaves.type) and (hints.is_text(name) or hints.as_ids)
        largest = 0
        if pa.types.is_floating(leaves.type):
            largest = pc.max(pc.abs(leaves)).as_py() or 0
        is_rounded = largest >= (2**53 if name in hints.as_int else 2**63)
        if not is_date_text and (not is_rounded or name in hints.as_float):
            return column

        numbered = [(number, line) for number, line in enumerate(lines, first) if line.strip()]
        values = {number: json.loads(_without_nan(line)).get(name) for number, line in numbered}
        if is_date_text:
            return pa.array(values.values())
        if hints.is_text(name) or name in hints.as_int:
            return pa.array(map(_to_strings, values.values()))
        numbers = [(number, leaf) for number, value in values.items() for leaf in _leaves(value)]
        if any(isinstance(leaf, float) for _, leaf in numbers):
            return column
        if all(0 <= leaf < 2**64 for _, leaf in numbers):
            return pa.array(values.values(), _unsigned_type(column.type))
        if hints.as_ids:
            return pa.array(map(_to_strings, values.values()))
        number, value = cells.first_too_large(numbers)
        raise cells.too_large(f"{self._file.name}:{number}", name, value)

    def _parse_error(self, lines: list[str], first: int, error: Exception) -> JobError:
        """Build an error that names the line at fault, which Arrow's own error doesn't."""
        if first == 1 and (lines[0].lstrip().startswith("[") or lines[0].strip() == "{"):
            return JobError(
                f"{self._file.name}:1: each line must be a JSON object. {_SAVE_AS_LINES}"
            )
        kinds: dict[str, str] = {}
        for number, line in enumerate(lines, first):
            place = f"{self._file.name}:{number}"
            try:
                row = json.loads(
                    _without_nan(line).strip() or "{}", parse_constant=_refuse_constant
                )
            except (ValueError, RecursionError) as cause:
                problem = getattr(cause, "msg", cause)
                return JobError(f"{place}: each line must be one whole JSON object ({problem}).")
            if not isinstance(row, dict):
                return JobError(f'{place}: each line must be a JSON object, like {{"x": 1}}.')
            for name, value in row.items():
                numbers = (leaf for leaf in _leaves(value) if isinstance(leaf, int))
                if huge := next((each for each in numbers if not -(2**63) <= each < 2**64), None):
                    return JobError(
                        f"{place}: column {name!r} holds {huge!s:.40}, which is over 64 bits. "
                        "Write the column as strings, or as floats."
                    )
                kind = "float" if type(value) is int else type(value).__name__
                if value is not None and kinds.setdefault(name, kind) != kind:
                    problem = f"is {value!r:.40}, of another type than on the lines before"
                    return JobError(f"{place}: column {name!r} {problem}.")
        return JobError(f"{self._file.name}, from line {first}: {error}")


def _unsigned_type(kind: pa.DataType) -> pa.DataType:
    return pa.list_(_unsigned_type(kind.value_type)) if pa.types.is_list(kind) else pa.uint64()


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [leaf for each in value for leaf in _leaves(each)]
    return [] if value is None else [value]


def _to_strings(value: Any) -> Any:
    """Convert the numbers in a value to strings, at any depth of lists."""
    if isinstance(value, list):
        return list(map(_to_strings, value))
    return None if value is None else str(value)


def _without_nan(line: str) -> str:
    """Replace NaN with null outside strings. Python's json writes NaN, which is not valid JSON."""
    if "NaN" not in line:
        return line
    return re.sub(r'"(?:[^"\\]|\\.)*"|NaN', lambda m: "null" if m[0] == "NaN" else m[0], line)


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
