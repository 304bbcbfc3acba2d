"""Refusing to prepare a source that won't fit on the disk, before it has filled it."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.text import size
from workers.data.blocks import Columns, bytes_by_row

_CHECK_BYTES = 32 << 20  # prepared between two checks
_LEFT_FREE = 256 << 20
_MARGIN = 1.5  # later files may be denser than the first, so an estimate must be this far over


def watched(
    chunks: Iterator[tuple[str, Columns]], file_sizes: Mapping[str, int], folder: Path
) -> Iterator[tuple[str, Columns]]:
    """Pass on chunks that are being written to `folder`, each with the name of its file."""
    read_by = dict(zip(file_sizes, accumulate(file_sizes.values()), strict=True))
    total = sum(file_sizes.values())
    written = checked = 0
    for origin, columns in chunks:
        written += _bytes_in(columns)
        if written - checked >= _CHECK_BYTES:
            checked = written
            still_to_come = written * (total / read_by[origin] - 1) if origin in read_by else 0
            if max(still_to_come / _MARGIN, _LEFT_FREE) > shutil.disk_usage(folder).free:
                raise _too_large(written + still_to_come, folder)
        yield origin, columns


def check_download(file_size: int, folder: Path) -> None:
    if file_size > max(_CHECK_BYTES, shutil.disk_usage(folder).free - _LEFT_FREE):
        raise _too_large(file_size, folder)


def _bytes_in(columns: Columns) -> int:
    uneven = {name: array for name, array in columns.items() if array.dtype == object}
    even = sum(array.nbytes for name, array in columns.items() if name not in uneven)
    return even + (int(bytes_by_row(uneven).sum()) if uneven else 0)


def _too_large(needed: float, folder: Path) -> JobError:
    return JobError(
        f"a prepared copy of the data would take {size(needed)} or more, and the disk of orch's "
        f"cache has {size(shutil.disk_usage(folder).free)} left. Set data.stream: true to read the "
        "files in place, or set ORCH_CACHE to a folder on a larger disk."
    )
