"""TFRecord and tar, which have no index: only a pass over a file finds its rows.

A group's bounds are offsets. A compressed file can only be read from its start, so it is one group.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from functools import partial
from typing import IO

import pyarrow as pa

from orchestrator.formats import tfrecord, webdataset
from orchestrator.formats.files import compression_of
from orchestrator.formats.row_groups.reader import (
    GROUP_BYTES,
    REQUEST_BYTES,
    RowGroup,
    RowGroupReader,
    ScannedGroup,
    once,
)


class _RecordGroups(RowGroupReader):
    def _is_compressed(self) -> bool:
        raise NotImplementedError

    def _by_name(self, raw: IO[bytes]) -> IO[bytes]:
        """The bytes, decompressed if the file's ending calls for it."""
        codec = compression_of(self._file.name)
        return io.BufferedReader(pa.CompressedInputStream(raw, codec)) if codec else raw

    def _merged_if_compressed(self, found: Iterable[ScannedGroup]) -> Iterator[ScannedGroup]:
        if not self._is_compressed():
            yield from found
        elif every := list(found):
            groups, tables = zip(*every, strict=True)
            rows, size = sum(each.rows for each in groups), sum(each.size for each in groups)
            yield RowGroup(0, self._file.size, rows, size), partial(_joined, [t() for t in tables])


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


class TfRecordGroups(_RecordGroups):
    def names(self) -> list[str]:
        return self._names()

    def scan(self, columns: Sequence[str]) -> Iterator[ScannedGroup]:
        return self._merged_if_compressed(self._scan(columns))

    def read(self, group: RowGroup, columns: Sequence[str]) -> pa.Table:
        types = {name: tfrecord.Column(*self.layout["types"][name]) for name in columns}
        stream: IO[bytes] = io.BufferedReader(io.BytesIO(self._bytes_of(group)))
        if group.start == 0:
            stream = tfrecord.decompressed(self._by_name(stream))
        return tfrecord.table_of(tfrecord.examples(stream, self._file.name, group.start), types)

    def _scan(self, columns: Sequence[str]) -> Iterator[ScannedGroup]:
        types = {name: tfrecord.Column() for name in self._names()}
        for run in tfrecord.batched(self._examples(self._from_start()), GROUP_BYTES):
            tfrecord.infer(types, run, self._file.name)
            self.layout["types"] = {name: astuple(column) for name, column in types.items()}
            table = tfrecord.table_of(run, {name: types[name] for name in columns})
            start, stop = run[0].start, run[-1].stop
            yield RowGroup(start, stop, len(run), stop - start), partial(_joined, [table])

    def _examples(self, raw: IO[bytes]) -> Iterator[tfrecord.Example]:
        return tfrecord.examples(tfrecord.decompressed(self._by_name(raw)), self._file.name)

    def _is_compressed(self) -> bool:
        return not tfrecord.is_plain(self._open().read(tfrecord.HEAD_BYTES))

    @once
    def _names(self) -> list[str]:
        return tfrecord.names_in(self._examples(self._from_start(REQUEST_BYTES)), self._file.name)


class TarGroups(_RecordGroups):
    def names(self) -> list[str]:
        if "names" not in self.layout:
            stream = self._by_name(self._from_start(REQUEST_BYTES))
            self.layout["names"] = webdataset.names_in(webdataset.samples_in(stream))
        return list(self.layout["names"])

    def scan(self, columns: Sequence[str]) -> Iterator[ScannedGroup]:
        return self._merged_if_compressed(self._scan(columns))

    def read(self, group: RowGroup, columns: Sequence[str]) -> pa.Table:
        data = self._bytes_of(group)
        stream = io.BytesIO(data if self._is_compressed() else data + webdataset.END)
        samples = list(webdataset.samples_in(self._by_name(stream)))
        return webdataset.table_of(samples, columns, self.names())

    def _scan(self, columns: Sequence[str]) -> Iterator[ScannedGroup]:
        samples = webdataset.samples_in(self._by_name(self._from_start()))
        for run in webdataset.batched(samples, GROUP_BYTES):
            table = webdataset.table_of(run, columns, self.names())
            size = sum(len(data) + 64 for sample in run for data in sample.files.values())
            yield RowGroup(run[0].start, run[-1].stop, len(run), size), partial(_joined, [table])

    def _is_compressed(self) -> bool:
        if "is_compressed" not in self.layout:
            self.layout["is_compressed"] = self._open().read_at(257, 5) != b"ustar"
        return bool(self.layout["is_compressed"])
