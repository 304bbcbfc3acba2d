"""Decoding the columns of images that are still compressed."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from orchestrator.formats import images
from orchestrator.formats.arrays import Array
from orchestrator.spec.data import Image
from workers.data.blocks import Columns
from workers.data.media_files import MediaFile, on_threads

_WORTH_THREADS = 4096  # bytes or pixels. A smaller image costs mostly time under the GIL.


def holds_pictures(array: Array) -> bool:
    return array.dtype == object and isinstance(array.flat[0], MediaFile)


def decoded(columns: Columns, image: Image | None, folders: Sequence[str] = ()) -> Columns:
    """The same columns, with pixels for pictures. Paths are looked for in `folders`."""
    if image is None:
        return columns
    return {
        name: _pixels(name, array, image, folders) if holds_pictures(array) else array
        for name, array in columns.items()
    }


def _pixels(name: str, pictures: Array, image: Image, folders: Sequence[str]) -> Array:
    read = images.decoded_mask if name in (image.masks or []) else images.decoded

    def decode(picture: MediaFile) -> Array:
        return picture.loaded(folders).decoded(lambda content: read(content, image))

    first = pictures[0].content
    if isinstance(first, bytes) and max(len(first), math.prod(image.size)) < _WORTH_THREADS:
        arrays = list(map(decode, pictures))
    else:
        arrays = on_threads(decode, pictures)
    for array, picture in zip(arrays, pictures, strict=True):
        if array.shape != arrays[0].shape:
            problem = "mixes masks in colour with masks of class numbers. Save them all alike"
            raise picture.error(problem)
    return np.stack(arrays)
