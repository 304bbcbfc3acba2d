"""Every private name of TensorFlow that orch uses. A lint rule keeps them out of all other modules.

None is read with a default, so a version of TensorFlow that has renamed one fails loudly.
TensorFlow is imported on first use: a worker must set environment variables before that, and
parameter servers, simulators and replay servers never need it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

# This attribute of a `tf.function` keeps the graph optimizer from inlining it into its caller.
NO_INLINE = "_noinline"
# With this one, its operations on variables wait only for their inputs, and not for each other.
NO_AUTOMATIC_ORDER = "_disable_acd"


# The eager context


def is_initialized() -> bool:
    """Has an operation run in this process? Its threads and devices are then fixed."""
    return bool(_context()._initialized)


def session_config() -> Any:
    """The `ConfigProto` that was last set, or None."""
    return _context()._config


def effective_session_config() -> Any:
    """The `ConfigProto` that TensorFlow derives from the one that was set."""
    return _context().config


def set_session_config(config: Any) -> None:
    _context()._config = config


def eager_random_state() -> Any:
    """The state from which eager `tf.random` calls take their seeds, once a seed has been set."""
    return _context()._rng.getstate()


def set_eager_random_state(state: Any) -> None:
    _context()._rng.setstate(state)


def global_seed() -> Any:
    """The very object that `tf.random.set_seed` was last given, or None."""
    return _context()._seed


@contextmanager
def op_determinism(is_on: bool = True) -> Iterator[None]:
    """With it on, kernels are deterministic, and `tf.data` runs its random stages in order."""
    from tensorflow.python.framework import config

    switches = {True: config.enable_op_determinism, False: config.disable_op_determinism}
    was_on = config.is_op_determinism_enabled()
    switches[is_on]()
    try:
        yield
    finally:
        switches[was_on]()


def uses_onednn() -> bool:
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled

    return bool(IsMklEnabled())


@contextmanager
def without_graph_optimizer() -> Iterator[None]:
    """Functions that this thread calls run as they were traced.

    A function that such a one calls, and that is not inlined, is still optimized, by itself: its
    call has recorded the usual settings.
    """
    context = _context()
    usual = context.function_call_options
    context.function_call_options = _options_without_optimizer()
    try:
        yield
    finally:
        context.function_call_options = usual


@cache
def _options_without_optimizer() -> Any:
    from tensorflow.python.eager.context import FunctionCallOptions

    config = _context().config
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return FunctionCallOptions(config_proto=config)


def _context() -> Any:
    from tensorflow.python.eager import context

    return context.context()


# Tensors and graphs


def numpy_view(value: Any) -> Any:
    """Return an array as it is, and an eager tensor as a view. `np.asarray` would copy it."""
    return value if isinstance(value, np.ndarray | np.generic) else value._numpy()


def call_flat(concrete_function: Any, tensors: list[Any], captured: list[Any]) -> Any:
    """Call it without binding and checking its arguments, which takes as long as a small step."""
    return concrete_function._call_flat(tensors, captured)


def parse_function(definition: bytes) -> Any:
    from tensorflow.core.framework.function_pb2 import FunctionDef

    return FunctionDef.FromString(definition)


def add_function(definition: bytes) -> None:
    """Give the runtime a serialised `FunctionDef`, unless it has one of that name."""
    function = parse_function(definition)
    if not _context().has_function(function.signature.name):
        _context().add_function_def(function)


def call_by_name(
    name: str, tensors: list[Any], output_types: list[Any], with_xla: bool = False
) -> list[Any]:
    """Add a call to the current graph, of a function that `add_function` has been given."""
    import tensorflow as tf

    outputs = tf.raw_ops.StatefulPartitionedCall(
        args=tensors,
        Tout=output_types,
        f=tf.compat.v1.NameAttrList(name=name),
        config_proto=_context().function_call_options.config_proto_serialized,
    )
    if with_xla:
        outputs[0].op._set_attr("_XlaMustCompile", tf.compat.v1.AttrValue(b=True))
    return list(outputs)


def written_resources(concrete_function: Any) -> list[Any]:
    """The captured handles, of variables and tables, that the function may change."""
    from tensorflow.python.framework import auto_control_deps_utils

    graph = concrete_function.graph
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    first = len(graph.inputs) - len(concrete_function.captured_inputs)
    return [
        tensor
        for index, tensor in enumerate(concrete_function.captured_inputs, first)
        if tensor.dtype.name == "resource" and index not in read_only
    ]


def lookup_table_class() -> type:
    from tensorflow.python.ops.lookup_ops import StaticHashTable

    found: type = StaticHashTable
    return found


@contextmanager
def watching_resources(on_use: Callable[[Any, Any], None]) -> Iterator[None]:
    """In every thread, call `on_use(handle, variable)` just before a variable is read or changed.

    A traced function doesn't ask for the variables that it has captured. For each of its captured
    inputs, the `variable` is None.
    """
    from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
    from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

    usual_handle = BaseResourceVariable.handle
    usual_call = ConcreteFunction._call_flat

    def handle(variable: Any) -> Any:
        on_use(variable._handle, variable)
        return usual_handle.fget(variable)

    def call(function: Any, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        for each in captured_inputs:
            on_use(each, None)
        return usual_call(function, tensor_inputs, captured_inputs)

    BaseResourceVariable.handle = property(handle)
    ConcreteFunction._call_flat = call
    try:
        yield
    finally:
        BaseResourceVariable.handle = usual_handle
        ConcreteFunction._call_flat = usual_call


def replace_input(operation: Any, index: int, tensor: Any) -> None:
    operation._update_input(index, tensor)


def replace_attribute(operation: Any, name: str, value: Any) -> None:
    operation._set_attr(name, value)


def add_function_to_graph(graph: Any, definition: Any) -> None:
    """Put a `FunctionDef` in the graph's library. The runtime has it while the graph lives."""
    from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction

    add_function(definition.SerializeToString())
    graph._add_function_recursive(AtomicFunction(definition.signature.name, _context(), None))


