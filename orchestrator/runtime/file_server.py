"""With no shared disk, a node gets its own copy of the files that it lacks from the driver's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.errors import JobError
from orchestrator.formats import inventory, pretrained
from orchestrator.protocols import RUN_FORMAT, Setup
from orchestrator.storage.cache import cached

_LOAD = 16 << 20  # bytes in one answer

Versions = dict[str, tuple[int, int]]  # of files, by path: the size, and the time of change
Piece = tuple[str, int, int]  # a path, an offset and a size
_CODE, _RUN = "code", "run"  # keys of the inventory, whose other keys are absolute paths


class FileServer:
    """An actor on the driver's node."""

    def __init__(self) -> None:
        self._found: dict[str, Versions] = {}

    def __repr__(self) -> str:
        return "file server"

    def inventory(self, setup: Setup) -> dict[str, Versions]:
        """The files that this machine has of each source, of the code, and of the run."""
        if not self._found:
            spec = setup.spec
            code = setup.code
            paths = {_CODE: list(code.paths()), _RUN: pretrained.local_paths(setup.folder)}
            # Rows that are not the run's own are read by the current rules.
            run_format = RUN_FORMAT if setup.rows else setup.run_format
            for source in filter(inventory.is_local, setup.rows or spec.sources().values()):
                if spec.data.stream and source in spec.data.train:
                    continue  # it is read in place, and may be larger than a node's disk
                with suppress(JobError):  # a worker may have the source, or will report it
                    paths[source] = list(inventory.files_of(source, spec, code.folder, run_format))
            self._found = {name: _versions(each) for name, each in paths.items()}
        return self._found

    def read(self, pieces: list[Piece]) -> list[bytes]:
        def one(path: str, offset: int, size: int) -> bytes:
            with open(path, "rb") as file:
                return os.pread(file.fileno(), size, offset)

        return [one(*piece) for piece in pieces]


def with_local_copies(setup: Setup, file_server: Any) -> tuple[Setup, str]:
    """Copy the files that this node lacks. Returns a setup that uses them, and their folder."""
    found: dict[str, Versions] = file_server.inventory.remote(setup).future().result()
    lacking = {name for name, files in found.items() if _sizes(files) != _sizes(_versions(files))}
    files = {path: version for name in sorted(lacking) for path, version in found[name].items()}
    if not files:
        return setup, ""
    base = cached(["copies", files], partial(_copy, files, file_server), str)

    def moved(source: str) -> str:
        return base + source if source in lacking else source

    if _CODE in lacking or not os.path.isdir(setup.code.folder):
        setup = replace(setup, code=setup.code.moved(base))
    return replace(
        setup,
        spec=setup.spec.located(moved),
        rows=setup.rows and list(map(moved, setup.rows)),
        folder=base + setup.folder if _RUN in lacking else setup.folder,
    ), base


def _copy(files: Versions, file_server: Any, folder: Path) -> None:
    for load in _loads(files):
        pieces = file_server.read.remote(load).future().result()
        for (path, _, _), data in zip(load, pieces, strict=True):
            copy = folder / path.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            with copy.open("ab") as file:
                file.write(data)
    for path, (_, modified) in files.items():  # a stream takes that time for the file's version
        os.utime(folder / path.lstrip("/"), ns=(modified, modified))


def _loads(files: Versions) -> Iterator[list[Piece]]:
    """The files' bytes in order, divided into requests of at most `_LOAD` bytes."""
    load: list[Piece] = []
    room = _LOAD
    for path, (size, _) in files.items():
        for offset in range(0, max(size, 1), _LOAD):
            length = min(_LOAD, size - offset)
            if length > room:
                yield load
                load = []
                room = _LOAD
            load.append((path, offset, length))
            room -= length
    yield load


def _versions(paths: Any) -> Versions:
    statuses = ((path, os.stat(path)) for path in paths if os.path.isfile(path))
    return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses}


def _sizes(files: Versions) -> dict[str, int]:
    return {path: size for path, (size, _) in files.items()}
