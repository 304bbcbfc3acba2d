"""Telling from a stream's sample whether its files are sorted."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from orchestrator.formats.arrays import Array, is_ragged
from orchestrator.formats.integers import converted
from workers.data.blocks import Blocks
from workers.data.order import Stream, generator

_PAIRS = 4096
_ALIKE = 0.8  # rows of one row group differ by under this share of what any two rows do
_DEVIATIONS = 4  # and in a small sample, by so much less that chance can't explain it


def sorted_columns(sample: Blocks, group_rows: Sequence[int], labels: Sequence[str]) -> list[str]:
    """The labels that look sorted; or in a job without any, the other columns.

    `group_rows` tells how many of the sample's rows came from each row group, in order.
    """
    lengths = np.array(group_rows)
    pairs = int((lengths * (lengths - 1)).sum()) // 2
    if len(lengths) < 2 or not pairs:
        return []
    bound = min(_ALIKE, 1 - _DEVIATIONS / pairs**0.5)
    names = [name for name in labels if name in sample.dtypes] or None
    random = generator(0, Stream.SAMPLE)
    group_of = np.repeat(np.arange(len(lengths)), lengths)
    ones = random.integers(sample.rows, size=_PAIRS)
    others = random.integers(sample.rows, size=_PAIRS)
    # Each row's neighbour is another row of its own group.
    starts, counts = (np.cumsum(lengths) - lengths)[group_of[ones]], lengths[group_of[ones]]
    neighbours = starts + (ones - starts + random.integers(1, np.maximum(counts, 2))) % counts
    found = []
    for name, array in sample.load(range(len(sample.counts)), names).items():
        codes = _codes(array)
        # A column that is almost constant has too few differing pairs to tell.
        apart = np.abs(codes[ones] - codes[others])
        if np.count_nonzero(apart) > _PAIRS // 20:
            near = np.abs(codes[ones] - codes[neighbours])[ones != neighbours]
            if len(near) and near.mean() < bound * apart.mean():
                found.append(name)
    return found


def _codes(array: Array) -> Array:
    """A number for each row. Equal rows get the same one, and similar numbers a similar one."""
    if is_ragged(array):
        values: Array = np.fromiter(map(len, array), int)
    elif array.dtype.kind not in "biuf":
        values = np.array([str(row) for row in array])
    else:
        rows = np.nan_to_num(converted(array, np.float32)).reshape(len(array), -1)
        values = rows @ np.arange(1, rows.shape[1] + 1)  # of a one-hot row, that is its class
    return np.asarray(np.unique(values, return_inverse=True)[1])
