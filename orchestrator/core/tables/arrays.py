"""Between Arrow columns and NumPy arrays. Rows that are arrays are nested lists."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.core.errors import JobError

Array = NDArray[Any]


class BadRow(ValueError):
    """One row of a column can't be part of an array."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def ragged(rows: Iterable[Array]) -> Array:
    """Rows of differing lengths are a vector of objects, each an array."""
    return np.fromiter(rows, object)


def is_ragged(array: Array) -> bool:
    return array.dtype == object and array.size > 0 and isinstance(array.flat[0], np.ndarray)


def to_arrow(array: Array) -> pa.Array:
    if is_ragged(array):
        ends = np.cumsum([0, *map(len, array)])
        items = np.concatenate([row for row in array if len(row)] or [array[0]])
        return pa.LargeListArray.from_arrays(ends, to_arrow(items))
    flat = array.reshape(-1)
    column = pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def gaps_in(column: pa.ChunkedArray, nan: bool) -> Array:
    """Which rows have a missing value, in a list or not. With `nan`, NaN is one too."""
    gaps, owners = np.zeros(len(column), bool), np.arange(len(column))
    values = column.combine_chunks()
    values = values.storage if isinstance(values, pa.FixedShapeTensorArray) else values
    while True:
        if values.null_count or (nan and pa.types.is_floating(values.type)):
            gaps[owners[values.is_null(nan_is_null=nan).to_numpy(zero_copy_only=False)]] = True
        if not _is_list(values.type):
            return gaps
        inner = values.flatten()
        if not (
            inner.null_count or _is_list(inner.type) or (nan and pa.types.is_floating(inner.type))
        ):
            return gaps
        owners, values = np.repeat(owners, _lengths(values)), inner


def to_numpy(column: pa.Array | pa.ChunkedArray) -> Array:
    """A missing value becomes NaN or None, and a missing list an empty one."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.FixedShapeTensorArray):
        return to_numpy(column.storage).reshape([len(column), *column.type.shape])
    if _is_list(column.type):
        lengths, items = _lengths(column), to_numpy(column.flatten())
        if is_ragged(items):
            odd = next((i for i, each in enumerate(items) if len(each) != len(items[0])), 0)
            row = int(np.searchsorted(np.cumsum(lengths), odd, "right"))
            raise BadRow(row, "has lists within lists, of differing lengths")
        if not len(column) or (len(set(lengths.tolist())) == 1 and lengths[0]):
            return items.reshape(len(column), *lengths[:1], *items.shape[1:])
        return ragged(np.split(items, np.cumsum(lengths)[:-1]))
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    array: Array = column.to_numpy(zero_copy_only=False)
    return array


def to_table(rows: Any, origin: str) -> pa.Table:
    """Rows that a program holds: a dict of arrays, an Arrow table, or a data frame."""
    if isinstance(rows, Mapping):
        columns = {str(name): _column(name, values, origin) for name, values in rows.items()}
        check_lengths({name: len(column) for name, column in columns.items()}, origin)
        return pa.table(columns)
    if type(rows).__module__.startswith("pandas"):
        return pa.Table.from_pandas(rows, preserve_index=False)
    if hasattr(rows, "__arrow_c_stream__"):
        return pa.table(rows)
    raise JobError(
        f"{origin} gives a {type(rows).__name__}. Rows must be a dict of arrays, such as "
        "{'x': x, 'label': y}, a PyArrow table, a data frame or a tf.data.Dataset."
    )


def check_lengths(lengths: Mapping[str, int], origin: str) -> None:
    if len(set(lengths.values())) > 1:
        short, long = (pick(lengths, key=lengths.__getitem__) for pick in (min, max))
        raise JobError(
            f"{origin}: column {short!r} has {lengths[short]} rows, but {long!r} has "
            f"{lengths[long]}. Every column needs one entry for each row."
        )


def _column(name: str, values: Any, origin: str) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        if isinstance(values, list) and len({np.shape(row)[:1] for row in values}) > 1:
            return to_arrow(ragged(np.asarray(row) for row in values))
        if isinstance(values, list) and values and isinstance(values[0], bytes):
            return pa.array(values)  # NumPy would drop the zeros at their ends
        if np.ndim(values) == 0:
            raise ValueError("it is a single value")
        return to_arrow(np.asarray(values))
    except (ValueError, TypeError, pa.ArrowException) as error:
        raise JobError(f"{origin}: column {name!r} is not an array of rows: {error}") from None


def _lengths(lists: pa.Array) -> Array:
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
