"""What the reader of every format gives."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar, cast

import pyarrow as pa

from orchestrator.storage.in_place import FileVersion, OnRetry, RangedFile

T = TypeVar("T")

GROUP_BYTES = 4 << 20  # of a row group whose bounds we choose
REQUEST_BYTES = 256 << 10  # about as many as take as long to download as a request takes to make


@dataclass(frozen=True)
class RowGroup:
    start: int  # where it lies in its file, in a unit that the format chooses
    stop: int
    rows: int
    size: int  # about how many bytes its rows take in memory
    members: str = ""  # of a folder: the names and versions of its files, as JSON


# A row group, and a function that returns some of its columns. Any thread may call that.
ScannedGroup = tuple[RowGroup, Callable[[], pa.Table]]


class RowGroupReader:
    """Reads one version of one file. Several threads may call `read` at once.

    A reader may raise `ValueError` or `OSError` for a bad file: the caller adds the file's name.
    """

    schema: pa.Schema | None = None  # if the format stores one

    def __init__(self, file: FileVersion, on_retry: OnRetry, layout: dict[str, Any]) -> None:
        """`layout` is what `scan` has learned and `read` needs. It is stored as JSON."""
        self.layout = layout
        self.lock = threading.RLock()
        self._file = file
        self._on_retry = on_retry

    def names(self) -> list[str]:
        raise NotImplementedError

    def scan(self, columns: Sequence[str]) -> Iterator[ScannedGroup]:
        """Find the row groups, and read as little of the other columns as the format allows."""
        raise NotImplementedError

    def read(self, group: RowGroup, columns: Sequence[str]) -> pa.Table:
        raise NotImplementedError

    def _open(self) -> RangedFile:
        return RangedFile(self._file, self._on_retry)

    def _from_start(self, request_bytes: int = 2 * GROUP_BYTES) -> io.BufferedReader[Any]:
        return io.BufferedReader(self._open(), request_bytes)

    def _bytes_of(self, group: RowGroup) -> bytes:
        """The group's bytes, if its bounds are offsets."""
        return self._open().read_at(group.start, group.stop - group.start)


def once(method: Callable[[Any], T]) -> Callable[[Any], T]:
    """Keep a method's result. In Python 3.11 `cached_property` has all files wait for each one."""
    key = f"once {method.__name__}"

    @wraps(method)
    def call(reader: RowGroupReader) -> T:
        with reader.lock:
            if key not in vars(reader):
                vars(reader)[key] = method(reader)
        return cast(T, vars(reader)[key])

    return call
