"""The few requests that orch makes of a bucket. Each is tried once, and has a timeout."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import IO, Protocol

TIMEOUT = 15  # seconds in which a request must make some progress
PART = 16 * 2**20  # bytes; a larger object is uploaded in parts

Content = bytes | IO[bytes]  # a file is read from its start, a part at a time


def as_file(content: Content) -> IO[bytes]:
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    file.seek(0)
    return file


class RequestFailed(Exception):
    def __init__(self, cause: object, status: int | None = None) -> None:
        super().__init__(" ".join(str(cause).split()))
        self.status = status  # the HTTP status, if the server answered


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    version: str  # S3's ETag, or GCS's generation


class Bucket(Protocol):
    def get(
        self, key: str, offset: int, length: int | None = None, version: str | None = None
    ) -> bytes | None:
        """Read up to `length` bytes from `offset`, all of one version.

        None if the key is absent. If the object is not at `version`, this fails with status 412.
        """

    def stat(self, key: str) -> Entry | None: ...

    def put(self, key: str, data: Content) -> None: ...

    def put_if(self, key: str, data: bytes, version: str | None) -> str | None:
        """Write only if the object is at `version`, or with None, only if it doesn't exist.

        Returns the new version, or None if the condition failed and nothing was written.
        """

    def scan(self, prefix: str, recursive: bool) -> tuple[list[Entry], list[str]]:
        """List the objects under a prefix, and unless `recursive`, the prefixes of its folders."""

    def delete(self, keys: list[str]) -> None:
        """Delete the objects. Keys that don't exist are ignored."""
