"""The variables, tables and graphs of a shipped step, as a worker holds them.

A graph is handed to TensorFlow's runtime as it is. Nothing is rebuilt in Python, so even a large
model loads in a moment.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from workers.backend import tf_private
from workers.backend.graphs import Tensors, caller_of, to_tensor
from workers.programs.variables import copy_on_write, storable
from workers.protocols import Arrays, SavedArrays
from workers.shipped.messages import ShippedGraph, ShippedStep, Values
from workers.whole_batch.running import LoadedSegments


class Resources:
    """As a `StatePart`, this is what a worker hands to another that joins the group."""

    def __init__(self, step: ShippedStep) -> None:
        for module in step.modules:
            import_module(module)
        self.variables = [tf.Variable(tf.zeros(shape, dtype)) for shape, dtype in step.variables]
        self.handles = [variable.handle for variable in self.variables]
        self.handles += [_lookup_table(keys, values) for keys, values in step.tables]

    def captured_by(self, shipped: ShippedGraph) -> Tensors:
        return [
            self.handles[each] if isinstance(each, int) else tf.convert_to_tensor(each)
            for each in shipped.captured
        ]

    def assign(self, values: Values) -> None:
        for index, value in values.items():
            self.variables[index].assign(to_tensor(value), read_value=False)

    def read(self, indices: tuple[int, ...]) -> Values:
        return {index: np.asarray(self.variables[index].numpy()) for index in indices}

    def get(self) -> Arrays:
        return {
            f"variable.{i}": storable(copy_on_write(each)) for i, each in enumerate(self.variables)
        }

    def set(self, arrays: SavedArrays) -> None:
        for index, variable in enumerate(self.variables):
            self.assign({index: arrays[f"variable.{index}"].view(variable.dtype.as_numpy_dtype)})


class LoadedGraph:
    def __init__(self, shipped: ShippedGraph, resources: Resources) -> None:
        _add_functions(shipped.functions)
        self._shipped = shipped
        self._output_types = list(map(tf.as_dtype, shipped.output_types))
        self.captured = resources.captured_by(shipped)
        signature = [tf.TensorSpec(None, dtype) for dtype in shipped.input_types]
        self._run = caller_of(self.call, signature)

    def __call__(self, *arrays: Any) -> Tensors:
        return self._run(*arrays)

    def call(self, *tensors: tf.Tensor) -> Tensors:
        """Add a call of this graph to the one that is being traced."""
        inputs = [*tensors, *self.captured]
        return tf_private.call_by_name(self._shipped.name, inputs, self._output_types)

    def definition(self) -> Any:
        """Its `FunctionDef`, or None if running it once more would be noticed."""
        shipped = self._shipped
        is_pure = shipped.is_repeatable and not shipped.writes_variables
        return tf_private.parse_function(shipped.functions[-1]) if is_pure else None


def load_segments(shipped: ShippedGraph, resources: Resources) -> LoadedSegments:
    assert shipped.segments
    _add_functions(shipped.segments.definitions)
    return LoadedSegments(shipped.segments, resources.captured_by(shipped))


def _add_functions(functions: list[bytes]) -> None:
    try:
        for function in functions:
            tf_private.add_function(function)
    except tf.errors.NotFoundError as error:
        cause = error.message.partition(" in binary")[0]
        raise JobError(
            f"the step uses an operation that the workers lack: {cause}. Move the layer that "
            "needs it into the input pipeline."
        ) from None


def _lookup_table(keys: Any, values: Any) -> tf.Tensor:
    keys, values = (
        tf.constant(each, tf.string if each.dtype == object else None) for each in (keys, values)
    )
    handle = tf.raw_ops.AnonymousHashTable(key_dtype=keys.dtype, value_dtype=values.dtype)
    tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)
    return handle
