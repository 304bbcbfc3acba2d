"""What one pass over some rows can tell of each column, in memory that doesn't grow with them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from orchestrator.core.tables.arrays import Array, is_ragged
from workers.data.blocks import Columns

MOST_DISTINCT = 100_000


class Statistics:
    """Of one column. Missing values, and the padding that lists will get, count for nothing."""

    def __init__(self, is_label: bool) -> None:
        self.rows = self.missing = 0
        self.kind, self.shape = "", tuple[int | None, ...]()
        self.values: Counter[Any] | None = Counter()  # of text, or of a label's whole numbers
        self.low, self.high = np.inf, -np.inf
        self._is_label = is_label
        self._count: Any = 0
        self.mean: Any = 0.0  # shaped as a row; or in a list, as one of its items
        self._squares: Any = 0.0

    @property
    def std(self) -> Array:
        return np.asarray(np.sqrt(self._squares / np.maximum(1, self._count)))

    def add(self, array: Array) -> None:
        if is_ragged(array) or (self.rows and array.shape[1:] != self.shape):
            array = self._as_items(array)
        else:
            self.rows, self.shape = self.rows + len(array), array.shape[1:]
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
            self._forget()

    def _as_items(self, array: Array) -> Array:
        """Lists of differing lengths are described by their items, all taken together."""
        if self.rows and self.shape[0] is not None and np.ndim(self.mean):
            self._count, self.mean, self._squares = pooled(
                self._count, self.mean, self._squares, (0,)
            )
        items = np.concatenate([row for row in array if len(row)] or [array[0]])
        self.rows, self.shape = self.rows + len(array), (None, *items.shape[1:])
        return items

    def _add_numbers(self, array: Array) -> None:
        """By Chan's update."""
        kind = {"b": "bool", "f": "float"}.get(array.dtype.kind, "int")
        self.kind = "float" if "float" in (kind, self.kind) else kind
        values = array.astype(np.float64)
        present = ~np.isnan(values)
        self.missing += int(values.size - present.sum())
        count = present.sum(0)
        mean = np.where(present, values, 0).sum(0) / np.maximum(1, count)
        squares = np.square(np.where(present, values - mean, 0)).sum(0)
        total, shift = np.maximum(1, self._count + count), mean - self.mean
        self._squares = self._squares + squares + shift**2 * self._count * count / total
        self.mean, self._count = self.mean + shift * count / total, self._count + count
        self.low = min(self.low, values.min(initial=np.inf, where=present))
        self.high = max(self.high, values.max(initial=-np.inf, where=present))
        if self._is_label and self.values is not None and not (values[present] % 1).any():
            self._tally(array[present].astype(np.int64).tolist())
        else:
            self._forget()

    def _tally(self, values: Iterable[Any]) -> None:
        if self.values is not None:
            self.values.update(values)
            if len(self.values) > MOST_DISTINCT:
                self._forget()

    def _forget(self) -> None:
        self.values = None

    def described(self) -> dict[str, Any]:
        """For `orch stats`. An array's numbers are taken all together."""
        found: dict[str, Any] = {
            "type": self.kind or "empty",
            "shape": list(self.shape),
            "missing": self.missing,
        }
        if np.any(self._count):
            axes = tuple(range(np.ndim(self.mean)))
            count, mean, squares = pooled(self._count, self.mean, self._squares, axes)
            found |= {"mean": float(mean), "std": float(np.sqrt(squares / count))}
            found |= {"min": float(self.low), "max": float(self.high)}
        if self.values:
            found["distinct"] = len(self.values)
            shown = sorted(self.values.items()) if self._is_label else self.values.most_common(20)
            found["classes" if self._is_label else "commonest"] = {str(v): n for v, n in shown}
        return found


def pooled(count: Any, mean: Any, squares: Any, axes: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """The count, the mean and the sum of squared deviations, with those axes taken together."""
    count = np.broadcast_to(count, np.shape(mean))
    total = count.sum(axes)
    whole = (count * mean).sum(axes) / np.maximum(1, total)
    return total, whole, (squares + count * np.square(mean - np.expand_dims(whole, axes))).sum(axes)


def gathered(chunks: Iterable[Columns], labels: Collection[str]) -> dict[str, Statistics]:
    found: dict[str, Statistics] = {}
    for columns in chunks:
        for name, array in columns.items():
            if name not in found:
                found[name] = Statistics(name in labels)
            found[name].add(array)
    return found
