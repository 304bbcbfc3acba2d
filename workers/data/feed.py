"""Batches: the rows of (step, shard), transformed and laid out for the model."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array, check_lengths
from orchestrator.formats.integers import concatenated
from orchestrator.spec.job import Spec
from workers.comm.communicator import Communicator
from workers.comm.tree import share
from workers.data import blocks
from workers.data.blocks import Blocks, Columns
from workers.data.order import Order, Stream, Window, generator, layer_key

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
    """`batch` is a pure function of its arguments. It keeps a window of rows in memory."""

    def __init__(
        self,
        data: Blocks,
        spec: Spec,
        transform: Transform | None,
        encode: Callable[[Columns], Columns],
        training: bool,
        draw: Callable[[int, range], Columns] | None = None,
    ) -> None:
        """`draw` samples rows for a step, in place of the epoch's order. It needs a `transform`."""
        self.rows, self._draw = data.rows, draw
        # In async mode a worker takes whole batches, so the shards only limit their number.
        is_whole = training and spec.ps and spec.ps.mode == "async"
        self.shards = 1 if is_whole else spec.train.shards or 1
        self.steps_per_epoch = steps_per_epoch(self.rows, spec, training)
        self._spec, self._training = spec, training
        self._transform, self._encode = transform, encode
        self.copy_to_device: Callable[[Array], Any] | None = None
        self.use(data)

    def use(self, data: Blocks) -> None:
        """Take batches from these rows. If they are fewer than at first, an epoch repeats some."""
        spec = self._spec
        self._data = data
        self._stored_rows = data.rows
        shuffled = self._training and spec.data.shuffle
        window_blocks = blocks.WINDOW_BLOCKS if shuffled else max(1, blocks.WINDOW_BLOCKS // 4)
        self._order = Order(data.counts, window_blocks, spec.seed if shuffled else None)
        self._window: tuple[Window, Columns] | None = None

    def stream(
        self, steps: range, communicator: Communicator
    ) -> Generator[list[Batch], None, None]:
        def make(step: int) -> list[Batch]:
            batches = [self.batch(step, shard) for shard in communicator.held]
            if copy := self.copy_to_device:
                return [replace(each, on_device=list(map(copy, each.arrays))) for each in batches]
            return batches

        return prefetched(make, steps)

    def commit(self, feedback: Any) -> None:
        """Rows depend on the step alone."""

    def batch(self, step: int, shard: int) -> Batch:
        epoch, index = divmod(step, self.steps_per_epoch)
        size, seed = self._spec.train.batch_size, self._spec.seed
        whole = range(size) if self._draw else range(self.rows)[index * size : (index + 1) * size]
        # A short last batch goes to fewer shards, so that batch norm still sees enough rows.
        used = -(-self.shards * len(whole) // (size if self._draw else min(size, self.rows)))
        part = share(len(whole), shard, used) if shard < used else range(0)
        key = layer_key(seed, step, shard)
        if not part:
            return Batch([], 0, len(whole), key)
        if self._draw:
            columns = self._draw(step, part)
        else:
            columns = self._take(epoch, whole[part.start : part.stop])
        if self._transform:
            stream = Stream.TRANSFORM if self._training else Stream.SCORING
            random = generator(seed, stream, step, shard)
            columns = self._encode(transformed(self._transform, columns, random, self._training))
        return Batch(list(columns.values()), len(part), len(whole), key, start=part.start)

    def _take(self, epoch: int, positions: range) -> Columns:
        parts = [
            {name: array[indices] for name, array in self._load(window).items()}
            for lap in _wrapped(positions, self._stored_rows)
            for window, indices in self._order.locate(epoch, lap)
        ]
        if len(parts) == 1:
            return parts[0]
        return {name: concatenated([part[name] for part in parts]) for name in parts[0]}

    def _load(self, window: Window) -> Columns:
        if self._window is None or self._window[0] != window:
            self._window = None  # free it first
            columns = self._data.load(window)
            # With no transform, a whole window is encoded at once, which is faster.
            self._window = window, columns if self._transform else self._encode(columns)
        return self._window[1]


def steps_per_epoch(rows: int, spec: Spec, training: bool = True) -> int:
    whole_batches, rest = divmod(rows, spec.train.batch_size)
    if not (training and spec.data.drop_remainder):
        return whole_batches + bool(rest)
    if not whole_batches:
        message = f"the {rows:,} rows don't fill one batch, so this would leave none."
        raise JobError(message, "data.drop_remainder")
    return whole_batches


def _wrapped(positions: range, rows: int) -> Iterator[range]:
    """The same positions modulo `rows`, as ranges."""
    for lap in range(positions.start // rows, -(-positions.stop // rows)):
        yield range(max(positions.start - lap * rows, 0), min(positions.stop - lap * rows, rows))


def transformed(
    transform: Transform, columns: Columns, random: np.random.Generator, training: bool
) -> Columns:
    rows = len(next(iter(columns.values())))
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
