"""The disk that a node's streams may use: what they have downloaded, within a limit."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import time
import zlib
from typing import Any

from filelock import FileLock

from orchestrator import machine

FORMAT = 1
_LEFT_FREE = 1 << 30  # bytes of the disk
_EVICTED_PARTS = 16  # one such part of the limit is freed at a time
_PAGE = 4096  # a file takes up whole pages


class StreamCache:
    """The cache is only an aid: a stream gives the same rows with any limit, or with no folder.

    An epoch reads everything once, in a random order. Replacing one of its entries by another
    would gain nothing, so a full cache stays as it is. Only entries that have gone unused since it
    was opened make way. All of a node's processes share the folder and its limit.
    """

    def __init__(self, limit: int) -> None:
        self._folder = machine.cache("stream")
        self._limit = limit
        self._opened = time.time() - 1  # the clock that stamps files is coarser
        self._refused = limit + 1  # the smallest size for which there was no room
        # At least the size of the entries, so that adding one seldom needs a look at them all.
        self._total = self._folder.with_suffix(".bytes")
        with self._lock():
            self._total.write_text(str(self._evict_down_to(limit)))

    def get(self, described: Any) -> memoryview | None:
        """`described` is the key: everything that decides the entry's content, as JSON."""
        path = self._folder / _name(described)
        try:
            os.utime(path)
            stored = memoryview(path.read_bytes())
        except FileNotFoundError:
            return None
        data = stored[:-4]
        # Entries are not synced to the disk, so a node that lost power may have damaged ones.
        return data if stored[-4:] == _checksum(data) else None

    def has_room(self, size: int) -> bool:
        return size < self._refused

    def put(self, described: Any, data: memoryview) -> None:
        """Keep the entry if it fits."""
        if not self.has_room(len(data)):
            return
        with self._lock():
            size = _in_pages(len(data) + 4)
            total = self._known_total()
            if total + size > self._limit:
                total = self._evict_down_to(self._limit - max(size, self._limit // _EVICTED_PARTS))
            is_disk_full = shutil.disk_usage(self._folder).free < _LEFT_FREE + size
            if total + size > self._limit or is_disk_full:
                self._refused = len(data) // 2  # or each slightly smaller one would be tried too
                return
            self._total.write_text(str(total + size))
            draft = self._folder / "draft"
            with draft.open("wb") as file:
                file.writelines([data, _checksum(data)])
            draft.replace(self._folder / _name(described))

    def _known_total(self) -> int:
        try:
            return int(self._total.read_text())
        except (FileNotFoundError, ValueError):  # it was deleted, or its writer was killed
            return self._limit

    def _evict_down_to(self, most: int) -> int:
        """Delete unused entries, the oldest first. Returns the size of those that are left."""
        statuses = {entry.path: entry.stat() for entry in os.scandir(self._folder)}
        total = sum(_in_pages(status.st_size) for status in statuses.values())
        for path, status in sorted(statuses.items(), key=lambda item: item[1].st_mtime):
            is_in_use = status.st_mtime >= self._opened
            if total <= most or (is_in_use and total <= self._limit):
                break
            os.unlink(path)
            total -= _in_pages(status.st_size)
        return total

    def _lock(self) -> FileLock:
        self._folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._folder.with_suffix(".lock"))


def _name(described: Any) -> str:
    return hashlib.sha256(json.dumps([FORMAT, described]).encode()).hexdigest()[:32]


def _checksum(data: memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def _in_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE
