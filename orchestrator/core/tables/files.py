"""From a source as the job names it (file, folder, glob or URI) to its files."""

from __future__ import annotations

import fnmatch
import glob
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow import fs

from orchestrator.core.errors import JobError, listed
from orchestrator.core.references import child, is_uri, no_such_path

KINDS = {
    ".parquet": "parquet", ".pq": "parquet",
    ".arrow": "arrow", ".arrows": "arrow", ".feather": "arrow", ".ipc": "arrow",
    ".csv": "csv", ".tsv": "csv",
    ".jsonl": "jsonl", ".ndjson": "jsonl",
    ".npz": "npz",
    ".tfrecord": "tfrecord", ".tfrecords": "tfrecord", ".tfrec": "tfrecord",
}  # fmt: skip
IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


@dataclass(frozen=True)
class File:
    name: str  # its path or URI, as shown to users

    @property
    def kind(self) -> str | None:
        unsharded = re.sub(r"-\d+-of-\d+(?=$|\.\w+$)", "", self.name.partition("?")[0].lower())
        stem, ending = os.path.splitext(unsharded)
        if ending not in _COMPRESSIONS:
            return KINDS.get(ending)
        kind = KINDS.get(os.path.splitext(stem)[1])
        return kind if kind in ("csv", "jsonl", "tfrecord") else None

    def open(self) -> pa.NativeFile:
        system, path = _filesystem(self.name)
        return system.open_input_file(path)

    def stream(self) -> pa.NativeFile:
        """Its bytes, decompressed."""
        system, path = _filesystem(self.name)
        compression = _COMPRESSIONS.get(os.path.splitext(path.lower())[1])
        return system.open_input_stream(path, compression=compression)

    def exists(self) -> bool:
        system, path = _filesystem(self.name)
        return bool(system.get_file_info(path).is_file)

    def version(self) -> list[int]:
        """Cheap to get, and it changes whenever the file does."""
        if not is_uri(self.name):
            status = os.stat(self.name)
            return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        system, path = _filesystem(self.name)
        info = system.get_file_info(path)
        return [info.size, info.mtime_ns]

    def stamp(self, known: dict[str, Any] | None = None) -> dict[str, Any]:
        """Its version and its checksum. The file is only read if `known` is out of date."""
        version = self.version()
        if known and known.get("version") == version:
            return known
        self._feed(digest := hashlib.sha256())
        return {"version": version, "sha256": digest.hexdigest()}

    def _feed(self, digest: Any) -> None:
        with self.open() as file:
            while chunk := file.read(1 << 22):
                digest.update(chunk)


@dataclass(frozen=True)
class ImageFolder(File):
    """A folder of images, which is read as one table."""

    images: tuple[str, ...] = ()  # their paths within it, in order

    @property
    def kind(self) -> str:
        return "images"

    def version(self) -> list[int]:
        versions = [(name, File(child(self.name, name)).version()) for name in self.images]
        return [len(versions), int.from_bytes(hashlib.sha256(repr(versions).encode()).digest()[:6])]

    def _feed(self, digest: Any) -> None:
        for name in self.images:
            digest.update(name.encode())
            File(child(self.name, name))._feed(digest)


def expand(sources: Iterable[str], any_kind: bool = False) -> list[File]:
    """The files of some sources, each folder or glob in the order of its names."""
    files = []
    for source in sources:
        try:
            names, is_folder = _remote(source) if is_uri(source) else _local(source)
        except (OSError, pa.ArrowInvalid) as error:
            raise JobError(f"can't list {source}: {error}") from None
        found = [
            file for file in map(File, sorted(names)) if file.kind or any_kind or not is_folder
        ]
        pictures = sorted(n for n in names if n.partition("?")[0].lower().endswith(IMAGE_ENDINGS))
        if is_folder and pictures and not found:
            inside = len(source.partition("?")[0].rstrip("/")) + 1
            found = [
                ImageFolder(
                    source,
                    tuple(
                        n.partition("?")[0][inside:] if is_uri(n) else n[inside:] for n in pictures
                    ),
                )
            ]
        if not found:
            raise JobError(f"{source} has no images, and no data files ({listed(KINDS, 20)}).")
        if unknown := [file.name for file in found if not (file.kind or any_kind)]:
            raise JobError(
                f"can't tell the format of {unknown[0]}. Use one of: {listed(KINDS, 20)}."
            )
        files += found
    return files


def _filesystem(name: str) -> tuple[fs.FileSystem, str]:
    if not is_uri(name):
        return fs.LocalFileSystem(), os.path.abspath(name)
    from orchestrator.core.object_store import connect

    return connect(name)


def _local(source: str) -> tuple[list[str], bool]:
    if os.path.isfile(source):
        return [source], False
    if os.path.isdir(source):
        names = glob.glob("**", root_dir=source, recursive=True)
        paths = (os.path.join(source, name) for name in names if not _is_hidden(name))
        return list(filter(os.path.isfile, paths)), True
    folder = source
    while not os.path.isdir(folder):  # its real folders may have brackets in their names
        folder = os.path.dirname(folder) or "."
    pattern = os.path.relpath(source, folder)
    if not glob.has_magic(pattern):
        raise JobError(no_such_path(source))
    paths = (os.path.join(folder, n) for n in glob.glob(pattern, root_dir=folder, recursive=True))
    return list(filter(os.path.isfile, paths)), False


def _remote(source: str) -> tuple[list[str], bool]:
    address, mark, options = source.partition("?")
    base = re.sub(r"/[^/]*\*.*", "", address).rstrip("/")
    system, path = _filesystem(base + mark + options)
    kind = system.get_file_info(path).type
    if kind == fs.FileType.File:
        return [source], False
    if kind == fs.FileType.NotFound:
        raise JobError(f"{base} doesn't exist.")
    found = system.get_file_info(fs.FileSelector(path, recursive=True))
    tails = [info.path[len(path) :] for info in found if info.is_file]
    names = [base + tail for tail in tails if not _is_hidden(tail)]
    if "*" in address:
        names = fnmatch.filter(names, address)
    return [name + mark + options for name in names], "*" not in address


def _is_hidden(relative: str) -> bool:
    return any(part.startswith((".", "_")) for part in relative.split("/"))
