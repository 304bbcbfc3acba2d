"""Reading parts of users' files where they are, on a disk or in a bucket, at a fixed version."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from orchestrator.errors import JobError
from orchestrator.references import is_uri
from orchestrator.storage.buckets.address import parse
from orchestrator.storage.buckets.bucket import Bucket, RequestFailed
from orchestrator.storage.object_store import request
from orchestrator.storage.ranged import RangedReader

PATIENCE = 300  # seconds for which a failed read is retried. To give up is to end a whole run.
_GAP = 64 << 10  # bytes between two ranges that are cheaper to read than to ask for apart

OnRetry = Callable[[str], None]  # it is told what failed


@dataclass(frozen=True)
class FileVersion:
    """One version of a file."""

    name: str  # its path or URI
    size: int
    version: str  # S3's ETag, GCS's generation, or on a disk the time of the last write


def local_path(name: str) -> str | None:
    path = name.removeprefix("file://")
    return None if is_uri(path) else path


def current(names: Sequence[str]) -> list[FileVersion]:
    """The present versions of one source's files. A bucket tells them all in one listing."""
    if local_path(names[0]) is not None:
        return [_on_disk(name) for name in names]
    address, _ = parse(names[0])
    keys = [parse(name)[1] for name in names]
    prefix = os.path.commonprefix(keys)  # noqa: RUF071, since a bucket lists by characters
    if len(keys) == 1:  # the credentials may allow no listing
        entries = [request(address, prefix, "read", lambda bucket: bucket.stat(prefix))]
    else:
        entries = [*request(address, prefix, "list", lambda bucket: bucket.scan(prefix, True)[0])]
    found = {entry.key: entry for entry in entries if entry}
    if gone := [name for name, key in zip(names, keys, strict=True) if key not in found]:
        raise _gone(gone[0])
    pairs = zip(names, map(found.__getitem__, keys), strict=True)
    return [FileVersion(name, entry.size, entry.version) for name, entry in pairs]


def read(file: FileVersion, offset: int, length: int, on_retry: OnRetry) -> bytes:
    """Raises a `JobError` if the file is no longer at its version."""
    length = min(length, file.size - offset)
    if length <= 0:
        return b""
    if local_path(file.name) is not None:
        return _read_from_disk(file, offset, length)
    address, key = parse(file.name)

    def get(bucket: Bucket) -> bytes:
        try:
            data = bucket.get(key, offset, length, file.version)
        except RequestFailed as failure:
            if failure.status == 412:
                raise _changed(file.name) from None
            raise
        if data is None:
            raise _gone(file.name)
        if len(data) != length:
            raise RequestFailed(f"it sent {len(data):,} bytes of {length:,}")
        return data

    return request(address, key, "read", get, PATIENCE, on_retry)


class RangedFile(RangedReader):
    """A file in which each read is a request, unless `fetch` has brought those bytes already."""

    def __init__(self, file: FileVersion, on_retry: OnRetry) -> None:
        super().__init__(file.size)
        self._file = file
        self._on_retry = on_retry
        self._fetched: list[tuple[int, bytes]] = []  # each with its offset

    def fetch(self, ranges: Iterable[range]) -> None:
        """Read those ranges now. Ranges that lie close together share a request."""
        merged: list[range] = []
        for each in sorted(ranges, key=lambda each: each.start):
            if merged and each.start <= merged[-1].stop + _GAP:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, each.stop))
            else:
                merged.append(each)
        self._fetched = [(each.start, self.read_at(each.start, len(each))) for each in merged]

    def read_at(self, offset: int, length: int) -> bytes:
        for start, data in self._fetched:
            if start <= offset and offset + length <= start + len(data):
                return data[offset - start : offset - start + length]
        return read(self._file, offset, length, self._on_retry)


def _on_disk(name: str) -> FileVersion:
    try:
        status = os.stat(name.removeprefix("file://"))
    except FileNotFoundError:
        raise _gone(name) from None
    return FileVersion(name, status.st_size, str(status.st_mtime_ns))


def _read_from_disk(file: FileVersion, offset: int, length: int) -> bytes:
    try:
        with open(file.name.removeprefix("file://"), "rb") as opened:
            opened.seek(offset)
            data = opened.read(length)
    except FileNotFoundError:
        raise _gone(file.name) from None
    if _on_disk(file.name) != file:  # after the read, so that a write during it shows too
        raise _changed(file.name)
    return data


def _changed(name: str) -> JobError:
    return JobError(
        f"{name} has changed since the run began, so its rows may not be the same. Start a new "
        "run, and leave its files alone while it streams them."
    )


def _gone(name: str) -> JobError:
    where = "" if local_path(name) is None else f" from the node {os.uname().nodename}"
    return JobError(
        f"{name} is gone{where}. A stream is read in place, so every node needs its files for as "
        "long as the run lasts."
    )
