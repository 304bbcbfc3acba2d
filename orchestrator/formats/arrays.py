"""Converting between Arrow columns and NumPy arrays.

A row that is itself an array is a nested list in Arrow. In this package, a "gap" is a missing
value, and a "ragged" array is a vector of objects, each an array of its own length.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.errors import JobError
from orchestrator.formats.integers import EXACT_IN_FLOAT64, Extent, concatenated

Array = NDArray[Any]


class BadRow(ValueError):
    """A row of a column can't be converted. The message reads on from the name of the column."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def ragged(rows: Iterable[Array]) -> Array:
    """Pack rows of differing lengths into a vector of objects, each an array."""
    return np.fromiter(rows, object)


def is_ragged(array: Array) -> bool:
    return array.dtype == object and array.size > 0 and isinstance(array.flat[0], np.ndarray)


def items_of(lists: Array | Sequence[Array]) -> Array:
    """Concatenate the items of all the rows. Empty rows don't affect the dtype."""
    return concatenated([row for row in lists if len(row)] or [lists[0]])


def to_arrow(array: Array) -> pa.Array:
    if is_ragged(array):
        ends = np.cumsum([0, *map(len, array)])
        items = items_of(array)
        return pa.LargeListArray.from_arrays(ends, to_arrow(items))
    flat = array.reshape(-1)
    if flat.dtype.kind in "SU":  # Arrow would cut these strings off at their first zero byte
        column = pa.array(
            flat.astype(object), pa.string() if flat.dtype.kind == "U" else pa.binary()
        )
    else:
        column = pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def gaps_in(column: pa.Array | pa.ChunkedArray, nan: bool) -> Array:
    """Return a mask of the rows that have a missing value, at any depth of lists.

    If `nan` is true, NaN counts as missing.
    """
    gaps = np.zeros(len(column), bool)
    row_of_value = np.arange(len(column))  # the row that each of `values` belongs to
    values = single(column)
    while True:
        if values.null_count or (nan and pa.types.is_floating(values.type)):
            is_gap = values.is_null(nan_is_null=nan).to_numpy(zero_copy_only=False)
            gaps[row_of_value[is_gap]] = True
        if not is_list(values.type):
            return gaps
        inner = values.flatten()
        may_hold_nan = nan and pa.types.is_floating(inner.type)
        if not (inner.null_count or is_list(inner.type) or may_hold_nan):
            return gaps
        row_of_value = np.repeat(row_of_value, list_lengths(values))
        values = inner


def single(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the column as one contiguous array."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_numpy(column: pa.Array | pa.ChunkedArray, masks_from: float = EXACT_IN_FLOAT64) -> Array:
    """Convert a column. A missing value becomes NaN or None, and a missing list an empty one.

    Integers with missing values become a masked array instead, if the magnitude of any of them
    reaches `masks_from`, because floats would round them.
    """
    column = single(column)
    if isinstance(column, pa.FixedShapeTensorArray):
        return to_numpy(column.storage).reshape([len(column), *column.type.shape])
    if is_list(column.type):
        lengths = list_lengths(column)
        items = to_numpy(column.flatten(), masks_from)
        if is_ragged(items):
            first_uneven = next(
                (i for i, each in enumerate(items) if len(each) != len(items[0])), 0
            )
            row = int(np.searchsorted(np.cumsum(lengths), first_uneven, "right"))
            raise BadRow(row, "has lists within lists, of differing lengths")
        if not len(column) and pa.types.is_fixed_size_list(column.type):
            return items.reshape(0, column.type.list_size, *items.shape[1:])
        if not len(column) or (len(set(lengths.tolist())) == 1 and lengths[0]):
            return items.reshape(len(column), *lengths[:1], *items.shape[1:])
        return ragged(np.split(items, np.cumsum(lengths)[:-1]))
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    if pa.types.is_struct(column.type) and _would_round(column, masks_from):
        return np.fromiter(column.to_pylist(), object, len(column))
    if pa.types.is_integer(column.type) and column.null_count:
        integers = column.fill_null(0).to_numpy()
        if Extent.of(integers).magnitude >= masks_from:
            return np.ma.array(integers, mask=np.asarray(column.is_null()))
    array: Array = column.to_numpy(zero_copy_only=False)
    return array


def check_lengths(lengths: Mapping[str, int], origin: str) -> None:
    if len(set(lengths.values())) > 1:
        short = min(lengths, key=lambda name: lengths[name])
        long = max(lengths, key=lambda name: lengths[name])
        raise JobError(
            f"{origin}: column {short!r} has {lengths[short]} rows, but {long!r} has "
            f"{lengths[long]}. Every column needs one entry for each row."
        )


def _would_round(values: pa.Array, least: float) -> bool:
    """Return whether Arrow's `to_numpy` would round any integer nested in these values.

    It converts integers with missing values to floats. Those of magnitude `least` or more count.
    """
    if pa.types.is_struct(values.type):
        return any(_would_round(field, least) for field in values.flatten())
    if is_list(values.type):
        return _would_round(values.flatten(), least)
    if not pa.types.is_integer(values.type) or not values.null_count:
        return False
    return Extent.of(values.fill_null(0).to_numpy()).magnitude >= least


def list_lengths(lists: pa.Array) -> Array:
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def is_list(kind: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists) and not pa.types.is_map(kind)
