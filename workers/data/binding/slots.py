"""A slot: one array of a model's inputs, labels or sample weights, and the columns that fill it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import keras
import numpy as np

from orchestrator.errors import JobError, listed, nearest
from orchestrator.formats.arrays import Array
from orchestrator.formats.columns import no_such_column
from workers.data.blocks import Columns
from workers.data.casts import Cast, DoesNotFit


class NotNumbers(JobError):
    """A column holds text, or dates, where the model needs numbers."""

    def __init__(self, column: str, where: str | None = None) -> None:
        found = f", but {where}" if where else ""
        super().__init__(
            f"column {column!r} must hold numbers{found}. Fix the "
            f"value; or set data.dtypes: {{{column}: one_hot}} (or category, for ids; or int or "
            "float, for dates and for numbers stored as text), data.image, or data.exclude."
        )
        self.column = column


@dataclass(frozen=True)
class Slot:
    """One array that the model or its loss is given, made of one or more columns side by side."""

    columns: tuple[str, ...]
    key: str  # the job key that chose them
    shape: tuple[int | None, ...] | None = None  # of one row, if the model declares it
    dtype: str | None = None
    is_ids: bool = False  # only lookup layers read it
    table_size: int | None = None  # of the smallest table that it indexes

    def fill(self, columns: Columns, casts: Sequence[Cast] = ()) -> Array:
        """Build the array from a batch. `casts`, one per column, refuse values that don't fit."""
        arrays = self._arrays(columns)
        dtype = self._dtype(arrays)
        for cast, array in zip(casts, arrays, strict=False):
            if self.dtype or cast.dtype == dtype:  # an undeclared dtype may differ between batches
                cast.check(array)
        if len(arrays) == 1:
            return self._reshape(arrays[0].astype(dtype, copy=False))
        flat = [array.reshape(len(array), -1) for array in arrays]
        return self._reshape(np.concatenate(flat, axis=1, dtype=dtype, casting="unsafe"))

    def casts(self, example: Columns, truncated: Collection[str]) -> list[Cast]:
        dtype = self.dtype or np.dtype(self._dtype(self._arrays(example))).name
        return [Cast(name, dtype, self.is_ids, name in truncated) for name in self.columns]

    def takes(self, array: Array) -> bool:
        """Whether a single column's array can be reshaped to this slot's shape."""
        try:
            self._reshape(array)
        except JobError:
            return False
        return True

    def _arrays(self, columns: Columns) -> list[Array]:
        if missing := [name for name in self.columns if name not in columns]:
            raise no_such_column(missing[0], list(columns), "the transformed batch", self.key)
        return [self._check_kind(name, columns[name]) for name in self.columns]

    def _check_kind(self, name: str, array: Array) -> Array:
        if self.dtype == "string":
            if array.dtype.kind in "OSU":
                return array
            raise JobError(  # it is too late to convert: 007 has already become 7
                f"the model takes column {name!r} as text, but it was read as numbers. Set "
                f"data.dtypes: {{{name}: string}}.",
                self.key,
            )
        if array.dtype == object:
            return self._from_objects(name, array)
        if array.dtype.kind not in "biuf":
            raise NotNumbers(name)
        return array

    def _from_objects(self, name: str, array: Array) -> Array:
        """Convert an array of objects, which is how large integers and booleans hold gaps."""
        cells = array.ravel().tolist()
        if not all(cell is None or isinstance(cell, Real | np.bool_) for cell in cells):
            raise NotNumbers(name)
        if "int" not in (self.dtype or ""):
            return array.astype(np.float64)
        cast = Cast(name, self.dtype or "")
        limits = np.iinfo(self.dtype or "")
        if self.dtype == "int64":  # wrap around, as the values of a uint64 column do
            cells = [c - 2**64 if type(c) is int and 2**63 <= c < 2**64 else c for c in cells]
        for cell in cells:
            if cell is None or cell % 1 or not limits.min <= cell <= limits.max:
                raise DoesNotFit(cast, np.nan if cell is None else cell)
        return np.array(cells, self.dtype).reshape(array.shape)

    def _dtype(self, arrays: list[Array]) -> Any:
        if self.dtype:
            return object if self.dtype == "string" else self.dtype
        common = np.result_type(*{array.dtype for array in arrays})
        return keras.config.floatx() if common.kind == "f" else common  # as `fit` does

    def _reshape(self, array: Array) -> Array:
        if self.shape is None:
            return array
        row = array.shape[1:]
        if _fits(row, self.shape):
            return array
        if _fits((*row, 1), self.shape):
            return array[..., None]
        # With several axes on both sides, a reshape would scramble what needs a transpose.
        given = [size for size in row if size != 1]
        wanted = [size for size in self.shape if size != 1]
        try:
            if len(given) > 1 and len(wanted) > 1 and not _fits(given, wanted):
                raise ValueError
            return array.reshape(len(array), *(size or -1 for size in self.shape))
        except ValueError:
            raise JobError(
                f"the model takes rows of shape {self.shape}, but the data gives rows of shape "
                f"{row}, from: {listed(self.columns)}. Choose the columns with "
                "data.features, or change the model's input.",
                self.key,
            ) from None


def _fits(shape: Sequence[int | None], wanted: Sequence[int | None]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(theirs in (None, ours) for ours, theirs in pairs)


def names_of(structure: Any, otherwise: list[str]) -> list[str]:
    """The keys of a dict, which are better names than those of its layers; or else `otherwise`."""
    if not isinstance(structure, dict):
        return otherwise
    return ["_".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(structure)]


def check_names(
    given: Collection[str], names: list[str], what: str, needed: list[str] | None = None
) -> None:
    """Check that the job names only inputs or outputs that exist, and all that are `needed`."""
    key = "data.inputs" if what == "input" else "data.label"
    if unknown := [name for name in given if name not in names]:
        raise JobError(f"the model has no {what} {unknown[0]!r}. {nearest(unknown[0], names)}", key)
    if left := [name for name in needed or names if name not in given]:
        raise JobError(f"the {what} {left[0]!r} needs its columns too.", key)
