"""Shuffling a source that is larger than a window, once, while it is prepared.

An epoch only shuffles the rows within each window of blocks. If those held neighbouring rows of a
sorted file, a window would lack whole classes. So the blocks are first mixed on disk: each pass
shuffles groups of blocks that come from all over the data. A pass reads and writes whole blocks,
holds one group in memory, and deletes each block as it reads it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from workers.data import blocks
from workers.data.block_types import to_block
from workers.data.blocks import Columns, bytes_by_row, length_of, rows_of
from workers.data.order import Stream, dealt, generator

ROW_NUMBER = "\0row"  # the column that keeps each row's place in its source, for error messages

_GROUP_BLOCKS = 32
_LEFT_TO_THE_WINDOW = 8  # groups; a window of 64 blocks draws from that many about evenly
_SEED = 0  # not the job's, so that jobs share the prepared copy

Join = Callable[[list[pa.Table]], Columns]


def spilled(source: Iterator[Columns], folder: Path) -> list[Path]:
    """Write each block to a file of its own, with the numbers of its rows."""

    def numbered() -> Iterator[Columns]:
        start = 0
        for columns in source:
            stop = start + length_of(columns)
            yield columns | {ROW_NUMBER: np.arange(start, stop)}
            start = stop

    return _write(numbered(), folder, 0)


def mixed(files: list[Path], join: Join) -> Iterator[Columns]:
    """The rows of those files, in new blocks. `join` gives each column one type."""
    passes = max(1, math.ceil(math.log(len(files) / _LEFT_TO_THE_WINDOW, _GROUP_BLOCKS)))
    for number in range(1, passes):
        files = _write(_one_pass(files, join, number), files[0].parent, number)
    return _one_pass(files, join, passes)


def _one_pass(files: list[Path], join: Join, number: int) -> Iterator[Columns]:
    random = generator(_SEED, Stream.MIXING, number)
    for group in dealt(len(files), -(-len(files) // _GROUP_BLOCKS), random):
        columns = join([_read_and_delete(files[block]) for block in group])
        count = -(-int(bytes_by_row(columns).sum()) // blocks.BLOCK_BYTES)
        order = random.permutation(length_of(columns))
        for rows in np.array_split(order, min(count, len(order))):
            yield rows_of(columns, rows)
        del columns  # before the next group is read


def _write(source: Iterator[Columns], folder: Path, number: int) -> list[Path]:
    files: list[Path] = []
    for columns in source:
        files.append(folder / f"pass-{number}-block-{len(files)}")
        block = to_block(columns)
        with files[-1].open("wb") as file, pa.ipc.new_stream(file, block.schema) as writer:
            writer.write_table(block)
    return files


def _read_and_delete(path: Path) -> pa.Table:
    block = pa.ipc.open_stream(path.read_bytes()).read_all()
    path.unlink()
    return block
