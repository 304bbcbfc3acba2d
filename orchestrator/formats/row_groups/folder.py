"""A folder of images. A row group is some of its files, which the group itself lists."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa

from orchestrator.formats import image_folder
from orchestrator.formats.row_groups.reader import (
    REQUEST_BYTES,
    RowGroup,
    RowGroupReader,
    ScannedGroup,
)
from orchestrator.references import child
from orchestrator.storage import in_place
from orchestrator.storage.in_place import FileVersion, OnRetry

_GROUP_IMAGES = 32
_REQUESTS = 4  # at once, for each row group that is being read

Member = tuple[str, int, str]  # a file's path within the folder, its size, and its version


class FolderGroups(RowGroupReader):
    def __init__(
        self, folder: FileVersion, on_retry: OnRetry, members: Sequence[Member] = ()
    ) -> None:
        """Only `names` and `scan` need the `members`."""
        super().__init__(folder, on_retry, {})
        self._members = members

    def names(self) -> list[str]:
        return image_folder.folder_columns(path for path, _, _ in self._members)

    def scan(self, columns: Sequence[str]) -> Iterator[ScannedGroup]:
        for start in range(0, len(self._members), _GROUP_IMAGES):
            members = self._members[start : start + _GROUP_IMAGES]
            size = sum(max(size, REQUEST_BYTES) for _, size, _ in members)
            group = RowGroup(start, start + len(members), len(members), size, json.dumps(members))
            yield group, partial(self.read, group, columns)

    def read(self, group: RowGroup, columns: Sequence[str]) -> pa.Table:
        members = json.loads(group.members)
        paths = [path for path, _, _ in members]
        found = {"label": image_folder.folder_labels(paths)}
        if "image" in columns:
            with ThreadPoolExecutor(_REQUESTS, "stream") as threads:
                contents = pa.array(threads.map(self._content, members), pa.large_binary())
            found["image"] = pa.StructArray.from_arrays([contents, paths], ["bytes", "path"])
        return pa.table(found)

    def _content(self, member: Member) -> bytes:
        path, size, version = member
        file = FileVersion(child(self._file.name, path), size, version)
        return in_place.read(file, 0, size, self._on_retry)
