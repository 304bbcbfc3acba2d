"""Operations that a GPU refuses, or runs slowly, while it must be deterministic."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from orchestrator.errors import JobError
from workers.backend.graphs import Graph, nodes_of
from workers.backend.optimizers import unwrapped
from workers.backend.patches import overridden
from workers.failures import ALLOW_NONDETERMINISM

# From the checks in the kernels of TensorFlow 2.22. `reports_errors` explains any other refusal.
_REFUSED = {
    "AdjustContrastv2", "Bincount", "CropAndResizeGradBoxes", "CropAndResizeGradImage",
    "DenseBincount", "Dilation2DBackpropFilter", "Dilation2DBackpropInput",
    "FakeQuantWithMinMaxVarsGradient", "FakeQuantWithMinMaxVarsPerChannelGradient",
    "MaxPoolGradWithArgmax", "ResizeNearestNeighborGrad", "SparseTensorDenseMatMul",
}  # fmt: skip


def refuse_nondeterministic(graph: Graph) -> None:
    for node in nodes_of(graph.traced.graph.as_graph_def()):
        if node.op in _REFUSED:
            raise JobError(
                f"the step uses {node.op}, at {node.name!r}, which has no deterministic GPU "
                f"kernel. {ALLOW_NONDETERMINISM}",
                "train.deterministic",
            )


@contextmanager
def without_scatters(optimizer: keras.Optimizer) -> Iterator[None]:
    """Have the optimizer merge an embedding's rows into a dense change, and add that.

    To be deterministic, a scatter on a GPU would copy the whole table to the host and back.
    """
    inner = unwrapped(optimizer)

    def made_dense(assign: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        def assign_dense(variable: Any, change: Any) -> None:
            is_sparse = isinstance(change, tf.IndexedSlices)
            assign(variable, tf.convert_to_tensor(change) if is_sparse else change)

        return assign_dense

    add, subtract = made_dense(inner.assign_add), made_dense(inner.assign_sub)
    with overridden(inner, assign_add=add, assign_sub=subtract):
        yield
