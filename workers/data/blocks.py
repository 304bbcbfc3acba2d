"""Prepared rows on disk: one file of Arrow blocks, of which only a window is ever in memory."""

from __future__ import annotations

import bisect
import copy
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from orchestrator.core.errors import JobError
from orchestrator.core.tables.arrays import Array, to_arrow, to_numpy
from workers.data.order import Stream, generator

BLOCK_BYTES = 2 << 20
WINDOW_BLOCKS = 64

Columns = dict[str, Array]


class Blocks:
    """The rows of one source, or a part of them."""

    def __init__(self, folder: Path) -> None:
        self._index = json.loads((folder / "index.json").read_text())
        self._file = pa.OSFile(str(folder / "blocks.arrows"))  # open, it outlives a cleared cache
        self._split: tuple[int, list[int], bool] | None = None
        self.counts: list[int] = self._index["counts"]
        self.stamps: dict[str, dict[str, Any]] = self._index["stamps"]
        self.dtypes = {name: np.dtype(dtype) for name, dtype in self._index["dtypes"].items()}

    @property
    def rows(self) -> int:
        return sum(self.counts)

    def load(self, blocks: Sequence[int]) -> Columns:
        """Those blocks' rows, one block after another."""
        tables = [self._read(block) for block in blocks]
        schema = pa.unify_schemas([t.schema for t in tables], promote_options="permissive")
        whole = pa.concat_tables(t if t.schema == schema else t.cast(schema, False) for t in tables)
        return {n: to_numpy(whole[n]).astype(dtype, copy=False) for n, dtype in self.dtypes.items()}

    def split(self, fraction: float, seed: int) -> tuple[Self, Self]:
        """The rows to train on, and that fraction held out at random from every block."""
        ends = [round(fraction * end) for end in accumulate(self.counts, initial=0)]
        held = [after - before for before, after in pairwise(ends)]
        if not 0 < sum(held) < self.rows:
            message = f"of {self.rows} rows, this leaves none to train or none to evaluate on."
            raise JobError(message, "data.eval_fraction")
        kept, held_out = copy.copy(self), copy.copy(self)
        kept.counts = [count - out for count, out in zip(self.counts, held, strict=True)]
        held_out.counts = held
        kept._split, held_out._split = (seed, held, False), (seed, held, True)
        return kept, held_out

    def first_text(self, name: str) -> str:
        """Where a column first holds what can't be a number; or else, numbers written as text."""
        whole = copy.copy(self)
        whole._split = None
        values = (v for b in range(len(self.counts)) for v in whole._read(b)[name].to_pylist())
        odd = ((row, value) for row, value in enumerate(values) if not _is_number(value))
        row, value = next(odd, (0, whole._read(0)[name][0].as_py()))
        starts, origins = zip(*self._index["origins"], strict=True)
        which = bisect.bisect_right(starts, row) - 1
        return f"{origins[which]}, row {row - starts[which] + 1}, holds {value!r:.40}"

    def _read(self, block: int) -> pa.Table:
        start, stop = self._index["offsets"][block : block + 2]
        data = os.pread(self._file.fileno(), stop - start, start)
        table = pa.ipc.open_stream(data).read_all()
        if self._split is None:
            return table
        seed, held, wanted = self._split
        is_held = generator(seed, Stream.SPLIT, block).permutation(len(table)) < held[block]
        return table.filter(is_held == wanted)


def write(folder: Path, chunks: Iterable[tuple[str, Columns]], stamps: dict[str, Any]) -> None:
    """Cut chunks of rows, each with the name of its source, into blocks of equally many rows."""
    index: dict[str, Any] = {"counts": [], "offsets": [0], "origins": [], "dtypes": {}}
    with (folder / "blocks.arrows").open("wb") as file:
        for block in _recut(_described(chunks, index)):
            with pa.ipc.new_stream(file, block.schema) as writer:
                writer.write_table(block)
            index["counts"].append(len(block))
            index["offsets"].append(file.tell())
        file.flush()
        os.fsync(file.fileno())
    (folder / "index.json").write_text(json.dumps(index | {"stamps": stamps}))


def row_bytes(columns: Columns) -> int:
    """A row's nominal size. It ignores number types, so that formats agree on the order of rows."""

    def size(array: Array) -> int:
        if array.dtype != object:
            return 4 * math.prod(array.shape[1:])
        first = array[:64]
        return sum(64 + len(v) if isinstance(v, str | bytes) else 64 for v in first.flat) // len(
            first
        )

    return max(1, sum(map(size, columns.values())))


def _is_number(value: Any) -> bool:
    try:
        np.asarray(value, float)
    except (TypeError, ValueError):
        return False
    return str(value).isascii()


def _described(chunks: Iterable[tuple[str, Columns]], index: dict[str, Any]) -> Iterator[Columns]:
    """Note where each source starts and what type each column needs, and see that they agree."""
    kinds: dict[str, str] = {}
    rows = 0
    for origin, columns in chunks:
        if not index["origins"] or index["origins"][-1][1] != origin:
            index["origins"].append((rows, origin))
        for name, array in columns.items():
            kind = (
                f"{'numbers' if array.dtype.kind in 'biuf' else 'text'} of shape {array.shape[1:]}"
            )
            if kinds.setdefault(name, kind) != kind:
                raise JobError(
                    f"{origin}: from row {rows - index['origins'][-1][0] + 1}, column {name!r} "
                    f"holds {kind}, but the rows before hold {kinds[name]}."
                )
            index["dtypes"][name] = np.result_type(array, index["dtypes"].get(name, array)).str
        rows += len(next(iter(columns.values())))
        yield columns


def _recut(chunks: Iterator[Columns]) -> Iterator[pa.Table]:
    size, left = 0, None
    for columns in chunks:
        size = size or max(1, BLOCK_BYTES // row_bytes(columns))
        if left is not None:
            columns = {name: np.concatenate([left[name], columns[name]]) for name in left}
        rows = len(next(iter(columns.values())))
        for start in range(0, rows - size + 1, size):
            yield _table({name: array[start : start + size] for name, array in columns.items()})
        left = {name: array[rows - rows % size :] for name, array in columns.items()}
    if left is not None and len(last := _table(left)):
        yield last


def _table(columns: Columns) -> pa.Table:
    """Booleans go as bytes, which Arrow can join with the integers of another block."""
    plain = {k: v.view(np.uint8) if v.dtype == bool else v for k, v in columns.items()}
    return pa.table({name: to_arrow(array) for name, array in plain.items()})
