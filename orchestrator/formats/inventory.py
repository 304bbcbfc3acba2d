"""Listing every file that reading a source opens, so that they can be sent to another machine."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from orchestrator.formats import images, readers
from orchestrator.formats.arrays import single
from orchestrator.formats.files import File, ImageFolder, expand
from orchestrator.formats.plain import plain
from orchestrator.protocols import RUN_FORMAT
from orchestrator.references import IN_RUN, is_function, is_uri

if TYPE_CHECKING:
    from orchestrator.spec.data import Image
    from orchestrator.spec.job import Spec


def is_local(source: str) -> bool:
    return not (is_uri(source) or is_function(source) or source.startswith(IN_RUN))


def files_of(source: str, spec: Spec, folder: str, run_format: int = RUN_FORMAT) -> Iterator[str]:
    """Yield the paths of a source's files and of the images they name. `folder` is the job's."""
    for file in expand([source], bool(spec.problems), spec.data.encoding, run_format):
        if isinstance(file, ImageFolder):
            yield from (os.path.join(file.name, name) for name in file.images)
            continue
        yield file.name
        if image := spec.data.image:
            for path in images_named(file, readers.column_names(file), image):
                picture = images.located(path, [os.path.dirname(file.name), folder]).name
                if os.path.isfile(picture):
                    yield os.path.normpath(picture)


def images_named(file: File, columns: Sequence[str], image: Image) -> Iterator[str]:
    """Yield the image paths that are listed in these columns of a file."""
    first = next(readers.read(file, columns), None)
    if first is None:
        return
    names = path_columns(first, image)
    if not names:
        return
    for table in readers.read(file, names):
        for column in table.columns:
            yield from plain(single(column)).drop_null().to_pylist()


def path_columns(table: pa.Table, image: Image) -> list[str]:
    return [name for name in images.columns_of(table, image) if _is_text(table[name])]


def _is_text(column: pa.ChunkedArray) -> bool:
    return plain(single(column)).type in (pa.string(), pa.large_string())
