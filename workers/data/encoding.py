"""From prepared columns to what a model can take: gaps filled, lists padded, and text as ids."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.core.data import CATEGORIES, Data
from orchestrator.core.errors import JobError, listed, nearest
from orchestrator.core.tables.arrays import Array, is_ragged
from workers.data.blocks import Columns, is_number
from workers.data.statistics import MOST_DISTINCT
from workers.data.summary import Summary


class UnknownClass(JobError):
    def __init__(self, column: str, classes: list[Any], where: str) -> None:
        super().__init__(
            f"{where}, but no training row has that in column {column!r}. Mend or drop the row. "
            f"The classes are: {listed(map(repr, classes))}."
        )
        self.column, self.classes = column, classes


def mask_of(name: str) -> str:
    return f"{name}_mask"


@dataclass(frozen=True)
class Encoding:
    """`before` comes ahead of the user's transform, and does what the job asks for. `after` does
    what the model turns out to need."""

    data: Data
    summary: Summary
    ids: Collection[str] = ()  # columns that the model takes as whole numbers
    one_hot: Collection[str] = ()  # labels whose loss takes a row of zeros and a one
    length: int | None = None  # of lists, where the model fixes it

    def before(self, columns: Columns) -> Columns:
        found: Columns = {}
        for name, array in columns.items():
            if name in self.summary.longest or is_ragged(array):
                array, mask = self._padded(name, array)
                found[mask_of(name)] = columns.get(mask_of(name), mask)
            array = self._filled(name, array)
            kind = (self.data.dtypes or {}).get(name)
            found[name] = (
                self._numbered(name, array, kind == "one_hot") if kind in CATEGORIES else array
            )
        return found

    def after(self, columns: Columns, training: bool) -> Columns:
        found = dict(columns)
        for name, array in columns.items():
            is_label = name in (self.data.label or [])
            if (
                (is_label or name in self.ids)
                and array.dtype.kind in "OU"
                and self._is_categories(name)
            ):
                found[name] = array = self._numbered(name, array, False)
            if name in self.one_hot and array.ndim == 1:
                found[name] = _one_hot(array, len(self.summary.classes[name]))
            if is_label and self._weighs:
                found[f"{name} weight"] = self._weights(name, array, columns, training)
        return found

    @cached_property
    def bound(self) -> Data:
        """The job's `data`, as it stands for the columns that `after` gives."""
        weights = [f"{name} weight" for name in self.data.label or []]
        return self.data.model_copy(update={"weight": weights}) if self._weighs else self.data

    def features(self, columns: Collection[str]) -> list[str]:
        others = {*self.data.targets, *(self.data.exclude or []), *self.masks}
        return self.data.features or [name for name in columns if name not in others]

    @property
    def masks(self) -> list[str]:
        made = map(mask_of, self.summary.longest)
        return [name for name in made if name not in self.summary.sample]

    def fill_of(self, name: str) -> Any:
        """What stands in for a missing number, or None."""
        rule = self.data.missing_in(name)
        if rule == "mean":
            return np.nan_to_num(self.summary.mean.get(name, 0))
        return 0 if rule == "zero" else None if isinstance(rule, str) else rule

    def class_names(self, label: str) -> list[Any] | None:
        """Of a label that was text, in the order of their ids."""
        classes = self.summary.classes.get(label)
        return classes if classes and isinstance(classes[0], str) else None

    def by_class(self, given: Mapping[str, Any], key: str, otherwise: Any) -> list[Any]:
        """A value for each class of the one label. A job names a class as it prints."""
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

    def _classes(self, key: str) -> list[Any]:
        (label,) = self.data.label or []
        if label not in self.summary.counts:
            raise JobError(
                f"this needs classes, but {label!r} has no single whole number or text a row.", key
            )
        return self.summary.classes[label]

    def _padded(self, name: str, array: Array) -> tuple[Array, Array]:
        """To one length for all batches, so that no result depends on who shares a batch."""
        lengths = np.fromiter(map(len, array), np.int64, len(array))
        longest = self.length or max(1, *self.summary.longest.values(), lengths.max())
        if self.length and not self.data.max_length and lengths.max() > longest:
            message = (
                f"column {name!r} has a list of {lengths.max()}, but the model takes {longest}."
            )
            raise JobError(f"{message} To cut it, set data.max_length.", "data")
        mask = np.arange(self.data.max_length or longest) < lengths[:, None]
        values = np.concatenate([row[: mask.shape[1]] for row in array if len(row)] or [array[0]])
        padded = np.full(
            (*mask.shape, *values.shape[1:]), "" if values.dtype == object else 0, values.dtype
        )
        padded[mask] = values
        return padded, mask

    def _filled(self, name: str, array: Array) -> Array:
        if (fill := self.fill_of(name)) is None or array.dtype.kind not in "fO":
            return array
        if array.dtype == object:
            return np.where(np.equal(array, None), "", array)  # type: ignore[call-overload]
        return np.where(np.isnan(array), np.asarray(fill, array.dtype), array)

    def _numbered(self, name: str, array: Array, one_hot: bool) -> Array:
        """A label's classes count from 0. A feature's count from 1, and 0 is any other value."""
        if name not in self._places:
            message = f"column {name!r} has over {MOST_DISTINCT:,} values, too many for categories."
            raise JobError(
                f"{message} Give the model a string input, with a Hashing layer.", "data"
            )
        places, is_label = self._places[name], name in (self.data.label or [])
        ids = np.array([places.get(v, -1) for v in array.ravel().tolist()], np.int64).reshape(
            array.shape
        )
        if is_label and (unknown := (ids < 0) & (array != "")).any():
            raise UnknownClass(name, list(places), f"a row holds {array[unknown][0]!r}")
        if one_hot:
            return _one_hot(ids, len(places))
        return ids.clip(0) if is_label else ids + 1

    @cached_property
    def _places(self) -> dict[str, dict[Any, int]]:
        known = self.summary.vocabularies | self.summary.classes
        return {name: {v: i for i, v in enumerate(values)} for name, values in known.items()}

    def _is_categories(self, name: str) -> bool:
        """Numbers with a slip or two among them are not, unless the job says so."""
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
    def _weighs(self) -> bool:
        return bool(self.data.class_weight or {*self.summary.longest} & {*(self.data.label or [])})

    def _weights(self, label: str, array: Array, columns: Columns, training: bool) -> Array:
        """The job's weights, times its class weights (in training, as in `fit`) and any mask."""
        own, labels = self.data.weight or [], self.data.label or []
        factors = [columns[own[labels.index(label) if own[1:] else 0]]] if own else []
        if label in self.summary.longest:
            if mask_of(label) not in columns:
                raise JobError(f"it must keep the column {mask_of(label)!r}.", "data.transform")
            factors.append(columns[mask_of(label)])
        if self.data.class_weight and training:
            ids = array.argmax(1) if array[0].size > 1 else array.ravel()
            is_id = self.class_names(label) or array[0].size > 1
            places = ids if is_id else np.searchsorted(self.summary.classes[label], ids)
            factors.append(self._class_weights[places.clip(0, len(self._class_weights) - 1)])
        weights = np.ones(len(array), np.float32)
        for factor in factors:
            weights = (weights.T * factor.T).T.astype(np.float32)  # a row's weight spreads over it
        return weights

    @cached_property
    def _class_weights(self) -> Array:
        if isinstance(given := self.data.class_weight, dict):
            return np.array(self.by_class(given, "data.class_weight", 1.0))
        self._classes("data.class_weight")
        counts = np.array(self.summary.counts[(self.data.label or [])[0]])
        balanced: Array = counts.sum() / np.count_nonzero(counts) / counts.clip(1)
        return balanced

    def fitted(self, **needs: Any) -> Encoding:
        return replace(self, **needs)


def _one_hot(ids: Array, size: int) -> Array:
    return np.asarray(ids[..., None] == np.arange(size), np.float32)
