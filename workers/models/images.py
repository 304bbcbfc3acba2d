"""What the built-in models of images share: their input, scaled by the training rows' pixels."""

from __future__ import annotations

import math

import keras
import numpy as np
from keras import layers

from orchestrator.errors import JobError
from orchestrator.spec.sections import Values
from workers.data.summary import Summary
from workers.models.labels import moments


def image_input(hparams: Values, data: Summary) -> tuple[keras.KerasTensor, keras.KerasTensor]:
    """The model's input, and that with a mean of 0 and a deviation of 1 over all pixels."""
    image = keras.Input(_image_shape(hparams, data), name="all_features")
    mean, std = moments(data, data.features)
    pixel_std = float(np.sqrt(np.mean(std**2) + mean.var())) or 1.0
    return image, layers.Rescaling(1 / pixel_std, -float(mean.mean()) / pixel_std)(image)


def _image_shape(hparams: Values, data: Summary) -> tuple[int, ...]:
    """The image's shape: `hparams.image_shape`, or else the column's, or else a square."""
    rows = [data.example[name].shape[1:] for name in data.features]
    pixels = sum(map(math.prod, rows))
    square = (math.isqrt(pixels),) * 2
    is_one_image = len(rows) == 1 and len(rows[0]) in (2, 3)
    shape = hparams.get("image_shape") or (rows[0] if is_one_image else square)
    if math.prod(shape) != pixels:
        message = (
            f"a row has {pixels:,} numbers. Give the [height, width, channels] that they make."
        )
        raise JobError(message, "hparams.image_shape")
    return (*shape, 1)[:3]
