"""Checking a traced step for what passes between a shard's rows and the whole batch unseen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import Any

import tensorflow as tf

from workers.whole_batch.plan import Unsplittable

_WHOLE = 0  # the region of the code that sees the whole batch
_CROSSING = -1  # of the operations that move tensors between regions, and of gradients
_LOOKUPS = ("GatherV2", "ResourceGather", "GatherNd", "ResourceGatherNd")
_READS_ONLY_SHAPE = ("Shape", "ShapeN", "Size", "Rank")
_KEEPS_VARIABLE = ("ReadVariableOp", "Identity", "Cast")


class Regions:
    """Notes for each operation whether it was traced for the whole batch, or in a row-wise call."""

    def __init__(self, graph: tf.Graph) -> None:
        self._graph = graph
        self._of_operation: list[int] = []
        self._current = _CROSSING
        self._numbers = count(1)
        self._names = {_WHOLE: "the step"}
        self._state: set[tf.Operation] = set()

    def whole(self) -> AbstractContextManager[None]:
        return self._entered(_WHOLE)

    def crossing(self) -> AbstractContextManager[None]:
        return self._entered(_CROSSING)

    def call_of(self, layer_name: str) -> AbstractContextManager[None]:
        region = next(self._numbers)
        self._names[region] = f"the layer {layer_name!r}"
        return self._entered(region)

    def allow(self, values: Iterable[Any]) -> None:
        """These are the values of variables, such as batch norm's, which any region may read."""
        self._state.update(each.op for each in values if tf.is_symbolic_tensor(each))

    def check(self, arrays: Iterable[tf.Tensor]) -> None:
        """`arrays` are the shard's rows."""
        self._mark()
        handles = {id(variable.handle) for variable in self._graph.trainable_variables}
        trainable = {inner.op for outer, inner in self._graph.captures if id(outer) in handles}
        region = dict(zip(self._graph.get_operations(), self._of_operation, strict=True))
        from_rows = {array.op for array in arrays}
        for op in (each for each in region if each.type not in _READS_ONLY_SHAPE):
            for source in (tensor.op for tensor in op.inputs if tensor.op in from_rows):
                from_rows.add(op)
                regions = region[source], region[op]
                if _CROSSING not in regions and len(set(regions)) > 1 and source not in self._state:
                    maker, user = (self._names[each] for each in regions)
                    raise Unsplittable(
                        f"{user} uses a tensor of {maker} that was neither an argument nor a result"
                    )
            is_lookup = op.type in _LOOKUPS and op.inputs[1].op in from_rows
            if is_lookup and region[op] == _WHOLE and _variable_of(op.inputs[0]) in trainable:
                # Every shard would give those slices, and Adam squares each before it adds them.
                raise Unsplittable("the step looks up rows of a weight outside a row-wise layer")

    @contextmanager
    def _entered(self, region: int) -> Iterator[None]:
        self._mark()
        outer = self._current
        self._current = region
        try:
            yield
        finally:
            self._mark()
            self._current = outer

    def _mark(self) -> None:
        new = len(self._graph.get_operations()) - len(self._of_operation)
        self._of_operation += [self._current] * new


def _variable_of(tensor: tf.Tensor) -> tf.Operation:
    while tensor.op.type in _KEEPS_VARIABLE:
        tensor = tensor.op.inputs[0]
    return tensor.op
