"""Writing a model as an ONNX file, and checking that ONNX Runtime computes what TensorFlow does.

The converter leaves an operation that it doesn't know in the graph, and says so only in its log. So
no file is handed over before it has been run.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError, listed
from orchestrator.formats.arrays import Array
from workers.backend import keras_private
from workers.protocols import Arrays

_OPSET = 18
_ROWS = 3
_LENGTH = 32  # of any other axis whose size is left open


def write(model: keras.Model, path: Path) -> None:
    if not all(map(importlib.util.find_spec, ["tf2onnx", "onnxruntime"])):
        raise JobError(
            "ONNX needs tf2onnx and onnxruntime. Install them, or orch with its extra `onnx`."
        )
    # Keras's own ONNX export turns a Normalization's statistics into inputs, and has no lookups.
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, format="tf_saved_model", verbose=False)
        _convert(folder, path)
        saved = tf.saved_model.load(folder)
    _check_operations(path)

    serve = saved.signatures["serving_default"]
    inputs = {name: _example(spec) for name, spec in serve.structured_input_signature[1].items()}
    found = _run(path, inputs)
    expected, again = (_outputs(serve, inputs) for _ in range(2))
    for name, values in expected.items():
        if found[name].shape != values.shape:
            raise _refusal(f"ONNX Runtime gives {name} another shape than Keras")
        is_random = not np.array_equal(values, again[name])
        if not (is_random or _is_close(found[name], values, _tolerance(model))):
            raise _refusal(f"ONNX Runtime computes other values for {name} than Keras")


def _convert(saved_model: str, path: Path) -> None:
    """Only the converter's command line takes a SavedModel."""
    import tf2onnx.convert

    _add_missing_operations()
    own_arguments = sys.argv
    sys.argv = ["tf2onnx", f"--saved-model={saved_model}", f"--output={path}", f"--opset={_OPSET}"]
    try:
        tf2onnx.convert.main()
    except Exception as error:  # it has no error class of its own
        raise _refusal(f"the model can't be converted to ONNX: {_gist(error)}") from None
    finally:
        sys.argv = own_arguments


@functools.cache
def _add_missing_operations() -> None:
    from tf2onnx.handler import tf_op

    @tf_op("Erfc")
    class Erfc:
        """TensorFlow's GELU is made of this, which is 1 - erf(x)."""

        @classmethod
        def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
            one = graph.make_const(f"{node.name}/one", np.array(1, np.float32))
            like = graph.make_node("CastLike", [one.output[0], node.input[0]])
            erf = graph.make_node("Erf", [node.input[0]])
            node.type = "Sub"
            graph.replace_inputs(node, [like.output[0], erf.output[0]])


def _check_operations(path: Path) -> None:
    import onnx

    nodes = onnx.load(str(path)).graph.node
    if unknown := {n.op_type for n in nodes if not onnx.defs.has(n.op_type, n.domain)}:
        raise _refusal(f"the model uses operations that ONNX lacks: {listed(sorted(unknown))}")


def _example(spec: tf.TensorSpec) -> Array:
    """Random values that any input takes: numbers from 0 to 1, the ids 0 and 1, or short words."""
    shape = [size or (_LENGTH if axis else _ROWS) for axis, size in enumerate(spec.shape)]
    values = np.random.default_rng(0).random(shape)
    if spec.dtype == tf.string:
        return np.where(values < 0.5, "a", "b").astype(object)
    return np.asarray(values if spec.dtype.is_floating else values.round(), spec.dtype.name)


def _outputs(serve: Any, inputs: Arrays) -> Arrays:
    try:
        outputs = serve(**{name: tf.constant(values) for name, values in inputs.items()})
    except tf.errors.OpError as error:
        message = f"the file can't be checked, as the model fails on made-up rows: {_gist(error)}"
        raise _refusal(message) from None
    return {name: np.asarray(values) for name, values in outputs.items()}


def _run(path: Path, inputs: Arrays) -> Arrays:
    import onnxruntime

    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        outputs = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
    except Exception as error:  # its errors share no class
        raise _refusal(f"ONNX Runtime can't run the converted model: {_gist(error)}") from None
    return {each.name: values for each, values in zip(session.get_outputs(), outputs, strict=True)}


def _is_close(found: Array, expected: Array, tolerance: float) -> bool:
    if expected.dtype == object:
        return [text.encode() for text in found.flat] == list(expected.flat)
    found, expected = found.astype(float), expected.astype(float)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return bool(np.allclose(found, expected, 0, tolerance * scale + 1e-6, equal_nan=True))


def _tolerance(model: keras.Model) -> float:
    """A share of an output's largest value. The two runtimes round in different places."""
    has_halves = any("16" in layer.compute_dtype for layer in keras_private.all_layers(model))
    return 5e-2 if has_halves else 1e-3


def _gist(error: Exception) -> str:
    return f"{' '.join(str(error).split()):.300}".rstrip(".")


def _refusal(cause: str) -> JobError:
    return JobError(f"{cause}. Export it as a SavedModel, or as a .keras file.")
