"""Writing a model as an ONNX file, and checking that ONNX Runtime computes what TensorFlow does.

The converter leaves an operation that it doesn't know in the graph, and says so only in its log. So
no file is handed over before it has been run.
"""

from __future__ import annotations

import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from orchestrator.errors import JobError, listed
from orchestrator.formats.arrays import Array
from workers.backend import keras_private
from workers.features import onnx_operations, saved_model
from workers.protocols import Arrays

_OPSET = 18
_ROWS = 8
_MODEST = (0, 1)  # the span of the made-up values that nearly any input takes
_WIDER = [(0, 4), (-4, 4)]
_LENGTH = 32  # of any other axis whose size is left open


def write(model: keras.Model, path: Path) -> None:
    if not all(map(importlib.util.find_spec, ["tf2onnx", "onnxruntime"])):
        raise JobError(
            "ONNX needs tf2onnx and onnxruntime. Install them, or orch with its extra `onnx`."
        )
    import onnx

    # Keras's own ONNX export turns a Normalization's statistics into inputs, and has no lookups.
    with tempfile.TemporaryDirectory() as folder:
        try:
            saved_model.write(model, folder)
        except (ValueError, TypeError) as error:
            raise JobError(f"Keras can't export the model for serving: {_gist(error)}.") from None
        saved = tf.saved_model.load(folder)
        _allow_inlining(Path(folder, "saved_model.pb"))
        _convert(folder, path)
    serve = saved.signatures["serving_default"]
    converted = onnx.load(str(path))
    _check_operations(converted.graph)
    _declare_shapes(converted.graph, serve.structured_outputs)
    onnx.save(converted, str(path))
    _check_values(path, serve, _tolerance(model))


def _check_values(path: Path, serve: Any, tolerance: float) -> None:
    """Compare on modest values, and then on wider ones in each input that takes them."""
    specs = serve.structured_input_signature[1]
    modest = {key: _example(spec, _MODEST) for key, spec in specs.items()}
    widened = [modest | {key: _example(specs[key], span)} for key in specs for span in _WIDER]
    session = _session(path)
    for inputs in modest, *widened:
        tensors = {key: tf.constant(values) for key, values in inputs.items()}
        try:
            expected, again = serve(**tensors), serve(**tensors)
        except tf.errors.OpError as error:
            if inputs is not modest:  # as when an Embedding is given a negative id
                continue
            cause = f"the file can't be checked, as the model fails on made-up rows: {_gist(error)}"
            raise _refusal(cause) from None
        found = _run(session, {specs[key].name: values for key, values in inputs.items()})
        for name, tensor in expected.items():
            values = np.asarray(tensor)
            if found[name].shape != values.shape:
                raise _refusal(f"ONNX Runtime gives {name} another shape than Keras")
            is_random = not _is_close(np.asarray(again[name]), values, 0)
            if not (is_random or _is_close(found[name], values, tolerance)):
                raise _refusal(f"ONNX Runtime computes other values for {name} than Keras")


def _allow_inlining(graph_file: Path) -> None:
    """The converter can't see into a function that is marked for XLA, like a grouped Conv2D."""
    saved = saved_model_pb2.SavedModel.FromString(graph_file.read_bytes())
    for function in saved.meta_graphs[0].graph_def.library.function:
        for each in function, *function.node_def:
            for mark in "_XlaMustCompile", "_noinline":
                each.attr.pop(mark, None)
    graph_file.write_bytes(saved.SerializeToString())


def _convert(folder: str, path: Path) -> None:
    """Only the converter's command line takes a SavedModel."""
    import tf2onnx.convert
    import tf2onnx.optimizer

    onnx_operations.register()
    # This pass turns the transposes of a 1x1 image into reshapes, from shapes that may be stale.
    tf2onnx.optimizer.TransposeOptimizer.post_optimize_action = lambda optimizer: None
    own_arguments = sys.argv
    sys.argv = ["tf2onnx", f"--saved-model={folder}", f"--output={path}", f"--opset={_OPSET}"]
    try:
        tf2onnx.convert.main()
    except Exception as error:  # it has no error class of its own
        raise _refusal(f"the model can't be converted to ONNX: {_gist(error)}") from None
    finally:
        sys.argv = own_arguments


def _check_operations(graph: Any) -> None:
    import onnx

    nodes = graph.node
    if unknown := {n.op_type for n in nodes if not onnx.defs.has(n.op_type, n.domain)}:
        raise _refusal(f"the model uses operations that ONNX lacks: {listed(sorted(unknown))}")


def _declare_shapes(graph: Any, outputs: dict[str, tf.TensorSpec]) -> None:
    """Give the outputs TensorFlow's shapes. After a lookup, the converter's are wrong or absent."""
    import onnx

    del graph.value_info[:]  # the shapes of inner tensors, which are only hints
    for output in graph.output:
        shape = outputs[output.name].shape
        sizes = None if shape.rank is None else shape.as_list()
        kind = output.type.tensor_type.elem_type
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, sizes))


def _example(spec: tf.TensorSpec, span: tuple[int, int]) -> Array:
    """Random numbers within that span, or short words."""
    shape = [size or (_LENGTH if axis else _ROWS) for axis, size in enumerate(spec.shape)]
    values = np.random.default_rng(0).uniform(*span, shape)
    if spec.dtype == tf.string:
        return np.where(values < 0.5, "a", "b").astype(object)
    if spec.dtype.is_floating:
        return values.astype(spec.dtype.name)
    return values.round().astype(int).astype(spec.dtype.name)


def _session(path: Path) -> Any:
    import onnxruntime

    try:
        return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no class
        raise _refusal(f"ONNX Runtime can't load the converted model: {_gist(error)}") from None


def _run(session: Any, inputs: Arrays) -> Arrays:
    used = {each.name: inputs[each.name] for each in session.get_inputs()}
    try:
        outputs = session.run(None, used)
    except Exception as error:
        raise _refusal(f"ONNX Runtime can't run the converted model: {_gist(error)}") from None
    return {each.name: values for each, values in zip(session.get_outputs(), outputs, strict=True)}


def _is_close(found: Array, expected: Array, tolerance: float) -> bool:
    if expected.dtype == object:
        return list(map(tf.compat.as_bytes, found.flat)) == list(expected.flat)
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
