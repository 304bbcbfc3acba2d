"""Reading a folder of images as a table of paths, labelled by their subfolders."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from orchestrator.formats.files import ImageFolder

_CHUNK_ROWS = 4096


class FolderReader:
    """Reads a folder as the columns `image`, a path, and `label`, the image's top subfolder."""

    def __init__(self, folder: ImageFolder) -> None:
        self._folder = folder

    def names(self) -> list[str]:
        return folder_columns(self._folder.members)

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for start in range(0, len(self._folder.members), _CHUNK_ROWS):
            names = self._folder.members[start : start + _CHUNK_ROWS]
            yield pa.table({"image": names, "label": folder_labels(names)})


def folder_columns(paths: Iterable[str]) -> list[str]:
    return ["image", *label_columns(paths)]


def label_columns(paths: Iterable[str]) -> list[str]:
    """A folder has a column of labels only if it has subfolders."""
    return ["label"] if any("/" in path for path in paths) else []


def folder_labels(paths: Iterable[str]) -> pa.Array:
    return pa.array(
        [path.partition("/")[0] if "/" in path else None for path in paths], pa.string()
    )
