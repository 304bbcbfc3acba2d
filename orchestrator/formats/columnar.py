"""Reading Parquet and Arrow files, which store a schema."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa

from orchestrator.formats.chunking import sliced
from orchestrator.formats.files import File
from orchestrator.references import is_uri


class ParquetReader:
    def __init__(self, file: File, chunk_bytes: int) -> None:
        from pyarrow import parquet

        self._file = parquet.ParquetFile(file.open(), buffer_size=1 << 20, pre_buffer=False)
        self.schema = self._file.schema_arrow
        self._chunk_bytes = chunk_bytes

    def names(self) -> list[str]:
        return names_without_index(self.schema)

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for group in range(self._file.num_row_groups):
            metadata = self._file.metadata.row_group(group)
            values = sum(metadata.column(i).num_values for i in range(metadata.num_columns))
            # The encoded size may be far below the size in memory, so count 8 bytes a value.
            size = max(metadata.total_byte_size, 8 * values, 1)
            rows = max(1, self._chunk_bytes * metadata.num_rows // size)
            for batch in self._file.iter_batches(rows, [group], columns, use_threads=False):
                yield pa.table(batch)


class ArrowReader:
    """Reads both of Arrow's IPC layouts: the file format (Feather) and the stream format."""

    def __init__(self, file: File, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        # A memory map lets us read a file that is one batch larger than memory.
        path = file.local_copy or file.name
        source = file.open() if is_uri(path) else pa.memory_map(path)
        if source.read_at(6, 0) == b"ARROW1":
            whole = pa.ipc.open_file(source)
            self.schema = whole.schema
            self._batches = map(whole.get_batch, range(whole.num_record_batches))
        else:
            stream = pa.ipc.open_stream(file.stream())
            self._batches = stream
            self.schema = stream.schema

    def names(self) -> list[str]:
        return names_without_index(self.schema)

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for batch in self._batches:
            yield from sliced(batch, self._chunk_bytes)


def names_without_index(schema: pa.Schema) -> list[str]:
    """Return the column names, except for the row numbers that pandas saves as a column."""
    return [name for name in schema.names if not name.startswith("__index_level_")]


def pandas_index_columns(schema: pa.Schema) -> list[str]:
    """Return the columns that were the index of a data frame.

    pandas describes a plain range index with a dict, and stores no column for it.
    """
    described = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in described if isinstance(name, str)]