def create_operation(graph: Any, *args: Any, **kwargs: Any) -> Any:
    """Add an operation to the graph. The arguments are those of the deprecated `create_op`."""
    return graph._create_op_internal(*args, **kwargs)


def is_stateful(operation: Any) -> bool:
    return bool(operation._is_stateful)


def random_op_modules() -> tuple[ModuleType, ModuleType, ModuleType]:
    """The generated wrappers of the stateful, the stateless and the V2 stateless random kernels."""
    from tensorflow.python.ops import (
        gen_random_ops,
        gen_stateless_random_ops,
        gen_stateless_random_ops_v2,
    )

    return gen_random_ops, gen_stateless_random_ops, gen_stateless_random_ops_v2


# `tf.function`


def function_class() -> type:
    """The class of what `tf.function` returns."""
    from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

    found: type = Function
    return found


def uses_autograph(function: Any) -> bool:
    return bool(function._autograph)


def call_with_autograph(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a Python function with its `if` and `for` on tensors converted to graph operations."""
    from tensorflow.python.autograph.core import ag_ctx, converter
    from tensorflow.python.autograph.impl.api import converted_call

    options = converter.ConversionOptions(True, True, optional_features=None)
    with ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED):
        return converted_call(function, args, kwargs, options=options)


# `tf.data`. A stage is one Dataset in a pipeline, such as the result of a `map`.


def stage_kind(stage: Any) -> str:
    """The name of the stage's class, such as `RepeatDataset`."""
    return type(stage).__name__.removeprefix("_")


def stage_inputs(stage: Any) -> list[Any]:
    return list(stage._inputs())


def stage_graphs(stage: Any) -> list[Any]:
    """The traced graph of each function that the stage was given."""
    return [wrapper.function.graph for wrapper in stage._functions()]


def stage_count(stage: Any) -> int:
    """The count that `repeat` or `take` was given. It is negative if there is no limit."""
    return int(stage._count)


def stops_on_empty_dataset(stage: Any) -> bool:
    """The option of that name, of `sample_from_datasets` or `choose_from_datasets`."""
    return bool(stage._stop_on_empty_dataset)


def stage_padding_values(stage: Any) -> Any:
    """The nested tensors with which `padded_batch` pads."""
    return stage._padding_values


def stage_map_graph(stage: Any) -> Any:
    """The traced graph of the function that `flat_map` or `interleave` was given."""
    return stage._map_func.function.graph


def stage_generator(stage: Any) -> Any:
    """The generator function of a `flat_map` stage that `from_generator` made, or else None.

    TensorFlow keeps that function only in closures.
    """
    function = stage._map_func._func
    is_function = inspect.isfunction(function)
    if not is_function or function.__qualname__ != "_from_generator.<locals>.flat_map_fn":
        return None
    get_iterator_id = inspect.getclosurevars(function).nonlocals["get_iterator_id_fn"]
    return inspect.getclosurevars(get_iterator_id).nonlocals["generator_state"]._generator
