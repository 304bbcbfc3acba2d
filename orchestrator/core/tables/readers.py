"""Reading a file of any format, a few megabytes at a time."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Protocol

import numpy as np
import pyarrow as pa

from orchestrator.core.errors import JobError
from orchestrator.core.references import is_uri
from orchestrator.core.tables import images
from orchestrator.core.tables.arrays import check_lengths, to_arrow
from orchestrator.core.tables.delimited import Delimited
from orchestrator.core.tables.files import File, ImageFolder
from orchestrator.core.tables.json_lines import JsonLines

CHUNK_BYTES = 8 << 20


class Reader(Protocol):
    def names(self) -> list[str]:
        """The columns, from the start of the file alone."""

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]: ...


def column_names(file: File) -> list[str]:
    with explained(file):
        names = _reader(file).names()
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise JobError(f"{file.name} has two columns named {twice!r}. Rename one.")
    return names


def read(
    file: File,
    columns: Sequence[str],
    as_ids: bool = False,
    as_text: Sequence[str] = (),
    known_text: Sequence[str] = (),
) -> Iterator[pa.Table]:
    """With `as_ids`, text such as 007 is not taken for a number; in `as_text` or `known_text`,
    no cell is. In the last, NA is still a gap."""
    with explained(file):
        for chunk in _reader(file, as_ids, as_text, known_text).chunks(columns):
            if chunk.num_rows:
                yield chunk.select(columns)


def _reader(
    file: File, as_ids: bool = False, as_text: Sequence[str] = (), known_text: Sequence[str] = ()
) -> Reader:
    if isinstance(file, ImageFolder):
        return images.Folder(file)
    match file.kind:
        case "tfrecord":
            from orchestrator.core.tables.tfrecord import TfRecord

            return TfRecord(file, CHUNK_BYTES)
        case "csv":
            return Delimited(file, CHUNK_BYTES, as_ids, as_text, known_text=known_text)
        case "jsonl":
            return JsonLines(file, CHUNK_BYTES)
        case "parquet":
            return _Parquet(file)
        case "arrow":
            return _Arrow(file)
    return _Npz(file)


@contextmanager
def explained(file: File) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise JobError(f"{file.name} has bytes that are not text. Save it as UTF-8.") from None
    except (OSError, ValueError, EOFError, pa.ArrowException, zipfile.BadZipFile, zlib.error) as e:
        raise JobError(f"can't read {file.name} as {file.kind or 'text'}: {e}") from None


class _Parquet:
    def __init__(self, file: File) -> None:
        from pyarrow import parquet

        self._file = parquet.ParquetFile(file.open(), buffer_size=1 << 20, pre_buffer=False)

    def names(self) -> list[str]:
        return _without_index(self._file.schema_arrow)

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for group in range(self._file.num_row_groups):
            about = self._file.metadata.row_group(group)
            values = sum(about.column(i).num_values for i in range(about.num_columns))
            size = max(about.total_byte_size, 8 * values, 1)  # encoded, it may be far smaller
            rows = max(1, CHUNK_BYTES * about.num_rows // size)
            for batch in self._file.iter_batches(rows, [group], columns, use_threads=False):
                yield pa.table(batch)


class _Arrow:
    """Either of Arrow's two layouts: a file (Feather), or a stream."""

    def __init__(self, file: File) -> None:
        # Mapped, a file that is one huge batch needn't fit in memory.
        source = file.open() if is_uri(file.name) else pa.memory_map(file.name)
        if source.read_at(6, 0) == b"ARROW1":
            whole = pa.ipc.open_file(source)
            self._schema = whole.schema
            self._batches = map(whole.get_batch, range(whole.num_record_batches))
        else:
            self._batches = stream = pa.ipc.open_stream(file.stream())
            self._schema = stream.schema

    def names(self) -> list[str]:
        return _without_index(self._schema)

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for batch in self._batches:
            rows = max(1, CHUNK_BYTES * len(batch) // max(1, batch.nbytes))
            yield from (pa.table(batch.slice(i, rows)) for i in range(0, len(batch), rows))


class _Npz:
    """Each array is a column. They are read side by side, so none need fit in memory."""

    def __init__(self, file: File) -> None:
        self._name, self._archive = file.name, zipfile.ZipFile(file.open())

    def names(self) -> list[str]:
        return [name[:-4] for name in self._archive.namelist() if name.endswith(".npy")]

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        with ExitStack() as stack:
            opened = {n: stack.enter_context(self._archive.open(f"{n}.npy")) for n in columns}
            arrays = {name: _Npy(name, stream) for name, stream in opened.items()}
            lengths = {name: array.shape[0] for name, array in arrays.items()}
            check_lengths(lengths, self._name)
            step = max(1, CHUNK_BYTES // sum(array.row_bytes for array in arrays.values()))
            for start in range(0, lengths[columns[0]], step):
                yield pa.table({name: array.rows(start, step) for name, array in arrays.items()})


class _Npy:
    def __init__(self, name: str, stream: IO[bytes]) -> None:
        npy = np.lib.format
        first = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        self.shape, by_column, self._dtype = header(stream)
        if self._dtype.hasobject or not self.shape:
            raise ValueError(f"{name!r} is not an array of rows of numbers or text")
        self.row_bytes = max(1, self._dtype.itemsize * math.prod(self.shape[1:]))
        self._stream, self._whole = stream, None
        if by_column:  # then no row is in one piece
            self._whole = np.frombuffer(stream.read(), self._dtype).reshape(self.shape, order="F")

    def rows(self, start: int, count: int) -> pa.Array:
        """The next rows, which begin at `start`."""
        if self._whole is not None:
            return to_arrow(self._whole[start : start + count])
        flat = np.frombuffer(self._stream.read(count * self.row_bytes), self._dtype)
        return to_arrow(flat.reshape(min(count, self.shape[0] - start), *self.shape[1:]))


def _without_index(schema: pa.Schema) -> list[str]:
    """pandas saves its row numbers as a column, which nobody means as a feature."""
    return [name for name in schema.names if not name.startswith("__index_level_")]
