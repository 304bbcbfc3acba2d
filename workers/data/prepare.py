"""From the sources that a job names to `Blocks`: once on each node, then from its cache."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.core.errors import JobError
from orchestrator.core.references import is_function
from orchestrator.core.tables import readers
from orchestrator.core.tables.arrays import BadRow, to_numpy, to_table
from orchestrator.core.tables.files import File, expand
from workers.data import blocks
from workers.data.blocks import Blocks, Columns
from workers.data.cache import cached

Stamps = dict[str, Any]
Chunks = Iterator[tuple[str, Columns]]  # each with the name of its source


@dataclass(frozen=True)
class Selection:
    """Which columns to take from a source."""

    choose: Callable[[Sequence[str], str], list[str]]  # from its columns and its name
    complete: Sequence[str] | None  # those in which a missing value is refused; None for all


@dataclass(frozen=True)
class Preparer:
    call: Callable[[str], Any]  # runs a function that returns rows
    attempt: str
    note: Callable[[str], None]

    def prepare(self, sources: list[str], selection: Selection) -> Blocks:
        parts = [p for s in sources for p in ([s] if is_function(s) else expand([s]))]
        chosen = [
            selection.choose(readers.column_names(p), p.name) for p in parts if isinstance(p, File)
        ]
        return self.blocks(
            parts, [chosen, selection.complete], partial(self._chunks, parts, selection)
        )

    def blocks(
        self, parts: Sequence[File | str], reading: Any, chunks: Callable[[Stamps], Chunks]
    ) -> Blocks:
        """`reading` tells apart the ways to read the parts. `chunks` reads, and stamps, them."""

        def write(folder: Path) -> None:
            stamps: Stamps = {}
            blocks.write(folder, chunks(stamps), stamps)

        # A function may return anything, so its rows are only shared within one attempt.
        attempt = None if all(isinstance(part, File) for part in parts) else self.attempt
        described = [[p.name, p.version()] if isinstance(p, File) else p for p in parts]
        return cached([blocks.BLOCK_BYTES, described, reading], write, Blocks, attempt)

    def _chunks(self, parts: list[File | str], selection: Selection, stamps: Stamps) -> Chunks:
        names: list[str] = []
        total = 0
        for part in parts:
            origin = part.name if isinstance(part, File) else part
            self.note(f"reading {origin}")
            if isinstance(part, File):
                stamps[origin] = part.stamp()
                names = _same(names, selection.choose(readers.column_names(part), origin), origin)
                tables = readers.read(part, names)
            else:
                table = to_table(self.call(part), origin)
                names = _same(names, selection.choose(table.column_names, origin), origin)
                tables = iter([table.select(names)] if len(table) else [])
            digest, row = hashlib.sha256(), 0
            for table in tables:
                columns = _arrays(table, selection.complete, origin, row)
                if not isinstance(part, File):
                    _update(digest, columns)
                row += len(table)
                yield origin, columns
            stamps.setdefault(origin, {"sha256": digest.hexdigest()})
            total += row
        if not total:
            raise JobError(f"{origin} has no rows.")


def _same(before: list[str], names: list[str], origin: str) -> list[str]:
    if before and (odd := sorted(set(before) ^ set(names))):
        has = "has" if odd[0] in names else "lacks"
        raise JobError(f"{origin} {has} a column {odd[0]!r}, unlike the files before it.")
    return before or names


def _arrays(table: pa.Table, complete: Sequence[str] | None, origin: str, before: int) -> Columns:
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            columns[name] = to_numpy(column, complete is None or name in complete)
        except BadRow as flaw:
            raise JobError(
                f"{origin}, row {before + flaw.row + 1}: column {name!r} {flaw}. Mend or drop the "
                "row, or leave the column out with data.features."
            ) from None
    return columns


def _update(digest: Any, columns: Columns) -> None:
    for name, array in columns.items():
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        plain = array.dtype.kind in "biuf"
        digest.update(np.ascontiguousarray(array) if plain else repr(array.tolist()).encode())
