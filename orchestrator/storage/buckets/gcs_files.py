"""Arrow's file system for GCS, with random access that works.

Arrow's own files fail with HTTP 416 on a seek to their end, which is how a zip archive such as an
`.npz` is opened. They also hold the GIL while they wait for the server.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any

import pyarrow as pa
from pyarrow import fs

from orchestrator.errors import OrchError
from orchestrator.storage.ranged import RangedReader

ReadRange = Callable[[str, int, int], bytes | None]  # given a key, an offset and a length
_BUFFER = 2**20  # bytes; the least that a request asks for


class GcsFiles(fs.FileSystemHandler):
    """A read-only file system for data sources. Files are opened through ranged requests."""

    def __init__(self, arrow: fs.FileSystem, read: ReadRange) -> None:
        self._arrow = arrow
        self._read = read

    def get_type_name(self) -> str:
        return "gcs"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> Any:
        return self._arrow.get_file_info(paths)

    def get_file_info_selector(self, selector: fs.FileSelector) -> Any:
        return self._arrow.get_file_info(selector)

    def open_input_stream(self, path: str) -> pa.NativeFile:
        return self._arrow.open_input_stream(path, compression=None)

    def open_input_file(self, path: str) -> pa.NativeFile:
        info = self._arrow.get_file_info(path)
        if not info.is_file:
            raise FileNotFoundError(f"gs://{path} is not a file")
        raw = _RangedFile(self._read, path.partition("/")[2], info.size)
        return pa.PythonFile(io.BufferedReader(raw, _BUFFER), mode="r")

    def _refuse(self, *_: Any, **__: Any) -> None:
        raise io.UnsupportedOperation("a data source is read-only")

    create_dir = delete_dir = delete_dir_contents = delete_root_dir_contents = _refuse
    delete_file = move = copy_file = open_output_stream = open_append_stream = _refuse


class _RangedFile(RangedReader):
    def __init__(self, read: ReadRange, key: str, size: int) -> None:
        super().__init__(size)
        self._read = read
        self._key = key

    def read_at(self, offset: int, length: int) -> bytes:
        try:
            data = self._read(self._key, offset, length)
        except OrchError as error:
            raise OSError(str(error)) from error
        if data is None or len(data) != length:
            raise OSError(f"{self._key} was changed or deleted while it was being read")
        return data
