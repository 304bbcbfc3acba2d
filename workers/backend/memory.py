"""Memory that NumPy and TensorFlow can share without a copy."""

from __future__ import annotations

from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from workers.backend import tf_private

ALIGNMENT = 64  # bytes


def aligned(like: Array) -> Array:
    """Like `np.empty_like`, but aligned so that TensorFlow can use it without a copy."""
    raw = np.empty(like.nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + like.nbytes].view(like.dtype).reshape(like.shape)


def on_host(value: Any) -> Any:
    """A NumPy view of an array or a tensor."""
    return tf_private.numpy_view(value)


def is_on_gpu(value: Any) -> bool:
    """For an array or an eager tensor."""
    return not isinstance(value, np.ndarray) and not value.device.endswith("CPU:0")


def leading(values: Any, count: int) -> Array:
    """The first numbers of a flat array or tensor, as float64. Only those leave a GPU."""
    # A slice of a tensor costs an operation, and a view of the host's memory costs none.
    if is_on_gpu(values):
        values = values[:count]
    numbers: Array = on_host(values)[:count].astype(np.float64)
    return numbers


def bytes_of(array: Array) -> Array:
    """The content of an array, of numbers or of strings, as read-only bytes."""
    if array.dtype == object:
        return np.frombuffer(b"\0".join(array.flat), np.uint8)
    view = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    view.flags.writeable = False
    return view
