"""Writing a model as a SavedModel that computes `model(x, training=False)`."""

from __future__ import annotations

from typing import Any

import keras

from workers.backend.patches import overridden


def write(model: keras.Model, folder: str) -> None:
    """Keras's export leaves `training` unset, and an augmentation layer then takes it as true.

    The export has no option for it. It looks `__call__` up on the instance, so that is replaced.
    """

    def infer(*args: Any) -> Any:
        return model(*args, training=False)

    with overridden(model, __call__=infer):
        model.export(folder, format="tf_saved_model", verbose=False)
