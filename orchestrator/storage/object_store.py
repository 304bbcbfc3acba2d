"""A store on `s3://` or `gs://`, where there is no append, no rename and no lock."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlencode

from orchestrator.errors import JobError, OrchError
from orchestrator.storage.buckets.address import Address, parse
from orchestrator.storage.buckets.bucket import Bucket, Content, Entry, RequestFailed

if TYPE_CHECKING:
    from pyarrow import fs

PATIENCE = 30  # seconds for which a failed request is retried
_FIRST_PAUSE = 0.5  # seconds before the first retry; each later pause is twice as long
_LONGEST_PAUSE = 8
_SEGMENTS = "segments"
_MOST_SEGMENTS = 100  # a file with this many segments is joined, so that listing them stays quick
_JOIN_INTERVAL = 300  # seconds; TensorBoard and other programs see only what has been joined

T = TypeVar("T")
_opening = threading.Lock()


def connect(uri: str) -> tuple[fs.FileSystem, str]:
    """Return Arrow's file system for a URI, and the path within it, to read data sources."""
    import pyarrow as pa  # imported late: it is slow, and a run folder doesn't need it
    from pyarrow import fs

    location = uri.partition("?")[0]
    if location.startswith("file://"):
        return fs.LocalFileSystem(), location.removeprefix("file://")
    address, key = parse(uri)
    try:
        system = _filesystem(address)
    except (OSError, pa.ArrowException) as error:
        raise JobError(f"can't open {location}: {error}") from None
    return system, f"{address.bucket}/{key}".rstrip("/")


@functools.cache
def _filesystem(address: Address) -> fs.FileSystem:
    from pyarrow import fs

    from orchestrator.storage.buckets.gcs_files import GcsFiles

    # Arrow tries S3 three times, but would try GCS for 15 minutes.
    bound = {"retry_limit_seconds": str(PATIENCE)} if address.service == "gs" else {}
    options = urlencode(bound | dict(address.options))
    user = "anonymous@" if address.anonymous else ""
    uri = f"{address.service}://{user}{address.bucket}?{options}"
    system, _ = fs.FileSystem.from_uri(uri)
    if address.service == "s3":
        return system
    return fs.PyFileSystem(GcsFiles(system, ObjectStore(uri).read))


@functools.cache
def _bucket(address: Address) -> Bucket:
    """Return a bucket's client. The libraries are slow to import, so only the needed one is."""
    if address.service == "s3":
        from orchestrator.storage.buckets.s3 import S3Bucket

        return S3Bucket(address)
    from orchestrator.storage.buckets.gcs import GcsBucket

    return GcsBucket(address)


def request(
    address: Address,
    key: str,
    verb: str,
    send: Callable[[Bucket], T],
    patience: float | None = None,
    on_retry: Callable[[str], None] = lambda problem: None,
) -> T:
    """Call `send`, and retry failures that may be temporary. `verb` and `key` are for messages."""
    patience = float(address.option("retry_limit_seconds") or patience or PATIENCE)
    pause = _FIRST_PAUSE
    deadline = None
    while True:
        try:
            with _opening:  # so that threads which start together share one client
                bucket = _bucket(address)
            return send(bucket)
        except RequestFailed as failure:
            problem = f"can't {verb} {address.service}://{address.bucket}/{key}"
            if failure.status == 404:
                raise JobError(f"{problem}: there is no bucket {address.bucket!r}.") from None
            if failure.status in (401, 403):
                raise OrchError(f"{problem}: {failure}. Check the credentials.") from failure
            if deadline is None:
                deadline = time.monotonic() + patience
            left = deadline - time.monotonic()
            if left <= 0:
                raise OrchError(f"{problem}, after {patience:g} s: {failure}") from failure
            on_retry(f"{problem}: {failure}")
        time.sleep(min(pause, left))
        pause = min(2 * pause, _LONGEST_PAUSE)


