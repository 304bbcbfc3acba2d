"""Training rows that are read anew for each epoch, as `fit` reads a random input.

The first epoch's rows are prepared like any others. For each later one, every worker reads the next
pass of its own copy of the source. That copy starts from the job's seed, so all read the same rows.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats import datasets, pipelines
from orchestrator.spec.job import Spec
from workers.backend import random_state, tf_private
from workers.backend.passes import ContinuedPasses
from workers.comm.communicator import Communicator
from workers.data import block_file
from workers.data.block_file import BlockFile
from workers.data.blocks import Blocks, Stamps
from workers.data.feed import Batch, RowFeed
from workers.data.prepare import Preparer, Warn
from workers.data.selection import Selection

_STRETCH_STEPS = 1000  # an input that has no end is read this many steps at a time


class Passes:
    """One pass after another over what a source's function has returned."""

    def __init__(self, given: Any, origin: str, call_again: Callable[[], Any], spec: Spec) -> None:
        self.given = given
        self._origin = origin
        self._call_again = call_again
        self._continued: ContinuedPasses | None = None
        self._has_begun = False
        self._stream: Iterator[pa.Table] | None = None
        self._left_over: list[pa.Table] = []
        self._stretch = min(spec.train.steps or 0, _STRETCH_STEPS) * spec.train.batch_size
        if self._stretch and (isinstance(given, Iterator) or datasets.is_endless(given)):
            self._stream = self._for_ever()

    def next(self, warn: Warn | None) -> Iterator[pa.Table]:
        """`warn` is told if the next pass may have other rows."""
        if self._stream:
            if warn:
                warn(datasets.random_rows_warning(self._origin))
            return self._next_stretch(self._stream)
        return self._whole_pass(warn, may_be_endless=False)

    def _whole_pass(self, warn: Warn | None, may_be_endless: bool) -> Iterator[pa.Table]:
        if self._has_begun and isinstance(self.given, Iterator):
            self.given = self._call_again()
        self._has_begun = True
        return datasets.tables_of(self.given, self._origin, warn, self._elements, may_be_endless)

    def _elements(self, dataset: Any) -> Iterator[Any]:
        if not pipelines.has_stateful_draws(dataset):
            return (each for each in dataset.as_numpy_iterator())
        self._continued = self._continued or ContinuedPasses(dataset)
        return (tf.nest.map_structure(lambda t: t.numpy(), each) for each in self._continued)

    def _for_ever(self) -> Iterator[pa.Table]:
        while True:
            rows = 0
            for table in self._whole_pass(None, may_be_endless=True):
                rows += len(table)
                yield table
            if not rows:
                raise JobError(f"{self._origin} has no rows.")

    def _next_stretch(self, stream: Iterator[pa.Table]) -> Iterator[pa.Table]:
        wanted = self._stretch
        while wanted:
            table = self._left_over.pop() if self._left_over else next(stream)
            if len(table) > wanted:
                self._left_over.append(table.slice(wanted))
                table = table.slice(0, wanted)
            wanted -= len(table)
            yield table


class RenewedRows:
    def __init__(self, spec: Spec, preparer: Preparer, call_unseeded: Callable[[str], Any]) -> None:
        self.caveats: list[str] = []
        self.warnings: list[str] = []
        self._spec = spec
        self._preparer = preparer
        self._call_unseeded = call_unseeded
        self._passes: dict[str, Passes] = {}
        self._passes_read = 0
        self._random = np.zeros(0)  # the global generators' state, as the last pass left it

    @property
    def first_preparer(self) -> Preparer:
        """It prepares the first epoch's rows."""

        def read(given: Any, origin: str, warn: Warn | None) -> Iterator[pa.Table]:
            with tf_private.op_determinism():
                yield from self._passes_of(given, origin).next(warn)

        train = self._spec.train
        return replace(self._preparer, read=read, variant=[train.steps, train.batch_size])

    def of_epoch(self, epoch: int, first: Blocks, selection: Selection) -> Blocks:
        """The source can only go forward, so this reads through any epochs that it has missed."""
        if epoch == 0:
            return first
        if epoch < self._passes_read:
            self._passes = {}
            self._passes_read = 0
        others = random_state.get()
        if self._passes_read:
            random_state.put(self._random)
        try:
            with tf_private.op_determinism(), tempfile.TemporaryDirectory() as folder:
                while self._passes_read < epoch:
                    self._skip_pass(first, selection)
                stamps: Stamps = {}
                chunks = self._chunks(selection, stamps)
                block_file.write(Path(folder), chunks, stamps, shuffles=selection.shuffles)
                rows = BlockFile.open(Path(folder))  # it keeps its file open
        finally:
            self._random = random_state.get()
            random_state.put(others)
        if rows.rows != first.rows and not self.warnings:
            self.warnings.append(
                f"the training source gave {first.rows:,} rows at first, and {rows.rows:,} for "
                f"epoch {epoch + 1}. Every epoch has as many as the first, so some are repeated or "
                "left out."
            )
        return rows

    def _skip_pass(self, first: Blocks, selection: Selection) -> None:
        stamps: Stamps = {}
        is_first = self._passes_read == 0
        for _ in self._chunks(selection, stamps):
            pass
        for origin in self._passes if is_first else []:
            if stamps[origin]["sha256"] != first.stamps[origin]["sha256"]:
                self.caveats = [f"{origin} gives other rows each time. Seed what it draws from."]

    def _chunks(self, selection: Selection, stamps: Stamps) -> Any:
        def call(origin: str) -> Any:
            if origin not in self._passes:
                self._passes[origin] = self._passes_of(self._preparer.call(origin), origin)
            return self._passes[origin].given

        def read(given: Any, origin: str, warn: Warn | None) -> Iterator[pa.Table]:
            return self._passes[origin].next(None)

        self._passes_read += 1
        preparer = replace(self._preparer, call=call, read=read, note=lambda _: None)
        return preparer.chunks(self._spec.data.train, selection, stamps)

    def _passes_of(self, given: Any, origin: str) -> Passes:
        return Passes(given, origin, lambda: self._call_unseeded(origin), self._spec)


class RenewedFeed:
    """A `RowFeed` whose rows change between two epochs. That happens on the training thread, since
    the user's code may use Keras."""

    def __init__(self, feed: RowFeed, rows_of: Callable[[int], Blocks]) -> None:
        self._feed = feed
        self._rows_of = rows_of
        self._epoch = 0

    def stream(self, steps: range, group: Communicator) -> Generator[list[Batch], None, None]:
        length = self._feed.steps_per_epoch
        for epoch, _ in groupby(steps, lambda step: step // length):
            if epoch != self._epoch:
                self._feed.use(self._rows_of(epoch))
                self._epoch = epoch
            part = range(max(steps.start, epoch * length), min(steps.stop, (epoch + 1) * length))
            yield from self._feed.stream(part, group)

    def commit(self, feedback: Any) -> None:
        """Rows depend on the step alone."""
