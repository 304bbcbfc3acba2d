"""Reading a data file of any format as Arrow tables, a few megabytes at a time.

To add a file format:

1. Write a class with the two methods of `Reader`, in a new module of this package. `_ParquetReader`
   below is a short example, and `tfrecord.py` is a longer one.
2. Map the format's file endings to a name in `files.KINDS`.
3. Add a `case` for that name to `_open_reader` below.

Every command then reads the format. To write predictions in it too, see `writers.py`; and to stream
it, `row_groups/`.
"""

from __future__ import annotations

import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Protocol

import numpy as np
import pyarrow as pa

from orchestrator.errors import JobError, listed
from orchestrator.formats import images, libsvm, sparse, webdataset
from orchestrator.formats.arrays import check_lengths, to_arrow
from orchestrator.formats.cells import Hints
from orchestrator.formats.coco import CocoReader
from orchestrator.formats.columns import Header, require, spellings
from orchestrator.formats.delimited import Delimited
from orchestrator.formats.files import AudioFolder, File, ImageFolder
from orchestrator.formats.json_lines import JsonLines
from orchestrator.formats.speech import SpeechReader
from orchestrator.references import is_uri

CHUNK_BYTES = 8 << 20
# The names that pandas gives to an unnamed index: in Arrow, and when it reads its own CSV back.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0(\.\d+)*")


