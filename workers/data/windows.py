"""Taking batches from prepared rows, through one window of blocks at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from orchestrator.formats.arrays import Array
from workers.data import blocks
from workers.data.batching import Batching
from workers.data.blocks import Blocks, Columns, joined_columns, rows_of
from workers.data.order import Order, Window

_HELD_WHOLE = 4  # blocks. Loading part of so few anew in each epoch would cost more than it saves.


@dataclass(frozen=True)
class _Loaded:
    window: Window
    columns: Columns
    # If only some shards' rows were loaded: for which epoch, and each one's index in `columns`.
    shards: range | None = None
    epoch: int = 0
    places: Array | None = None


class WindowReader:
    """Keeps one window in memory: only the rows that go to the shards that it is asked for."""

    def __init__(
        self,
        data: Blocks,
        batching: Batching,
        seed: int | None,
        encode: Callable[[Columns], Columns],
    ) -> None:
        """With no seed, the rows keep their order. If `data` has too few, an epoch repeats some."""
        self._data = data
        self._stored_rows = data.rows
        self._batching = batching
        self._encode = encode
        is_shuffled = seed is not None
        window_blocks = blocks.WINDOW_BLOCKS if is_shuffled else max(1, blocks.WINDOW_BLOCKS // 4)
        self._order = Order(data.counts, window_blocks, seed)
        self._loaded: _Loaded | None = None

    def hold(self, shards: range) -> None:
        if self._loaded and self._loaded.shards not in (None, shards):
            self._loaded = None

    def take(self, epoch: int, index: int, shards: range) -> list[Columns | None]:
        return [self._take(epoch, self._batching.positions(index, s), shards) for s in shards]

    def places(self, epoch: int, index: int, shard: int) -> list[str]:
        places = []
        for lap in _wrapped(self._batching.positions(index, shard), self._stored_rows):
            for window, indices in self._order.locate(epoch, lap):
                starts = np.cumsum([0, *(self._data.counts[block] for block in window)])
                within = np.searchsorted(starts, indices, "right") - 1
                places += self._data.places(np.array(window)[within], indices - starts[within])
        return places

    def _take(self, epoch: int, positions: range, shards: range) -> Columns | None:
        if not positions:
            return None
        parts = []
        for lap in _wrapped(positions, self._stored_rows):
            for window, indices in self._order.locate(epoch, lap):
                parts.append(self._rows(epoch, window, indices, shards))
        return joined_columns(parts)

    def _rows(self, epoch: int, window: Window, indices: Array, shards: range) -> Columns:
        if not self._has_loaded(epoch, window, shards):
            self._loaded = None  # free it first
            self._loaded = self._load(epoch, window, shards)
        assert self._loaded
        places = self._loaded.places
        return rows_of(self._loaded.columns, indices if places is None else places[indices])

    def _has_loaded(self, epoch: int, window: Window, shards: range) -> bool:
        loaded = self._loaded
        if loaded is None or loaded.window != window:
            return False
        if loaded.shards is None:
            return True
        return loaded.epoch == epoch and shards[0] in loaded.shards and shards[-1] in loaded.shards

    def _load(self, epoch: int, window: Window, shards: range) -> _Loaded:
        is_repeated = self._stored_rows < self._batching.rows  # so a row may go to several shards
        is_small = len(self._data.counts) <= _HELD_WHOLE
        if len(shards) == self._batching.shards or is_repeated or is_small:
            return _Loaded(window, self._encode(self._data.load(window)))
        positions = self._order.positions_in(epoch, window)
        wanted = positions < self._batching.rows
        wanted[wanted] = np.isin(self._batching.shard_at(positions[wanted]), shards)
        columns = self._encode(self._data.load(window, wanted=wanted))
        return _Loaded(window, columns, shards, epoch, np.cumsum(wanted, dtype=np.int32) - 1)


def _wrapped(positions: range, rows: int) -> Iterator[range]:
    """The same positions modulo `rows`, as ranges."""
    for lap in range(positions.start // rows, -(-positions.stop // rows)):
        yield range(max(positions.start - lap * rows, 0), min(positions.stop - lap * rows, rows))
