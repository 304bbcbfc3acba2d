"""Opening a job's sources as streams, from the run's scan or from a new one."""

from __future__ import annotations

import zlib
from dataclasses import astuple, replace
from functools import cached_property

from orchestrator.formats import readers
from orchestrator.formats.files import File
from orchestrator.formats.row_groups.files import can_stream, check_can_stream
from orchestrator.protocols import Setup
from orchestrator.references import child, is_function
from orchestrator.spec.data import eval_key
from orchestrator.storage.stream_cache import StreamCache
from workers.data.blocks import Blocks
from workers.data.convert import hints_of
from workers.data.prepare import Preparer
from workers.data.selection import Selection
from workers.data.stream import index, sampling
from workers.data.stream.background import Background
from workers.data.stream.blocks import StreamedBlocks
from workers.data.stream.fetching import Fetcher
from workers.data.stream.index import Index, Scan
from workers.data.stream.scan import ListedFile, Scanner, with_versions
from workers.data.stream.sortedness import sorted_columns

DEFAULT_CACHE_LIMIT = 10 * 10**9


class Streams:
    """Stands in for a `Preparer`. Rows not for training are prepared if they can't be streamed."""

    def __init__(self, setup: Setup, preparer: Preparer) -> None:
        self.scans = index.unpacked(setup.scan) if setup.scan else {}
        self.background = Background(preparer.note)
        self._setup = setup
        self._preparer = preparer

    def prepare(self, sources: list[str], selection: Selection) -> Blocks:
        if scan := self.scans.get(_key_of(selection)):
            return self._blocks(Scan(scan.index.at(sources), scan.sample), selection)
        return self._scan_and_open(sources, selection) or self._preparer.prepare(sources, selection)

    def scan(self, sources: list[str], selection: Selection) -> None:
        """Add these rows to `scans`, unless they are there already or can't be streamed."""
        if _key_of(selection) not in self.scans:
            self._scan_and_open(sources, selection)

    def _files(self, sources: list[str], selection: Selection) -> list[list[File]] | None:
        in_run = child(self._setup.folder, "data/").partition("?")[0]  # of rows given as objects
        if any(is_function(source) or source.startswith(in_run) for source in sources):
            return None
        self._preparer.note(f"listing {sources[0]}")
        found = [self._preparer.files(source, selection) for source in sources]
        if selection.is_training:
            check_can_stream([file for files in found for file in files])
        return found if all(map(can_stream, found)) else None

    def _scan_and_open(self, sources: list[str], selection: Selection) -> StreamedBlocks | None:
        """Return None if these rows can't be streamed."""
        files = self._files(sources, selection)
        if files is None:
            return None
        found = self._index(sources, with_versions(files, selection.shuffles), selection)
        self._preparer.note(f"sampling {sources[0]}")
        scan = sampling.sampled(found, self._fetcher(found, selection), selection)
        rows = self._blocks(scan, selection)
        group_rows = [len(table) for table in scan.sample]
        names = sorted_columns(rows.whole_sample, group_rows, selection.data.label or [])
        rows.index = replace(scan.index, sorted_by=names)
        self.scans[_key_of(selection)] = Scan(rows.index, scan.sample)
        return rows

    def _blocks(self, scan: Scan, selection: Selection) -> StreamedBlocks:
        fetcher = self._fetcher(scan.index, selection)
        keeps_structs = self._preparer.keeps_structs
        return StreamedBlocks(scan, selection, fetcher, self.background, keeps_structs)

    def _index(self, sources: list[str], files: list[ListedFile], selection: Selection) -> Index:
        """The node's cache keeps it, since for some formats it takes a pass over all the data."""
        first = files[0].file
        keeps_structs = self._preparer.keeps_structs
        columns = selection.columns_in(readers.header(first), first.name)
        key = [
            index.FORMAT,
            sources,
            [astuple(each.stored) for each in files],
            columns,
            selection.data.model_dump(mode="json", exclude={"cache_limit"}),
            [selection.complete, selection.known_text, selection.is_training, keeps_structs],
        ]
        if kept := self._cache.get(key):
            return Index.from_json(zlib.decompress(kept))
        scanner = Scanner(files, columns, selection, keeps_structs, self.background.on_retry)
        found = scanner.scan(sources, self._preparer.note)
        self._cache.put(key, memoryview(zlib.compress(found.to_json(), 1)))
        return found

    def _fetcher(self, found: Index, selection: Selection) -> Fetcher:
        return Fetcher(found, hints_of(selection), self._cache, self.background.on_retry)

    @cached_property
    def _cache(self) -> StreamCache:
        limit = self._setup.spec.data.cache_limit
        return StreamCache(DEFAULT_CACHE_LIMIT if limit is None else limit)


def _key_of(selection: Selection) -> str:
    """The name under which the run stores the scan of those rows."""
    if selection.is_training:
        return "train"
    return "rows" if selection.is_inference else eval_key(selection.eval_set)
