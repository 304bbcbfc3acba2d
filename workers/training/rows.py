"""The rows of a job with `data`: what is known of them, and their feeds."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from orchestrator.core.code import Load
from orchestrator.core.models import builder
from orchestrator.core.roles import Files, Setup
from workers.data.balance import Balance
from workers.data.blocks import Blocks, Columns, is_number
from workers.data.encoding import Encoding, UnknownClass
from workers.data.feed import RowFeed
from workers.data.prepare import Preparer
from workers.data.sources import Sources
from workers.data.summary import Summary
from workers.training.model import seeded_call, takes_data
from workers.training.slots import NotNumbers

Encode = Callable[[Columns], Columns]


class Rows:
    def __init__(self, setup: Setup, load: Load, note: Callable[[str], None]) -> None:
        self._spec = spec = setup.spec
        preparer = Preparer(
            partial(seeded_call, spec, load), setup.attempt, note, setup.code.folder
        )
        self._sources = Sources(setup, preparer)
        self._transform = load(spec.data.transform) if spec.data.transform else None
        if setup.summary is not None:
            self.summary = Summary.from_files(setup.summary)
        else:
            self.summary = self._summarized(takes_data(load(builder(spec.model))))
        self.steps_per_epoch = -(-self.summary.rows // spec.train.batch_size)

    @property
    def stamps(self) -> dict[str, dict[str, Any]]:
        return self._sources.stamps

    def training(self, encoding: Encoding, encode: Encode) -> RowFeed:
        rows, spec = self._sources.train, self._spec
        balance = Balance(rows, spec, encoding, self.steps_per_epoch) if spec.data.balance else None
        return self._feed(rows, encoding, encode, True, balance and balance.take)

    def held_out(self, encoding: Encoding, encode: Encode) -> RowFeed:
        rows = self._sources.evaluation(self.summary.sample)
        for label in [] if self._transform else self._spec.data.label or []:
            if classes := encoding.class_names(label):  # now, and not after an epoch
                _check_classes(rows, label, classes)
        return self._feed(rows, encoding, encode, False)

    def unlabelled(self, encoding: Encoding, encode: Encode) -> RowFeed:
        return self._feed(self._sources.unlabelled(self.summary.sample), encoding, encode, False)

    def warnings(self) -> list[str]:
        dropped = {
            name: stamp["dropped"] for name, stamp in self.stamps.items() if "dropped" in stamp
        }
        return [
            f"{name}: dropped {count:,} rows with a missing value."
            for name, count in dropped.items()
        ]

    def described(self, encoding: Encoding) -> Files:
        """What a user of the exported model must know to make its ids, and to read its classes."""
        data, labels = encoding.data, encoding.data.label or []
        declared = {name for name, kind in (data.dtypes or {}).items() if kind != "string"}
        about = {
            "classes": {name: names for name in labels if (names := encoding.class_names(name))},
            "categories": {
                name: values
                for name, values in self.summary.vocabularies.items()
                if name in {*declared, *encoding.ids} and name not in labels
            },
        }
        text = json.dumps({"format": 1, **about}, indent=1)
        return {"assets.extra/columns.json": text.encode()} if any(about.values()) else {}

    @contextmanager
    def locating(self, rows: Blocks | None = None) -> Iterator[None]:
        """When a column turns out to hold what it shouldn't, find the row to blame."""
        try:
            yield
        except NotNumbers as error:
            rows, name = rows or self._sources.train, error.column
            blamed = name in rows.dtypes and (
                rows.first(name, lambda v: not is_number(v)) or rows.first(name, bool)
            )
            raise NotNumbers(name, blamed or None) from None
        except UnknownClass as error:
            _check_classes(rows or self._sources.train, error.column, error.classes)
            raise

    def _summarized(self, is_asked_for: bool) -> Summary:
        data, rows = self._spec.data, self._sources.train
        brief = Summary.brief(rows)
        has_text = any(array.dtype == object for array in brief.sample.values())
        needs = [
            data.normalize,
            data.class_weight,
            data.balance,
            "mean" in str(data.missing),
            has_text,
        ]
        if not is_asked_for and not any(needs):
            return brief
        others = self._sources.held_out if data.eval_fraction else None
        return Summary.full(rows, data.label or [], self._spec.seed, is_asked_for, others)

    def _feed(
        self, rows: Blocks, encoding: Encoding, encode: Encode, training: bool, take: Any = None
    ) -> RowFeed:
        def before(columns: Columns) -> Columns:
            with self.locating(rows):
                return encoding.before(columns)

        def after(columns: Columns) -> Columns:
            with self.locating(rows):
                return encode(columns)

        def transform(columns: Columns, random: np.random.Generator, training: bool) -> Any:
            columns = before(columns)
            if self._transform is None:
                return columns
            return self._transform(self._completed(columns, encoding), random, training)

        # A feed may encode a whole window at once, but padding and one-hot rows would swell it.
        swells = (
            rows.longest
            or self.summary.longest
            or "one_hot" in (encoding.data.dtypes or {}).values()
        )
        if self._transform or swells or take or encoding.one_hot:
            return RowFeed(rows, self._spec, transform, after, training, take)
        return RowFeed(rows, self._spec, None, lambda columns: after(before(columns)), training)

    def _completed(self, columns: Columns, encoding: Encoding) -> Columns:
        """The transform always sees labels and weights. Those that a file lacks are zeros."""
        data, rows = encoding.data, len(next(iter(columns.values())))
        if not (absent := {*data.targets} - {*columns, *(data.features or [])}):
            return {name: columns[name] for name in self._names(encoding) if name in columns}
        first = encoding.before({name: array[:1] for name, array in self.summary.sample.items()})
        zeros = {
            name: np.repeat(array if array.dtype == object else np.zeros_like(array), rows, 0)
            for name, array in first.items()
            if name in absent or (name.removesuffix("_mask") in absent and name in encoding.masks)
        }
        return {name: (columns | zeros)[name] for name in first if name in columns | zeros}

    def _names(self, encoding: Encoding) -> list[str]:
        return [*self.summary.sample, *encoding.masks]


def _check_classes(rows: Blocks, label: str, classes: list[Any]) -> None:
    known = {*classes, ""}

    def is_new(value: Any) -> bool:
        return not known.issuperset(map(str, np.ravel(value)))

    if label in rows.dtypes and (where := rows.first(label, is_new)):
        raise UnknownClass(label, classes, where) from None
