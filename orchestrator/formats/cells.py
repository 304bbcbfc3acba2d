"""Inferring the type of a column whose cells are written as text, and converting the cells."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.errors import JobError

Chunk = dict[str, pa.Array]  # columns of equal length, by name
_Key = TypeVar("_Key", bound=Hashable)

_STACK_CELLS = 1 << 16  # enough to hide the cost of a call, and few enough to stay in the cache
_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None"])
_ANY_INTEGER = r"^[+-]?\d+$"
# The kinds that a column may have, from the narrowest. Some are named by an example. "1.234" and
# "1,234" are ambiguous: their mark could separate either decimals or thousands.
_PATTERNS = {
    "integer": r"^[+-]?\d{1,18}$",
    "int64": _ANY_INTEGER,
    "uint64": r"^\+?\d+$",
    "over 64 bits": _ANY_INTEGER,
    "1.234": r"^[+-]?(\d{1,3}|[1-9]\d{0,2}\.\d{3})$",
    "1,234": r"^[+-]?(\d{1,3}|[1-9]\d{0,2},\d{3})$",
    "float": r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[iI]nf(inity)?)$",
    "decimal comma": r"^[+-]?(\d+,?\d*|,\d+)([eE][+-]?\d+)?$",
    "1,234.5": r"^[+-]?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?$",
    "1.234,5": r"^[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?$",
    "boolean": r"^(?i:true|false)$",
}
_LONG_INTEGERS = ("int64", "uint64", "over 64 bits")
_INTEGER_TYPES = {"integer": pa.int64(), "int64": pa.int64(), "uint64": pa.uint64()}
_THOUSANDS_MARKS = {"1,234.5": ",", "1.234,5": "."}
_DECIMAL_COMMAS = ("1,234", "decimal comma", "1.234,5")
_LOOKS_LIKE_ID = r"^(\+|0\d|\d{19})"  # digits that would not survive as a number
_TOO_LONG_FOR_FLOAT = r"^[+-]?\d{16}"


@dataclass(frozen=True)
class Hints:
    """What the caller knows about the types of columns. Text formats don't store any."""

    as_ids: bool = False  # text such as 007 is not taken for a number
    as_text: Collection[str] = ()  # columns that stay as they are written
    known_text: Collection[str] = ()  # text columns in which NA and the like are missing values
    as_float: Collection[str] = ()  # columns in which integers of 19 digits or more may be rounded
    as_int: Collection[str] = ()  # columns that stay text if floats would round them

    def is_text(self, column: str) -> bool:
        return column in self.as_text or column in self.known_text

    def renamed(self, names: Mapping[str, str]) -> Hints:
        """Return the same hints, with each column under the name that `names` maps it to."""

        def rename(columns: Collection[str]) -> set[str]:
            return {names.get(name, name) for name in columns}

        return Hints(
            as_ids=self.as_ids,
            as_text=rename(self.as_text),
            known_text=rename(self.known_text),
            as_float=rename(self.as_float),
            as_int=rename(self.as_int),
        )


class ColumnTypes:
    """Infers the types of columns, by ruling out each kind that some cell doesn't fit."""

    def __init__(self, names: Iterable[str], hints: Hints) -> None:
        self._as_ids = hints.as_ids
        self._as_int = set(hints.as_int)
        self._kinds = {name: _possible_kinds(name, hints) for name in names}

    def kind(self, name: str) -> str:
        """Return the narrowest kind that fits all cells so far: a key of `_PATTERNS`, or "text"."""
        return next(iter(self._kinds[name]), "text")

    def narrow(self, chunk: Chunk) -> None:
        """Rule out the kinds that these cells don't fit."""
        undecided = {name: cells for name, cells in chunk.items() if self._kinds[name]}
        for kinds, names, stack in _stacks(undecided, lambda name: tuple(self._kinds[name])):
            self._narrow_stack(kinds, names, stack)
        for name, cells in undecided.items():
            remaining = self._kinds[name]
            if "integer" not in remaining:  # 18 digits are always in range
                self._kinds[name] = [kind for kind in remaining if _in_range(cells, kind)]

    def _narrow_stack(self, kinds: Collection[str], names: list[str], stack: pa.Array) -> None:
        encoded = pc.dictionary_encode(stack, null_encoding="encode")
        values = _normalize_numbers(encoded.dictionary)
        indices = encoded.indices.to_numpy().reshape(len(names), -1)

        def columns_with(pattern: str, is_match: bool) -> set[str]:
            """Find the columns in which some cell matches the pattern, or in which one doesn't."""
            is_found = pc.equal(pc.match_substring_regex(values, pattern), is_match)
            if not is_found.true_count:
                return set()
            by_cell = is_found.fill_null(False).to_numpy(zero_copy_only=False).take(indices)
            return set(compress(names, by_cell.any(axis=1)))

        patterns = {_PATTERNS[kind] for kind in kinds}
        misfits = {pattern: columns_with(pattern, is_match=False) for pattern in patterns}
        ids = columns_with(_LOOKS_LIKE_ID, is_match=True) if self._as_ids else set()
        exact = self._as_int.intersection(names)
        if exact:
            exact &= columns_with(_TOO_LONG_FOR_FLOAT, is_match=True)
        for name in names:
            fitting = [kind for kind in kinds if name not in misfits[_PATTERNS[kind]]]
            if name in exact:
                fitting = [kind for kind in fitting if kind in _INTEGER_TYPES]
            self._kinds[name] = [] if name in ids else fitting


