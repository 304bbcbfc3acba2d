"""Reading text as it is written: the lines of a file, or the cells of some columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import Any

import pyarrow as pa

from orchestrator.errors import JobError, listed
from orchestrator.formats import columns, decoding, readers
from orchestrator.formats.discovery import expand
from orchestrator.formats.files import File
from orchestrator.protocols import RUN_FORMAT
from orchestrator.spec.problems import Problem

LONGEST_LINE = 1 << 20  # characters
_CHUNK_LINES = 10_000  # lines

Chunk = list[list[str]]  # a list of texts for each column


def columns_of(problem: Problem) -> list[str]:
    return [name for name in (problem.source, problem.target) if name]


def files(
    sources: Sequence[str],
    names: Sequence[str],
    encoding: str | None = None,
    run_format: int = RUN_FORMAT,
) -> list[File]:
    """List the sources' files: tables if columns are named, or else plain text of any ending."""
    return expand(sources, not names, encoding, run_format)


def check(file: File, names: Sequence[str], is_plain: bool = False) -> None:
    """Read the start of a file, to check that it is text or that it has the named columns."""
    if not names and (is_plain or not file.kind):
        next(lines(file), None)
        return
    require(names, readers.header(file, prose=names).names, file.name)


def require(names: Sequence[str], available: Sequence[str], origin: str) -> None:
    if not names:
        raise JobError(
            f"{origin} is a table, so name its columns in the problem's source and target (or "
            f"only target, for a language model). It has: {listed(map(repr, available))}."
        )
    columns.require(names, available, origin, None)


def lines(file: File) -> Iterator[str]:
    """Yield each line without the whitespace around it. Blank lines are kept."""
    with readers.naming_the_file(file):
        yield from stripped(decoding.lines(file, LONGEST_LINE), file.name)


def stripped(lines: Iterable[str], name: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise JobError(f"{name}:{number}: this is not text. Save it as UTF-8.")
        if line != "\x1a":  # the end-of-file mark of DOS
            yield line.lstrip("\ufeff").strip()  # joined files have byte-order marks inside


def parallel(sides: Sequence[File]) -> Iterator[Chunk]:
    """Read two parallel files line by line. One may end in more blank lines than the other."""

    def rows() -> Iterator[tuple[str, ...]]:
        for number, row in enumerate(zip_longest(*map(lines, sides))):
            if None not in row:
                yield row
            elif any(row):
                ended = row.index(None)
                short = sides[ended]
                long = sides[1 - ended]
                raise JobError(
                    f"{short.name} has no line {number + 1:,}, but {long.name} has. Parallel "
                    "files need one line for each pair."
                )

    remaining = rows()
    while chunk := list(islice(remaining, _CHUNK_LINES)):
        yield [list(side) for side in zip(*chunk, strict=True)]


def cells(file: File, names: Sequence[str]) -> Iterator[Chunk]:
    """Yield the named columns as text.

    No cell is taken for a number or a missing value, because `null` and `007` are words too.
    """
    check(file, names)
    distinct = list(dict.fromkeys(names))
    for table in readers.read(file, distinct, as_text=distinct, is_prose=True):
        yield cells_of(table, names, file.name)


def cells_of(table: pa.Table, names: Sequence[str], origin: str) -> Chunk:
    def text(value: Any, name: str) -> str:
        if isinstance(value, list):  # the text is already split into words
            return " ".join(text(each, name) for each in value)
        if isinstance(value, str | int | float | None):
            return "" if value is None else str(value).strip()
        raise JobError(f"{origin}: column {name!r} must hold text, but it holds {value!r:.40}.")

    def values(name: str) -> list[Any]:
        column = table[columns.spellings(names, table.column_names)[name]]
        try:
            return list(column.to_pylist())
        except OverflowError:  # from a date that Python can't hold
            message = f"{origin}: column {name!r} must hold text, but it holds {column.type}."
            raise JobError(message) from None

    return [[text(value, name) for value in values(name)] for name in names]