class ObjectStore:
    """A `Store` in a bucket. Writes are atomic, because an object appears when its upload ends.

    Buckets can't append, so each append writes an object of its own, a segment, at
    `segments/NAME/OFFSET`. `join` merges the segments into the plain file `NAME`. A reader skips
    the segments that the plain file already covers.
    """

    pace = 3.0

    def __init__(self, location: str) -> None:
        path, mark, options = location.partition("?")
        self.location = path.rstrip("/") + mark + options
        self._address, root = parse(location)
        self._root = f"{root}/" if root else ""

    def read(self, name: str, offset: int = 0, length: int | None = None) -> bytes | None:
        return self._request("read", name, lambda bucket, key: bucket.get(key, offset, length))

    def write(self, name: str, data: Content, durable: bool = True) -> None:
        self._request("write", name, lambda bucket, key: bucket.put(key, data))

    def write_if(self, name: str, data: bytes, version: str | None) -> str | None:
        """Write only if the file is at `version`, or with None, only if it doesn't exist.

        Returns the new version, or None if the condition failed.
        """
        return self._request("write", name, lambda bucket, key: bucket.put_if(key, data, version))

    def version(self, name: str) -> str | None:
        entry = self._stat(name)
        return entry.version if entry else None

    def versions(self, folder: str) -> dict[str, str]:
        """Return the version of every file under a folder, by full name, from one listing."""
        return {self._name(entry): entry.version for entry in self._objects(folder)}

    def append(self, name: str, data: bytes) -> None:
        Appender(self, name).append(data)

    def read_appended(self, name: str, offset: int = 0) -> bytes:
        segments = self._segments(name)
        data = bytearray()
        # A segment can outlive its join, so a read from the start always reads the plain file.
        # It is read after the listing, because a join moves bytes from the segments into it.
        if not offset or not any(start <= offset < end for start, end in segments):
            data += self.read(name, offset) or b""
        for start, end in segments:
            reached = offset + len(data)
            if reached >= end:
                continue
            piece = None
            if start <= reached:
                piece = self.read(_segment_name(name, start), reached - start)
            if piece is None:  # the segment has been joined since the listing
                return bytes(data + (self.read(name, reached) or b""))
            data += piece
        return bytes(data)

    def size(self, name: str) -> int:
        return self.extent(name)[0]

    def extent(self, name: str) -> tuple[int, int]:
        """Return the size of an appended file, and the number of its segments."""
        ends = [end for _, end in self._segments(name)]
        plain = self._stat(name)
        return max([plain.size if plain else 0, *ends]), len(ends)

    def join(self, name: str, whole: bytes) -> None:
        """Replace a file's segments with the plain file that they add up to."""
        self.write(name, whole)
        self._delete_objects(f"{_SEGMENTS}/{name}")

    def seal(self) -> None:
        for name in self._segmented_files(""):
            self.join(name, self.read_appended(name))
        self._delete_objects(_SEGMENTS)

    def names(self, folder: str = "") -> list[str]:
        growing = self._children(f"{_SEGMENTS}/{folder}") if folder == "logs" else set()
        return sorted(self._children(folder) | growing)

    def files(self, folder: str) -> list[str]:
        return sorted({*self.versions(folder), *self._segmented_files(folder)})

    def delete(self, name: str) -> None:
        self._delete_objects(name, including_itself=True)

    def _delete_objects(self, folder: str, including_itself: bool = False) -> None:
        def remove(bucket: Bucket, key: str) -> None:
            under, _ = bucket.scan(f"{key}/", recursive=True)
            keys = [entry.key for entry in under]
            if including_itself:
                keys.insert(0, key)
            bucket.delete(keys)

        self._request("delete", folder, remove)

    def _segmented_files(self, folder: str) -> set[str]:
        """Return the names of the files under a folder that have segments."""
        pieces = self.versions(f"{_SEGMENTS}/{folder}")
        return {piece.removeprefix(f"{_SEGMENTS}/").rpartition("/")[0] for piece in pieces}

    def _segments(self, name: str) -> list[tuple[int, int]]:
        """Return the start and end offset of each of a file's segments, in order."""
        entries = self._objects(f"{_SEGMENTS}/{name}")
        sizes = {int(entry.key.rpartition("/")[2]): entry.size for entry in entries}
        return [(start, start + size) for start, size in sorted(sizes.items())]

    def _objects(self, folder: str) -> list[Entry]:
        """List the objects under a folder, without the folder markers of other programs."""
        entries, _ = self._scan(folder, recursive=True)
        return [entry for entry in entries if not entry.key.endswith("/")]

    def _children(self, folder: str) -> set[str]:
        entries, folders = self._scan(folder, recursive=False)
        keys = [entry.key for entry in entries] + [each.removesuffix("/") for each in folders]
        return {key.rpartition("/")[2] for key in keys} - {""}

    def _scan(self, folder: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        inside = f"{folder.rstrip('/')}/" if folder else ""
        return self._request("list", inside, lambda bucket, key: bucket.scan(key, recursive))

    def _stat(self, name: str) -> Entry | None:
        return self._request("read", name, lambda bucket, key: bucket.stat(key))

    def _name(self, entry: Entry) -> str:
        return entry.key.removeprefix(self._root)

    def _request(self, verb: str, name: str, send: Callable[[Bucket, str], T]) -> T:
        key = self._root + name
        return request(self._address, key, verb, lambda bucket: send(bucket, key))


class Appender:
    """Appends to one file, with one request for each append. It must be the file's only writer.

    A failed `append` can safely be repeated with the same data.
    """

    def __init__(self, store: ObjectStore, name: str) -> None:
        self._store = store
        self._name = name
        self._size: int | None = None
        self._segments = 0
        self._own_segments: list[bytes] = []  # kept so that a join needn't read them back
        self._joined_at = time.monotonic()

    def append(self, data: bytes) -> None:
        if self._size is None:
            self._size, self._segments = self._store.extent(self._name)
        is_due = self._segments > 0 and time.monotonic() - self._joined_at > _JOIN_INTERVAL
        if is_due or self._segments >= _MOST_SEGMENTS:
            self._join(self._size)
        self._store.write(_segment_name(self._name, self._size), data)
        self._own_segments.append(data)
        self._size += len(data)
        self._segments += 1

    def _join(self, size: int) -> None:
        own = b"".join(self._own_segments)
        before = size - len(own)
        earlier = self._store.read(self._name) or b""
        if len(earlier) < before:  # an earlier writer has left segments too
            earlier = self._store.read_appended(self._name)
        self._store.join(self._name, earlier[:before] + own)
        self._own_segments = []
        self._segments = 0
        self._joined_at = time.monotonic()


def _segment_name(name: str, start: int) -> str:
    return f"{_SEGMENTS}/{name}/{start:016}"
