"""Whether a column's values survive the cast to the type in which the model takes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.formats.integers import EXACT_IN_FLOAT64, Extent, converted

_FLOATS = ("float16", "float32", "float64")


class DoesNotFit(JobError):
    def __init__(self, cast: Cast, value: Any, where: str | None = None) -> None:
        shown = "a missing value" if value != value else repr(value)
        super().__init__(
            f"column {cast.column!r} goes to the model as {cast.dtype}, but "
            f"{where or f'a batch holds {shown}'}. {cast.advice(value)}"
        )
        self.cast = cast
        self.value = value


@dataclass(frozen=True)
class Cast:
    """The conversion of one column to the dtype of one input, label or weight."""

    column: str
    dtype: str
    is_ids: bool = False  # only lookup layers read the input, so even floats must be exact
    truncates: bool = False  # a fill or a transform made its fractions: cut them off as `fit` does
    classes: range | None = None  # if it is a label of class ids, those that the model has

    def check(self, array: Array) -> None:
        misfits = self.misfits(array)
        if misfits is not None and misfits.any():
            raise DoesNotFit(self, array[misfits][0].item())

    def misfits(self, array: Array) -> Array | None:
        """A mask of the values that the cast changes, or that are no class. None if none can be."""
        changed = self._changed(array)
        if self.classes is None or array.dtype.kind not in "iuf":
            return changed
        is_unknown = self._is_unknown_class(array)
        return np.asarray(is_unknown if changed is None else is_unknown | changed)

    def rounded(self, array: Array) -> Array:
        """A mask of the whole numbers that this float dtype can't hold exactly."""
        with np.errstate(over="ignore", invalid="ignore"):
            changed: Array = array.astype(self.dtype).astype(array.dtype) != array
            return np.asarray(changed & (array % 1 == 0))

    def may_round(self, extent: Extent) -> bool:
        if self.dtype not in _FLOATS:
            return False
        return bool(extent.is_whole and extent.magnitude > 2 ** (np.finfo(self.dtype).nmant + 1))

    def may_refuse(self, extent: Extent) -> bool:
        """Could a column with that range hold a value that doesn't fit?"""
        ends = (np.array([end]) for end in (extent.low, extent.high))
        if any(np.any(self.misfits(end)) for end in ends):
            return True
        if "int" in self.dtype:
            return extent.has_large_floats or not extent.is_whole
        return self.is_ids and self.may_round(extent)

    def advice(self, value: Any) -> str:
        if value != value:
            return f"Set data.missing: {{{self.column}: zero}}, or another whole number."
        if self.classes and self._is_unknown_class(value):
            return (
                f"The training rows gave the model only the classes from {self.classes[0]} to "
                f"{self.classes[-1]}. Fix or drop the row."
            )
        if "int" not in self.dtype:
            if self.is_ids and abs(value) < 2**64:
                return "That id would be rounded. Give the model's input dtype='int64'."
            return "That is too large. Fix the row, or scale the column in data.transform."
        if isinstance(value, float) and abs(value) >= EXACT_IN_FLOAT64 and abs(value) < 2**64:
            return (
                "A float that large has lost its last digits. Store the column as integers, of one "
                "type in all files."
            )
        if isinstance(value, float) and value % 1 > 0:
            return (
                "Fix the row, round the column in data.transform, or give the model a float input."
            )
        low, high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        return f"Its range is {low:,} to {high:,}. Fix the row, or give the input a wider dtype."

    def _is_unknown_class(self, values: Any) -> Any:
        assert self.classes
        return (values < self.classes.start) | (values >= self.classes.stop)

    def _changed(self, array: Array) -> Array | None:
        """A mask of the values that would wrap, overflow or be truncated. None if none can."""
        if array.dtype.kind not in "iuf" or array.dtype == self.dtype:
            return None
        if "int" in self.dtype:
            return self._not_integers(array)
        if self.dtype not in _FLOATS:
            return None
        with np.errstate(over="ignore"):
            overflows: Array = np.isinf(array.astype(self.dtype)) & np.isfinite(array)
        return (overflows | self.rounded(array)) if self.is_ids else overflows

    def _not_integers(self, array: Array) -> Array | None:
        if np.can_cast(array.dtype, self.dtype):
            return None
        if array.dtype == np.uint64 and self.dtype == "int64":
            return None  # unsigned ids and hashes keep all their 64 bits, and so stay distinct
        limits = np.iinfo(self.dtype)
        if array.dtype.kind != "f":
            return (array < limits.min) | (array > limits.max)
        whole = np.trunc(converted(array, np.float64))
        fits = (limits.min <= whole) & (whole <= limits.max) & (np.abs(whole) < EXACT_IN_FLOAT64)
        if not self.truncates:
            fits = fits & (whole == array)
        return np.asarray(~fits)
