"""What tells one `fit` from another, so that a checkpoint is never taken for another fit's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import google_crc32c
import keras
import numpy as np
import tensorflow as tf

from workers.backend.memory import bytes_of

_INPUTS = ("x", "y", "sample_weight", "validation_data")
_STATEFUL = tf.data.Dataset | keras.utils.PyDataset | Iterator


def has_stateful_input(arguments: dict[str, Any]) -> bool:
    """Reading arrays leaves no trace, but a later fit may go on with the same Dataset."""
    return any(isinstance(arguments[name], _STATEFUL) for name in _INPUTS)


def plain_arguments(arguments: dict[str, Any]) -> str:
    """The arguments that decide the result, but for the input and the callbacks."""
    ignored = (*_INPUTS, "callbacks", "verbose")
    return repr({name: value for name, value in arguments.items() if name not in ignored})


def checksum_of_arrays(arguments: dict[str, Any]) -> int:
    """Of the inputs that are in memory. The others are known only by the batches that they give."""
    given = [arguments[name] for name in _INPUTS if not isinstance(arguments[name], _STATEFUL)]
    checksum = 0
    for leaf in tf.nest.flatten(given, expand_composites=True):
        array = np.asarray(leaf.data if hasattr(leaf, "nnz") else leaf)  # SciPy's sparse matrices
        if array.dtype == object:
            array = np.frombuffer(repr(array.tolist()).encode(), np.uint8)
        checksum = google_crc32c.extend(checksum, bytes_of(array))
    return checksum


def callback_classes(callbacks: Any) -> list[str]:
    given = keras.tree.flatten(getattr(callbacks, "callbacks", callbacks) or [])
    return [type(each).__name__ for each in given]


def learning_rate(model: keras.Model) -> float | None:
    optimizer = getattr(model, "optimizer", None)
    return None if optimizer is None else float(optimizer.learning_rate)
