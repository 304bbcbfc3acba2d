"""Listing every file that reading a source opens, so that they can be sent to another machine."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from orchestrator.formats import images, media, readers
from orchestrator.formats.arrays import single
from orchestrator.formats.discovery import expand
from orchestrator.formats.files import File, Folder
from orchestrator.formats.plain import plain
from orchestrator.protocols import RUN_FORMAT
from orchestrator.references import IN_RUN, is_function, is_uri

if TYPE_CHECKING:
    from orchestrator.spec.data import Data
    from orchestrator.spec.job import Spec


def is_local(source: str) -> bool:
    return not (is_uri(source) or is_function(source) or source.startswith(IN_RUN))


def files_of(source: str, spec: Spec, folder: str, run_format: int = RUN_FORMAT) -> Iterator[str]:
    """Yield the paths of a source's files, and of the media they name. `folder` is the job's."""
    for file in expand([source], spec.may_be_text(source), spec.data.encoding, run_format):
        if isinstance(file, Folder):
            yield from (os.path.join(file.name, name) for name in file.members)
            continue
        yield file.name
        for path in _media_named(file, source, spec):
            found = images.located(path, [os.path.dirname(file.name), folder]).name
            if os.path.isfile(found):
                yield os.path.normpath(found)


def _media_named(file: File, source: str, spec: Spec) -> Iterator[str]:
    if spec.data.has_media:
        choose = partial(path_columns, data=spec.data)
        yield from paths_named(file, readers.column_names(file), choose)
    for problem in spec.problems or []:
        if problem.medium and source in problem.sources().values():
            yield from paths_named(file, [problem.source or ""], text_columns)


def paths_named(
    file: File, columns: Sequence[str], choose: Callable[[pa.Table], list[str]]
) -> Iterator[str]:
    """Yield the paths in some of these columns. `choose` picks those from the first rows."""
    first = next(readers.read(file, columns), None)
    names = [] if first is None else choose(first)
    for table in readers.read(file, names) if names else []:
        for column in table.columns:
            yield from plain(single(column)).drop_null().to_pylist()


def path_columns(table: pa.Table, data: Data) -> list[str]:
    """The columns that give a job's images or its audio by their paths."""
    pictures, sounds = media.columns_of(table, data)
    return text_columns(table.select([*pictures, *sounds]))


def text_columns(table: pa.Table) -> list[str]:
    texts = pa.string(), pa.large_string()
    return [name for name in table.column_names if plain(single(table[name])).type in texts]
