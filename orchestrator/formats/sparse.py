"""Sparse rows, which are a pair of list columns: `X_indices` and `X_values`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.formats.arrays import check_lengths, to_arrow
from orchestrator.formats.chunking import sliced
from orchestrator.formats.files import File

INDICES = "indices"
VALUES = "values"

# The arrays that `scipy.sparse.save_npz` writes. Those for the positions depend on the format.
_IN_EVERY_MATRIX = {"format", "shape", "data"}
_POSITIONS = {"indptr", "row", "col", "coords", "offsets"}
_OF_THE_MATRIX = {*_IN_EVERY_MATRIX, *_POSITIONS, "indices", "_is_array"}


def pairs_in(names: Collection[str]) -> dict[str, str]:
    """Map each column of indices among these names to its column of values."""
    found = {}
    for name in names:
        values = name.removesuffix(INDICES) + VALUES
        if name.rpartition("_")[2] == INDICES and values in names:
            found[name] = values
    return found


def is_matrix(value: Any) -> bool:
    """Is it one of SciPy's sparse matrices or arrays? This doesn't import SciPy."""
    return hasattr(value, "tocsr")


def columns_of(matrix: Any, prefix: str = "") -> dict[str, pa.Array]:
    rows = matrix.tocsr(copy=True)
    rows.sum_duplicates()  # this also sorts each row's indices
    offsets = rows.indptr.astype(np.int64)
    return {
        prefix + INDICES: pa.LargeListArray.from_arrays(offsets, rows.indices.astype(np.int64)),
        prefix + VALUES: pa.LargeListArray.from_arrays(offsets, rows.data.astype(np.float64)),
    }


def is_saved_matrix(arrays: Collection[str]) -> bool:
    """Return whether an `.npz` file with arrays of these names is from `scipy.sparse.save_npz`."""
    return _IN_EVERY_MATRIX.issubset(arrays) and not _POSITIONS.isdisjoint(arrays)


class SciPyReader:
    """Reads the matrix of `scipy.sparse.save_npz`, and any arrays that were added to its file."""

    def __init__(self, file: File, arrays: Sequence[str], chunk_bytes: int) -> None:
        """`arrays` names all the arrays in the file."""
        self._file = file
        self._added = [name for name in arrays if name not in _OF_THE_MATRIX]
        self._chunk_bytes = chunk_bytes

    def names(self) -> list[str]:
        return [INDICES, VALUES, *self._added]

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        try:
            from scipy.sparse import load_npz
        except ImportError:
            raise ValueError("it holds a sparse matrix, so install scipy") from None
        found = columns_of(load_npz(self._file.open()))
        with np.load(self._file.open()) as arrays:
            found |= {name: to_arrow(arrays[name]) for name in columns if name not in found}
        check_lengths({name: len(column) for name, column in found.items()}, self._file.name)
        yield from sliced(pa.table(found), self._chunk_bytes)
