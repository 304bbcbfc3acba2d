"""Converting rows that are Python objects, such as a dict of arrays or a data frame, to a table."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats import sparse
from orchestrator.formats.arrays import Array, check_lengths, ragged, to_arrow
from orchestrator.formats.integers import EXACT_IN_FLOAT64, Extent


def to_table(rows: Any, origin: str) -> pa.Table:
    """Convert a dict of arrays, an Arrow table or a data frame. `origin` names it in errors."""
    if isinstance(rows, Mapping):
        columns: dict[str, pa.Array] = {}
        for name, values in rows.items():
            if sparse.is_matrix(values) and values.ndim == 2:
                columns |= sparse.columns_of(values, f"{name}_")
            else:
                columns[str(name)] = _to_column(name, values, origin)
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


def _to_column(name: str, values: Any, origin: str) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        if isinstance(values, list) and len({np.shape(row)[:1] for row in values}) > 1:
            return to_arrow(ragged(map(_exact_array, values)))
        if isinstance(values, list) and values and _are_strings(values):
            return pa.array(values)  # NumPy would drop trailing zero bytes
        if np.ndim(values) == 0:
            raise ValueError("it is a single value")
        return to_arrow(_exact_array(values))
    except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
        raise JobError(f"{origin}: column {name!r} is not an array of rows: {error}") from None


def _are_strings(values: list[Any]) -> bool:
    return isinstance(values[0], bytes) or all(isinstance(value, str) for value in values)


def _exact_array(values: Any) -> Array:
    """Like `np.asarray`, but keep integers exact.

    NumPy makes floats of a pandas series with missing values, and of a list with both 1 and 2**63.
    """
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return values
    array = np.asarray(values)
    if array.dtype == object and hasattr(values, "isna"):  # Arrow doesn't know pandas's NA values
        array = np.where(np.asarray(values.isna()), np.array(None), array)
    if array.dtype.kind == "f":
        if isinstance(values, np.ndarray) or Extent.of(array).magnitude < EXACT_IN_FLOAT64:
            return array
    elif array.dtype != object or isinstance(next(array.flat, ""), str | bytes | np.ndarray):
        return array
    cells = np.array(values.to_list() if hasattr(values, "to_list") else values, object)
    is_gap = np.array([_is_gap(cell) for cell in cells.flat], bool).reshape(cells.shape)
    numbers = cells[~is_gap].tolist()
    if not numbers or not all(type(n) is int or isinstance(n, np.integer) for n in numbers):
        return array
    numbers = list(map(int, numbers))
    dtype = Extent(min(numbers), max(numbers)).wide_dtype()
    if dtype is None:
        return array
    integers = np.zeros(cells.shape, dtype)
    integers[~is_gap] = np.array(numbers, dtype)
    return np.ma.array(integers, mask=is_gap) if is_gap.any() else integers


def _is_gap(cell: Any) -> bool:
    is_nan = isinstance(cell, float) and cell != cell
    return cell is None or is_nan or type(cell).__name__ == "NAType"  # pandas's NA
