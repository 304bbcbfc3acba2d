"""Arrow has many ways to store the same values. These functions reduce them to the plain ones."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.formats.arrays import Array, BadRow, is_list, list_lengths, single

MOST_VECTOR_SIZE = 1 << 24
_SPARK_VECTOR = ["type", "size", "indices", "values"]
_SPARSE = 0  # the `type` of a sparse Spark vector


def plain(values: pa.Array, permute: bool = True) -> pa.Array:
    """Return the same values with no dictionary, run-end, view or extension type, at any depth.

    With `permute`, the axes of a permuted tensor are put in their logical order.
    """
    kind = values.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors_to_lists(values, permute)
    if isinstance(kind, pa.Bool8Type):
        return values.storage.cast(pa.bool_())
    if isinstance(kind, pa.BaseExtensionType):
        return plain(values.storage, permute)
    if pa.types.is_dictionary(kind):
        return plain(values.dictionary, permute).take(values.indices)
    if pa.types.is_run_end_encoded(kind):
        return plain(pc.run_end_decode(values), permute)
    if pa.types.is_string_view(kind):
        return values.cast(pa.large_string())
    if pa.types.is_binary_view(kind):
        return values.cast(pa.large_binary())
    if pa.types.is_decimal(kind) and kind.bit_width < 128:  # few of Arrow's casts take these
        return values.cast(pa.decimal128(kind.precision, kind.scale))
    if isinstance(kind, pa.ListViewType | pa.LargeListViewType):
        return _regroup_like(values, plain(values.flatten(), permute))
    if is_list(kind):
        items = values.flatten()
        plain_items = plain(items, permute)
        return values if plain_items is items else _regroup_like(values, plain_items)
    return values


def taken(table: pa.Table, rows: Array) -> pa.Table:
    """Return those rows. Arrow's own `take` lacks some types, such as the views of Polars."""

    def plain_throughout(values: pa.Array) -> pa.Array:
        values = plain(values)
        if pa.types.is_struct(leaf_type(values.type)):
            return map_leaves(values, plain_fields)
        return values

    def plain_fields(structs: pa.Array) -> pa.Array:
        fields = map(plain_throughout, structs.flatten())
        return pa.StructArray.from_arrays(list(fields), structs.type.names, mask=structs.is_null())

    columns = [plain_throughout(single(column)).take(rows) for column in table.columns]
    return pa.table(columns, table.column_names)


def is_permuted(kind: pa.DataType) -> bool:
    order = kind.permutation if isinstance(kind, pa.FixedShapeTensorType) else None
    return bool(order and order != sorted(order))


def leaf_type(kind: pa.DataType) -> pa.DataType:
    return leaf_type(kind.value_type) if is_list(kind) else kind


def map_leaves(values: pa.Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply `function` to the innermost items, and keep the lists around them.

    If it raises `BadRow`, the item's index is translated to that of the outer row.
    """
    if not is_list(values.type):
        return function(values)
    try:
        return _regroup_like(values, map_leaves(values.flatten(), function))
    except BadRow as error:
        row = np.searchsorted(np.cumsum(list_lengths(values)), error.row, "right")
        raise BadRow(int(row), str(error)) from None


def is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == _SPARK_VECTOR


def sparse_size(vectors: pa.Array | pa.ChunkedArray) -> int:
    """Return the length of the longest sparse vector among these Spark vectors."""
    return int(pc.max(pc.struct_field(vectors, "size")).as_py() or 0)


def dense_vectors(vectors: pa.Array) -> pa.Array:
    """Convert Spark's vectors, dense or sparse, to lists of numbers."""
    kinds, sizes, indices, values = vectors.flatten()
    is_sparse = np.asarray(pc.equal(kinds, _SPARSE).fill_null(False))
    counts = list_lengths(values)
    lengths = np.where(is_sparse, np.asarray(sizes.fill_null(0)), counts)
    is_bad = (lengths < 0) | (lengths > MOST_VECTOR_SIZE)
    if is_bad.any():
        row = int(is_bad.argmax())
        limit = f"the limit is {MOST_VECTOR_SIZE:,}"
        raise BadRow(row, f"holds a vector of size {lengths[row]:,}, and {limit}")
    is_bad = is_sparse & (list_lengths(indices) != counts)
    if is_bad.any():
        raise BadRow(int(is_bad.argmax()), "holds a sparse vector without an index for each value")

    # Find the row of each stored value, and its position in that row.
    rows = np.repeat(np.arange(len(vectors)), counts)
    positions = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    positions[is_sparse[rows]] = np.asarray(indices.filter(is_sparse).flatten().fill_null(-1))
    is_bad = (positions < 0) | (positions >= lengths[rows])
    if is_bad.any():
        raise BadRow(int(rows[is_bad.argmax()]), "holds a sparse vector with an index past its end")
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    items = np.zeros(offsets[-1])
    items[offsets[rows] + positions] = values.flatten().to_numpy(zero_copy_only=False)
    return pa.LargeListArray.from_arrays(offsets, items, mask=vectors.is_null())


def _regroup_like(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Group `items` into lists with the same lengths and nulls as `lists`."""
    offsets = np.concatenate([[0], np.cumsum(list_lengths(lists))])
    return pa.LargeListArray.from_arrays(offsets, items, mask=lists.is_null())


def _tensors_to_lists(tensors: pa.Array, permute: bool) -> pa.Array:
    """Convert tensors to nested lists. Logical axis `i` is stored as axis `permutation[i]`."""
    shape = tensors.type.shape
    items = plain(tensors.storage.flatten())
    size = math.prod(shape)
    if permute and is_permuted(tensors.type):
        positions = np.arange(size).reshape(shape).transpose(tensors.type.permutation)
        items = items.take((np.arange(0, len(items), size)[:, None] + positions.ravel()).ravel())
        shape = positions.shape
    for length in reversed(shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, length)
    if not shape:
        return items.take(pa.array(np.cumsum(tensors.is_valid()) - 1, mask=tensors.is_null()))
    offsets = np.concatenate([[0], np.cumsum(tensors.is_valid()) * shape[0]])
    return pa.LargeListArray.from_arrays(offsets, items, mask=tensors.is_null())
