"""Checking whole columns before the first step, and finding the row that caused an error."""

from __future__ import annotations

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.errors import listed
from orchestrator.formats.arrays import Array
from orchestrator.formats.integers import EXACT_IN_FLOAT64
from workers.data.blocks import Blocks, is_number
from workers.data.casts import Cast, DoesNotFit
from workers.data.encoding import Encoding, TooLong
from workers.data.numbers import number_in, whole_number

_MAX_GROUPS_SHOWN = 5  # of classes whose names look alike


def misfit_in(rows: Blocks, cast: Cast) -> DoesNotFit | None:
    """An error for the first value that doesn't fit the cast. Gaps are left to `data.missing`."""
    if (extent := rows.extents.get(cast.column)) is None:
        return None
    if rows.dtypes[cast.column].kind == "f" and extent.magnitude >= EXACT_IN_FLOAT64:
        extent = replace(extent, has_large_floats=True)  # its integers are read as floats
    if not cast.may_refuse(extent):
        return None
    cast = replace(cast, truncates=False)  # a fraction in the file itself is never truncated
    found = rows.first_item(cast.column, _skipping_gaps(cast.misfits))
    return DoesNotFit(cast, *found) if found else None


def located(rows: Blocks, error: DoesNotFit) -> DoesNotFit:
    """The error with its value's file and row, unless a fill or the transform made that value."""
    name = error.cast.column
    value = error.value
    is_nan = value != value
    if name not in rows.dtypes:
        return error

    def matches(items: Array) -> Array:
        if items.dtype == object:
            numbers = np.frompyfunc(number_in, 1, 1)(items)
            return np.asarray(numbers == (None if is_nan else value))
        return _gaps(items) if is_nan else np.ma.filled(items == value, False)

    found = rows.first_item(name, matches)
    return DoesNotFit(error.cast, value, found[1]) if found else error


def located_list(rows: Blocks, error: TooLong) -> TooLong:
    """The error with the file and row of the first list that is too long."""
    name = error.column
    where = None
    if name in rows.dtypes:
        where = rows.first(name, lambda row: len(row or []) > error.length)
    return TooLong(name, error.length, error.found, where)


def rounding_warning(rows: Blocks, cast: Cast) -> str | None:
    """Warn of integers that a float input rounds. That harms ids only, but these may be ids."""
    if cast.column not in rows.extents or not cast.may_round(rows.extents[cast.column]):
        return None
    found = rows.first_item(cast.column, _skipping_gaps(cast.rounded))
    if not found:
        return None
    return (
        f"column {cast.column!r} goes to the model as {cast.dtype}, which rounds its integers: "
        f"{found[1]}. If they are ids, give them an input of their own with dtype='int64', and set "
        f"data.dtypes: {{{cast.column}: int}}. If they are amounts, set it to float."
    )


def text_warnings(encoding: Encoding) -> Iterator[str]:
    """Warnings about text that became ids in a way that the user may not expect."""
    data = encoding.data
    labels = data.label or []
    for label in labels:
        if groups := _lookalike_classes(encoding.class_names(label) or []):
            shown = [" and ".join(map(ascii, group)) for group in groups]
            yield (
                f"some classes of {label!r} differ only in case, spaces or Unicode form, and each "
                f"counts as a class of its own: {listed(shown, _MAX_GROUPS_SHOWN)}. "
                "If they are the same, fix the rows."
            )
    for name, values in encoding.summary.vocabularies.items():
        is_numbered = name in labels or (name in encoding.ids and name not in encoding.numbers)
        if not is_numbered or name in (data.dtypes or {}) or not all(map(is_number, values)):
            continue
        ids = enumerate(values, 0 if name in labels else 1)
        renumbered = [(i, text) for i, text in ids if whole_number(text) != i]
        if renumbered:
            new_id, text = renumbered[0]
            yield (
                f"column {name!r} holds numbers as text, and they are renumbered as categories: "
                f"{text!r} becomes {new_id}. Set data.dtypes: {{{name}: int}} (or float) for "
                f"the numbers themselves, or {{{name}: category}} to keep this."
            )


def _lookalike_classes(classes: list[str]) -> list[list[str]]:
    """Groups of names that differ only in case, spaces or Unicode form."""
    groups = defaultdict(list)
    for name in classes:
        folded = unicodedata.normalize("NFKC", name).casefold()
        visible = (c for c in folded if not c.isspace() and unicodedata.category(c) != "Cf")
        groups["".join(visible)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _gaps(items: Array) -> Array:
    is_nan = np.isnan(items) if items.dtype.kind == "f" else False
    return np.asarray(np.ma.getmaskarray(items) | is_nan)


def _skipping_gaps(test: Callable[[Array], Any]) -> Callable[[Array], Array]:
    def marked(items: Array) -> Array:
        found = test(np.ma.getdata(items))
        return np.asarray(~_gaps(items) & (False if found is None else found))

    return marked
