"""Columns of images that are still compressed, and decoding them on several threads."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np

from orchestrator import machine
from orchestrator.errors import JobError
from orchestrator.formats import images
from orchestrator.formats.arrays import Array
from orchestrator.spec.data import Image
from workers.data.blocks import Columns

_MOST_THREADS = 16  # more would only wait for the interpreter's lock
_WORTH_THREADS = 4096  # bytes or pixels. A smaller image costs mostly time under that lock.


@dataclass(frozen=True, slots=True)
class Picture:
    """One cell of a column of images."""

    content: bytes | str  # a file's bytes, or its path
    origin: str
    row: int
    label: str | None = None  # the name of the file that the bytes came from


def holds_pictures(array: Array) -> bool:
    return array.dtype == object and isinstance(array.flat[0], Picture)


def decoded(columns: Columns, image: Image | None, folders: Sequence[str] = ()) -> Columns:
    """The same columns, with pixels for pictures. Paths are looked for in `folders`."""
    if image is None:
        return columns
    return {
        name: _pixels(name, array, image, folders) if holds_pictures(array) else array
        for name, array in columns.items()
    }


def _pixels(name: str, pictures: Array, image: Image, folders: Sequence[str]) -> Array:
    def decode(run: Array) -> list[Array]:
        return [_decode(name, picture, image, folders) for picture in run]

    first = pictures[0].content
    if isinstance(first, bytes) and max(len(first), math.prod(image.size)) < _WORTH_THREADS:
        arrays = decode(pictures)
    else:
        pool, threads = _pool(os.getpid())
        runs = np.array_split(pictures, min(len(pictures), 4 * threads))
        arrays = list(chain.from_iterable(pool.map(decode, runs)))
    for array, picture in zip(arrays, pictures, strict=True):
        if array.shape != arrays[0].shape:
            problem = "mixes masks in colour with masks of class numbers. Save them all alike"
            raise _error(name, picture, problem)
    return np.stack(arrays)


@cache
def _pool(process: int) -> tuple[ThreadPoolExecutor, int]:
    """One for each process, since a forked one has none of its parent's threads; and its size."""
    threads = min(machine.cores(), _MOST_THREADS)
    return ThreadPoolExecutor(threads, "decode"), threads


def _decode(name: str, picture: Picture, image: Image, folders: Sequence[str]) -> Array:
    read = images.decoded_mask if name in (image.masks or []) else images.decoded
    content = picture.content
    what = f"holds {picture.label}, which is" if picture.label else "holds bytes that are"
    try:
        if isinstance(content, str):
            file = images.located(content, folders)
            what = f"names {file.name}, which is"
            with file.open() as opened:
                return read(opened.read(), image)
        return read(content, image)
    except FileNotFoundError:
        raise _error(name, picture, f"{what} not there") from None
    except Exception as error:  # each of Pillow's decoders fails in its own way
        cause = "its format is unknown" if "cannot identify" in str(error) else error
        raise _error(name, picture, f"{what} a corrupt image: {cause}") from None


def _error(name: str, picture: Picture, problem: str) -> JobError:
    return JobError(f"{picture.origin}, row {picture.row}: column {name!r} {problem}.")
