"""The text format of libsvm and SVMlight: on each line a label, and then `index:value` pairs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.errors import JobError
from orchestrator.formats import decoding
from orchestrator.formats.arrays import Array
from orchestrator.formats.chunking import chunked
from orchestrator.formats.files import File
from orchestrator.formats.sparse import INDICES, VALUES

QUERY = "qid"
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_PAIR = rf"\d{{1,9}}:{_NUMBER}"
_START = rf"^(?P<label>{_NUMBER})(?:\s+qid:(?P<qid>\d{{1,18}}))?"
_ROW = rf"{_START}(?P<pairs>(?:\s+{_PAIR})*)$"

Lines = list[tuple[int, str]]  # each with its number


class LibsvmReader:
    """Its columns are `label`, any `qid`, and the lists `indices` and `values`, as written."""

    def __init__(self, file: File, chunk_bytes: int) -> None:
        self._file = file
        self._chunk_bytes = chunk_bytes

    def names(self) -> list[str]:
        queries = [QUERY] if self._has_queries else []
        return ["label", *queries, INDICES, VALUES]

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for lines in chunked(self._lines(), lambda numbered: len(numbered[1]), self._chunk_bytes):
            yield self._parse(lines)

    @cached_property
    def _has_queries(self) -> bool:
        _, first = next(self._lines(), (0, ""))
        return "qid:" in first

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line that is not blank, with its number and without its comment."""
        for number, line in enumerate(decoding.lines(self._file), 1):
            if row := line.partition("#")[0].strip().strip("\x1a\ufeff"):
                yield number, row

    def _parse(self, lines: Lines) -> pa.Table:
        rows = pc.extract_regex(pa.array([line for _, line in lines], pa.large_string()), _ROW)
        if rows.null_count:
            number, line = lines[pc.index(rows.is_null(), True).as_py()]
            raise self._error(number, _flaw(line))
        labels, queries, pairs = rows.flatten()
        is_unlike_first = np.asarray(pc.not_equal(queries, "")) != self._has_queries
        if is_unlike_first.any():
            raise self._error(
                lines[is_unlike_first.argmax()][0], "either every line has a qid, or none has"
            )

        counts = np.asarray(pc.count_substring(pairs, ":"))
        words = pc.ascii_split_whitespace(pc.replace_substring(pairs, ":", " ")).flatten()
        numbers = np.asarray(words.filter(pc.not_equal(words, "")).cast(pa.float64()))
        indices, values = numbers[::2].astype(np.int64), numbers[1::2].copy()
        self._refuse_repeats(lines, np.repeat(np.arange(len(lines)), counts), indices)
        offsets = np.concatenate([[0], np.cumsum(counts)])
        columns = {
            "label": _whole_if_possible(np.asarray(labels.cast(pa.float64()))),
            INDICES: pa.LargeListArray.from_arrays(offsets, indices),
            VALUES: pa.LargeListArray.from_arrays(offsets, values),
        }
        return pa.table(columns | ({QUERY: queries.cast(pa.int64())} if self._has_queries else {}))

    def _refuse_repeats(self, lines: Lines, rows: Array, indices: Array) -> None:
        keys = np.sort(rows << 32 | indices, kind="stable")  # quick, as they are mostly in order
        if len(repeated := keys[1:][keys[1:] == keys[:-1]]):
            row, index = divmod(int(repeated[0]), 1 << 32)
            raise self._error(lines[row][0], f"the index {index} comes twice")

    def _error(self, number: int, problem: str) -> JobError:
        return JobError(f"{self._file.name}:{number}: {problem}. Fix the line.")


def _flaw(line: str) -> str:
    label, *pairs = line.split()
    if not re.fullmatch(_NUMBER, label):
        return f"a line should start with one number, its label, not with {label!r:.40}"
    wrong = (pair for pair in pairs if not re.fullmatch(rf"{_PAIR}|qid:\d+", pair, re.ASCII))
    return f"{next(wrong, line)!r:.40} should be an index of up to 9 digits and a value, like 3:0.5"


def _whole_if_possible(labels: Array) -> Array:
    is_whole = (np.abs(labels) < 2**53).all() and not (labels % 1).any()
    return labels.astype(np.int64) if is_whole else labels
