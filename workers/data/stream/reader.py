"""Taking batches from a stream. Each shard has a window in use, while its next is fetched."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.spec.data import Image
from workers.data import pictures
from workers.data.batching import Batching
from workers.data.blocks import Columns, joined_columns, length_of, rows_of
from workers.data.order import Stream, generator
from workers.data.stream import order
from workers.data.stream.background import Background
from workers.data.stream.order import Lane, Portion


class RowGroups(Protocol):
    """What the reader needs of `StreamedBlocks`, which makes it."""

    counts: list[int]  # of each group's rows
    sizes: list[int]  # of each group, in bytes
    image: Image | None
    background: Background

    def undecoded(self, block: int, rows: Array | None = None) -> Columns: ...

    def places(self, blocks: Array, rows: Array) -> list[str]: ...


class _WindowKey(NamedTuple):
    """Where a window lies."""

    lane: int
    epoch: int
    window: int


@dataclass(frozen=True)
class _Window:
    columns: Columns
    order: Array


class StreamReader:
    def __init__(
        self,
        data: RowGroups,
        batching: Batching,
        seed: int | None,
        encode: Callable[[Columns], Columns],
        epochs: int,
    ) -> None:
        """With no seed, the rows keep their order, so all the shards share one lane.

        Nothing is fetched in advance for an epoch past `epochs`.
        """
        self._data = data
        self._background = data.background
        self._batching = batching
        self._seed = seed
        self._encode = encode
        self._epochs = epochs
        self._lanes = lru_cache(3)(self._deal_lanes)
        self._windows: dict[_WindowKey, tuple[Future[_Window], list[Future[Columns]]]] = {}

    def hold(self, shards: range) -> None:
        lanes = set(map(self._lane_of, shards))
        self._drop([key for key in self._windows if key.lane not in lanes])

    def take(self, epoch: int, index: int, shards: range) -> list[Columns | None]:
        wanted = [self._locate(epoch, index, shard) for shard in shards]
        self._keep_only([key for parts in wanted for key, _ in parts])
        return [self._rows(parts) if parts else None for parts in wanted]

    def places(self, epoch: int, index: int, shard: int) -> list[str]:
        places = []
        for key, within in self._locate(epoch, index, shard):
            portions = self._lanes(epoch)[key.lane].windows[key.window]
            groups = np.concatenate([np.full(len(each.rows), each.group) for each in portions])
            rows = np.concatenate([self._rows_in_group(epoch, each) for each in portions])
            taken = self._order_of(key, len(rows))[within]
            places += self._data.places(groups[taken], rows[taken])
        return places

    def _lane_of(self, shard: int) -> int:
        return 0 if self._seed is None else shard

    def _locate(self, epoch: int, index: int, shard: int) -> list[tuple[_WindowKey, slice]]:
        positions = self._batching.positions(index, shard)
        if not positions:
            return []
        if self._seed is not None:
            start = index * len(self._batching.part(0, shard))
            positions = range(start, start + len(positions))
        lane = self._lane_of(shard)
        found = self._lanes(epoch)[lane].locate(positions)
        return [(_WindowKey(lane, epoch, window), within) for window, within in found]

    def _keep_only(self, needed: list[_WindowKey]) -> None:
        """Fetch those windows and then the next ones, and drop the others of their lanes."""
        last = {key.lane: key for key in needed}
        kept = [*needed, *filter(None, map(self._after, last.values()))]
        self._drop([key for key in self._windows if key.lane in last and key not in kept])
        for key in kept:
            if key not in self._windows:
                self._start(key)

    def _start(self, key: _WindowKey) -> None:
        portions = self._lanes(key.epoch)[key.lane].windows[key.window]
        parts = [self._background.fetching.submit(self._read, key.epoch, each) for each in portions]
        self._windows[key] = self._background.joining.submit(self._join, key, parts), parts

    def _after(self, key: _WindowKey) -> _WindowKey | None:
        if key.window + 1 < len(self._lanes(key.epoch)[key.lane].windows):
            return _WindowKey(key.lane, key.epoch, key.window + 1)
        return _WindowKey(key.lane, key.epoch + 1, 0) if key.epoch + 1 < self._epochs else None

    def _drop(self, keys: list[_WindowKey]) -> None:
        for key in keys:
            window, parts = self._windows.pop(key)
            window.cancel()
            for part in parts:
                part.cancel()

    def _rows(self, parts: list[tuple[_WindowKey, slice]]) -> Columns:
        found = []
        for key, within in parts:
            window = self._background.awaited(self._windows[key][0])
            found.append(rows_of(window.columns, window.order[within]))
        columns = joined_columns(found)
        image = self._data.image
        return self._encode(pictures.decoded(columns, image)) if image else columns

    def _deal_lanes(self, epoch: int) -> list[Lane]:
        data, batching = self._data, self._batching
        if self._seed is None:
            return [order.in_file_order(data.counts, data.sizes)]
        quotas = [batching.rows_of(shard) for shard in range(batching.shards)]
        return order.shuffled(data.counts, data.sizes, quotas, self._seed, epoch)

    # On other threads

    def _read(self, epoch: int, portion: Portion) -> Columns:
        if len(portion.rows) == self._data.counts[portion.group]:
            return self._data.undecoded(portion.group)
        return self._data.undecoded(portion.group, self._rows_in_group(epoch, portion))

    def _rows_in_group(self, epoch: int, portion: Portion) -> Array:
        """Lanes that share a row group each get a random part of its rows."""
        group, count = portion.group, self._data.counts[portion.group]
        if len(portion.rows) == count:
            return np.arange(count)
        assert self._seed is not None
        shared = generator(self._seed, Stream.SHARED_ROW_GROUP, epoch, group).permutation(count)
        return np.sort(shared[portion.rows.start : portion.rows.stop])

    def _join(self, key: _WindowKey, parts: list[Future[Columns]]) -> _Window:
        columns = joined_columns([part.result() for part in parts])
        parts.clear()  # they hold a second copy
        rows = self._order_of(key, length_of(columns))
        return _Window(columns if self._data.image else self._encode(columns), rows)

    def _order_of(self, key: _WindowKey, length: int) -> Array:
        rows = np.arange(length)
        if self._seed is not None:
            number = key.window * self._batching.shards + key.lane
            generator(self._seed, Stream.SHARD_WINDOWS, key.epoch, number).shuffle(rows)
        return rows
