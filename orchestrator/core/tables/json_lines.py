"""JSON Lines: one object a row."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.json

from orchestrator.core.errors import JobError
from orchestrator.core.tables.files import File
from orchestrator.core.text import encoding_of

_HEAD_BYTES = 1 << 16


class JsonLines:
    def __init__(self, file: File, chunk_bytes: int) -> None:
        self._file, self._chunk_bytes = file, chunk_bytes

    def names(self) -> list[str]:
        for table in self._tables(_HEAD_BYTES):
            return list(table.column_names)
        raise JobError(f"{self._file.name} is empty.")

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for table in self._tables(self._chunk_bytes):
            nulls, present = pa.nulls(table.num_rows), set(table.column_names)
            yield pa.table({name: table[name] if name in present else nulls for name in columns})

    def _tables(self, size: int) -> Iterator[pa.Table]:
        """Each chunk finds its own types, so a column may turn from integers to floats late."""
        with self._file.stream() as stream:
            encoding = encoding_of(stream.read(1 << 20))
        with io.TextIOWrapper(io.BufferedReader(self._file.stream()), encoding) as text:
            first = 1
            while lines := text.readlines(size):
                if data := "".join(map(_without_nan, lines)).strip().encode():
                    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
                    try:
                        yield pyarrow.json.read_json(io.BytesIO(data), options)
                    except pa.ArrowInvalid as error:
                        raise self._explain(lines, first, error) from None
                first += len(lines)

    def _explain(self, lines: list[str], first: int, error: Exception) -> JobError:
        """Find the line at fault, which Arrow doesn't name."""
        kinds: dict[str, str] = {}
        for number, line in enumerate(lines, first):
            place = f"{self._file.name}:{number}"
            try:
                row = json.loads(_without_nan(line).strip() or "{}", parse_constant=_refuse)
            except (ValueError, RecursionError) as flaw:
                problem = getattr(flaw, "msg", flaw)
                return JobError(f"{place}: each line must be one whole JSON object ({problem}).")
            if not isinstance(row, dict):
                return JobError(f'{place}: each line must be a JSON object, like {{"x": 1}}.')
            for name, value in row.items():
                kind = "float" if type(value) is int else type(value).__name__
                if value is not None and kinds.setdefault(name, kind) != kind:
                    problem = f"is {value!r:.40}, of another type than on the lines before"
                    return JobError(f"{place}: column {name!r} {problem}.")
        return JobError(f"{self._file.name}, from line {first}: {error}")


def _without_nan(line: str) -> str:
    """Python's json writes a missing number as NaN, which is not JSON."""
    if "NaN" not in line:
        return line
    return re.sub(r'"(?:[^"\\]|\\.)*"|NaN', lambda m: "null" if m[0] == "NaN" else m[0], line)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
