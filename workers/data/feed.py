"""Batches: the rows of (step, shard), transformed and laid out for the model."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array, check_lengths
from orchestrator.spec.job import Spec
from workers.comm.communicator import Communicator
from workers.data.batching import Batching
from workers.data.blocks import Blocks, Columns, length_of
from workers.data.order import Stream, generator, layer_key

PREFETCH = 2  # steps

S = TypeVar("S")
T = TypeVar("T")
Transform = Callable[[Columns, np.random.Generator, bool], Any]


@dataclass(frozen=True)
class Batch:
    """One shard of one step. With no rows, it has no arrays either."""

    arrays: list[Array]
    rows: int
    step_rows: int  # over all of the step's shards
    key: Array  # int64[2], from which the layers draw their randomness
    looked_up: Sequence[Array] = ()  # rows of tables that are kept elsewhere
    # Copies of `arrays` on the GPU, if the feed has made them in advance.
    on_device: Sequence[Any] = field(default=(), kw_only=True)
    start: int = field(default=0, kw_only=True)  # the index of its first row in the step's batch


class RowFeed:
    """`batch` and `batches` are pure functions of their arguments."""

    def __init__(
        self,
        data: Blocks,
        spec: Spec,
        transform: Transform | None,
        encode: Callable[[Columns], Columns],
        training: bool,
        draw: Callable[[int, range], Columns] | None = None,
        is_whole: bool = False,
    ) -> None:
        """`draw` samples rows for a step, in place of the epoch's order. It needs a `transform`.

        With `is_whole`, a batch is not cut into shards.
        """
        self.rows = data.rows
        self._draw = draw
        # In async mode a worker takes whole batches, so the shards only limit their number.
        is_async = training and spec.ps and spec.ps.mode == "async"
        self.shards = 1 if is_whole or is_async else spec.train.shards or 1
        self.steps_per_epoch = steps_per_epoch(self.rows, spec, training)
        self._spec = spec
        self._training = training
        self._transform = transform
        self._encode = encode
        size = spec.train.batch_size
        epoch_rows = self.steps_per_epoch * size if draw else self.rows
        self._batching = Batching(epoch_rows, size, self.shards)
        self.seconds = 0.0  # that it has spent on making batches
        self.copy_to_device: Callable[[Array], Any] | None = None
        self.use(data)

    def use(self, data: Blocks) -> None:
        """Take batches from these rows. If they are fewer than at first, an epoch repeats some."""
        spec = self._spec
        self._data = data
        seed = spec.seed if self._training and spec.data.shuffle else None
        # With no transform, a whole window is encoded at once, which is faster.
        encode = (lambda columns: columns) if self._transform else self._encode
        epochs = -(-spec.length(self.steps_per_epoch) // self.steps_per_epoch)
        self._reader = data.reader(self._batching, seed, encode, epochs if self._training else 1)

    def examples(self) -> RowFeed:
        """A feed whose batches are like this one's, but need nothing from a stream's store."""
        if (sample := self._data.sample) is self._data:
            return self
        feed = copy.copy(self)
        feed.use(sample)
        return feed

    def stream(
        self, steps: range, communicator: Communicator
    ) -> Generator[list[Batch], None, None]:
        def make(step: int) -> list[Batch]:
            batches = self.batches(step, communicator.held)
            if copied := self.copy_to_device:
                return [replace(b, on_device=list(map(copied, b.arrays))) for b in batches]
            return batches

        self.hold(communicator.held)
        return prefetched(make, steps)

    def commit(self, feedback: Any) -> None:
        """Rows depend on the step alone."""

    def hold(self, shards: range) -> None:
        """The coming steps are asked for only those shards."""
        self._reader.hold(shards)

    def batch(self, step: int, shard: int) -> Batch:
        return self.batches(step, range(shard, shard + 1))[0]

    def batches(self, step: int, shards: range | None = None) -> list[Batch]:
        """Those shards of a step, or all of them."""
        began = time.perf_counter()
        shards = range(self.shards) if shards is None else shards
        epoch, index = divmod(step, self.steps_per_epoch)
        parts = [self._batching.part(index, shard) for shard in shards]
        if self._draw:
            taken = [self._draw(step, part) if part else None for part in parts]
        else:
            taken = self._reader.take(epoch, index, shards)
        step_rows = len(self._batching.whole(index))
        batches = []
        for shard, part, columns in zip(shards, parts, taken, strict=True):
            arrays = list(self._finished(columns, step, shard).values()) if columns else []
            key = layer_key(self._spec.seed, step, shard)
            batches.append(Batch(arrays, len(part), step_rows, key, start=part.start))
        self.seconds += time.perf_counter() - began
        return batches

    def places(self, step: int, shard: int) -> list[str]:
        """Where a shard's rows came from, unless they were drawn at random for that step."""
        return [] if self._draw else self._reader.places(*divmod(step, self.steps_per_epoch), shard)

    def _finished(self, columns: Columns, step: int, shard: int) -> Columns:
        if not self._transform:
            return columns
        stream = Stream.TRANSFORM if self._training else Stream.SCORING
        random = generator(self._spec.seed, stream, step, shard)
        return self._encode(transformed(self._transform, columns, random, self._training))


def steps_per_epoch(rows: int, spec: Spec, training: bool = True) -> int:
    whole_batches, rest = divmod(rows, spec.train.batch_size)
    if not (training and spec.data.drop_remainder):
        return whole_batches + bool(rest)
    if not whole_batches:
        message = f"the {rows:,} rows don't fill one batch, so this would leave none."
        raise JobError(message, "data.drop_remainder")
    return whole_batches


def transformed(
    transform: Transform, columns: Columns, random: np.random.Generator, training: bool
) -> Columns:
    rows = length_of(columns)
    result = transform(columns, random, training)
    if not isinstance(result, Mapping):
        message = f"it must return the batch, a dict of arrays, but it returned {result!r:.60}."
        raise JobError(message, "data.transform")
    arrays = {name: np.asarray(values) for name, values in result.items()}
    lengths = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
    check_lengths({"the batch as given": rows, **lengths}, "data.transform")
    return arrays


def prefetched(make: Callable[[S], T], steps: Iterable[S]) -> Generator[T, None, None]:
    """`map(make, steps)`, made a little ahead by another thread."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        coming: deque[Future[T]] = deque()
        for step in steps:
            coming.append(thread.submit(make, step))
            if len(coming) > PREFETCH:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
