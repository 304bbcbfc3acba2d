"""From prepared columns to what a model can take: gaps filled, lists padded, and text as ids."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.errors import JobError, listed, nearest
from orchestrator.formats.arrays import Array, is_ragged, items_of
from orchestrator.formats.integers import Extent, converted
from orchestrator.spec.data import CATEGORIES, Data
from workers.data.blocks import Columns, is_number
from workers.data.numbers import number_in
from workers.data.statistics import MOST_DISTINCT
from workers.data.summary import Summary


class UnknownClass(JobError):
    def __init__(self, column: str, classes: list[Any], where: str) -> None:
        super().__init__(
            f"{where}, but no training row has that in column {column!r}. Fix or drop the row. "
            f"The classes are: {listed(map(repr, classes))}."
        )
        self.column = column
        self.classes = classes


class TooLong(JobError):
    def __init__(self, column: str, length: int, found: int, where: str | None = None) -> None:
        first = f" The first that is too long: {where}." if where else ""
        super().__init__(
            f"column {column!r} has a list of {found}, but the model takes {length}.{first} To cut "
            f"it, set data.max_length: {{{column}: {length}}}.",
            "data",
        )
        self.column = column
        self.length = length
        self.found = found


def mask_of(name: str) -> str:
    return f"{name}_mask"


@dataclass(frozen=True)
class Encoding:
    """Encodes a batch in two passes, one on each side of the user's transform.

    `before` does what the job asks for: it pads lists, fills gaps, and numbers declared categories.
    `after` does what the model needs: ids for text, one-hot labels, and sample weights.
    """

    data: Data
    summary: Summary
    ids: Collection[str] = ()  # columns that the model takes as whole numbers
    one_hot: Collection[str] = ()  # labels whose loss takes one-hot rows
    signed: Collection[str] = ()  # labels of -1 and 1, whose loss takes the classes 0 and 1
    numbers: Collection[str] = ()  # columns in `ids` whose text is parsed, and not numbered
    length: int | None = None  # the length that all lists share, if the model fixes one
    # Columns that don't share it: the length that the model fixes, or None for their longest list.
    lengths: Mapping[str, int | None] = field(default_factory=dict)
    unmasked: Collection[str] = ()  # padded labels whose loss has no value for each position

    def before(self, columns: Columns) -> Columns:
        found: Columns = {}
        for name, array in columns.items():
            if name in self.summary.longest or is_ragged(array):
                array, mask = self._pad(name, array)
                found[mask_of(name)] = columns.get(mask_of(name), mask)
            array = self._fill_gaps(name, array)
            kind = (self.data.dtypes or {}).get(name)
            if kind in CATEGORIES:
                array = self._to_ids(name, array, one_hot=kind == "one_hot")
            found[name] = array
        return found

    def after(self, columns: Columns, training: bool) -> Columns:
        found = dict(columns)
        for name, array in columns.items():
            is_label = name in (self.data.label or [])
            is_text = array.dtype.kind in "OU"
            if is_text and name in self.numbers:
                found[name] = self._parse_numbers(name, array, columns.get(mask_of(name)))
            elif is_text and (is_label or name in self.ids) and self._is_categories(name):
                array = self._to_ids(name, array, one_hot=False)
                found[name] = array
            if name in self.signed:
                found[name] = np.where(array == -1, 0, array)
            if name in self.one_hot and array.ndim == 1:
                found[name] = _one_hot(array, len(self.summary.classes[name]))
            if is_label and self._adds_weights:
                found[f"{name} weight"] = self._weights(name, array, columns, training)
        return found

    @cached_property
    def bound(self) -> Data:
        """The job's `data` section, with `weight` naming any weight columns that `after` adds."""
        weights = [f"{name} weight" for name in self.data.label or []]
        return self.data.model_copy(update={"weight": weights}) if self._adds_weights else self.data

    def features(self, columns: Collection[str]) -> list[str]:
        others = {*self.data.targets, *(self.data.exclude or []), *self.masks}
        return self.data.features or [name for name in columns if name not in others]

    @property
    def masks(self) -> list[str]:
        made = map(mask_of, self.summary.longest)
        return [name for name in made if name not in self.summary.sample]

    def fill_of(self, name: str) -> Any:
        """The value that replaces a missing number in that column, or None if there is none."""
        rule = self.data.missing_in(name)
        if rule == "mean":
            return np.nan_to_num(self.summary.mean.get(name, 0))
        if rule == "zero":
            return 0
        return None if isinstance(rule, str) else rule

    def class_names(self, label: str) -> list[Any] | None:
        """The classes of a text label, in the order of their ids. None for any other label."""
        classes = self.summary.classes.get(label)
        return classes if classes and isinstance(classes[0], str) else None

    def by_class(self, given: Mapping[str, Any], key: str, otherwise: Any) -> list[Any]:
        """List a job's per-class values in the order of the classes. The job has just one label.

        Classes that `given` leaves out get `otherwise`. If that is None, they are an error.
        """
        names = [str(each) for each in self._classes(key)]
        if unknown := [name for name in given if name not in names]:
            raise JobError(
                f"no row has the class {unknown[0]!r}. {nearest(unknown[0], names)}", key
            )
        if otherwise is None and (left := [name for name in names if name not in given]):
            raise JobError(
                f"give every class a share, even of 0. These have none: {listed(left)}.", key
            )
        return [given.get(name, otherwise) for name in names]

    def class_places(self, array: Array, key: str) -> Array:
        """The index of each row's class, given the label's values as they are in the files."""
        if array[0].size > 1:
            return np.asarray(array.argmax(1))
        (label,) = self.data.label or []
        places = [self._class_indices[label].get(value, -1) for value in array.ravel().tolist()]
        if -1 in places:
            message = f"column {label!r} has missing values, which are in no class. Drop them."
            raise JobError(message, key)
        return np.array(places)

    def _classes(self, key: str) -> list[Any]:
        (label,) = self.data.label or []
        if label in self.summary.counts:
            return self.summary.classes[label]
        if label in self.summary.one_hot_counts:
            return list(range(len(self.summary.one_hot_counts[label])))
        raise JobError(
            f"this needs classes, but {label!r} is not a single whole number or text in each row, "
            "and its rows are not one-hot.",
            key,
        )

    def _pad(self, name: str, array: Array) -> tuple[Array, Array]:
        """Pad to one length in all batches, so that a row's result doesn't depend on its batch."""
        lengths = np.fromiter(map(len, array), np.int64, len(array))
        width = self._width(name, int(lengths.max()))
        kept = min(width, self.data.max_length_of(name) or width)
        mask = np.arange(width) < lengths.clip(max=kept)[:, None]
        values = items_of([row[:kept] for row in array])
        padding = "" if values.dtype == object else 0
        padded = np.full((*mask.shape, *values.shape[1:]), padding, values.dtype)
        if isinstance(values, np.ma.MaskedArray):
            padded = np.ma.asarray(padded)
        padded[mask] = values
        return padded, mask

    def _width(self, name: str, needed: int) -> int:
        """The length to pad a column to. `needed` is the length of the batch's longest list."""
        longest = self.summary.longest
        cut = self.data.max_length_of(name)
        if name in self.lengths:
            fixed = self.lengths[name]
            if fixed is None:
                own = max(1, longest[name], needed)
                return min(own, cut or own)
        elif cut:
            return cut
        elif self.length and longest.get(name, 0) <= self.length:
            fixed = self.length
        else:
            return max(1, *longest.values(), needed)
        if min(needed, cut or needed) > fixed:
            raise TooLong(name, fixed, needed)
        return fixed

    def _fill_gaps(self, name: str, array: Array) -> Array:
        fill = self.fill_of(name)
        if fill is not None and self._stands_for_integers(name, array):
            array = np.ma.asarray(converted(array, np.int64))
        if isinstance(array, np.ma.MaskedArray):
            is_mean = self.data.missing_in(name) == "mean"
            return _fill_integer_gaps(array, np.rint(fill) if is_mean else fill)
        if fill is None or array.dtype.kind not in "fO":
            return array
        if array.dtype == object:
            return np.where(np.equal(array, None), "", array)  # type: ignore[call-overload]
        return np.where(np.isnan(array), np.asarray(fill, array.dtype), array)

    def _stands_for_integers(self, name: str, array: Array) -> bool:
        """Are these floats only because of their gaps, in a column that float32 would round?"""
        if array.dtype.kind != "f" or name not in self.summary.large or self.summary.run_format < 2:
            return False
        is_declared = (self.data.dtypes or {}).get(name) == "int"
        if not is_declared and self.summary.sample[name].dtype.kind not in "iu":
            return False
        extent = Extent.of(array)
        return extent.is_whole and not extent.has_large_floats

    def _parse_numbers(self, name: str, array: Array, mask: Array | None) -> Array:
        """Parse text into Python numbers. Other text is left as it is, and is refused later."""
        fill = None if self.data.missing_in(name) == "mean" else self.fill_of(name)
        if name in self.summary.longest:
            is_padding = array == "" if mask is None or mask.shape != array.shape else mask == 0
            array = np.where(is_padding, "0", array)

        def parse(text: Any) -> Any:
            return fill if text == "" and fill is not None else number_in(text)

        return np.asarray(np.frompyfunc(parse, 1, 1)(array))

    def _to_ids(self, name: str, array: Array, one_hot: bool) -> Array:
        """A label's classes count from 0. A feature's count from 1, and 0 is any other value."""
        if name not in self._class_indices:
            message = f"column {name!r} has over {MOST_DISTINCT:,} values, too many for categories."
            raise JobError(
                f"{message} Give the model a string input, with a Hashing layer.", "data"
            )
        places = self._class_indices[name]
        is_label = name in (self.data.label or [])
        flat_ids = [places.get(value, -1) for value in array.ravel().tolist()]
        ids = np.array(flat_ids, np.int64).reshape(array.shape)
        if is_label:
            unknown = (ids < 0) & (array != "")
            if unknown.any():
                raise UnknownClass(name, list(places), f"a row holds {array[unknown][0]!r}")
        if one_hot:
            return _one_hot(ids, len(places))
        return ids.clip(0) if is_label else ids + 1

    @cached_property
    def _class_indices(self) -> dict[str, dict[Any, int]]:
        known = self.summary.vocabularies | self.summary.classes
        return {name: {v: i for i, v in enumerate(values)} for name, values in known.items()}

    def _is_categories(self, name: str) -> bool:
        """Whether a text column holds categories.

        One that is mostly numbers, but not all, is taken for numbers with typos, unless
        `data.dtypes` declares it.
        """
        values = self.summary.vocabularies.get(name, [])
        is_declared = name in (self.data.dtypes or {})
        return bool(values) and (is_declared or not 0.5 <= self._numeric_shares[name] < 1)

    @cached_property
    def _numeric_shares(self) -> dict[str, float]:
        return {
            n: float(np.mean(list(map(is_number, v[:1000]))))
            for n, v in self.summary.vocabularies.items()
            if v
        }

    @property
    def _adds_weights(self) -> bool:
        return bool(self.data.class_weight) or any(map(self._is_masked, self.data.label or []))

    def _is_masked(self, label: str) -> bool:
        return label in self.summary.longest and label not in self.unmasked

    def _weights(self, label: str, array: Array, columns: Columns, training: bool) -> Array:
        """The job's weights, times its class weights (in training, as in `fit`) and any mask."""
        weight_columns = self.data.weight or []
        labels = self.data.label or []
        factors = []
        if weight_columns:
            index = labels.index(label) if len(weight_columns) > 1 else 0
            factors.append(columns[weight_columns[index]])
        if self._is_masked(label):
            if mask_of(label) not in columns:
                raise JobError(
                    f"the transform must keep the column {mask_of(label)!r}.", "data.transform"
                )
            factors.append(columns[mask_of(label)])
        if self.data.class_weight and training:
            self._classes("data.class_weight")  # raises if the label has no classes
            ids = array.argmax(1) if array[0].size > 1 else array.ravel()
            is_id = self.class_names(label) or array[0].size > 1
            places = ids if is_id else np.searchsorted(self.summary.classes[label], ids)
            factors.append(self._class_weights[places.clip(0, len(self._class_weights) - 1)])
        weights = np.ones(len(array), np.float32)
        for factor in factors:
            # Transposed, a factor with one value per row broadcasts over the row's positions.
            weights = (weights.T * factor.T).T.astype(np.float32)
        return weights

    @cached_property
    def _class_weights(self) -> Array:
        if isinstance(given := self.data.class_weight, dict):
            return np.array(self.by_class(given, "data.class_weight", 1.0))
        (label,) = self.data.label or []
        counts = np.array((self.summary.one_hot_counts | self.summary.counts)[label])
        balanced: Array = counts.sum() / np.count_nonzero(counts) / counts.clip(1)
        return balanced

    def fitted(self, **needs: Any) -> Encoding:
        """A copy with those fields changed to what the model needs."""
        return replace(self, **needs)


def _fill_integer_gaps(array: np.ma.MaskedArray[Any, Any], fill: Any) -> Array:
    """Fill the gaps. If the fill is None, or doesn't fit the dtype, the result holds objects."""
    limits = np.iinfo(array.dtype)
    gaps = np.ma.getmaskarray(array)
    if fill is not None and np.all((limits.min <= fill) & (fill <= limits.max) & (fill % 1 == 0)):
        return np.where(gaps, np.asarray(fill).astype(array.dtype), array.data)
    return np.where(gaps, np.asarray(fill, object), array.data.astype(object))


def _one_hot(ids: Array, size: int) -> Array:
    return np.asarray(ids[..., None] == np.arange(size), np.float32)
