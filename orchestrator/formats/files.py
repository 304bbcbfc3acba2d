"""A data file, or a folder that is read as one: its format, its bytes and its version."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import pyarrow as pa
from pyarrow import fs

from orchestrator.formats.listing import filesystem
from orchestrator.formats.partitions import Partition
from orchestrator.protocols import RUN_FORMAT
from orchestrator.references import child, is_uri

# The format of each file ending. `readers.py` has a reader for each, and says how to add one.
KINDS = {
    ".parquet": "parquet", ".pq": "parquet",
    ".arrow": "arrow", ".arrows": "arrow", ".feather": "arrow", ".ipc": "arrow",
    ".csv": "csv", ".tsv": "csv",
    ".jsonl": "jsonl", ".ndjson": "jsonl",
    ".npz": "npz",
    ".tfrecord": "tfrecord", ".tfrecords": "tfrecord", ".tfrec": "tfrecord",
    ".libsvm": "libsvm", ".svm": "libsvm", ".svmlight": "libsvm",
    ".mdb": "lmdb", ".lmdb": "lmdb",
}  # fmt: skip
KINDS_SINCE_FORMAT_2 = ("libsvm", "lmdb")  # a run of format 1 doesn't know their endings
_REQUEST_BYTES = 256 << 10  # the least to ask of a bucket, where each read is a request
IMAGE_ENDINGS = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
AUDIO_ENDINGS = (".wav", ".flac", ".sph")
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


class Status(NamedTuple):
    version: list[int]
    size: int  # bytes


@dataclass(frozen=True)
class File:
    """One data file, on a disk or in an object store, with the settings for reading it."""

    name: str  # its path or URI, as shown to users
    _: KW_ONLY
    encoding: str | None = None  # the job's data.encoding
    run_format: int = RUN_FORMAT  # an old run keeps the reading rules that it began with
    partitions: tuple[Partition, ...] = ()
    found_kind: str | None = None  # the detected format, if the name's ending doesn't give one
    local_copy: str | None = None  # the path of a download, which is read in its place
    known_status: Status | None = field(default=None, compare=False)  # see `with_status`

    @property
    def kind(self) -> str | None:
        """The file's format, as a value of `KINDS`, or None if it is unknown."""
        if self.found_kind:
            return self.found_kind
        kind = _kind_by_ending(self.name)
        return None if self.run_format == 1 and kind in KINDS_SINCE_FORMAT_2 else kind

    def open(self) -> pa.NativeFile:
        """Open the raw bytes for random access."""
        system, path = filesystem(self.local_copy or self.name)
        return system.open_input_file(path)

    def stream(self) -> pa.NativeFile:
        """Open the bytes as a stream, decompressed if the name's ending calls for it."""
        system, path = filesystem(self.local_copy or self.name)
        buffer = _REQUEST_BYTES if is_uri(self.local_copy or self.name) else None
        return system.open_input_stream(path, compression_of(self.name), buffer)

    def exists(self) -> bool:
        system, path = filesystem(self.name)
        return bool(system.get_file_info(path).is_file)

    def with_status(self) -> Self:
        """Return a copy that remembers its version and size, which cost a request in a bucket."""
        return replace(self, known_status=self._look_up_status())

    def version(self) -> list[int]:
        """Return a cheap fingerprint that changes whenever the file does."""
        return (self.known_status or self._look_up_status()).version

    def size(self) -> int:
        return (self.known_status or self._look_up_status()).size

    def described(self) -> list[Any]:
        """Return everything that decides which rows the file gives, as JSON for a cache key."""
        partitions = [[each.name, each.value] for each in self.partitions]
        return [self.name, self.version(), self.encoding, self.run_format, partitions]

    def stamp(self, known: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the file's version and checksum. The file is only read if `known` is stale."""
        version = self.version()
        if known and known.get("version") == version:
            return known
        digest = hashlib.sha256()
        self._update_digest(digest)
        return {"version": version, "sha256": digest.hexdigest()}

    def _look_up_status(self) -> Status:
        if not is_uri(self.name):
            stat = os.stat(self.name)
            return Status([stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns], stat.st_size)
        system, path = filesystem(self.name)
        info = system.get_file_info(path)
        return Status([info.size, info.mtime_ns], info.size)

    def _update_digest(self, digest: Any) -> None:
        with self.open() as file:
            while chunk := file.read(1 << 22):
                digest.update(chunk)


@dataclass(frozen=True)
class Folder(File):
    """A folder of images or of audio, which is read as one table."""

    members: tuple[str, ...] = ()  # paths relative to the folder, in order

    def _look_up_status(self) -> Status:
        versions = self._member_versions()
        named = list(zip(self.members, versions, strict=True))
        digest = hashlib.sha256(repr(named).encode()).digest()
        size = sum(version[0] for version in versions)
        return Status([len(versions), int.from_bytes(digest[:6])], size)

    def _update_digest(self, digest: Any) -> None:
        for name in self.members:
            digest.update(name.encode())
            File(child(self.local_copy or self.name, name))._update_digest(digest)

    def _member_versions(self) -> list[list[int]]:
        if not is_uri(self.name):
            return [File(child(self.name, name)).version() for name in self.members]
        system, path = filesystem(self.name)
        infos = system.get_file_info(fs.FileSelector(path, recursive=True))
        found = {info.path: [info.size, info.mtime_ns] for info in infos}
        return [found.get(f"{path}/{name}", [0, 0]) for name in self.members]


class ImageFolder(Folder):
    @property
    def kind(self) -> str:
        return "images"


class AudioFolder(Folder):
    """Its members include the transcripts."""

    @property
    def kind(self) -> str:
        return "audio"


@lru_cache(16)  # a file is asked several times in a row
def _kind_by_ending(name: str) -> str | None:
    if name.endswith(("lock.mdb", ".mdb-lock", ".lmdb-lock")):
        return None
    unnumbered = re.sub(r"-\d+-of-\d+(?=$|\.\w+$)", "", name.partition("?")[0].lower())
    stem, ending = os.path.splitext(unnumbered)
    if ending not in COMPRESSIONS:
        return KINDS.get(ending)
    kind = KINDS.get(os.path.splitext(stem)[1])
    return kind if kind in ("csv", "jsonl", "tfrecord", "libsvm") else None


def compression_of(name: str) -> str | None:
    """The codec that a file's ending names."""
    path = name.partition("?")[0] if is_uri(name) else name
    return COMPRESSIONS.get(os.path.splitext(path.lower())[1])
