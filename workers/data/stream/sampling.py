"""Drawing a stream's sample, which gives the columns' types and the statistics of numbers."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa

from orchestrator.formats.arrays import Array
from orchestrator.formats.plain import taken
from workers.data.blocks import shares_of
from workers.data.order import Stream, generator
from workers.data.selection import Selection
from workers.data.stream.blocks import spread
from workers.data.stream.fetching import Fetcher
from workers.data.stream.index import Index, IndexedFile, Scan

SAMPLE_BYTES = 16 << 20
_SAMPLE_ROWS = (32, 65_536)  # the fewest and the most
_SAMPLE_GROUPS = (8, 32)
_GROUPS_PER_SAMPLED = 16  # so that the sample adds little to an epoch's download
_MOST_DOWNLOAD = 256 << 20
_TYPE_ROWS = 256  # of rows that are not for training, and so need no statistics
_THREADS = 8


def sampled(index: Index, fetcher: Fetcher, selection: Selection) -> Scan:
    """Rows drawn at random, from row groups that are spread evenly over the files."""
    counts = np.array([located.group.rows for located in fetcher.groups])
    total_bytes = sum(located.group.size for located in fetcher.groups)
    row_bytes = sum(map(_bytes_of, index.files)) / counts.sum()
    if selection.is_training:
        groups = spread(np.arange(len(counts)), _group_count(len(counts), total_bytes))
        wanted = _row_count(row_bytes, selection)
    else:
        groups = np.arange(1)
        wanted = min(_TYPE_ROWS, _row_count(row_bytes, selection))
    shares = shares_of(counts[groups].tolist(), min(1, wanted / counts[groups].sum()))
    random = generator(0, Stream.SAMPLE)
    rows = {
        group: np.sort(random.choice(counts[group], share, replace=False))
        for group, share in zip(groups.tolist(), shares, strict=True)
        if share
    }

    def take(group: int, within: Array) -> pa.Table:
        return taken(fetcher.table(group, index.columns), within)

    with ThreadPoolExecutor(_THREADS, "stream") as threads:
        tables = list(threads.map(take, rows, rows.values()))
    return Scan(replace(index, sampled={g: each.tolist() for g, each in rows.items()}), tables)


def _bytes_of(file: IndexedFile) -> int:
    """The size of a folder's row groups also counts the cost of a request for each image."""
    return file.stored.size if file.kind == "images" else sum(group.size for group in file.groups)


def _group_count(groups: int, total_bytes: int) -> int:
    if total_bytes <= SAMPLE_BYTES:
        return groups
    affordable = max(2, _MOST_DOWNLOAD * groups // total_bytes)
    return min(affordable, int(np.clip(groups // _GROUPS_PER_SAMPLED, *_SAMPLE_GROUPS)))


def _row_count(row_bytes: float, selection: Selection) -> int:
    if image := selection.data.image:
        row_bytes = max(row_bytes, math.prod(image.size) * image.channels)
    return int(np.clip(SAMPLE_BYTES // max(1, row_bytes), *_SAMPLE_ROWS))
