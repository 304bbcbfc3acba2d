"""A folder on the disk of a cluster's head, as a `Store` on the client."""

from __future__ import annotations

import threading
from typing import IO

from orchestrator.errors import JobError
from orchestrator.remote import wire
from orchestrator.remote.cluster import Cluster
from orchestrator.remote.download import download
from orchestrator.storage.buckets.bucket import Content, as_file

_OVERLAP = 4096  # bytes of a cached file that must match, before new lines are appended to it


class HeadStore:
    """A folder on the head's disk. A read is one HTTP request, but a write needs a Ray job."""

    pace = 0.5

    def __init__(self, cluster: Cluster, path: str) -> None:
        self.location = f"{cluster.name}: {path}"
        self._path = path
        self._unopened_cluster = cluster
        self._is_open = False
        self._cached: dict[str, bytearray] = {}  # the contents of append-only files, by name
        self._lock = threading.Lock()

    def read(self, name: str, offset: int = 0) -> bytes | None:
        data = self._cluster.read(f"{self._path}/{name}")
        return None if data is None else data[offset:]

    def download(self, name: str, file: IO[bytes]) -> bool:
        """Bring a partial copy to its end. Returns False if there is no such file."""
        return download(self._cluster, f"{self._path}/{name}", file)

    def read_appended(self, name: str, offset: int = 0) -> bytes:
        with self._lock:
            return bytes(self._refreshed(name)[offset:])

    def size(self, name: str) -> int:
        with self._lock:
            return len(self._refreshed(name))

    def names(self, folder: str = "") -> list[str]:
        return sorted(name.rstrip("/") for name in self._cluster.entries(f"{self._path}/{folder}"))

    def files(self, folder: str) -> list[str]:
        found = self._cluster.entries(f"{self._path}/{folder}", "**/*")
        return [f"{folder}/{name}" for name in found if not name.endswith("/")]

    def write(self, name: str, data: Content, durable: bool = True) -> None:
        self._change("write", name, as_file(data).read())

    def append(self, name: str, data: bytes) -> None:
        self._change("append", name, data)

    def delete(self, name: str) -> None:
        raise JobError(f"only the head may delete from {self.location}.")

    def seal(self) -> None:
        """Do nothing: on a disk, an appended file is always one plain file."""

    @property
    def _cluster(self) -> Cluster:
        if not self._is_open:
            self._unopened_cluster.open()
            self._is_open = True
        return self._unopened_cluster

    def _change(self, how: str, name: str, data: bytes) -> None:
        self._cluster.call("change", {wire.INPUT: data}, location=self._path, how=how, name=name)

    def _refreshed(self, name: str) -> bytearray:
        """Bring the cached copy of an append-only file up to date, and return it.

        Ray serves either a whole file or its last lines. So ask for more and more lines, until
        they contain the end of the cached copy exactly once. Failing that, read the whole file.
        """
        cached = self._cached.setdefault(name, bytearray())
        path = f"{self._path}/{name}"
        if len(cached) > _OVERLAP:
            overlap = bytes(cached[-_OVERLAP:])
            for new_lines in 16, 256, 4096, 65_536:
                tail = self._cluster.read(path, last_lines=overlap.count(b"\n") + new_lines) or b""
                start = tail.find(overlap)
                if start >= 0 and start == tail.rfind(overlap):
                    cached += tail[start + len(overlap) :]
                    return cached
        cached[:] = self._cluster.read(path) or b""
        return cached
