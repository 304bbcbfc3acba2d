"""The rows of a job with `data`: what is known of them, and their feeds."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError
from orchestrator.formats import sparse
from orchestrator.formats.datasets import random_rows_warning
from orchestrator.protocols import Files, Setup
from orchestrator.spec.data import Data
from orchestrator.spec.models import MODELS, builder
from workers.data.balance import Balance
from workers.data.binding import column_checks, mask_labels
from workers.data.binding.binding import Binding
from workers.data.binding.slots import NotNumbers
from workers.data.blocks import Blocks, Columns, is_number, length_of
from workers.data.casts import DoesNotFit
from workers.data.convert import common_units
from workers.data.encoding import Encoding, TooLong, UnknownClass
from workers.data.feed import RowFeed, steps_per_epoch
from workers.data.masks import with_masks
from workers.data.order import Stream, generator
from workers.data.prepare import Preparer
from workers.data.sources import Sources, for_job
from workers.data.statistics import FEW_DISTINCT, MOST_DISTINCT
from workers.data.stream import describing
from workers.data.stream.blocks import StreamedBlocks
from workers.data.summary import Summary
from workers.models.building import call_with_hparams, example_rows, seeded_call, takes_data
from workers.programs.fed_model import BoundModel
from workers.protocols import Feed
from workers.tasks.renewed_rows import RenewedFeed, RenewedRows

Encode = Callable[[Columns], Columns]

_DRAWN = 256  # the rows that are sampled, from which `varied` chooses


class SupervisedData:
    def __init__(self, setup: Setup, load: Load, note: Callable[[str], None]) -> None:
        self._setup, self._spec, self._load = setup, setup.spec, load
        spec = setup.spec
        self._preparer = Preparer(
            partial(seeded_call, spec, load),
            setup.attempt,
            note,
            setup.code.folder,
            setup.run_format,
        )
        self.renewed: RenewedRows | None = None
        # Rows that are held out, or sampled by class, must stay the same rows. In async mode the
        # workers don't end an epoch together.
        is_async = spec.ps and spec.ps.mode == "async"
        is_fixed = spec.data.eval_fraction or spec.data.balance or spec.data.stream or is_async
        if setup.run_format > 1 and not is_fixed:
            self.renewed = RenewedRows(
                spec,
                for_job(self._preparer, setup),
                lambda function: call_with_hparams(load(function), spec.hparams),
            )
        self._transform = load(spec.data.transform) if spec.data.transform else None
        self._binding: Binding | None = None
        self._warnings: list[str] = []
        if setup.summary is not None:
            self.summary = Summary.from_files(setup.summary, setup.run_format)
            self._sources = self._sources_with(self.summary.masks)
        else:
            self._read(masks=[])
        self.steps_per_epoch = steps_per_epoch(self.summary.rows, spec)

    def bound(self, bind: Callable[[], BoundModel]) -> BoundModel:
        """Bind the model to these rows. If a label turns out to be masks, read and bind again."""
        bound = bind()
        if self._setup.summary is None and (masks := self._masks_for(bound.binding)):
            self._read(masks)
            keras.backend.clear_session(free_memory=False)
            bound = bind()
        self._binding = bound.binding
        if bound.binding.preprocessing:
            self._spec, self._load = bound.binding.preprocessing
            self._transform = self._load(self._spec.data.transform or "")
        self._warnings += bound.binding.warnings
        self._warnings += mask_labels.checked(bound.binding)
        return bound

    @property
    def stamps(self) -> dict[str, dict[str, Any]]:
        return self._sources.stamps

    def training(self, encoding: Encoding, encode: Encode) -> RowFeed:
        rows, spec = self._sources.train, self._spec
        balance = Balance(rows, spec, encoding, self.steps_per_epoch) if spec.data.balance else None
        return self._feed(rows, encoding, encode, True, balance and balance.take)

    def renewing(self, feed: RowFeed) -> Feed[Any]:
        """The training feed, with new rows in each epoch if a source may give others."""
        renewed, first = self.renewed, self._sources.train
        if not (renewed and self._renewed_warnings()):
            return feed

        def rows_of(epoch: int) -> Blocks:
            rows = renewed.of_epoch(epoch, first, self._sources.training_selection)
            self._check(rows, training=False)
            return rows

        return RenewedFeed(feed, rows_of)

    def _renewed_warnings(self) -> set[str]:
        """The warnings of random rows that reading anew makes untrue."""
        stamps = self._sources.train.stamps if self.renewed else {}
        given = {warning for stamp in stamps.values() for warning in stamp.get("warnings", [])}
        return given.intersection(map(random_rows_warning, stamps))

    def held_out(self, encoding: Encoding, encode: Encode, is_whole: bool) -> dict[str, RowFeed]:
        """The feed of each evaluation set, by its name."""
        feeds = {}
        for name, rows in self._sources.evaluation(self.summary).items():
            for label in [] if self._transform else self._spec.data.label or []:
                if classes := encoding.class_names(label):  # fail now, not after an epoch
                    _check_classes(rows, label, classes)
            feeds[name] = self._feed(rows, encoding, encode, False, is_whole=is_whole)
        return feeds

    def unlabelled(self, encoding: Encoding, encode: Encode) -> RowFeed:
        return self._feed(self._sources.unlabelled(self.summary), encoding, encode, False)

    def varied(self, encoding: Encoding, count: int) -> Columns:
        """That many rows, from all over the data, with the largest labels first.

        The first rows may all be of one kind, as when the unlabelled ones come last. One row comes
        twice, for an objective that pairs rows by an id among their features.
        """
        rows, random = self._sources.train.sample, generator(self._spec.seed, Stream.SAMPLE)
        drawn = rows.take(random.choice(rows.rows, min(rows.rows, _DRAWN), replace=False))
        numeric = [name for name, dtype in rows.dtypes.items() if dtype.kind in "biuf"]
        labels = [name for name in self._spec.data.targets if name in numeric]
        order = np.arange(min(rows.rows, _DRAWN))
        if labels:  # a mark for "no label", like -1 or NaN, sorts to one end
            order = np.lexsort([[np.asarray(row, float).sum() for row in drawn[n]] for n in labels])
        chosen = order[np.linspace(len(order) - 1, 0, count, dtype=int)]
        chosen[-2] = chosen[1]
        summary = replace(self.summary, sample={name: drawn[name][chosen] for name in drawn})
        return example_rows(self._spec, self._load, encoding.fitted(summary=summary), count)

    def warnings(self) -> list[str]:
        found = [*self._sources.warnings(), *self._warnings]
        for name, stamp in self.stamps.items():
            found += stamp.get("warnings", [])
            if "dropped" in stamp:
                found.append(f"{name}: dropped {stamp['dropped']:,} rows with a missing value.")
        if self._binding:
            found += column_checks.text_warnings(self._binding.encoding)
        if (stream := self._stream) is not None:
            found += describing.warnings(stream, self._spec, self.summary)
        untrue = self._renewed_warnings()
        return [warning for warning in dict.fromkeys(found) if warning not in untrue]

    def close(self) -> None:
        self._sources.close()

    def late_warnings(self) -> dict[str, str]:
        """Those that came up while the rows were in use, by topic."""
        renewing = self.renewed.warnings if self.renewed else []
        return self._sources.store_warnings | {message: message for message in renewing}

    def notes(self) -> list[str]:
        stream = self._stream
        return [] if stream is None else list(describing.notes(stream, self._spec))

    def described(self, encoding: Encoding) -> Files:
        """What a user of the exported model must know to make its ids, and to read its classes."""
        data, labels = encoding.data, encoding.data.label or []
        declared = {name for name, kind in (data.dtypes or {}).items() if kind != "string"}
        about = {
            "classes": {name: names for name in labels if (names := encoding.class_names(name))},
            "categories": {
                name: values
                for name, values in self.summary.vocabularies.items()
                if name in {*declared, *encoding.ids} and name not in {*labels, *encoding.numbers}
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
        except DoesNotFit as error:
            raise column_checks.located(rows or self._sources.train, error) from None
        except TooLong as error:
            raise column_checks.located_list(rows or self._sources.train, error) from None
        except UnknownClass as error:
            _check_classes(rows or self._sources.train, error.column, error.classes)
            raise

    @property
    def _stream(self) -> StreamedBlocks | None:
        """The training rows, if they are streamed."""
        rows = self._sources.train
        return rows if isinstance(rows, StreamedBlocks) else None

    def _read(self, masks: list[str]) -> None:
        self._sources = self._sources_with(masks)
        summary = self._summarized(takes_data(self._load(builder(self._spec.model))))
        self.summary = replace(
            summary,
            longest=summary.longest | _cut_to_length(self._spec.data, summary),
            masks=masks,
            units=self._common_units(self._sources.train, {}),
            run_format=self._setup.run_format,
        )

    def _common_units(self, rows: Blocks, known: dict[str, str]) -> dict[str, str]:
        return common_units(rows.stamps, known) if self._setup.run_format > 1 else {}

    def _sources_with(self, masks: list[str]) -> Sources:
        data = with_masks(self._spec.data, masks) if masks else self._spec.data
        spec = self._spec.model_copy(update={"data": data})
        training = self.renewed.first_preparer if self.renewed else None
        return Sources(replace(self._setup, spec=spec), self._preparer, training)

    def _masks_for(self, binding: Binding) -> list[str]:
        """The labels that must be read again, as masks."""
        found = mask_labels.found(binding, self._preparer, self._setup.code)
        if self._setup.run_format == 1:
            self._warnings += [mask_labels.BLENDED.format(name=name) for name in found]
            return []
        self._warnings += [mask_labels.GUESSED.format(name=n) for n in found if found[n]]
        return list(found)

    def _check(self, rows: Blocks, training: bool) -> None:
        """Raise now any cast error that a later batch would, unless a transform comes first."""
        if (binding := self._binding) is None or self._spec.train.objective:
            return
        data = self._spec.data
        is_format_1 = self._setup.run_format == 1
        for cast in binding.casts:
            name = cast.column
            is_certain = not self._transform and not (name in rows.longest and data.max_length)
            if name not in binding.untouched:
                continue
            if (is_certain or is_format_1) and (error := column_checks.misfit_in(rows, cast)):
                if not is_format_1:
                    raise error
                self._warnings.append(f"{error} This run goes on casting it, as when it began.")
            elif training and name in binding.inputs and not _is_amount(data, name):
                self._warnings += filter(None, [column_checks.rounding_warning(rows, cast)])

    def _summarized(self, model_takes_data: bool) -> Summary:
        data, rows = self._spec.data, self._sources.train
        brief = Summary.brief(rows)
        has_text = any(array.dtype == object for array in brief.sample.values())
        needs = [
            data.normalize,
            data.class_weight,
            data.balance,
            "mean" in str(data.missing),
            has_text,
            sparse.pairs_in(brief.sample),
        ]
        if not model_takes_data and not any(needs):
            return brief
        others = self._sources.held_out if data.eval_fraction else None
        most = MOST_DISTINCT if self._setup.run_format > 1 else FEW_DISTINCT
        labels, declared = data.label or [], data.dtypes or {}
        seed = self._spec.seed
        stream = self._stream
        if stream is None:
            return Summary.full(rows, labels, seed, model_takes_data, others, declared, most)
        summary = Summary.full(stream.sample, labels, seed, model_takes_data, None, declared, most)
        built_in = MODELS.get(self._spec.model)
        if summary.sparse_sizes and built_in and built_in.NEEDS_SPARSE_SIZES:
            raise JobError(
                "the model needs the largest index of the sparse rows, and a stream has seen only "
                "a sample. Leave this out, or write a model that states its table's size.",
                "data.stream",
            )
        return describing.with_tallies(summary, stream, labels)

    def _feed(
        self,
        rows: Blocks,
        encoding: Encoding,
        encode: Encode,
        training: bool,
        take: Any = None,
        is_whole: bool = False,
    ) -> RowFeed:
        self._check(rows, training)
        self._common_units(rows, self.summary.units)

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

        # A feed may encode a whole window at once, but padding and one-hot rows would make it huge.
        expands = (
            rows.longest
            or self.summary.longest
            or "one_hot" in (encoding.data.dtypes or {}).values()
        )
        if self._transform or expands or take or encoding.one_hot:
            return RowFeed(rows, self._spec, transform, after, training, take, is_whole)
        return RowFeed(
            rows, self._spec, None, lambda c: after(before(c)), training, is_whole=is_whole
        )

    def _completed(self, columns: Columns, encoding: Encoding) -> Columns:
        """The transform always sees labels and weights. Those that a file lacks are zeros."""
        data, rows = encoding.data, length_of(columns)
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


def _cut_to_length(data: Data, summary: Summary) -> dict[str, int]:
    """The lists that `data.max_length` names are padded or cut, even if all have one length."""
    named = data.max_length if isinstance(data.max_length, dict) else {}
    found = {}
    for name in (name for name in named if name != "*" and name not in summary.longest):
        if name not in summary.sample or summary.sample[name].ndim < 2:
            message = f"{name!r} is not a column of lists that the job reads. Leave it out."
            raise JobError(message, f"data.max_length.{name}")
        found[name] = summary.sample[name].shape[1]
    return found


def _is_amount(data: Data, name: str) -> bool:
    """Does the job say that this column holds no ids, by normalising it or calling it float?"""
    if (data.dtypes or {}).get(name) == "float":
        return True
    return name in data.normalize if isinstance(data.normalize, list) else bool(data.normalize)


def _check_classes(rows: Blocks, label: str, classes: list[Any]) -> None:
    known = {*classes, ""}

    def is_new(value: Any) -> bool:
        return not known.issuperset(map(str, np.ravel(value)))

    if label in rows.dtypes and (where := rows.first(label, is_new)):
        raise UnknownClass(label, classes, where) from None
