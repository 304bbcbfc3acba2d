"""The weights in Keras's `.keras` and `.h5` files, read without Keras."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from orchestrator.formats.arrays import Array

ENDINGS = (".keras", ".h5", ".hdf5")


class SavedLayer(NamedTuple):
    path: list[str]  # the names of its enclosing layers, below the top model, and then its own
    models: list[str]  # the names in `path` that are models
    arrays: list[Array]


def read(name: str, data: bytes) -> list[SavedLayer]:
    """Return the layers that have weights, given the bytes of a file of that name."""
    import h5py

    if name.lower().endswith(".keras"):
        data = zipfile.ZipFile(io.BytesIO(data)).read("model.weights.h5")
    with h5py.File(io.BytesIO(data)) as root:
        older = root.get("model_weights", root)
        if "layer_names" in older.attrs:
            return list(_of_keras_2(older))
        return list(_of_keras_3(root, [], [], is_root=True))


def widened(array: Any, dtype: str | None) -> Array:
    """NumPy has no bfloat16, which is the upper half of a float32."""
    if dtype != "bfloat16":
        return np.asarray(array)
    return np.asarray((array.view(np.uint16).astype(np.uint32) << 16).view(np.float32))


def _of_keras_3(
    group: Any, path: list[str], models: list[str], is_root: bool = False
) -> Iterator[SavedLayer]:
    """A group with `vars` is a layer; any other only holds layers."""
    if "vars" in group:
        if not is_root:
            path = [*path, str(group["vars"].attrs.get("name", group.name.rpartition("/")[2]))]
            models = [*models, path[-1]] if "layers" in group else models
        own = sorted(group["vars"].items(), key=lambda item: (len(item[0]), item[0]))
        arrays = [widened(each[()], each.attrs.get("dtype")) for _, each in own]
        if arrays and all(array.dtype.kind in "biuf" for array in arrays):
            yield SavedLayer(path, models, arrays)
    for key, inner in group.items():
        if key != "vars" and "optimizer" not in key and hasattr(inner, "items"):
            yield from _of_keras_3(inner, path, models)


def _of_keras_2(root: Any) -> Iterator[SavedLayer]:
    def text(name: str | bytes) -> str:
        return name.decode() if isinstance(name, bytes) else name

    for name in map(text, root.attrs["layer_names"]):
        if arrays := [root[name][text(each)][()] for each in root[name].attrs["weight_names"]]:
            yield SavedLayer([name], [], arrays)
