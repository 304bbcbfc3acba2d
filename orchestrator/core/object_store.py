"""A store on `s3://` or `gs://`, where there is no append, no rename and no lock."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import parse_qsl, urlencode

import pyarrow as pa
from pyarrow import fs

from orchestrator.core.errors import JobError, OrchError

SCHEMES = ("s3", "gs", "gcs")
PAUSES = (0.5, 2, 8, 20)  # seconds between tries, on top of the client's own quick ones
_SEGMENTS = "segments"
_MOST_SEGMENTS = 100  # of one file; then they are joined, so that listing them stays quick

T = TypeVar("T")


def connect(uri: str) -> tuple[fs.FileSystem, str]:
    """The file system of a URI, and the path within it. Credentials come from the environment."""
    address, _, options = uri.partition("?")
    scheme, _, path = address.partition("://")
    if scheme == "file":
        return fs.LocalFileSystem(), path
    if scheme not in SCHEMES:
        raise JobError(f"can't use {scheme}://. Use a path, s3:// or gs://.")
    authority = path.partition("/")[0]
    user, at, _ = authority.rpartition("@")  # as in gs://anonymous@bucket
    if ":" in user:
        raise JobError(
            "a URI is kept with the run, so it must not hold a secret. Use AWS_* variables."
        )
    try:
        system = _filesystem(scheme, authority, options)
    except (OSError, pa.ArrowException) as error:
        raise JobError(f"can't open {address}: {error}") from None
    return system, path.removeprefix(user + at).rstrip("/")


@functools.cache
def _filesystem(scheme: str, authority: str, options: str) -> fs.FileSystem:
    settings = dict(parse_qsl(options))
    if scheme == "s3":  # given no endpoint, Arrow asks Amazon where the bucket is
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        own = {"endpoint_override": endpoint, "region": endpoint and region}
        settings = {key: value for key, value in own.items() if value} | settings
    return fs.FileSystem.from_uri(f"{scheme}://{authority}?{urlencode(settings)}")[0]


class ObjectStore:
    """An object appears whole when its upload ends, which is all that a checkpoint needs.

    What is appended goes to `segments/NAME/OFFSET`, one object each time. `seal` adds those to the
    plain file, and a reader skips whichever segments the plain file already covers.
    """

    pace = 1.0

    def __init__(self, location: str) -> None:
        address, mark, options = location.partition("?")
        self.location = address.rstrip("/") + mark + options
        self._system, self._root = connect(location)

    def read(self, name: str, offset: int = 0) -> bytes | None:
        def get() -> bytes | None:
            try:
                while True:  # its size and its bytes take a request each, and it may change between
                    with self._system.open_input_file(self._path(name)) as file:
                        file.seek(min(offset, size := file.size()))
                        data = bytes(file.read())
                    if self._system.get_file_info(self._path(name)).size == size:
                        return data
            except FileNotFoundError:
                return None

        return self._patiently("read", name, get)

    def write(self, name: str, data: bytes, durable: bool = True) -> None:
        def put() -> None:
            # All of the data is in hand: had making it failed in here, the part would be published.
            with self._system.open_output_stream(self._path(name), compression=None) as file:
                file.write(data)

        self._patiently("write", name, put)

    def append(self, name: str, data: bytes) -> None:
        segments = self._segments(name)
        self.write(f"{_SEGMENTS}/{name}/{self._end(name, segments):016}", data)
        if len(segments) >= _MOST_SEGMENTS:
            self._join(name)

    def read_appended(self, name: str, offset: int = 0) -> bytes:
        starts = [start for start, size in self._segments(name) if start + size > offset]
        data = bytearray(self.read(name, offset) or b"")  # read second: sealing moves bytes here
        for start in starts:
            if start > (reached := offset + len(data)):
                break  # the one before has just been sealed, so the next read has it
            data += self.read(f"{_SEGMENTS}/{name}/{start:016}", reached - start) or b""
        return bytes(data)

    def size(self, name: str) -> int:
        return self._end(name, self._segments(name))

    def seal(self) -> None:
        for name in self._growing(""):
            self._join(name)
        self.delete(_SEGMENTS)

    def names(self, folder: str = "") -> list[str]:
        plain = {info.base_name for info in self._list(folder)}
        growing = self._list(f"{_SEGMENTS}/{folder}") if folder == "logs" else []
        return sorted(plain | {info.base_name for info in growing})

    def files(self, folder: str) -> list[str]:
        return sorted({*self._plain(folder), *self._growing(folder)})

    def delete(self, name: str) -> None:
        def remove() -> None:
            kind = self._system.get_file_info(self._path(name)).type
            if kind != fs.FileType.NotFound:
                is_file = kind == fs.FileType.File
                (self._system.delete_file if is_file else self._system.delete_dir)(self._path(name))

        self._patiently("delete", name, remove)

    def _plain(self, folder: str) -> list[str]:
        found = self._list(folder, recursive=True)
        return [info.path[len(self._root) + 1 :] for info in found if info.is_file]

    def _growing(self, folder: str) -> set[str]:
        pieces = self._plain(f"{_SEGMENTS}/{folder}")
        return {piece[len(_SEGMENTS) + 1 :].rpartition("/")[0] for piece in pieces}

    def _join(self, name: str) -> None:
        self.write(name, self.read_appended(name))
        self.delete(f"{_SEGMENTS}/{name}")

    def _end(self, name: str, segments: list[tuple[int, int]]) -> int:
        plain = self._patiently("read", name, lambda: self._system.get_file_info(self._path(name)))
        return max([plain.size or 0, *(start + size for start, size in segments)])

    def _segments(self, name: str) -> list[tuple[int, int]]:
        return sorted((int(i.base_name), i.size) for i in self._list(f"{_SEGMENTS}/{name}"))

    def _list(self, folder: str, recursive: bool = False) -> list[Any]:
        selector = fs.FileSelector(self._path(folder), allow_not_found=True, recursive=recursive)
        return self._patiently("list", folder, lambda: list(self._system.get_file_info(selector)))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def _patiently(self, verb: str, name: str, request: Callable[[], T]) -> T:
        for pause in (*PAUSES, None):
            try:
                return request()
            except OSError as error:
                hopeless = any(code in str(error) for code in ("ACCESS_DENIED", "NO_SUCH_BUCKET"))
                if pause is None or hopeless:
                    raise OrchError(f"can't {verb} {self._path(name)}: {error}") from error
                time.sleep(pause)
        raise AssertionError("unreachable")
