"""Downloading a file from a bucket once, since preparing it takes several passes."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from orchestrator.formats.files import File, Folder
from orchestrator.formats.readers import naming_the_file
from orchestrator.references import child

_REQUEST_BYTES = 16 << 20
_REQUESTS = 16  # at once, for the files of a folder


@contextmanager
def downloaded(file: File, scratch: Path) -> Iterator[File]:
    """The same file, but read from a temporary copy in `scratch`."""
    with tempfile.TemporaryDirectory(".download", dir=scratch) as folder:
        copy = Path(folder, "download")
        if isinstance(file, Folder):
            originals = [File(child(file.name, name)) for name in file.members]
            with ThreadPoolExecutor(_REQUESTS) as threads:
                list(threads.map(_copy, originals, [copy / name for name in file.members]))
        else:
            _copy(file, copy)
        yield replace(file, local_copy=str(copy))


def _copy(file: File, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as copy:
        copy.writelines(_parts_of(file))


def _parts_of(file: File) -> Iterator[bytes]:
    with naming_the_file(file), file.open() as opened:
        while part := opened.read(_REQUEST_BYTES):
            yield part
