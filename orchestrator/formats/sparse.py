"""Sparse rows, which are a pair of list columns: `X_indices` and `X_values`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

INDICES = "indices"
VALUES = "values"


def pairs_in(names: Collection[str]) -> dict[str, str]:
    """Each column of indices among those, with its column of values."""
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
