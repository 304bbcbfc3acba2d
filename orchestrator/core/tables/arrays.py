"""Between Arrow columns and NumPy arrays. Rows that are arrays are nested fixed-size lists."""

from __future__ import annotations

from collections.abc import Mapping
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


def to_arrow(array: Array) -> pa.Array:
    flat = array.reshape(-1)
    column = pa.array(flat.astype(flat.dtype.newbyteorder("="), copy=False))
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def to_numpy(column: pa.Array | pa.ChunkedArray, complete: bool = False) -> Array:
    """With `complete`, a missing value is a `BadRow`. Otherwise it becomes NaN or None."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    shape = [len(column)]
    if isinstance(column, pa.FixedShapeTensorArray):
        return to_numpy(column.storage, complete).reshape(shape + column.type.shape)
    while True:
        per_row = int(np.prod(shape[1:]))
        if column.null_count and (complete or _is_list(column.type)):
            first = pc.index(column.is_null(), True).as_py()
            raise BadRow(first // per_row, "has a missing value")
        if not _is_list(column.type):
            break
        lengths = pc.list_value_length(column).to_numpy()
        if (odd := np.flatnonzero(lengths != lengths[:1])).size:
            problem = f"has a list of {lengths[odd[0]]} values, after lists of {lengths[0]}"
            raise BadRow(int(odd[0]) // per_row, problem)
        shape.append(int(lengths[0]) if lengths.size else 0)
        column = column.flatten()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    array: Array = column.to_numpy(zero_copy_only=False)
    return array.reshape(shape)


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
        "{'x': x, 'label': y}, a PyArrow table or a data frame."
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
        if np.ndim(values) == 0:
            raise ValueError("it is a single value")
        return to_arrow(np.asarray(values))
    except (ValueError, TypeError, pa.ArrowException) as error:
        raise JobError(f"{origin}: column {name!r} is not an array of rows: {error}") from None


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
