"""Finding operations that TensorFlow refuses to run on a GPU while it must be deterministic."""

from __future__ import annotations

from orchestrator.errors import JobError
from workers.backend.graphs import Graph, nodes_of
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
