"""Scanning a stream before the first step: its row groups, and the values of its categories.

A class that a sample missed would stop the run hours later, so labels and short text are counted
over all the rows. Parquet and Arrow give those columns without the others.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats import images, readers
from orchestrator.formats.arrays import Array, is_ragged, items_of
from orchestrator.formats.columns import Header, respelled
from orchestrator.formats.files import File, ImageFolder
from orchestrator.formats.readers import Projection, naming_the_file
from orchestrator.formats.row_groups import files as streamed
from orchestrator.formats.row_groups.folder import Member
from orchestrator.formats.row_groups.reader import RowGroup
from orchestrator.storage.in_place import FileVersion, OnRetry
from workers.data.convert import Converter, hints_of, text_in
from workers.data.order import Stream, generator
from workers.data.selection import Selection, same_columns
from workers.data.statistics import LONGEST_ID, Statistics
from workers.data.stream.index import Index, IndexedFile, Tally

_THREADS = 16
_FIRST_ROWS = 1024  # which tell what each column holds
_LARGEST_LABEL = 4096  # values in a row. To count a larger label would be to read most of the data.


@dataclass(frozen=True)
class ListedFile:
    """A file that is yet to be scanned."""

    source: int
    file: File
    stored: FileVersion
    members: Sequence[Member]  # of a folder of images


def with_versions(files_by_source: Sequence[Sequence[File]], shuffles: bool) -> list[ListedFile]:
    found = []
    for source, files in enumerate(files_by_source):
        versions, members = streamed.versions(files)
        if shuffles:  # a folder is sorted by its labels, but its files may be grouped in any way
            members = [members[i] for i in generator(0, Stream.MIXING).permutation(len(members))]
        found += [ListedFile(source, *pair, members) for pair in zip(files, versions, strict=True)]
    return found


class Scanner:
    def __init__(
        self,
        files: list[ListedFile],
        columns: list[str],
        selection: Selection,
        keeps_structs: bool,
        on_retry: OnRetry,
    ) -> None:
        self._files = files
        self._selection = selection
        self._keeps_structs = keeps_structs
        self._on_retry = on_retry
        self._lock = threading.Lock()
        self._columns = columns
        self._text = list(selection.known_text)
        first_rows = self._first_rows()
        self._text += [name for name in text_in(first_rows) if name not in self._text]
        labels = selection.data.label or []
        self._counted = {
            name: Statistics(name in labels, name in (selection.data.dtypes or {}))
            for name, array in first_rows.items()
            if self._is_counted(name, array)
        }

    def scan(self, sources: list[str], note: Callable[[str], None]) -> Index:
        headers: list[Header] = []
        files = []
        with _threads() as for_files, _threads() as for_groups:
            scanned = for_files.map(lambda each: self._scan_file(each, for_groups), self._files)
            for done, (header, file) in enumerate(scanned):
                note(f"scanning {sources[file.source]}: {10 * (10 * done // len(self._files))}%")
                if header not in headers:
                    self._check_columns(header, file.stored.name)
                    headers.append(header)
                files.append(replace(file, header=headers.index(header)))
        if not any(file.groups for file in files):
            raise JobError(f"{files[-1].stored.name} has no rows.")
        tallies = {name: _tally(statistics) for name, statistics in self._counted.items()}
        return Index(sources, self._columns, self._text, headers, files, tallies)

    def _first_rows(self) -> dict[str, Array]:
        """The first rows of the first file that has any, without the columns of images."""
        for file in (each.file for each in self._files):
            if (table := next(readers.read(file, self._columns), None)) is None:
                continue
            if image := self._selection.data.image:
                pictures = images.columns_of(table, image)
                _refuse_paths(file, table.select(pictures))
                table = table.drop_columns(pictures)
            if not table.num_columns:
                return {}
            table = table.slice(0, _FIRST_ROWS)
            return self._converter(file).undecoded(table, 1 + np.arange(len(table)))
        return {}

    def _is_counted(self, name: str, array: Array) -> bool:
        data = self._selection.data
        is_training = self._selection.is_training
        is_label = name in (data.label or [])
        items = items_of(array) if is_ragged(array) else array
        if name in self._text:
            is_declared = name in (data.dtypes or {})
            return is_label or (is_training and (is_declared or not _is_prose(items)))
        if not (is_label and is_training) or items.size > _LARGEST_LABEL * len(array):
            return False
        statistics = Statistics(is_label)
        statistics.add(array)
        return bool(statistics.values or statistics.one_hot_counts)

    def _scan_file(
        self, listed: ListedFile, threads: ThreadPoolExecutor
    ) -> tuple[Header, IndexedFile]:
        file, kind = listed.file, str(listed.file.kind)
        with naming_the_file(file):
            reader = streamed.open_reader(kind, listed.stored, self._on_retry, {}, listed.members)
            header = readers.header_of(file, reader.names(), reader.schema)
            projection = Projection(file, header.stored, list(self._counted))
            groups: list[RowGroup] = []
            counting = []
            rows = 0
            for group, read in reader.scan(projection.to_read if self._counted else []):
                if not group.rows:
                    continue
                if self._counted:
                    counting.append(threads.submit(self._count, file, projection, read, rows))
                groups.append(group)
                rows += group.rows
            for each in counting:
                each.result()
        partitions = {each.name: each.value for each in file.partitions}
        return header, IndexedFile(
            listed.source, listed.stored, kind, 0, partitions, reader.layout, groups
        )

    def _count(
        self, file: File, projection: Projection, read: Callable[[], pa.Table], first_row: int
    ) -> None:
        hints = hints_of(self._selection).renamed(projection.spellings)
        table = projection.applied(read(), hints)
        columns = self._converter(file).undecoded(table, first_row + 1 + np.arange(len(table)))
        with self._lock:
            for name, array in columns.items():
                self._counted[name].add(array)

    def _converter(self, file: File) -> Converter:
        return Converter(
            self._selection.data.model_copy(update={"image": None}),
            self._selection.complete,
            may_drop=False,
            origin=file.name,
            keeps_structs=self._keeps_structs,
            known_text=self._text,
        )

    def _check_columns(self, header: Header, origin: str) -> None:
        chosen = self._selection.columns_in(header, origin)
        same_columns(self._columns, respelled(chosen, self._columns), origin)


def _is_prose(items: Array) -> bool:
    """Whether the texts are long, and seldom repeat."""
    texts = [text for text in items.flat if text]
    return sum(map(len, texts)) > LONGEST_ID * len(texts) and 2 * len(set(texts)) > len(texts)


def _tally(statistics: Statistics) -> Tally:
    values = statistics.values
    return Tally(sorted(values.items()) if values else None, statistics.one_hot_counts)


def _refuse_paths(file: File, pictures: pa.Table) -> None:
    if isinstance(file, ImageFolder):
        return
    for name in pictures.column_names:
        if images.holds_paths(pictures[name]):
            raise JobError(
                f"column {name!r} of {file.name} holds the paths of images, and a stream could not "
                "tell if those files change. Stream their folder, or files that hold their bytes.",
                "data.stream",
            )


@contextmanager
def _threads() -> Iterator[ThreadPoolExecutor]:
    """Once one file has failed, the others that are waiting are not read."""
    threads = ThreadPoolExecutor(_THREADS, "scan")
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)