def tidy(chunk: Chunk, hints: Hints) -> Chunk:
    """Trim the cells, and replace each one that stands for a missing value with null."""

    def with_gaps(cells: pa.Array, only_empty_is_missing: bool) -> pa.Array:
        if not _is_plain(cells):
            cells = pc.utf8_trim_whitespace(cells)
        is_gap = pc.is_in(cells, _MISSING[:1] if only_empty_is_missing else _MISSING)
        return pc.if_else(is_gap, None, cells) if is_gap.true_count else cells

    return _map_cells(with_gaps, chunk, lambda name: hints.as_ids or name in hints.as_text)


def convert_chunk(chunk: Chunk, kinds: Mapping[str, str]) -> Chunk:
    """Convert each column of text cells to the type of its kind."""
    return _map_cells(convert, chunk, lambda name: kinds[name])


def convert(cells: pa.Array, kind: str) -> pa.Array:
    """Convert text cells to the type of a kind that `ColumnTypes` has inferred."""
    if kind in ("text", "over 64 bits"):
        return cells
    cells = _normalize_numbers(cells)
    if kind in _THOUSANDS_MARKS:
        cells = pc.replace_substring(cells, _THOUSANDS_MARKS[kind], "")
    if kind in _INTEGER_TYPES:
        return pc.ascii_ltrim(cells, "+").cast(_INTEGER_TYPES[kind])
    if kind == "boolean":
        return pc.equal(pc.ascii_lower(cells), "true")
    if kind in _DECIMAL_COMMAS:
        cells = pc.replace_substring(cells, ",", ".")
    return cells.cast(pa.float64())


def integers(cells: pa.Array) -> list[int | None]:
    """Parse the cells of a column of whole numbers, which may be of any size."""
    return [None if cell is None else int(cell) for cell in _normalize_numbers(cells).to_pylist()]


def first_too_large(numbered: Iterable[tuple[int, int | None]]) -> tuple[int, int]:
    """Find the value to report when no single 64-bit type fits a column of integers.

    Takes and returns pairs of a row number and a value.
    """
    unsigned = None
    for row, value in numbered:
        if value is None or -(2**63) <= value < 2**63:
            continue
        if not 0 < value < 2**64:
            return row, value
        if unsigned is None:
            unsigned = (row, value)
    # Each value fits some type, so the column must mix negative values with ones that need uint64.
    assert unsigned is not None
    return unsigned


def too_large(place: str, column: str, value: int) -> JobError:
    return JobError(
        f"{place}: column {column!r} holds {value!s:.40}, and no 64-bit integer type fits all of "
        f"its values. Set data.dtypes: {{{column}: float}} for amounts, which may be rounded; or "
        "category or string for ids."
    )


def _stacks(chunk: Chunk, key: Callable[[str], _Key]) -> Iterator[tuple[_Key, list[str], pa.Array]]:
    """Join columns that have the same key end to end. Yield the key, their names and their cells.

    A chunk of a wide file has thousands of short columns. A call to Arrow for each, which compiles
    its regular expression anew, would cost far more than the work on the cells.
    """
    groups = defaultdict(list)
    for name in chunk:
        groups[key(name)].append(name)
    for shared, group in groups.items():
        step = max(1, _STACK_CELLS // max(1, len(chunk[group[0]])))
        for start in range(0, len(group), step):
            names = group[start : start + step]
            yield shared, names, pa.concat_arrays([chunk[name] for name in names])


def _map_cells(
    function: Callable[[pa.Array, _Key], pa.Array], chunk: Chunk, key: Callable[[str], _Key]
) -> Chunk:
    """Apply `function(cells, key(name))` to every column. It must treat each cell on its own."""
    mapped = dict(chunk)  # keeps the order of the columns
    for shared, names, stack in _stacks(chunk, key):
        cells = function(stack, shared)
        rows = len(stack) // len(names)
        for index, name in enumerate(names):
            mapped[name] = cells.slice(index * rows, rows)
    return mapped


def _possible_kinds(name: str, hints: Hints) -> list[str]:
    if hints.is_text(name):
        return []
    if name in hints.as_float:
        return [kind for kind in _PATTERNS if kind not in _LONG_INTEGERS]
    return list(_PATTERNS)


def _in_range(cells: pa.Array, kind: str) -> bool:
    if kind in ("int64", "uint64"):
        try:
            convert(pc.unique(cells), kind)
        except pa.ArrowInvalid:
            return False
    return True


def _is_plain(cells: pa.Array) -> bool:
    """Return whether the cells are printable ASCII with no space or apostrophe, as most are.

    This looks at the whole buffer, so the answer for a slice may be a needless False.
    """
    data = np.frombuffer(cells.buffers()[2] or b"", np.uint8)
    return not ((data <= ord(" ")) | (data > ord("~")) | (data == ord("'"))).any()


def _normalize_numbers(cells: pa.Array) -> pa.Array:
    """Replace typeset minus signs, and remove the spaces and apostrophes that group digits."""
    if _is_plain(cells):
        return cells
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    mark = "[ '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}]"
    grouped = rf"^[+-]?[1-9]\d{{0,2}}({mark}\d{{3}})+([.,]\d+)?$"
    is_grouped = pc.match_substring_regex(cells, grouped)
    return pc.if_else(is_grouped, pc.replace_substring_regex(cells, mark, ""), cells)
