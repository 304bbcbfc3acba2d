"""From the sources that a job names to `Blocks`: once on each node, then from its cache."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout

from orchestrator.core import machine
from orchestrator.core.errors import JobError
from orchestrator.core.references import is_function
from orchestrator.core.store import cannot_write
from orchestrator.core.tables import readers
from orchestrator.core.tables.arrays import BadRow, to_numpy, to_table
from orchestrator.core.tables.files import File, expand
from workers.data import blocks
from workers.data.blocks import Blocks, Columns

FORMAT = 1
_KEEP_FILES = 14 * 24 * 3600  # seconds since an entry was last used
_KEEP_FUNCTIONS = 24 * 3600  # theirs serve one start of one run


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
        lasting = all(isinstance(part, File) for part in parts)
        folder = machine.cache("data") / _key(parts, selection, None if lasting else self.attempt)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                _evict(folder.parent)
                self._write(folder, parts, selection)
            os.utime(folder)
            return Blocks(folder)

    def _write(self, folder: Path, parts: list[File | str], selection: Selection) -> None:
        draft = folder.with_suffix(".draft")
        stamps: dict[str, Any] = {}
        try:
            draft.mkdir(exist_ok=True)
            blocks.write(draft, self._chunks(parts, selection, stamps), stamps)
            draft.rename(folder)
        except OSError as error:
            if error.filename is not None and not str(error.filename).startswith(str(draft)):
                raise  # from the user's function
            raise cannot_write(
                f"the data cache, {folder.parent} (set by ORCH_CACHE)", error
            ) from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _chunks(
        self, parts: list[File | str], selection: Selection, stamps: dict[str, Any]
    ) -> Iterator[tuple[str, Columns]]:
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


def _key(parts: list[File | str], selection: Selection, attempt: str | None) -> str:
    """A function may return anything, so its rows are only shared within one attempt."""
    described = [
        [p.name, p.version(), selection.choose(readers.column_names(p), p.name)]
        if isinstance(p, File) else p
        for p in parts
    ]  # fmt: skip
    key = json.dumps([FORMAT, blocks.BLOCK_BYTES, described, selection.complete, attempt])
    return f"{'function' if attempt else 'files'}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"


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


def _evict(cache: Path) -> None:
    for lock in cache.glob("*.lock"):
        entry = lock.with_suffix("")
        longest = _KEEP_FUNCTIONS if entry.name.startswith("function") else _KEEP_FILES
        try:
            if time.time() - (entry if entry.exists() else lock).stat().st_mtime > longest:
                with FileLock(lock, timeout=0):
                    for folder in entry, entry.with_suffix(".draft"):
                        shutil.rmtree(folder, ignore_errors=True)
                    lock.unlink()
        except (Timeout, FileNotFoundError):
            continue  # another process is using it, or has just removed it
