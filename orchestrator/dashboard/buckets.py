"""Thinning a curve to what a chart can show, without losing any extreme point."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.dashboard.parsing import NOT_FINITE, Column


class Buckets:
    """Consecutive points in at most `most` groups of nearly equal size."""

    def __init__(self, step: Column, seconds: Column, most: int) -> None:
        """`seconds` is the training time at each point."""
        edges = np.linspace(0, len(step), min(len(step), most) + 1).round().astype(np.intp)
        self.firsts = edges[:-1]
        self.lasts = edges[1:] - 1
        self.sizes = np.diff(edges)
        self._step = step
        self._seconds = seconds

    def summarize(self, column: Column) -> dict[str, list[Any]]:
        """Return each bucket's mean, lowest and highest finite value.

        The `_step` and `_seconds` lists place the lowest point, the highest, and the first that is
        not finite. Whatever a bucket lacks is NaN.
        """
        is_finite = np.isfinite(column)
        finite = np.where(is_finite, column, np.nan)
        counts = np.add.reduceat(is_finite, self.firsts, dtype=np.intp)
        with np.errstate(all="ignore"):  # a bucket with no finite value has the mean NaN
            mean = np.add.reduceat(np.where(is_finite, column, 0), self.firsts) / counts
        low = np.fmin.reduceat(finite, self.firsts)
        high = np.fmax.reduceat(finite, self.firsts)
        summary = {"mean": mean, "low": low, "high": high}
        summary |= self._place("low", column == np.repeat(low, self.sizes))
        summary |= self._place("high", column == np.repeat(high, self.sizes))
        summary |= self._place("nan", column == NOT_FINITE)
        return {part: values.tolist() for part, values in summary.items()}

    def _place(self, name: str, matches: NDArray[np.bool_]) -> dict[str, Column]:
        """Return the step and the training time of each bucket's first match."""
        rows = np.append(np.flatnonzero(matches), len(matches))
        first = rows[np.searchsorted(rows, self.firsts)]
        is_inside = first <= self.lasts
        first = np.minimum(first, self.lasts)
        return {
            f"{name}_step": np.where(is_inside, self._step[first], np.nan),
            f"{name}_seconds": np.where(is_inside, self._seconds[first], np.nan),
        }
