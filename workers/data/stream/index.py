"""What a scan has found out about a stream. The run stores it, so no later worker scans again."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter

from orchestrator.errors import JobError
from orchestrator.formats.columns import Header
from orchestrator.formats.row_groups.reader import RowGroup
from orchestrator.storage.in_place import FileVersion

FORMAT = 1


@dataclass(frozen=True)
class IndexedFile:
    source: int  # which of the sources it belongs to
    stored: FileVersion
    kind: str
    header: int  # which of the index's headers it has
    partitions: dict[str, str | None]
    layout: dict[str, Any]  # for its reader
    groups: list[RowGroup]


@dataclass(frozen=True)
class Tally:
    """A column's values over all the rows."""

    values: list[tuple[int | str, int]] | None  # sorted, each with its count; None if too many
    one_hot: list[int] | None  # if it is a one-hot label, the count of each class


@dataclass(frozen=True)
class Index:
    """Its row groups are numbered through all the files."""

    sources: list[str]
    columns: list[str]  # those that are read, as the job spells them
    text: list[str]  # those of them that hold text
    headers: list[Header]
    files: list[IndexedFile]
    tallies: dict[str, Tally]
    sampled: dict[int, list[int]] = field(default_factory=dict)  # the sample's rows, by row group
    sorted_by: list[str] = field(default_factory=list)  # the columns that look sorted in it

    def to_json(self) -> bytes:
        return TypeAdapter(Index).dump_json(self)

    @staticmethod
    def from_json(text: bytes) -> Index:
        return TypeAdapter(Index).validate_json(text)

    def at(self, sources: Sequence[str]) -> Index:
        """The same index on a node that has its own copy of the files, under another folder."""

        def moved(file: IndexedFile) -> IndexedFile:
            old, new = self.sources[file.source], sources[file.source]
            shared = len(os.path.commonprefix([old[::-1], new[::-1]]))  # noqa: RUF071
            name = new[: len(new) - shared] + file.stored.name[len(old) - shared :]
            return replace(file, stored=replace(file.stored, name=name))

        if list(sources) == self.sources:
            return self
        return replace(self, sources=list(sources), files=list(map(moved, self.files)))


@dataclass(frozen=True)
class Scan:
    index: Index
    sample: list[pa.Table]  # as the files store them: one for each entry of `index.sampled`


def packed(scans: dict[str, Scan]) -> bytes:
    """A zip archive, with a folder for each scan."""
    packing = io.BytesIO()
    with zipfile.ZipFile(packing, "w") as archive:
        archive.writestr("format", str(FORMAT))
        for key, scan in scans.items():
            archive.writestr(f"{key}/index.json", scan.index.to_json(), zipfile.ZIP_DEFLATED, 1)
            for group, table in zip(scan.index.sampled, scan.sample, strict=True):
                archive.writestr(f"{key}/{group}.arrows", to_bytes(table))
    return packing.getvalue()


def unpacked(data: bytes) -> dict[str, Scan]:
    archive = zipfile.ZipFile(io.BytesIO(data))
    if int(archive.read("format")) > FORMAT:
        raise JobError("a later release of orch has scanned this run's stream. Upgrade orch.")
    scans = {}
    for name in archive.namelist():
        key, _, file = name.partition("/")
        if file == "index.json":
            index = Index.from_json(archive.read(name))
            sample = [from_bytes(archive.read(f"{key}/{group}.arrows")) for group in index.sampled]
            scans[key] = Scan(index, sample)
    return scans


def to_bytes(table: pa.Table) -> memoryview:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return memoryview(sink.getvalue()).cast("B")


def from_bytes(data: bytes | memoryview) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()
