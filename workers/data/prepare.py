"""Reading a job's sources into `Blocks`. Each node does this once, and then uses its cache."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from orchestrator import machine
from orchestrator.formats import images, readers
from orchestrator.formats.columns import respelled
from orchestrator.formats.datasets import tables_of, unused_weights
from orchestrator.formats.decoding import EncodingGuesses
from orchestrator.formats.discovery import expand
from orchestrator.formats.downloads import downloaded
from orchestrator.formats.files import File, Folder
from orchestrator.formats.inventory import path_columns, paths_named
from orchestrator.formats.splits import check_one_split
from orchestrator.protocols import RUN_FORMAT
from orchestrator.references import is_function
from orchestrator.spec.data import Data
from orchestrator.storage.cache import cached
from orchestrator.storage.in_place import local_path
from workers.data import block_file, blocks, disk_room
from workers.data.block_file import BlockFile
from workers.data.blocks import Blocks, Stamps
from workers.data.convert import Converter, text_columns
from workers.data.reading import Chunks, Opened, Reading
from workers.data.selection import Selection

_MANY_ROWS = 100_000

Warn = Callable[[str], object]


@dataclass(frozen=True)
class Preparer:
    call: Callable[[str], Any]  # runs a function that returns rows
    attempt: str
    note: Callable[[str], None]
    folder: str = "."  # the job's
    run_format: int = RUN_FORMAT
    keeps_structs: bool = False  # the transform unpacks Spark's vectors itself
    read: Callable[[Any, str, Warn | None], Iterator[pa.Table]] = tables_of  # what `call` gives
    variant: Any = None  # for the cache key: all that decides which rows `read` takes

    def prepare(self, sources: list[str], selection: Selection) -> Blocks:
        parts = [
            part.with_status() if isinstance(part, File) else part
            for part in self._parts(sources, selection)
        ]
        reading = [
            self._files_cache_key([part for part in parts if isinstance(part, File)], selection),
            selection.complete,
            selection.may_drop,
            selection.known_text,
            selection.data.model_dump(
                include={"dtypes", "missing", "image", "audio", "features", "exclude"}
            ),
            selection.data.missing and selection.data.targets,
            selection.data.transform is not None,
        ]
        chunks = partial(self._chunks_of, parts, selection)
        return self.blocks(parts, reading, chunks, selection.shuffles)

    def blocks(
        self,
        parts: Sequence[File | str],
        reading: Any,
        chunks: Callable[[Stamps], Chunks],
        shuffles: bool = False,
    ) -> Blocks:
        """The cached blocks for those files and functions, which are written first if need be.

        `reading` joins the cache key, and must cover every setting that changes the rows. `chunks`
        reads the rows, and fills in the stamps.
        """

        def write(folder: Path) -> None:
            stamps: Stamps = {}
            sizes = {part.name: part.size() for part in parts if isinstance(part, File)}
            rows = disk_room.watched(chunks(stamps), sizes, folder)
            block_file.write(folder, rows, stamps, self.run_format, shuffles)

        # A function may return other rows each time, so they are only cached within one attempt.
        attempt = None if all(isinstance(part, File) for part in parts) else self.attempt
        described = [part.described() if isinstance(part, File) else part for part in parts]
        key = [
            blocks.BLOCK_BYTES,
            self.run_format,
            self.keeps_structs,
            described,
            reading,
            shuffles,
        ]
        if attempt and self.variant:
            key.append(self.variant)
        return cached(key, write, BlockFile.open, attempt)

    def chunks(
        self,
        sources: list[str],
        selection: Selection,
        stamps: Stamps | None,
        warn: Callable[[str], None] = lambda message: None,
    ) -> Chunks:
        """Yield the sources' rows in chunks. A file's warnings go to `warn`, and into its stamp."""
        return self._chunks_of(self._parts(sources, selection), selection, stamps, warn)

    def files(self, source: str, selection: Selection) -> list[File]:
        run_format = RUN_FORMAT if selection.is_inference else self.run_format
        files = expand([source], encoding=selection.data.encoding, run_format=run_format)
        if not selection.is_inference:
            check_one_split(source, files)
        return files

    def on_disk(self, part: File | str) -> AbstractContextManager[File | str]:
        """A file in a bucket is downloaded first, since it is both hashed and read."""
        if isinstance(part, str) or local_path(part.name) is not None:
            return nullcontext(part)
        scratch = machine.cache("data")
        disk_room.check_download(part.size(), scratch)
        return downloaded(part, scratch)

    def _parts(self, sources: list[str], selection: Selection) -> list[File | str]:
        return [
            part
            for source in sources
            for part in ([source] if is_function(source) else self.files(source, selection))
        ]

    def _chunks_of(
        self,
        parts: Sequence[File | str],
        selection: Selection,
        stamps: Stamps | None,
        warn: Callable[[str], None] = lambda message: None,
    ) -> Chunks:
        converter = partial(
            Converter,
            selection.data,
            selection.complete,
            selection.may_drop,
            run_format=self.run_format,
            keeps_structs=self.keeps_structs,
            known_text=selection.known_text,
        )
        reading = Reading(
            converter, selection.data.has_media, {} if stamps is None else stamps, warn
        )
        return reading.chunks(self._opened(parts, selection, is_stamped=stamps is not None))

    def _opened(
        self, parts: Sequence[File | str], selection: Selection, is_stamped: bool
    ) -> Iterator[Opened]:
        guesses = EncodingGuesses()
        for given in parts:
            self.note(f"reading {given if isinstance(given, str) else given.name}")
            warnings: list[str] = []
            with self.on_disk(given) if is_stamped else nullcontext(given) as part:
                if isinstance(part, str):
                    tables = self._function_tables(part, selection, warnings.append)
                    yield Opened(part, None, tables, warnings, [self.folder])
                else:
                    stamp = part.stamp() if is_stamped else {}
                    tables = _file_tables(part, selection, guesses, warnings.append)
                    yield Opened(part.name, stamp, tables, warnings, self.folders_of(part))

    def _function_tables(
        self, part: str, selection: Selection, warn: Callable[[str], None]
    ) -> Iterator[pa.Table]:
        given = self.call(part)
        rows = 0
        next_note = _MANY_ROWS
        for warning in unused_weights(given, part, dict(selection.data)):
            warn(warning)
        # The warning needs a second pass over the Dataset, which would change the shuffle that a
        # run of format 1 began with.
        for table in self.read(given, part, warn if self.run_format > 1 else None):
            if rows >= next_note:  # an endless generator can't always be told from a long one
                self.note(
                    f"still reading {part}, past {next_note:,} rows. A Dataset is read to its end "
                    "before the first step, so if it has none, end it with take(n)"
                )
                next_note *= 10
            rows += len(table)
            names = selection.choose(table.column_names, part)
            yield table.rename_columns(respelled(table.column_names, names)).select(names)

    def _files_cache_key(self, files: list[File], selection: Selection) -> Any:
        """The columns, and a digest of the versions of any media that the files name by path.

        The first file tells the columns, since the others must have the same.
        """
        if not files:
            return None
        names = selection.columns_in(readers.header(files[0]), files[0].name)
        data = selection.data
        if not data.has_media:
            return names
        choose = partial(path_columns, data=data)
        return [names, self.media_versions(_naming_media(files, names, data), names, choose)]

    def media_versions(
        self, files: Iterable[File], names: list[str], choose: Callable[[pa.Table], list[str]]
    ) -> str:
        """A digest of the versions of the files that are named in the chosen of those columns."""
        digest = hashlib.sha256()
        for file in files:
            for path in paths_named(file, names, choose):
                named = images.located(path, self.folders_of(file))
                digest.update(repr([named.name, named.exists() and named.version()]).encode())
        return digest.hexdigest()

    def folders_of(self, file: File) -> list[str]:
        """The folders in which to look for the images or the audio that a file names."""
        if isinstance(file, Folder):
            return [file.local_copy or file.name, self.folder]
        return [os.path.dirname(file.name), self.folder]


def _naming_media(files: list[File], names: list[str], data: Data) -> Iterator[File]:
    """The files that may give images or audio by their paths.

    To look into every file in a bucket would be to download much of it twice. So if a folder's
    first rows there hold their images' bytes, the rest of it is taken to do the same.
    """
    tables = (file for file in files if not isinstance(file, Folder))
    for folder, neighbours in groupby(tables, lambda file: os.path.dirname(file.name)):
        in_folder = list(neighbours)
        if local_path(folder) is None:
            first = next((rows for file in in_folder for rows in readers.read(file, names)), None)
            if first is None or not path_columns(first, data):
                continue
        yield from in_folder


def _file_tables(
    file: File, selection: Selection, guesses: EncodingGuesses, warn: Callable[[str], None]
) -> Iterator[pa.Table]:
    yield from readers.read(
        file,
        partial(selection.columns_in, origin=file.name),
        as_text=text_columns(selection.data),
        known_text=selection.known_text,
        dtypes=selection.data.dtypes,
        warn=None if selection.data.features or selection.is_inference else warn,
    )
    for warning in guesses.warnings(file):
        warn(warning)
