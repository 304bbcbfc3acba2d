"""Statistics of each column, from one pass, in memory that doesn't grow with the number of rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array, is_ragged, items_of
from orchestrator.formats.integers import converted
from workers.data.blocks import Columns

MOST_DISTINCT = 5_000_000  # values in a vocabulary, or classes of a label
FEW_DISTINCT = 100_000  # past this many, values are only kept if they look like ids
LONGEST_ID = 64  # characters, on average; longer text is taken for prose


class Statistics:
    """The statistics of one column. Missing values and future padding are left out of them."""

    def __init__(
        self, is_label: bool, is_declared: bool = False, most: int = MOST_DISTINCT
    ) -> None:
        """A text column that `is_declared` in `data.dtypes` is never taken for prose."""
        self.rows = 0
        self.missing = 0
        self.kind = ""
        self.shape: tuple[int | None, ...] = ()
        # Counts of text, or of a label's whole numbers. None if there are too many, or neither.
        self.values: Counter[Any] | None = Counter()
        self.argmax_counts: Counter[int] = Counter()  # for labels that may be one-hot
        self.low: Any = np.inf
        self.high: Any = -np.inf
        self._is_label = is_label
        self._most = most
        self._may_be_prose = not (is_label or is_declared)
        self._count: Any = 0
        self.mean: Any = 0.0  # shaped as one row, or for uneven lists as one item
        self._squares: Any = 0.0  # the sum of squared deviations from the mean

    @property
    def std(self) -> Array:
        return np.asarray(np.sqrt(self._squares / np.maximum(1, self._count)))

    @property
    def one_hot_counts(self) -> list[int] | None:
        """The count of each class, if this is a label whose rows may be one-hot."""
        if not (self.argmax_counts and self.shape[0] and 0 <= self.low <= self.high <= 1):
            return None
        return [self.argmax_counts[place] for place in range(self.shape[0])]

    def add(self, array: Array) -> None:
        if is_ragged(array) or (self.rows and array.shape[1:] != self.shape):
            array = self._as_items(array)
        else:
            self.rows += len(array)
            self.shape = array.shape[1:]
        if not array.size:
            return
        if array.dtype.kind in "biuf":
            self._add_numbers(array)
            return
        values = array.ravel().tolist()
        self.missing += values.count(None)
        first = next((value for value in values if value is not None), "")
        self.kind = "text" if isinstance(first, str) else type(first).__name__
        if self.kind == "text":
            self._tally(value for value in values if value is not None)
        else:
            self._stop_counting_values()

    def _as_items(self, array: Array) -> Array:
        """Lists of differing lengths are described by their items, all taken together."""
        if self.rows and self.shape[0] is not None and np.ndim(self.mean):
            self._count, self.mean, self._squares = pooled(
                self._count, self.mean, self._squares, (0,)
            )
        items = items_of(array)
        self.rows += len(array)
        self.shape = (None, *items.shape[1:])
        return items

    def _add_numbers(self, array: Array) -> None:
        """Merge a chunk's mean and variance into the totals, by Chan's parallel algorithm."""
        kind = {"b": "bool", "f": "float"}.get(array.dtype.kind, "int")
        self.kind = "float" if "float" in (kind, self.kind) else kind
        values = converted(array, np.float64)
        present = ~np.isnan(values)
        self.missing += int(values.size - present.sum())
        count = present.sum(0)
        mean = np.where(present, values, 0).sum(0) / np.maximum(1, count)
        squares = np.square(np.where(present, values - mean, 0)).sum(0)
        total = np.maximum(1, self._count + count)
        shift = mean - self.mean
        self._squares = self._squares + squares + shift**2 * self._count * count / total
        self.mean = self.mean + shift * count / total
        self._count = self._count + count
        numbers = np.ma.getdata(array)[present]  # in their own type, so large integers stay exact
        if numbers.size:
            self.low = min(self.low, numbers.min().item())
            self.high = max(self.high, numbers.max().item())
        if self._is_label and len(self.shape) == 1 and (self.shape[0] or 0) > 1:
            self.argmax_counts.update(values.argmax(1).tolist())
        if self._is_label and self.values is not None and not (values[present] % 1).any():
            self._tally((numbers if array.dtype.kind == "u" else numbers.astype(np.int64)).tolist())
        else:
            self._stop_counting_values()

    def _tally(self, values: Iterable[Any]) -> None:
        if self.values is not None:
            self.values.update(values)
            if len(self.values) > FEW_DISTINCT and self._may_be_prose:
                self._may_be_prose = False  # check only once
                if sum(map(len, self.values)) > LONGEST_ID * len(self.values):
                    self._most = FEW_DISTINCT
            if len(self.values) > self._most:
                self._stop_counting_values()

    def _stop_counting_values(self) -> None:
        self.values = None

    def described(self) -> dict[str, Any]:
        """The column's entry in `orch stats`. All the elements of an array are pooled."""
        found: dict[str, Any] = {
            "type": self.kind or "empty",
            "shape": list(self.shape),
            "missing": self.missing,
        }
        if np.any(self._count):
            axes = tuple(range(np.ndim(self.mean)))
            count, mean, squares = pooled(self._count, self.mean, self._squares, axes)
            found |= {"mean": float(mean), "std": float(np.sqrt(squares / count))}
            found |= {"min": self.low + 0, "max": self.high + 0}  # `+ 0` makes a bool an int
        if self.values:
            found["distinct"] = len(self.values)
            shows_all = self._is_label and len(self.values) <= FEW_DISTINCT
            shown = sorted(self.values.items()) if shows_all else self.values.most_common(20)
            found["classes" if shows_all else "commonest"] = {str(v): n for v, n in shown}
        return found


def pooled(count: Any, mean: Any, squares: Any, axes: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """The count, the mean and the sum of squared deviations, with those axes taken together."""
    count = np.broadcast_to(count, np.shape(mean))
    total = count.sum(axes)
    whole = (count * mean).sum(axes) / np.maximum(1, total)
    return total, whole, (squares + count * np.square(mean - np.expand_dims(whole, axes))).sum(axes)


def gathered(
    chunks: Iterable[Columns],
    labels: Collection[str],
    declared: Collection[str] = (),
    most: int = MOST_DISTINCT,
) -> dict[str, Statistics]:
    """The statistics of each column, over all the chunks."""
    found: dict[str, Statistics] = {}
    for columns in chunks:
        for name, array in columns.items():
            if name not in found:
                found[name] = Statistics(name in labels, name in declared, most)
            found[name].add(array)
    return found
