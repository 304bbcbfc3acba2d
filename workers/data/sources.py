"""The rows of a supervised job: to train on, to evaluate on, and to predict on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from orchestrator.formats import columns
from orchestrator.formats.columns import Header
from orchestrator.protocols import Setup
from orchestrator.spec.data import eval_key
from workers.data import splits
from workers.data.blocks import Blocks, Stamps
from workers.data.convert import text_in
from workers.data.defaults import DefaultColumns
from workers.data.prepare import Preparer
from workers.data.selection import Selection
from workers.data.stream import index
from workers.data.stream.opening import Streams
from workers.data.summary import Summary


def for_job(preparer: Preparer, setup: Setup) -> Preparer:
    unpacks = columns.transform_names(setup.spec.data, setup.code, "values")
    return replace(preparer, run_format=setup.run_format, keeps_structs=unpacks)


def scanned(setup: Setup, note: Callable[[str], None]) -> bytes:
    """The scan of a job's streams, which needs neither its model nor TensorFlow."""

    def call(function: str) -> Any:
        raise AssertionError(f"{function} can't be streamed, so a scan never calls it")

    preparer = Preparer(call, setup.attempt, note, setup.code.folder)
    return Sources(setup, preparer).scan()


class Sources:
    """A job's sources. Each is prepared only when it is first asked for."""

    def __init__(self, setup: Setup, preparer: Preparer, training: Preparer | None = None) -> None:
        """`training` prepares the training rows, if those are read in a way of their own."""
        self._setup = setup
        self._data = setup.spec.data
        self._preparer = for_job(preparer, setup)
        self._training_preparer = for_job(training or preparer, setup)
        self._streams = Streams(setup, self._preparer) if self._data.stream else None
        self._defaults = DefaultColumns(setup, self._streamed_headers if self._streams else None)
        self.stamps: Stamps = {}  # of the sources prepared so far

    @property
    def train(self) -> Blocks:
        return self._training_split[0]

    def evaluation(self, summary: Summary) -> dict[str, Blocks]:
        """The rows to score, with the columns that the training rows have, by their set's name."""
        found = {}
        for name, sources in self._other_sources.items():
            selection = self._for_scoring(summary, name)
            found[name] = (self._streams or self._preparer).prepare(sources, selection)
            self.stamps |= found[name].stamps
        if self._setup.rows:
            return found
        spec = self._setup.spec
        sets = found or {"": self.held_out}
        return {name: rows.capped(spec.eval.max_rows, spec.seed) for name, rows in sets.items()}

    @property
    def _other_sources(self) -> dict[str, list[str]]:
        """The sources that a command has given, or else the job's evaluation sets."""
        return {"": self._setup.rows} if self._setup.rows else self._data.eval_sets

    @property
    def held_out(self) -> Blocks:
        return self._training_split[1]

    def unlabelled(self, summary: Summary) -> Blocks:
        """The rows to predict on, which need no labels or weights."""
        selection = self._for_predicting(summary)
        return (self._streams or self._preparer).prepare(self._setup.rows or [], selection)

    def scan(self) -> bytes:
        """Scan each stream that a worker with this setup will read."""
        setup, streams = self._setup, self._streams
        assert streams
        if setup.summary is None:
            summary = Summary.brief(self.train)
        else:
            summary = Summary.from_files(setup.summary, setup.run_format)
        for name, sources in self._other_sources.items():
            if setup.purpose == "predict":
                streams.scan(sources, self._for_predicting(summary))
            else:
                streams.scan(sources, self._for_scoring(summary, name))
        return index.packed(streams.scans)

    @property
    def store_warnings(self) -> dict[str, str]:
        return self._streams.background.warnings if self._streams else {}

    def close(self) -> None:
        if self._streams:
            self._streams.background.close()

    @property
    def training_selection(self) -> Selection:
        choose = partial(columns.columns_to_read, self._data, self._setup.code)
        return self._selection(choose, hide=self._defaults.hide, is_training=True)

    def warnings(self) -> list[str]:
        """Warnings about which columns of the training rows were taken as features."""
        return self._defaults.warnings()

    @cached_property
    def _training_split(self) -> Sequence[Blocks]:
        """The training rows, followed by the held-out rows if `data.eval_fraction` is set."""
        data = self._data
        seed = self._setup.spec.seed
        whole = (self._streams or self._training_preparer).prepare(
            data.train, self.training_selection
        )
        self.stamps |= whole.stamps
        if data.eval and self._defaults.has_choice and self._defaults.added:
            # Fail now if the evaluation rows lack the partition columns, so that
            # `with_fitting_columns` tries again without them.
            self.evaluation(Summary.brief(whole))
        if not (fraction := data.eval_fraction):
            return [whole]
        if data.group:
            return whole.split_by(splits.grouped(whole, data.group, fraction, seed))
        if data.strata:
            return whole.split_by(splits.stratified(whole, data.strata, fraction, seed))
        return whole.split(fraction, seed)

    def _for_scoring(self, summary: Summary, set_name: str) -> Selection:
        needed = [name for name in summary.sample if name not in (self._data.exclude or [])]
        key = None if self._setup.rows else f"data.{eval_key(set_name)}"
        return self._selection(
            partial(_choose_columns, needed, [], key),
            known_text=text_in(summary.sample),
            known_lists=list(summary.longest),
            is_inference=bool(self._setup.rows),
            eval_set=set_name,
        )

    def _for_predicting(self, summary: Summary) -> Selection:
        data, sample = self._data, summary.sample
        others = {*data.targets, *(data.exclude or [])}
        if data.features:
            features = {*data.features, *(name.removesuffix("_mask") for name in data.features)}
            needed = [name for name in sample if name in features]
        else:
            needed = [name for name in sample if name not in others]
        spare = [name for name in sample if name not in needed] if data.transform else []
        return Selection(
            partial(_choose_columns, needed, spare, None),
            needed,
            data,
            may_drop=False,
            known_text=text_in(sample),
            known_lists=list(summary.longest),
            is_inference=True,
        )

    def _streamed_headers(self) -> list[Header]:
        assert self._streams
        return self._streams.scans["train"].index.headers

    def _selection(self, choose: Any, **options: Any) -> Selection:
        data = self._data
        complete = data.features
        if complete:
            complete = [*complete, *data.targets, *data.splitting]
        return Selection(choose, complete, data, **options)


def _choose_columns(
    needed: list[str], spare: list[str], key: str | None, available: Sequence[str], origin: str
) -> list[str]:
    """All the `needed` columns, which must be there, and the `spare` ones that are."""
    columns.require(needed, available, origin, key)
    return needed + [name for name in spare if name in available]
