"""A job's images and audio: which columns have them, and how a sequence model reads them."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from orchestrator.formats import audio, images
from orchestrator.formats.arrays import Array
from orchestrator.spec.data import Data
from orchestrator.spec.media import Frames, Patches


def columns_of(table: pa.Table, data: Data) -> tuple[list[str], list[str]]:
    """The columns of images, and those of audio."""
    sounds = audio.columns_of(table, data.audio) if data.audio else []
    pictures = images.columns_of(table.drop_columns(sounds), data.image) if data.image else []
    return pictures, sounds


def vectors_of(content: bytes, medium: Patches | Frames) -> Array:
    """A file as a sequence of vectors: float16 of [length, medium.width]."""
    if isinstance(medium, Patches):
        pixels = images.decoded(content, medium) / 127.5 - 1
        height, width = medium.patch
        grid = pixels.reshape(-1, height, medium.size[1] // width, width, medium.channels)
        vectors = grid.swapaxes(1, 2)
    else:
        frames = audio.decoded(content, medium)
        vectors = np.pad(frames, [(0, -len(frames) % medium.stack), (0, 0)], "edge")
    return vectors.reshape(-1, medium.width).astype(np.float16)


def flaw_of(error: Exception, is_audio: bool) -> str:
    """Describe a file that failed to decode, in words that can follow "the file is"."""
    if is_audio:
        return f"bad audio: {error}"
    cause = "its format is unknown" if "cannot identify" in str(error) else error
    return f"a corrupt image: {cause}"
