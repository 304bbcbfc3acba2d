"""Cells that hold a file of an image or of audio, and reading them on several threads."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from orchestrator import machine
from orchestrator.errors import JobError
from orchestrator.formats import images, media
from orchestrator.formats.arrays import Array

T = TypeVar("T")

_MOST_THREADS = 16  # more would only wait for the interpreter's lock


@dataclass(frozen=True, slots=True)
class MediaFile:
    content: bytes | str  # a file's bytes, or its path
    origin: str
    row: int
    column: str
    is_audio: bool = False
    described: str = "holds bytes that are"  # it follows the column's name in an error

    def loaded(self, folders: Sequence[str]) -> Self:
        """A copy that holds the file's bytes. A path is looked for in each of the `folders`."""
        if isinstance(self.content, bytes):
            return self
        file = images.located(self.content, folders)
        named = replace(self, described=f"names {file.name}, which is")
        try:
            with file.open() as opened:
                return replace(named, content=opened.read())
        except FileNotFoundError:
            raise named.error(f"{named.described} not there") from None
        except (OSError, ValueError) as error:
            raise named.error(f"{named.described} not readable: {error}") from None

    def decoded(self, decode: Callable[[bytes], Array]) -> Array:
        assert isinstance(self.content, bytes)
        try:
            return decode(self.content)
        except Exception as error:
            raise self.error(f"{self.described} {media.flaw_of(error, self.is_audio)}") from None

    def error(self, problem: str) -> JobError:
        return JobError(f"{self.origin}, row {self.row}: column {self.column!r} {problem}.")


def files_in(
    values: pa.Array, template: MediaFile, rows: Array, advice: str, may_open: bool = True
) -> Array:
    """A copy of `template` for each cell, with its content and its row's number."""

    def file(cell: Any, row: int) -> MediaFile:
        found = replace(template, row=row)
        if isinstance(cell, dict):  # as Hugging Face stores one
            if path := cell.get("path"):
                found = replace(found, described=f"holds {path}, which is")
            cell = cell["bytes"] or (path if may_open else cell["bytes"])
        if not isinstance(cell, str | bytes):
            kind = "audio" if template.is_audio else "image"
            problem = f"(of type {values.type!s:.60}) holds no {kind}'s bytes or path"
            raise found.error(f"{problem}. {advice}")
        return replace(found, content=cell)

    return np.fromiter(map(file, images.cells_of(values), rows.tolist()), object)


def on_threads(function: Callable[[Any], T], cells: Array) -> list[T]:
    pool, threads = _pool(os.getpid())
    runs = np.array_split(cells, min(len(cells), 4 * threads))
    return list(chain.from_iterable(pool.map(lambda run: list(map(function, run)), runs)))


@cache
def _pool(process: int) -> tuple[ThreadPoolExecutor, int]:
    """A pool and its size. Each process has its own, since a fork copies no threads."""
    threads = min(machine.cores(), _MOST_THREADS)
    return ThreadPoolExecutor(threads, "decode"), threads
