"""The files of a stream: their versions, and the reader of each."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from orchestrator.errors import JobError
from orchestrator.formats.files import File, ImageFolder
from orchestrator.formats.row_groups.columnar import (
    ArrowFileGroups,
    ArrowStreamGroups,
    ParquetGroups,
)
from orchestrator.formats.row_groups.folder import FolderGroups, Member
from orchestrator.formats.row_groups.reader import RowGroupReader
from orchestrator.formats.row_groups.records import TarGroups, TfRecordGroups
from orchestrator.references import child
from orchestrator.storage import in_place
from orchestrator.storage.in_place import FileVersion, OnRetry

_READERS = {"parquet": ParquetGroups, "tfrecord": TfRecordGroups, "tar": TarGroups}


def can_stream(files: Sequence[File]) -> bool:
    return all(file.kind in (*_READERS, "arrow", "images") for file in files)


def check_can_stream(files: Sequence[File]) -> None:
    if others := [file for file in files if not can_stream([file])]:
        raise JobError(
            f"{others[0].name} can only be read from its start, so it can't be streamed. Save it "
            "as Parquet, Arrow, TFRecord or tar shards, or leave data.stream out."
        )


def versions(files: Sequence[File]) -> tuple[list[FileVersion], list[Member]]:
    """The present versions of one source's files; and if it is a folder, those of its images."""
    folder = files[0]
    if not isinstance(folder, ImageFolder):
        return in_place.current([file.name for file in files]), []
    stored = in_place.current([child(folder.name, path) for path in folder.members])
    pairs = zip(folder.members, stored, strict=True)
    members = [(path, each.size, each.version) for path, each in pairs]
    digest = hashlib.sha256(repr(members).encode()).hexdigest()
    return [FileVersion(folder.name, sum(each.size for each in stored), digest)], members


def stamp(file: FileVersion) -> dict[str, Any]:
    """What identifies a streamed file. It has the form of a checksum, but needs no reading."""
    digest = hashlib.sha256(f"{file.size} {file.version}".encode())
    return {"sha256": digest.hexdigest(), "is_streamed": True}


def open_reader(
    kind: str,
    file: FileVersion,
    on_retry: OnRetry,
    layout: dict[str, Any],
    members: Sequence[Member] = (),
) -> RowGroupReader:
    """`layout` is empty until the file has been scanned."""
    if kind == "images":
        return FolderGroups(file, on_retry, members)
    if kind != "arrow":
        return _READERS[kind](file, on_retry, layout)
    if "is_file" not in layout:
        layout["is_file"] = in_place.read(file, 0, 6, on_retry) == b"ARROW1"
    return (ArrowFileGroups if layout["is_file"] else ArrowStreamGroups)(file, on_retry, layout)
