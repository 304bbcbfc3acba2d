"""Parquet and Arrow, whose metadata tells where the rows are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from orchestrator.formats.row_groups.reader import (
    GROUP_BYTES,
    REQUEST_BYTES,
    RowGroup,
    RowGroupReader,
    ScannedGroup,
    once,
)
from orchestrator.storage.in_place import local_path

_FOOTER_GUESS = 8 << 10  # bytes
# Bytes for a value in memory, by Parquet's type. Its encoded size may be far smaller.
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 64}


class ParquetGroups(RowGroupReader):
    """A group's bounds are its index in the file, and the next one."""

    def names(self) -> list[str]:
        self.schema = self._metadata().schema.to_arrow_schema()
        return list(self.schema.names)

    def scan(self, columns: Sequence[str]) -> Iterator[ScannedGroup]:
        for index in range(self._metadata().num_row_groups):
            size = sum(
                max(each.total_uncompressed_size, each.num_values * _value_bytes(each))
                for each in self._column_chunks(index)
            )
            group = RowGroup(index, index + 1, self._metadata().row_group(index).num_rows, size)
            yield group, partial(self.read, group, columns)

    def read(self, group: RowGroup, columns: Sequence[str]) -> pa.Table:
        prefixes = tuple(f"{name}." for name in columns)
        chunks = self._column_chunks(group.start)
        file = self._open()
        file.fetch(_byte_range(c) for c in chunks if f"{c.path_in_schema}.".startswith(prefixes))
        reader = parquet.ParquetFile(file, metadata=self._metadata(), pre_buffer=False)
        return reader.read_row_group(group.start, list(columns), use_threads=False)

    def _column_chunks(self, index: int) -> Iterator[Any]:
        group = self._metadata().row_group(index)
        return map(group.column, range(group.num_columns))

    @once
    def _metadata(self) -> Any:
        """A file ends with its metadata, the length of that, and "PAR1"."""
        file, size = self._open(), self._file.size
        length = min(size, self.layout.get("footer", _FOOTER_GUESS))
        tail = file.read_at(size - length, length)
        if not tail.endswith(b"PAR1"):
            raise ValueError("it doesn't end as a Parquet file does. It may be cut short")
        length = min(size, int.from_bytes(tail[-8:-4], "little") + 8)
        self.layout["footer"] = length
        if length > len(tail):
            tail = file.read_at(size - length, length - len(tail)) + tail
        return parquet.read_metadata(pa.BufferReader(tail))


def _value_bytes(chunk: Any) -> int:
    return _VALUE_BYTES.get(chunk.physical_type, 8)


def _byte_range(chunk: Any) -> range:
    start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
    return range(start, start + chunk.total_compressed_size)


class ArrowFileGroups(RowGroupReader):
    """Arrow's file format, or Feather. A group's bounds are indices of record batches."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._readers: dict[tuple[str, ...], Any] = {}  # by the columns that each reads

    def names(self) -> list[str]:
        return list(self._schema().names)

    def scan(self, columns: Sequence[str]) -> Iterator[ScannedGroup]:
        """The footer doesn't count the rows, so the narrowest column of each batch is read."""
        reader = self._reader([min(self._schema(), key=_width).name])
        lengths = [len(reader.get_batch(i)) for i in range(reader.num_record_batches)]
        row_bytes = self._file.size / max(1, sum(lengths))
        start = rows = 0
        for stop, length in enumerate(lengths, 1):
            rows += length
            if rows * row_bytes >= GROUP_BYTES or stop == len(lengths):
                group = RowGroup(start, stop, rows, int(rows * row_bytes))
                yield group, partial(self.read, group, columns)
                start, rows = stop, 0

    def read(self, group: RowGroup, columns: Sequence[str]) -> pa.Table:
        with self.lock:
            if tuple(columns) not in self._readers:
                self._readers[tuple(columns)] = self._reader(columns)
            reader = self._readers[tuple(columns)]
            return pa.Table.from_batches(map(reader.get_batch, range(group.start, group.stop)))

    def _reader(self, columns: Sequence[str]) -> Any:
        fields = sorted(map(self._schema().names.index, columns))
        is_all = len(fields) == len(self._schema())  # then a batch is one request
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=[] if is_all else fields)
        return pa.ipc.open_file(self._open(), options=options)

    @once
    def _schema(self) -> pa.Schema:
        self.schema = pa.ipc.open_file(self._open()).schema
        return self.schema


def _width(field: pa.Field) -> float:
    return field.type.bit_width if pa.types.is_primitive(field.type) else float("inf")


class ArrowStreamGroups(RowGroupReader):
    """Arrow's stream format, as Hugging Face saves it. A group's bounds are offsets."""

    def names(self) -> list[str]:
        self.schema = pa.ipc.open_stream(self._from_start(REQUEST_BYTES)).schema
        return list(self.schema.names)

    def scan(self, columns: Sequence[str]) -> Iterator[ScannedGroup]:
        path = local_path(self._file.name)  # a memory map skips the columns that nobody reads
        source = self._from_start() if path is None else pa.memory_map(path)
        reader = pa.ipc.open_stream(source)
        self.layout["schema"] = start = source.tell()
        # A batch needs the dictionaries that came before it, so such a file is one row group.
        is_divisible = "dictionary<" not in "".join(str(each.type) for each in reader.schema)
        batches: list[pa.RecordBatch] = []
        rows = size = stop = 0
        for batch in reader:
            batches.append(batch.select(columns))
            rows += len(batch)
            size += batch.nbytes
            stop = source.tell()
            if size >= GROUP_BYTES and is_divisible:
                yield RowGroup(start, stop, rows, size), partial(pa.Table.from_batches, batches)
                batches = []
                rows = size = 0
                start = stop
        if batches:
            yield RowGroup(start, stop, rows, size), partial(pa.Table.from_batches, batches)

    def read(self, group: RowGroup, columns: Sequence[str]) -> pa.Table:
        return pa.ipc.open_stream(self._head() + self._bytes_of(group)).read_all().select(columns)

    @once
    def _head(self) -> bytes:
        return self._open().read_at(0, self.layout["schema"])
