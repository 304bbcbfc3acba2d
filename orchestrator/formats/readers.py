"""Reading a data file of any format as Arrow tables, a few megabytes at a time.

To add a file format:

1. Write a class with the two methods of `Reader`, in a new module of this package. `columnar.py`
   has two short examples, and `tfrecord.py` is a longer one.
2. Map the format's file endings to a name in `files.KINDS`.
3. Add a `case` for that name to `_open_reader` below.

Every command then reads the format. To write predictions in it too, see `writers.py`; and to stream
it, `row_groups/`.
"""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol

import pyarrow as pa

from orchestrator.errors import JobError, listed
from orchestrator.formats import image_folder, libsvm, sparse, webdataset
from orchestrator.formats.cells import Hints
from orchestrator.formats.coco import CocoReader
from orchestrator.formats.columnar import (
    ArrowReader,
    ParquetReader,
    names_without_index,
    pandas_index_columns,
)
from orchestrator.formats.columns import Header, require, spellings
from orchestrator.formats.delimited import Delimited
from orchestrator.formats.files import AudioFolder, File, ImageFolder
from orchestrator.formats.json_lines import JsonLines
from orchestrator.formats.npz import NpzReader
from orchestrator.formats.speech import SpeechReader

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
        return image_folder.FolderReader(file)
    if isinstance(file, AudioFolder):
        return SpeechReader(file)
    match file.kind:
        case "csv":
            return Delimited(file, CHUNK_BYTES, prose)
        case "jsonl":
            return JsonLines(file, CHUNK_BYTES)
        case "parquet":
            return ParquetReader(file, CHUNK_BYTES)
        case "arrow":
            return ArrowReader(file, CHUNK_BYTES)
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
            archive = NpzReader(file, CHUNK_BYTES)
            if file.run_format > 1 and sparse.is_saved_matrix(archive.names()):
                return sparse.SciPyReader(file, archive.names(), CHUNK_BYTES)
            return archive
    raise NotImplementedError(f"files.KINDS names the format {file.kind!r}, but it has no reader")


def header(file: File, prose: Sequence[str] = ()) -> Header:
    """Read the names of a file's columns.

    `prose` names the columns of a text problem, which help to find the delimiter of a CSV.
    """
    with naming_the_file(file):
        reader = _open_reader(file, prose)
        return header_of(file, reader.names(), _schema_of(reader))


def _schema_of(reader: Reader | Delimited | JsonLines) -> pa.Schema | None:
    return reader.schema if isinstance(reader, ParquetReader | ArrowReader) else None


def header_of(file: File, stored: Sequence[str], schema: pa.Schema | None) -> Header:
    """The header of a file that stores those columns. `schema` is its own, if it has one."""
    stored = stored if schema is None else names_without_index(schema)
    if len(set(stored)) < len(stored):
        duplicate = next(name for name in stored if stored.count(name) > 1)
        raise JobError(f"{file.name} has two columns named {duplicate!r}. Rename one.")
    declared = [] if schema is None else pandas_index_columns(schema)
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
