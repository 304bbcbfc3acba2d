"""Reading text as it is written: the lines of a file, or the cells of some columns."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from typing import Any

import pyarrow as pa

from orchestrator.core import columns
from orchestrator.core.errors import JobError, listed
from orchestrator.core.problems import Problem
from orchestrator.core.tables import readers
from orchestrator.core.tables.delimited import Delimited
from orchestrator.core.tables.files import File, expand
from orchestrator.core.text import encoding_of

LONGEST_LINE = 1 << 20  # characters
_CHUNK = 10_000  # lines

Chunk = list[list[str]]  # a list of texts for each column


def columns_of(problem: Problem) -> list[str]:
    return [name for name in (problem.source, problem.target) if name]


def files(sources: Sequence[str], names: Sequence[str]) -> list[File]:
    """Tables if columns are named, and otherwise plain text, whatever its ending."""
    return expand(sources, any_kind=not names)


def check(file: File, names: Sequence[str], is_plain: bool = False) -> None:
    """Look at the start of a file."""
    if not names and (is_plain or not file.kind):
        next(lines(file), None)
        return
    with readers.explained(file):
        found = (
            _delimited(file, names).names() if file.kind == "csv" else readers.column_names(file)
        )
    require(names, found, file.name)


def require(names: Sequence[str], available: Sequence[str], origin: str) -> None:
    if not names:
        raise JobError(
            f"{origin} is a table, so name its columns in the problem's source and target (or "
            f"only target, for a language model). It has: {listed(map(repr, available))}."
        )
    columns.require(names, available, origin, None)


def lines(file: File) -> Iterator[str]:
    """Each line, blank ones too, without the spaces around it."""
    with readers.explained(file):
        with file.stream() as stream:
            encoding = encoding_of(stream.read(1 << 20))
        with io.TextIOWrapper(io.BufferedReader(file.stream()), encoding) as text:
            yield from lines_of(text, file.name)


def lines_of(text: io.TextIOBase, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
        if "\0" in line:
            raise JobError(f"{name}:{number}: this is not text. Save it as UTF-8.")
        if len(line) > LONGEST_LINE:
            raise JobError(f"{name}:{number}: a line is limited to {LONGEST_LINE:,} characters.")
        if line != "\x1a":  # the end-of-file mark of DOS
            yield line.lstrip("\ufeff").strip()  # files that were joined have a mark in the middle


def parallel(sides: Sequence[File]) -> Iterator[Chunk]:
    """Files side by side. One may end in more blank lines than another."""

    def rows() -> Iterator[tuple[str, ...]]:
        for number, row in enumerate(zip_longest(*map(lines, sides))):
            if None not in row:
                yield row
            elif any(row):
                short, long = sides[row.index(None)], sides[1 - row.index(None)]
                raise JobError(
                    f"{short.name} has no line {number + 1:,}, but {long.name} has. Parallel "
                    "files need one line for each pair."
                )

    coming = rows()
    while chunk := list(islice(coming, _CHUNK)):
        yield [list(side) for side in zip(*chunk, strict=True)]


def cells(file: File, names: Sequence[str]) -> Iterator[Chunk]:
    """No cell is taken for a number or for a missing value: `null` and `007` are words too."""
    check(file, names)
    distinct = list(dict.fromkeys(names))
    if file.kind != "csv":
        yield from (cells_of(table, names, file.name) for table in readers.read(file, distinct))
        return
    with readers.explained(file):
        for table in _delimited(file, names).chunks(distinct):
            yield cells_of(table, names, file.name)


def cells_of(table: pa.Table, names: Sequence[str], origin: str) -> Chunk:
    def text(value: Any, name: str) -> str:
        if isinstance(value, list):  # already in words
            return " ".join(text(each, name) for each in value)
        if isinstance(value, str | int | float | None):
            return "" if value is None else str(value).strip()
        raise JobError(f"{origin}: column {name!r} must hold text, but it holds {value!r:.40}.")

    return [[text(value, name) for value in table[name].to_pylist()] for name in names]


def _delimited(file: File, names: Sequence[str]) -> Delimited:
    return Delimited(file, readers.CHUNK_BYTES, as_text=names, is_prose=True)
