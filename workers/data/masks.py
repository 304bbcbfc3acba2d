"""Telling segmentation masks from pictures among the labels. The two are resized differently."""

from __future__ import annotations

from functools import partial

import numpy as np

from orchestrator.bundle.code import Code
from orchestrator.formats import columns
from orchestrator.formats.arrays import Array
from orchestrator.spec.data import Data
from workers.data.blocks import Columns
from workers.data.prepare import Preparer
from workers.data.selection import Selection

MOST_CLASSES = 32  # distinct values in an image that is taken for a mask by its content alone
_SAMPLE_IMAGES = 16


def with_masks(data: Data, names: list[str]) -> Data:
    assert data.image
    return data.model_copy(update={"image": data.image.model_copy(update={"masks": names})})


def first_rows(preparer: Preparer, data: Data, code: Code) -> Columns:
    """A few training rows, read without preparing the rest."""
    # Apply `data.missing` only if it drops rows, since a dropped row may have no image.
    complete: list[str] | None = []
    if "drop" in str(data.missing):
        complete = [*data.features, *data.targets] if data.features else data.features
    selection = Selection(partial(columns.columns_to_read, data, code), complete, data)
    _, chunk = next(preparer.chunks(data.train, selection, None))
    return {name: array[:_SAMPLE_IMAGES] for name, array in chunk.items()}


def by_content(preparer: Preparer, data: Data, code: Code) -> Data:
    """`data`, with the labels that look like masks in `image.masks`. For use without a model."""
    if not data.image or data.image.masks is not None or not data.label:
        return data
    pictures = first_rows(preparer, data, code)
    labels = [name for name in data.label if name not in (data.features or [])]
    names = [name for name in labels if is_image(pictures.get(name), data)]
    rows = first_rows(preparer, with_masks(data, names), code) if names else {}
    return with_masks(data, [name for name in names if look_like_masks(rows[name])])


def is_image(column: Array | None, data: Data) -> bool:
    if column is None or not data.image:
        return False
    return column.shape[1:] == (*data.image.size, data.image.channels)


def look_like_masks(images: Array) -> bool:
    """Whether each image has only a few distinct values, and far fewer than it has pixels."""
    most = min(MOST_CLASSES, images.shape[1] * images.shape[2] // 4)
    return all(len(np.unique(each.reshape(-1, each.shape[-1]), axis=0)) <= most for each in images)
