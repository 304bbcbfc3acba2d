"""Writing a model as a SavedModel that computes `model(x, training=False)`."""

from __future__ import annotations

from typing import Any

import keras


def write(model: keras.Model, folder: str) -> None:
    """Keras's export leaves `training` unset, and an augmentation layer then takes it as true.

    The export has no option for it. It looks `__call__` up on the instance, so that is replaced.
    """

    def infer(*args: Any) -> Any:
        return model(*args, training=False)

    vars(model)["__call__"] = infer
    try:
        model.export(folder, format="tf_saved_model", verbose=False)
    finally:
        del vars(model)["__call__"]
