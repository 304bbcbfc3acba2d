"""Images: which columns hold them, and decoding and encoding them."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array, single
from orchestrator.formats.files import IMAGE_ENDINGS, File
from orchestrator.formats.plain import plain
from orchestrator.references import is_uri
from orchestrator.storage.store import cannot_write

if TYPE_CHECKING:
    from orchestrator.spec.data import Image
    from orchestrator.spec.media import ImageFormat

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def columns_of(table: pa.Table, image: Image) -> list[str]:
    """Return the columns that hold images, followed by those that hold masks.

    The columns that the job names come first in preference, then columns of bytes, then columns of
    paths with an image's ending. Beside a column of bytes, a path only says where they came from.
    """
    first_values = {name: first_value(table[name]) for name in table.column_names}
    named = [name for name in image.columns or [] if name in first_values]
    masks = [
        name for name in image.masks or [] if isinstance(first_values.get(name), str | bytes | dict)
    ]
    stored = [
        name
        for name, first in first_values.items()
        if isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)
    ]
    paths = [
        name
        for name, first in first_values.items()
        if isinstance(first, str) and first.lower().endswith(IMAGE_ENDINGS)
    ]
    return list(dict.fromkeys([*(named or stored or paths), *masks]))


def holds_paths(column: pa.ChunkedArray) -> bool:
    """Whether a column of images only names their files, as far as its first value shows."""
    first = first_value(column)
    return isinstance(first, str) or (isinstance(first, dict) and not first["bytes"])


def first_value(column: pa.ChunkedArray) -> Any:
    """Return a column's first value that is not null, if its type can hold an image or a path."""
    values = plain(single(column))
    return next(iter(cells_of(values.drop_null()[:1])), None)


def cells_of(values: pa.Array) -> list[Any]:
    """Return each row's bytes, its path, a Hugging Face dict of both, or else None.

    Nested and temporal values become None, because Python can't hold all of Arrow's values, such as
    a date in the year 52951.
    """
    kind = values.type
    if pa.types.is_struct(kind) and "bytes" in kind.names:
        fields = zip(kind.names, values.flatten(), strict=True)
        wanted = {name: cells_of(field) for name, field in fields if name in ("bytes", "path")}
        return [dict(zip(wanted, row, strict=True)) for row in zip(*wanted.values(), strict=True)]
    if pa.types.is_nested(kind) or pa.types.is_temporal(kind):
        return [None] * len(values)
    return list(values.to_pylist())


def located(path: str, folders: Sequence[str]) -> File:
    """Find an image's file. A relative path is tried in each of the folders in turn."""
    path = path.replace("\\", "/")
    if is_uri(path):
        return File(path)
    candidates = [
        f"{folder}/{path}" if is_uri(folder) else os.path.join(folder, path) for folder in folders
    ]
    if os.path.isabs(path):
        if os.path.exists(path):
            return File(path)
        # If the job's files were copied from another machine, the path starts at the copy's root.
        copies = (f"{root}{path}" for root in Path(folders[-1]).parents)
        return File(next(filter(os.path.exists, copies), path))
    for candidate in candidates:
        if is_uri(candidate) or os.path.exists(candidate):
            return File(candidate)
    return File(candidates[0])


def decoded(data: bytes, image: ImageFormat) -> Array:
    """Decode an image to uint8 [height, width, channels], upright and resized to `image.size`."""
    from PIL import Image as Pillow
    from PIL import ImageOps

    size, mode = (image.size[1], image.size[0]), _MODES[image.channels]
    with Pillow.open(io.BytesIO(data)) as opened:
        ImageOps.exif_transpose(opened, in_place=True)
        picture: Pillow.Image = opened
        if picture.mode.startswith("I;16"):  # `convert` would clip it
            picture = Pillow.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if picture.mode != mode:  # each of these steps would otherwise copy the pixels
            picture = picture.convert(mode)
        if picture.size != size:
            picture = picture.resize(size, Pillow.Resampling.BILINEAR)
        return np.frombuffer(picture.tobytes(), np.uint8).reshape(*image.size, image.channels)


def decoded_mask(data: bytes, image: ImageFormat) -> Array:
    """Decode a mask to class ids of [height, width, 1]: its grey levels or palette indices.

    A mask in colour keeps its colours, in the job's channels. Resizing never blends two pixels.
    """
    from PIL import Image as Pillow
    from PIL import ImageOps

    with Pillow.open(io.BytesIO(data)) as opened:
        picture = ImageOps.exif_transpose(opened)
        picture = picture.resize((image.size[1], image.size[0]), Pillow.Resampling.NEAREST)
    if len(picture.getbands()) > 2:
        picture = picture.convert(_MODES[image.channels])
    elif len(picture.getbands()) == 2:  # the second band is transparency
        picture = picture.getchannel(0)
    classes = np.asarray(picture).reshape(*image.size, -1)
    if classes.dtype == bool:  # Pillow stores True as 255
        return (classes.view(np.uint8) > 0).astype(np.uint8)
    return classes if classes.dtype == np.uint8 or picture.mode == "F" else classes.astype(np.int32)


def ending_of(data: bytes) -> str:
    """The usual file ending for an image's bytes."""
    from PIL import Image as Pillow

    with Pillow.open(io.BytesIO(data)) as opened:
        name = (opened.format or "").lower()
    return ".jpg" if name in ("jpeg", "mpo") else f".{name}"


def is_picture(shape: Sequence[int]) -> bool:
    """Return whether an array of this shape can be shown as an image."""
    return (len(shape) == 2 or (len(shape) == 3 and shape[2] in _MODES)) and min(shape[:2]) > 1


def span_of(pictures: Array) -> tuple[float, float]:
    """Guess the values of black and white: 0 and 1, -1 and 1, or 0 and 255."""
    if pictures.dtype == np.uint8 or pictures.max() > 4:
        return 0, 255
    return (-1, 1) if pictures.min() < -0.5 else (0, 1)


def png(picture: Array, span: tuple[float, float]) -> bytes:
    from PIL import Image as Pillow

    levels = (np.nan_to_num(picture.astype(np.float32)) - span[0]) / (span[1] - span[0])
    pixels = np.round(255 * levels.clip(0, 1)).astype(np.uint8)
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    data = io.BytesIO()
    Pillow.fromarray(pixels).save(data, "PNG")
    return data.getvalue()


def write(folder: Path, outputs: Iterable[dict[str, Array]], rows: int) -> int:
    """Write a PNG for each row of each output that is an image. Return the number of rows.

    An output's first batch decides the values of black and white for all its rows.
    """
    spans: dict[str, tuple[float, float]] = {}
    digits = len(str(rows - 1))
    done = 0
    for arrays in outputs:
        pictures = {name: array for name, array in arrays.items() if is_picture(array.shape[1:])}
        if not pictures:
            shapes = ", ".join(str(array.shape[1:]) for array in arrays.values())
            raise JobError(
                f"no output is an image: their shapes are {shapes}. Name a file, like out.csv."
            )
        for name, array in pictures.items():
            span = spans.setdefault(name, span_of(array))
            for row, picture in enumerate(array, done):
                ending = f"-{name}" if len(pictures) > 1 else ""
                path = folder / f"{row:0{digits}}{ending}.png"
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(png(picture, span))
                except OSError as error:
                    raise cannot_write(path, error) from error
        done += len(array)
    return done
