"""A worker's GPU: what its bits depend on, and keeping the update deterministic."""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from workers.backend import tf_private

DEVICE = "/GPU:0"  # a worker sees no other
_DRIVER = Path("/proc/driver/nvidia/version")
_UNKNOWN = "unknown"


def platform() -> dict[str, str]:
    import tensorflow as tf

    if not _visible():
        return {"GPU": "none"}
    details = tf.config.experimental.get_device_details(_visible()[0])
    built_for = tf.sysconfig.get_build_info()
    driver = re.search(r"\d+\.\d+[.\d]*", _DRIVER.read_text()) if _DRIVER.exists() else None
    is_overridden = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
    has_tf32 = tf.config.experimental.tensor_float_32_execution_enabled() and not is_overridden
    return {
        "GPU": details.get("device_name", _UNKNOWN),
        "driver": driver[0] if driver else _UNKNOWN,
        "cuDNN": _version("cudnn", built_for.get("cudnn_version", "")),
        "cuBLAS": _version("cublas", built_for.get("cuda_version", "")),
        "TF32": "on" if has_tf32 else "off",
    }


def _version(library: str, built_for: str) -> str:
    """Ask the copy that TensorFlow has loaded, whether that is a wheel's or the system's."""
    try:
        loaded = ctypes.CDLL(f"lib{library}.so.{built_for.partition('.')[0]}", os.RTLD_NOLOAD)
    except OSError:
        return _UNKNOWN
    numbers = [ctypes.c_int() for _ in ("major", "minor", "patch")]
    for kind, number in enumerate(numbers):
        getattr(loaded, f"{library}GetProperty")(kind, ctypes.byref(number))
    return ".".join(str(number.value) for number in numbers)


def updating() -> AbstractContextManager[None]:
    """Wrap each update. Even with `train.deterministic: false`, all workers must make the same."""
    return tf_private.op_determinism() if _visible() else nullcontext()


def copied(array: Any) -> Any:
    """The array as a tensor on the GPU. Text can't go there."""
    import tensorflow as tf

    if array.dtype == object:
        return array
    with tf.device(DEVICE):
        return tf.identity(array)


@cache
def _visible() -> list[Any]:
    import tensorflow as tf

    return list(tf.config.get_visible_devices("GPU"))
