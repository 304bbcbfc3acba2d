"""Files of named tensors, as other frameworks save their weights: `.safetensors` and `.npz`."""

from __future__ import annotations

import io
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from orchestrator.formats.arrays import Array

ENDINGS = (".safetensors", ".npz")
_DTYPES: dict[str, Any] = {
    "F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16,
    "I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8, "U8": np.uint8, "BOOL": bool,
    "U64": np.uint64, "U32": np.uint32, "U16": np.uint16,
}  # fmt: skip


def read(name: str, data: bytes) -> dict[str, Array]:
    """The tensors in the bytes of a file of that name. A bad file raises `ValueError`."""
    found = _of_npz(data) if name.lower().endswith(".npz") else _of_safetensors(data)
    if not found:
        raise ValueError("it has no arrays of numbers")
    return {key: found[key] for key in sorted(found)}


def _of_safetensors(data: bytes) -> dict[str, Array]:
    """The library's own `numpy.load` knows no bfloat16."""
    try:
        stored = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is cut short, or not a safetensors file ({error})") from None
    found = {}
    for name, tensor in stored:
        if tensor["dtype"] not in _DTYPES:
            raise ValueError(f"{name} is of the type {tensor['dtype']}. Save it as float32")
        array = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        found[name] = array.astype(np.float32) if tensor["dtype"] == "BF16" else array
    return found


def _of_npz(data: bytes) -> dict[str, Array]:
    if not data.startswith(b"PK"):
        raise ValueError("it is not an archive from numpy.savez")
    with np.load(io.BytesIO(data)) as archive:
        arrays = {name: archive[name] for name in archive.files}
    if raw := [name for name, array in arrays.items() if array.dtype.kind == "V"]:
        raise ValueError(
            f"{raw[0]} has a type that .npz loses, such as bfloat16. Save it as float32"
        )
    return {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}
