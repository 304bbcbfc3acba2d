"""Detecting and rewriting backslash escapes in a CSV.

The standard doubles a quote within a quoted cell, but Spark writes a backslash before it.
"""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from orchestrator.formats import decoding
from orchestrator.formats.files import File

_LONGEST_CELL = 1 << 20  # characters
_QUOTED = re.compile(rb'"((?:[^"\\]++|\\.)*+)("|\\?\Z)', re.DOTALL)  # the cell may be cut off
_ESCAPED = re.compile(rb'\\(["\\])')


class Rewriter:
    """Rewrites consecutive pieces of a CSV, in UTF-8, from backslashes to doubled quotes.

    Arrow's `escape_char` won't do: it also drops the backslashes outside quotes, as in C:\\data.
    """

    def __init__(self) -> None:
        self._unfinished_cell = b""

    @property
    def is_within_cell(self) -> bool:
        return bool(self._unfinished_cell)

    def __call__(self, piece: bytes) -> bytes:
        """Rewrite the next piece, holding back an unfinished cell. An empty piece ends the file."""
        data = self._unfinished_cell + bytes(piece)
        self._unfinished_cell = b""
        return _QUOTED.sub(self._rewrite, data) if len(piece) else data

    def _rewrite(self, cell: re.Match[bytes]) -> bytes:
        if cell[2] != b'"':
            if len(cell[0]) > 4 * _LONGEST_CELL:
                return cell[0]  # the CSV parser will refuse it
            self._unfinished_cell = cell[0]
            return b""
        return b'"' + _ESCAPED.sub(rb"\1", cell[1]).replace(b'"', b'""') + b'"'


def uses_backslashes(file: File, delimiter: str) -> bool:
    """Return whether the file parses into more regular rows if a backslash escapes a quote."""
    if file.run_format == 1 or not _has_backslashed_quote(file):
        return False
    lines = partial(decoding.lines, file, newline="")
    widths = _count_widths(lines(), delimiter)
    return widths > 1 and _count_widths(_rewrite_lines(lines()), delimiter) < widths


def rewriting_helps(head: str, rewritten: str, delimiter: str) -> bool:
    """Like `uses_backslashes`, for the start of a file, which may end within a quoted cell."""
    before = _count_widths(io.StringIO(head, newline=""), delimiter, is_cut=True)
    after = _count_widths(io.StringIO(rewritten, newline=""), delimiter, is_cut=True)
    return after < before


def is_standard(lines: Iterable[str], delimiter: str) -> bool:
    """Return whether the lines parse as standard CSV, with no quote out of place."""
    return _count_widths(lines, delimiter) < math.inf


def _count_widths(lines: Iterable[str], delimiter: str, is_cut: bool = False) -> float:
    """Count the distinct lengths of the rows. Return infinity if a quote is out of place."""
    widths = set()
    with long_fields():
        try:
            for row in filter(None, csv.reader(lines, delimiter=delimiter, strict=True)):
                widths.add(len(row))
        except csv.Error as error:
            if not (is_cut and "end of data" in str(error)):
                return math.inf
    return len(widths)


@contextmanager
def long_fields() -> Iterator[None]:
    """Raise the `csv` module's global limit on the size of a cell, within the block."""
    before = csv.field_size_limit(_LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _has_backslashed_quote(file: File) -> bool:
    """Search the raw bytes for a backslash before a quote. This spares most files a full parse."""
    last = b""
    with file.stream() as stream:
        for piece in iter(partial(stream.read, decoding.HEAD_BYTES), b""):
            window = last + piece
            # Dropping zero bytes lets the same search work for UTF-16.
            if b"\\" in window and b'\\"' in window.replace(b"\0", b""):
                return True
            last = piece[-4:]
    return False


def _rewrite_lines(lines: Iterable[str]) -> Iterator[str]:
    """Yield whole rewritten rows. A line that ends within a quoted cell is joined to the next."""
    rewrite = Rewriter()
    row = b""
    for line in lines:
        row += rewrite(line.encode())
        if not rewrite.is_within_cell:
            yield row.decode()
            row = b""
    yield (row + rewrite(b"")).decode()
