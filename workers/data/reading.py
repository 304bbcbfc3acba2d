"""One pass over some sources: converting their tables, and stamping each with what it held."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats.arrays import is_ragged
from orchestrator.formats.columns import respelled
from workers.data.blocks import Columns, Stamps, length_of
from workers.data.convert import Converter
from workers.data.selection import same_columns

Chunks = Iterator[tuple[str, Columns]]  # each with the name of its source

_SMALL_BYTES = 256 << 10  # of a file whose conversion would cost more for its columns than its rows
_JOINED_BYTES = 2 << 20


@dataclass(frozen=True)
class Opened:
    """A file or a function whose rows are yet to be converted."""

    origin: str
    stamp: dict[str, Any] | None  # a function has none yet, since it is stamped by its rows
    tables: Iterable[pa.Table]
    warnings: list[str]  # reading the tables adds to them
    folders: Sequence[str]  # in which to look for the images that it names


class Reading:
    def __init__(
        self,
        converter: Callable[[str, Sequence[str]], Converter],
        has_media: bool,
        stamps: Stamps,
        warn: Callable[[str], None],
    ) -> None:
        """`converter` makes one for a source, given its name and its folders."""
        self._converter = converter
        self._has_media = has_media
        self._stamps = stamps
        self._warn = warn
        self._names: list[str] = []
        self._rows = 0
        self._dropped = 0
        self._small: list[tuple[Opened, pa.Table]] = []  # files that wait to be converted together
        self._small_bytes = 0

    def chunks(self, sources: Iterable[Opened]) -> Chunks:
        for source in sources:
            tables = (self._in_order(table, source.origin) for table in source.tables)
            # The first rows decide the size of a block, so they come alone.
            may_join = self._rows and source.stamp is not None and not self._has_media
            first = list(islice(tables, 2 if may_join else 0))
            if len(first) == 1 and (size := first[0].get_total_buffer_size()) < _SMALL_BYTES:
                yield from self._join(source, first[0], size)
            else:
                yield from self._convert_small()
                yield from self._convert(replace(source, tables=chain(first, tables)))
        yield from self._convert_small()
        if not self._rows:
            which = " without a missing value" if self._dropped else ""
            raise JobError(f"{source.origin} has no rows{which}.")

    def _in_order(self, table: pa.Table, origin: str) -> pa.Table:
        """The table with the first source's spelling and order of columns."""
        if table.column_names == self._names:
            return table
        table = table.rename_columns(respelled(table.column_names, self._names))
        self._names = same_columns(self._names, table.column_names, origin)
        return table.select(self._names)

    def _convert(self, source: Opened) -> Chunks:
        converter = self._converter(source.origin, source.folders)
        digest = hashlib.sha256()
        for table in source.tables:
            for columns in converter.chunks(table):
                if source.stamp is None:
                    _update_digest(digest, columns)
                self._rows += length_of(columns)
                yield source.origin, columns
        self._dropped += converter.dropped
        self._record(source, source.stamp or {"sha256": digest.hexdigest()}, converter)

    def _join(self, source: Opened, table: pa.Table, size: int) -> Chunks:
        is_full = self._small_bytes > _JOINED_BYTES
        if self._small and (is_full or table.schema != self._small[0][1].schema):
            yield from self._convert_small()
        self._small.append((source, table))
        self._small_bytes += size

    def _convert_small(self) -> Chunks:
        """Convert the waiting files as if they were the first. Stamps count each one's `rows`."""
        small = self._small
        self._small = []
        self._small_bytes = 0
        if not small:
            return
        origin = small[0][0].origin
        converter = self._converter(origin, ())
        try:
            chunks = list(converter.chunks(pa.concat_tables(table for _, table in small)))
        except JobError:
            chunks = []
        if not chunks or converter.dropped or converter.warnings:  # find the file to name
            for source, table in small:
                yield from self._convert(replace(source, tables=[table]))
            return
        for source, table in small:
            self._rows += len(table)
            self._record(source, (source.stamp or {}) | {"rows": len(table)}, converter)
        yield from ((origin, columns) for columns in chunks)

    def _record(self, source: Opened, stamp: dict[str, Any], converter: Converter) -> None:
        warnings = [*source.warnings, *converter.warnings]
        for warning in warnings:
            self._warn(warning)
        notes = {"dropped": converter.dropped, "units": converter.units, "warnings": warnings}
        if self._has_media:
            notes["images"] = converter.media.hexdigest()
        self._stamps[source.origin] = stamp | {key: note for key, note in notes.items() if note}


def _update_digest(digest: Any, columns: Columns) -> None:
    for name, whole in columns.items():
        for array in whole if is_ragged(whole) else [whole]:
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            plain = array.dtype.kind in "biuf"
            digest.update(np.ascontiguousarray(array) if plain else repr(array.tolist()).encode())
