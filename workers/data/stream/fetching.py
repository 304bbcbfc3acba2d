"""Fetching a stream's row groups as Arrow tables, from the node's cache or from their files."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache
from itertools import accumulate
from weakref import WeakValueDictionary

import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats.cells import Hints
from orchestrator.formats.files import File
from orchestrator.formats.partitions import Partition
from orchestrator.formats.readers import Projection, naming_the_file
from orchestrator.formats.row_groups.files import open_reader
from orchestrator.formats.row_groups.reader import RowGroup, RowGroupReader
from orchestrator.storage.in_place import OnRetry, local_path
from orchestrator.storage.stream_cache import StreamCache
from workers.data.stream.index import Index, from_bytes, to_bytes

_OPEN_READERS = 256  # each holds its file's metadata


@dataclass(frozen=True)
class LocatedGroup:
    """A row group, and where it is."""

    group: RowGroup
    file: int
    first_row: int  # in its file, from 0


class Fetcher:
    """Any thread may call `table`."""

    def __init__(self, index: Index, hints: Hints, cache: StreamCache, on_retry: OnRetry) -> None:
        """`hints` tell the types of partition columns."""
        self._index = index
        self._hints = hints
        self._on_retry = on_retry
        self._files = _files_of(index)
        self.groups = [
            LocatedGroup(group, number, first_row)
            for number, file in enumerate(index.files)
            for group, first_row in zip(
                file.groups, accumulate((g.rows for g in file.groups), initial=0), strict=False
            )
        ]
        self._cache = cache
        self._reader = lru_cache(_OPEN_READERS)(self._open_reader)
        # Shards that share a row group often ask for it at the same time.
        self._in_use: WeakValueDictionary[object, pa.Table] = WeakValueDictionary()
        self._locks: WeakValueDictionary[int, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def origin(self, number: int) -> str:
        return self._files[self.groups[number].file].name

    def table(self, number: int, columns: Sequence[str]) -> pa.Table:
        """Those columns of a row group, under the names that the job gives them."""
        with self._lock:
            lock = self._locks.setdefault(number, threading.Semaphore())
        with lock:
            if (table := self._in_use.get((number, *columns))) is None:
                table = self._in_use[number, *columns] = self._fetch(number, columns)
            return table

    def _fetch(self, number: int, columns: Sequence[str]) -> pa.Table:
        located = self.groups[number]
        file = self._files[located.file]
        header = self._index.headers[self._index.files[located.file].header]
        projection = Projection(file, header.stored, columns)
        with naming_the_file(file):
            table = self._stored_columns(located, projection.to_read)
        if len(table) != located.group.rows:
            counts = f"{len(table):,} rows where it had {located.group.rows:,}"
            raise JobError(f"{file.name} has {counts}, so it is damaged or has changed.")
        return projection.applied(table, self._hints.renamed(projection.spellings))

    def _stored_columns(self, located: LocatedGroup, columns: list[str]) -> pa.Table:
        stored = self._index.files[located.file].stored
        cache = self._cache if local_path(stored.name) is None else None
        key = [astuple(stored), astuple(located.group), sorted(columns)]
        if cache and (kept := cache.get(key)):
            return from_bytes(kept)
        table = self._reader(located.file).read(located.group, columns)
        if cache and cache.has_room(table.nbytes):
            cache.put(key, to_bytes(table))
        return table

    def _open_reader(self, number: int) -> RowGroupReader:
        file = self._index.files[number]
        return open_reader(file.kind, file.stored, self._on_retry, dict(file.layout))


def _files_of(index: Index) -> list[File]:
    values: dict[tuple[int, str], dict[str | None, None]] = defaultdict(dict)
    for file in index.files:
        for name, value in file.partitions.items():
            values[file.source, name][value] = None
    distinct = {key: tuple(each) for key, each in values.items()}
    return [
        File(
            file.stored.name,
            found_kind=file.kind,
            partitions=tuple(
                Partition(name, value, distinct[file.source, name])
                for name, value in file.partitions.items()
            ),
        )
        for file in index.files
    ]
