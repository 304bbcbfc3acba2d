"""COCO's annotation files, as a table: a row for each image, or for each caption."""

from __future__ import annotations

import json
import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats import decoding
from orchestrator.formats.files import File
from orchestrator.references import is_uri

CLASSES = "classes"
_SLACK = 1.0  # pixels by which a box may pass its image's edge. COCO's own do, by rounding.
_CHUNK_ROWS = 4096
_UNUSED = ("segmentation", "keypoints")  # they would take most of the memory

Record = dict[str, Any]


class CocoReader:
    def __init__(self, file: File) -> None:
        self._table, self.class_names = _parse(file, tuple(file.version()))

    def names(self) -> list[str]:
        return list(self._table.column_names)

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        for start in range(0, len(self._table), _CHUNK_ROWS):
            yield self._table.slice(start, _CHUNK_ROWS)


@lru_cache(1)  # a job opens a file several times, and COCO's take many seconds to parse
def _parse(file: File, version: tuple[int, ...]) -> tuple[pa.Table, list[str]]:
    """Return the rows, and the name of each category. `version` is only for the cache's key."""
    with file.stream() as stream:
        data = stream.read()
    text = data.decode(decoding.encoding(file, data[: decoding.HEAD_BYTES])).lstrip("\ufeff")
    try:
        annotations = _Annotations(file.name, json.loads(text, object_hook=_slimmed))
        return annotations.table(), list(annotations.class_names.values())
    except (TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"its records don't have COCO's types ({error})") from None


def _slimmed(record: Record) -> Record:
    for key in _UNUSED:
        record.pop(key, None)
    return record


class _Annotations:
    def __init__(self, name: str, whole: Record) -> None:
        self._name = name
        self._images = self._by_id(whole.get("images") or [], "image", "file_name")
        categories = self._by_id(whole.get("categories") or [], "category", "name")
        self.class_names = {key: str(each["name"]).strip() for key, each in categories.items()}
        self._objects: dict[Any, list[Record]] = defaultdict(list)  # by their images' ids
        self._captions: dict[Any, list[str]] = defaultdict(list)
        for number, annotation in enumerate(whole.get("annotations") or [], 1):
            self._add(annotation, _place("annotation", annotation, number))
        if not self._images:
            raise JobError(f"{name} lists no images.")

    def table(self) -> pa.Table:
        ids = list(self._images)
        if self._captions:
            ids = [each for each in ids for _ in self._captions[each]]
        images = [self._images[each] for each in ids]
        paths = [image["file_name"].replace("\\", "/") for image in images]
        folder = self._folder_of(paths[0])
        columns = {
            "image": pa.array(
                [path if is_uri(path) else posixpath.join(folder, path) for path in paths]
            ),
            "image_id": pa.array(ids),
            "width": pa.array([image.get("width") for image in images]),
            "height": pa.array([image.get("height") for image in images]),
        }
        if self._objects:
            kinds = {
                "boxes": pa.list_(pa.float32(), 4),
                CLASSES: pa.string(),
                "category_ids": pa.int64(),
                "crowds": pa.int64(),
            }
            for name, kind in kinds.items():
                lists = [[each[name] for each in self._objects[image]] for image in ids]
                columns[name] = pa.array(lists, pa.list_(kind))
        if self._captions:
            columns["caption"] = pa.array(
                [c for each in self._images for c in self._captions[each]]
            )
        return pa.table({k: v for k, v in columns.items() if v.null_count < len(v)})

    def _by_id(self, records: list[Record], kind: str, needed: str) -> dict[Any, Record]:
        found = {}
        for number, record in enumerate(records, 1):
            place = _place(kind, record, number)
            self._require(record, place, "id", needed)
            if record["id"] in found:
                raise self._error(place, "has the id of an earlier one")
            found[record["id"]] = record
        return found

    def _add(self, annotation: Record, place: str) -> None:
        self._require(annotation, place, "image_id")
        image_id = annotation["image_id"]
        if image_id not in self._images:
            raise self._error(place, f'is of the image {image_id!r}, which is not in "images"')
        if "caption" in annotation:
            self._captions[image_id].append(annotation["caption"].strip())
            if "bbox" not in annotation:
                return
        self._require(annotation, place, "bbox", "category_id")
        category = annotation["category_id"]
        if category not in self.class_names:
            raise self._error(place, f'has the category {category!r}, which is not in "categories"')
        self._objects[image_id].append(
            {
                "boxes": self._corners(annotation["bbox"], self._images[image_id], place),
                CLASSES: self.class_names[category],
                "category_ids": int(category),
                "crowds": int(annotation.get("iscrowd") or 0),
            }
        )

    def _corners(self, box: Any, image: Record, place: str) -> list[float]:
        """Left, top, right and bottom, as fractions, since the image will be stretched."""
        self._require(image, f"the image {image['id']!r}", "width", "height")
        width, height = image["width"], image["height"]
        if not isinstance(box, list) or len(box) != 4 or {*map(type, box)} - {int, float}:
            raise self._error(place, f"has the box {box!r:.60}, not [x, y, width, height]")
        if min(box[2:]) < 0:
            raise self._error(place, f"has the box {box}, whose width or height is negative")
        left, top, right, bottom = box[0], box[1], box[0] + box[2], box[1] + box[3]
        fits_across = -_SLACK <= left <= right <= width + _SLACK
        fits_down = -_SLACK <= top <= bottom <= height + _SLACK
        if not (fits_across and fits_down and width > 0 and height > 0):
            raise self._error(
                place,
                f"has the box {box}, which is outside its image {image['file_name']}, of {width} x "
                f"{height} pixels. A box is [x, y, width, height]",
            )
        fractions = left / width, top / height, right / width, bottom / height
        return [min(max(fraction, 0), 1) for fraction in fractions]

    def _folder_of(self, first: str) -> str:
        """The first of the usual folders that has that image. It may be relative to the file's."""
        here, name = posixpath.split(self._name.partition("?")[0])
        split = name.partition(".")[0].rpartition("_")[2]  # as in instances_val2017.json
        inner = ["", split, f"images/{split}", "images", "data"]
        for up, above in ("", here), ("..", posixpath.dirname(here)):
            for folder in inner:
                if File(posixpath.join(above, folder, first)).exists():
                    return posixpath.join(above if is_uri(here) else up, folder)
        return here if is_uri(here) and not os.path.isabs(first) else ""

    def _require(self, record: Record, place: str, *keys: str) -> None:
        for key in keys:
            if record.get(key) is None:
                raise self._error(place, f'has no "{key}"')

    def _error(self, place: str, problem: str) -> JobError:
        return JobError(f"{self._name}: {place} {problem}.")


def _place(kind: str, record: Record, number: int) -> str:
    return f"the {kind} with id {record['id']!r}" if "id" in record else f"{kind} number {number}"
