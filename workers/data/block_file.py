"""Prepared rows: one file of Arrow blocks, of which only a window is ever in memory."""

from __future__ import annotations

import bisect
import io
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, dropwhile
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa

from orchestrator.formats.arrays import Array
from orchestrator.protocols import RUN_FORMAT
from workers.data import cutting, mixing
from workers.data.batching import Batching
from workers.data.block_types import BlockTypes, to_block
from workers.data.blocks import Blocks, Columns, Reader, Stamps, length_of, rows_of
from workers.data.mixing import ROW_NUMBER
from workers.data.windows import WindowReader


class BlockFile(Blocks):
    def __init__(self, index: dict[str, Any], file: pa.NativeFile, mapped: pa.NativeFile) -> None:
        """`file` serves whole blocks. `mapped` has the same bytes, and serves single rows."""
        self._index = index
        self._file = file
        self._mapped = mapped
        self._types = BlockTypes.from_json(index)
        self.counts = index["counts"]
        self.stamps = index["stamps"]
        self.dtypes = self._types.dtypes
        self.longest = self._types.longest
        self.extents = self._types.extents

    @classmethod
    def open(cls, folder: Path) -> Self:
        """The file is kept open, so it stays readable even if the cache is cleared."""
        path = str(folder / "blocks.arrows")
        index = json.loads((folder / "index.json").read_text())
        return cls(index, pa.OSFile(path), pa.memory_map(path))

    @classmethod
    def in_memory(cls, chunks: Iterable[tuple[str, Columns]], stamps: Stamps) -> Self:
        sink = io.BytesIO()
        index = _write(sink, chunks, RUN_FORMAT, mix_in=None)
        file = pa.BufferReader(sink.getvalue())
        return cls(index | {"stamps": stamps}, file, file)

    def load(
        self, blocks: Sequence[int], names: Sequence[str] | None = None, wanted: Array | None = None
    ) -> Columns:
        tables = []
        starts = accumulate((self.counts[block] for block in blocks), initial=0)
        for block, start in zip(blocks, starts, strict=False):
            table = self._read(block, self._file)
            if self._mask:
                table = table.filter(self._mask(block))
            if wanted is not None:
                table = table.filter(wanted[start : start + len(table)])
            tables.append(table)
        return self._types.arrays(tables, names or list(self.dtypes))

    def take(self, rows: Array) -> Columns:
        """Only the pages of the file that hold those rows are read."""
        order = np.argsort(rows, kind="stable")
        starts = np.cumsum([0, *self.counts])
        blocks = np.searchsorted(starts, rows[order], "right") - 1
        tables = []
        for block in np.unique(blocks).tolist():
            within = rows[order][blocks == block] - starts[block]
            if self._mask:
                within = np.flatnonzero(self._mask(block))[within]
            tables.append(self._read(block, self._mapped).take(within))
        return rows_of(self._types.arrays(tables, list(self.dtypes)), np.argsort(order))

    def reader(
        self,
        batching: Batching,
        seed: int | None,
        encode: Callable[[Columns], Columns],
        epochs: int,
    ) -> Reader:
        return WindowReader(self, batching, seed, encode)

    def _cells(self, block: int, name: str) -> list[Any]:
        return list(self._read(block, self._file)[name].to_pylist())

    def _place(self, block: int, row: int) -> str:
        table = self._read(block, self._file)
        if ROW_NUMBER in table.column_names:
            row = table[ROW_NUMBER][row].as_py()
        else:
            row += sum(self._index["counts"][:block])
        starts, origins = zip(*self._index["origins"], strict=True)
        which = bisect.bisect_right(starts, row) - 1
        row -= starts[which]
        # Small files are read together, under the name of the first.
        for origin in dropwhile(lambda name: name != origins[which], self.stamps):
            if row < self.stamps[origin].get("rows", math.inf):
                break
            row -= self.stamps[origin]["rows"]
        kept = " of those kept" if "dropped" in self.stamps[origin] else ""
        return f"{origin}, row {row + 1}{kept}"

    def _read(self, block: int, file: pa.NativeFile) -> pa.Table:
        """A whole block, whatever the subset."""
        start, stop = self._index["offsets"][block : block + 2]
        data = file.get_stream(start, stop - start).read_buffer(stop - start)
        return pa.ipc.open_stream(data).read_all()


def write(
    folder: Path,
    chunks: Iterable[tuple[str, Columns]],
    stamps: Stamps,
    run_format: int = RUN_FORMAT,
    shuffles: bool = False,
) -> None:
    """Write chunks of rows, each with the name of its source. Reading them fills in `stamps`.

    `shuffles` says that each epoch takes the rows in a random order, so a large source is mixed.
    """
    with (folder / "blocks.arrows").open("wb") as file:
        index = _write(file, chunks, run_format, mix_in=folder if shuffles else None)
        file.flush()
        os.fsync(file.fileno())
    (folder / "index.json").write_text(json.dumps(index | {"stamps": stamps}))


def _write(
    file: IO[bytes], chunks: Iterable[tuple[str, Columns]], run_format: int, mix_in: Path | None
) -> dict[str, Any]:
    """Returns the index."""
    types = BlockTypes()
    origins: list[tuple[int, str]] = []  # each source's first row, and its name

    def rows() -> Iterator[Columns]:
        start = 0
        for origin, columns in types.learn(chunks):
            if not origins or origins[-1][1] != origin:
                origins.append((start, origin))
            start += length_of(columns)
            yield columns
        if run_format > 1:
            types.keep_integers_exact()

    def join(tables: list[pa.Table]) -> Columns:
        numbers = np.concatenate([table[ROW_NUMBER].to_numpy() for table in tables])
        return types.arrays(tables, list(types.dtypes)) | {ROW_NUMBER: numbers}

    blocks, is_large = cutting.cut(rows(), run_format)
    if is_large and mix_in:
        blocks = mixing.mixed(mixing.spilled(blocks, mix_in), join)
    counts, offsets = [], [0]
    for block in map(to_block, blocks):
        with pa.ipc.new_stream(file, block.schema) as writer:
            writer.write_table(block)
        counts.append(len(block))
        offsets.append(file.tell())
    return {"counts": counts, "offsets": offsets, "origins": origins, **types.to_json()}