class Reader(Protocol):
    """Reads one file, in a format that stores the types of its columns.

    CSV and JSON Lines store no types, so the `chunks` methods of their readers also take `Hints`. A
    reader may raise `ValueError` or `OSError` for a bad file: the caller adds the file's name.
    """

    def names(self) -> list[str]:
        """Return the names of the columns, reading only the start of the file."""

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the rows in order, as tables of about `CHUNK_BYTES` that have these columns."""


def _open_reader(file: File, prose: Sequence[str]) -> Reader | Delimited | JsonLines:
    """Choose the reader for a file. Each format has one `case` here."""
    if isinstance(file, ImageFolder):
        return images.FolderReader(file)
    if isinstance(file, AudioFolder):
        return SpeechReader(file)
    match file.kind:
        case "csv":
            return Delimited(file, CHUNK_BYTES, prose)
        case "jsonl":
            return JsonLines(file, CHUNK_BYTES)
        case "parquet":
            return _ParquetReader(file)
        case "arrow":
            return _ArrowReader(file)
        case "tfrecord":
            from orchestrator.formats.tfrecord import TfRecord

            return TfRecord(file, CHUNK_BYTES)
        case "tar":
            return webdataset.TarReader(file, CHUNK_BYTES)
        case "libsvm":
            return libsvm.LibsvmReader(file, CHUNK_BYTES)
        case "coco":
            return CocoReader(file)
        case "lmdb":
            from orchestrator.formats.lmdb_images import LmdbReader

            return LmdbReader(file, CHUNK_BYTES)
        case "npz" | None:
            arrays = _NpzReader(file)
            return _SciPyReader(file) if _SciPyReader.can_read(arrays.names()) else arrays
    raise NotImplementedError(f"files.KINDS names the format {file.kind!r}, but it has no reader")


def header(file: File, prose: Sequence[str] = ()) -> Header:
    """Read the names of a file's columns.

    `prose` names the columns of a text problem, which help to find the delimiter of a CSV.
    """
    with naming_the_file(file):
        reader = _open_reader(file, prose)
        return header_of(file, reader.names(), _schema_of(reader))


def _schema_of(reader: Reader | Delimited | JsonLines) -> pa.Schema | None:
    return reader.schema if isinstance(reader, _ParquetReader | _ArrowReader) else None


def header_of(file: File, stored: Sequence[str], schema: pa.Schema | None) -> Header:
    """The header of a file that stores those columns. `schema` is its own, if it has one."""
    stored = stored if schema is None else _names_without_index(schema)
    if len(set(stored)) < len(stored):
        duplicate = next(name for name in stored if stored.count(name) > 1)
        raise JobError(f"{file.name} has two columns named {duplicate!r}. Rename one.")
    declared = [] if schema is None else _pandas_index_columns(schema)
    if file.kind in ("tar", "lmdb"):
        declared = [webdataset.KEY]
    elif file.kind == "libsvm":
        declared = [libsvm.QUERY]
    index = [name for name in stored if name in declared or _UNNAMED_INDEX.fullmatch(name)]
    partitions = [each.name for each in file.partitions if each.name not in stored]
    return Header([*stored, *partitions], index, partitions)


def column_names(file: File) -> list[str]:
    return header(file).names


def read(
    file: File,
    columns: Sequence[str] | Callable[[Header], Sequence[str]],
    as_ids: bool = False,
    as_text: Sequence[str] = (),
    known_text: Sequence[str] = (),
    dtypes: Mapping[str, str] | None = None,
    is_prose: bool = False,
    warn: Callable[[str], None] | None = None,
) -> Iterator[pa.Table]:
    """Yield chunks of the given columns, under the given names, however the file spells them.
    `columns` may be a function that chooses them, which saves opening the file for its header.

    `as_ids`, `as_text`, `known_text` and the job's `dtypes` guide how types are inferred in text
    formats: see `Hints`. `is_prose` says that the columns hold sentences. `warn` is called if late
    rows have columns that the first rows lack.
    """
    with naming_the_file(file):
        reader = _open_reader(file, columns if is_prose and not callable(columns) else ())
        stored = reader.names()
        if callable(columns):
            columns = columns(header_of(file, stored, _schema_of(reader)))
        projection = Projection(file, stored, columns)
        to_read = projection.to_read
        dtypes = dtypes or {}
        as_float = [name for name, dtype in dtypes.items() if dtype == "float"]
        as_int = [name for name, dtype in dtypes.items() if dtype == "int"]
        if file.run_format == 1:  # format 1 rounded every column that had a long integer or a float
            as_float = list(columns)
            as_int = []
        hints = Hints(as_ids, as_text, known_text, as_float, as_int).renamed(projection.spellings)
        if isinstance(reader, Delimited | JsonLines):
            chunks = reader.chunks(to_read, hints)
        else:
            chunks = reader.chunks(to_read)
        for chunk in chunks:
            if chunk.num_rows:
                yield projection.applied(chunk, hints)
        if warn and isinstance(reader, JsonLines):
            late_keys = reader.seen - {*stored, *to_read}
            if late_keys:
                keys = listed(map(repr, sorted(late_keys)))
                warn(
                    f"{file.name}: the first rows have no key {keys}, "
                    "so it is left out. To use it, add it to the first row, if only as null."
                )


class Projection:
    """How to get some columns from a file, which may spell them otherwise or be a partition."""

    def __init__(self, file: File, stored: Sequence[str], columns: Sequence[str]) -> None:
        self._partitions = {each.name: each for each in file.partitions if each.name not in stored}
        available = [*stored, *self._partitions]
        # In JSON Lines and TFRecord, a column may first appear in a later row.
        if file.kind not in ("jsonl", "tfrecord"):
            require(columns, available, file.name, None)
        self.spellings = {name: name for name in columns} | spellings(columns, available)
        self.to_read = [name for name in self.spellings.values() if name not in self._partitions]
        if not self.to_read:  # only partitions are wanted, so read any one column to count the rows
            self.to_read = list(stored[:1])

    def applied(self, chunk: pa.Table, hints: Hints) -> pa.Table:
        """The wanted columns, given a table that has those of `to_read`."""
        for name in self._partitions.keys() & self.spellings.values():
            chunk = chunk.append_column(name, self._partitions[name].column(len(chunk), hints))
        return chunk.select(list(self.spellings.values())).rename_columns(list(self.spellings))


@contextmanager
def naming_the_file(file: File) -> Iterator[None]:
    """Turn the errors of reading a file into a `JobError` that names the file."""
    try:
        yield
    except UnicodeError:
        raise JobError(f"{file.name} has bytes that are not text. Save it as UTF-8.") from None
    except (OSError, ValueError, EOFError, pa.ArrowException, zipfile.BadZipFile, zlib.error) as e:
        raise JobError(f"can't read {file.name} as {file.kind or 'text'}: {e}") from None


class _ParquetReader:
    def __init__(self, file: File) -> None:
        from pyarrow import parquet

        self._file = parquet.ParquetFile(file.open(), buffer_size=1 << 20, pre_buffer=False)
        self.schema = self._file.schema_arrow

    def names(self) -> list[str]:
        return _names_without_index(self.schema)

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for group in range(self._file.num_row_groups):
            metadata = self._file.metadata.row_group(group)
            values = sum(metadata.column(i).num_values for i in range(metadata.num_columns))
            # The encoded size may be far below the size in memory, so count 8 bytes a value.
            size = max(metadata.total_byte_size, 8 * values, 1)
            rows = max(1, CHUNK_BYTES * metadata.num_rows // size)
            for batch in self._file.iter_batches(rows, [group], columns, use_threads=False):
                yield pa.table(batch)


class _ArrowReader:
    """Reads both of Arrow's IPC layouts: the file format (Feather) and the stream format."""

    def __init__(self, file: File) -> None:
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
        return _names_without_index(self.schema)

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for batch in self._batches:
            rows = max(1, CHUNK_BYTES * len(batch) // max(1, batch.nbytes))
            yield from (pa.table(batch.slice(i, rows)) for i in range(0, len(batch), rows))


class _NpzReader:
    """Reads each array as a column.

    The arrays are streamed together, so none need fit in memory.
    """

    def __init__(self, file: File) -> None:
        self._name = file.name
        self._archive = zipfile.ZipFile(file.open())

    def names(self) -> list[str]:
        members = self._archive.namelist()
        return [name.removesuffix(".npy") for name in members if name.endswith(".npy")]

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        with ExitStack() as stack:
            opened = {n: stack.enter_context(self._archive.open(f"{n}.npy")) for n in columns}
            arrays = {name: _NpyStream(name, stream) for name, stream in opened.items()}
            lengths = {name: array.shape[0] for name, array in arrays.items()}
            check_lengths(lengths, self._name)
            step = max(1, CHUNK_BYTES // sum(array.row_bytes for array in arrays.values()))
            for start in range(0, lengths[columns[0]], step):
                yield pa.table({name: array.rows(start, step) for name, array in arrays.items()})


class _SciPyReader:
    """Reads the matrix of `scipy.sparse.save_npz`, and any arrays that were added to its file."""

    _OWN = ("format", "shape", "data", "indices", "indptr", "row", "col", "coords", "offsets",
            "_is_array")  # fmt: skip

    def __init__(self, file: File) -> None:
        self._file = file

    @classmethod
    def can_read(cls, arrays: list[str]) -> bool:
        return {"format", "shape", "data"} < set(arrays)

    def names(self) -> list[str]:
        added = [name for name in _NpzReader(self._file).names() if name not in self._OWN]
        return [sparse.INDICES, sparse.VALUES, *added]

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        try:
            from scipy.sparse import load_npz
        except ImportError:
            raise ValueError("it holds a sparse matrix, so install scipy") from None
        found = sparse.columns_of(load_npz(self._file.open()))
        with np.load(self._file.open()) as arrays:
            found |= {name: to_arrow(arrays[name]) for name in columns if name not in found}
        check_lengths({name: len(column) for name, column in found.items()}, self._file.name)
        table = pa.table(found)
        rows = max(1, CHUNK_BYTES * len(table) // max(1, table.nbytes))
        yield from (table.slice(start, rows) for start in range(0, len(table), rows))


class _NpyStream:
    """Reads the rows of one `.npy` array in order."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        npy = np.lib.format
        if npy.read_magic(stream) == (1, 0):
            read_header = npy.read_array_header_1_0
        else:
            read_header = npy.read_array_header_2_0
        self.shape, is_fortran_order, self._dtype = read_header(stream)
        if self._dtype.hasobject or not self.shape:
            raise ValueError(f"{name!r} is not an array of rows of numbers or text")
        self.row_bytes = max(1, self._dtype.itemsize * math.prod(self.shape[1:]))
        self._stream = stream
        self._whole = None
        if is_fortran_order:  # rows are not contiguous, so the whole array must be read at once
            self._whole = np.frombuffer(stream.read(), self._dtype).reshape(self.shape, order="F")

    def rows(self, start: int, count: int) -> pa.Array:
        """Return the next `count` rows. `start` must be the number of rows read so far."""
        if self._whole is not None:
            return to_arrow(self._whole[start : start + count])
        flat = np.frombuffer(self._stream.read(count * self.row_bytes), self._dtype)
        return to_arrow(flat.reshape(min(count, self.shape[0] - start), *self.shape[1:]))


def _names_without_index(schema: pa.Schema) -> list[str]:
    """Return the column names, except for the row numbers that pandas saves as a column."""
    return [name for name in schema.names if not name.startswith("__index_level_")]


def _pandas_index_columns(schema: pa.Schema) -> list[str]:
    """Return the columns that were the index of a data frame.

    pandas describes a plain range index with a dict, and stores no column for it.
    """
    described = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in described if isinstance(name, str)]
