"""Writing a model as an ONNX file, and checking that ONNX Runtime computes what Keras does.

The converter leaves an operation that it doesn't know in the graph, and says so only in its log. So
no file is handed over before it has been run.
"""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.src.export.export_utils import get_input_signature

from orchestrator.errors import JobError, listed
from orchestrator.formats.arrays import Array
from workers.backend import keras_private

_OPSET = 18
_ROWS = 3
_LENGTH = 32  # of any other axis whose size is left open
_OTHER_FORMATS = "Export it as a SavedModel, or as a .keras file."


def write(model: keras.Model, path: Path) -> None:
    if not all(map(importlib.util.find_spec, ["tf2onnx", "onnxruntime"])):
        raise JobError(
            "ONNX needs tf2onnx and onnxruntime. Install them, or orch with its extra `onnx`."
        )
    try:
        signature = get_input_signature(model)
        arguments = keras.tree.map_structure(_example, signature)
        expected = _outputs(model, arguments)
        model.export(str(path), "onnx", False, signature, opset_version=_OPSET)
    except Exception as error:  # the converter has no error class of its own
        raise JobError(
            f"the model can't be converted to ONNX: {_gist(error)} {_OTHER_FORMATS}"
        ) from None
    _check_operations(path)
    found = _run(path, keras.tree.flatten(arguments))
    is_random = not all(map(np.array_equal, expected, _outputs(model, arguments)))
    _compare(found, expected, only_shapes=is_random, tolerance=_tolerance(model))


def _example(spec: Any) -> Array:
    """Random values that any input takes: numbers from 0 to 1, the ids 0 and 1, or short words."""
    shape = [size or (_LENGTH if axis else _ROWS) for axis, size in enumerate(spec.shape)]
    values = np.random.default_rng(0).random(shape)
    if spec.dtype == "string":
        return np.where(values < 0.5, "a", "b").astype(object)
    return (values if "float" in spec.dtype else values.round()).astype(spec.dtype)


def _outputs(model: keras.Model, arguments: list[Any]) -> list[Array]:
    tensors = keras.tree.map_structure(keras.ops.convert_to_tensor, arguments)
    return [np.asarray(each) for each in keras.tree.flatten(model(*tensors, training=False))]


def _check_operations(path: Path) -> None:
    import onnx

    nodes = onnx.load(str(path)).graph.node
    if unknown := {n.op_type for n in nodes if not onnx.defs.has(n.op_type, n.domain)}:
        names = listed(sorted(unknown))
        raise JobError(f"the model uses operations that ONNX lacks: {names}. {_OTHER_FORMATS}")


def _run(path: Path, inputs: list[Array]) -> list[Array]:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        return list(session.run(None, dict(zip(names, inputs, strict=True))))
    except Exception as error:  # its errors share no class
        message = f"ONNX Runtime can't run the converted model: {_gist(error)} {_OTHER_FORMATS}"
        raise JobError(message) from None


def _compare(
    found: list[Array], expected: list[Array], only_shapes: bool, tolerance: float
) -> None:
    problem = "ONNX Runtime computes other outputs than Keras"
    if [each.shape for each in found] != [each.shape for each in expected]:
        raise JobError(f"{problem}: their shapes differ. {_OTHER_FORMATS}")
    for ours, theirs in [] if only_shapes else zip(found, expected, strict=True):
        ours, theirs = ours.astype(float), theirs.astype(float)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        if not np.allclose(ours, theirs, 0, tolerance * scale + 1e-6, equal_nan=True):
            gap = np.nanmax(np.abs(ours - theirs))
            raise JobError(f"{problem}: they differ by up to {gap:.3g}. {_OTHER_FORMATS}")


def _tolerance(model: keras.Model) -> float:
    """A share of an output's largest value. The two runtimes round in different places."""
    has_halves = any("16" in layer.compute_dtype for layer in keras_private.all_layers(model))
    return 5e-2 if has_halves else 1e-3


def _gist(error: Exception) -> str:
    return f"{' '.join(str(error).split()):.300}".rstrip(".") + "."
