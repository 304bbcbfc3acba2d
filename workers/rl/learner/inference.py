"""Running the policy: a small one runs in the simulators, and any other here, in batches."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend.graphs import Graph, Tensors
from workers.backend.memory import on_host
from workers.rl.acting import LSTM, Layers
from workers.rl.agents import Agent
from workers.rl.messages import ActionRequest

MOST_LOCAL = 500_000  # weights. A larger policy is faster on the learner, despite the round trip.
LARGEST_BLOCK = 64  # rows


class PolicyInference:
    def __init__(self, agent: Agent) -> None:
        blueprint = agent.blueprint
        self._policy = agent.acting_model
        self._core = agent.core
        self._memory_size = agent.memory_size
        self._network = agent.networks[agent.actor]
        self._observations = blueprint.observations
        is_plain = not blueprint.rl.network and not blueprint.observations.has_image
        is_small = agent.policy.count_params() <= MOST_LOCAL
        self.local = is_plain and is_small and blueprint.rl.inference != "central"
        envs_per_shard = -(-blueprint.rl.envs // (blueprint.spec.train.shards or 1))
        self._block_size = min(LARGEST_BLOCK, envs_per_shard)
        self._dense = [
            (x.kernel, x.bias, x.activation.__name__)
            for x in self._policy.layers
            if self.local and isinstance(x, keras.layers.Dense)
        ]

    def layers(self, weights: Array) -> Layers:
        """The policy's layers as NumPy arrays, for a simulator to run."""
        value = self._network.value
        dense = [
            (value(kernel, weights), value(bias, weights), activation)
            for kernel, bias, activation in self._dense
        ]
        if not (self._core and (lstm := self._core.lstm)):
            return dense
        kernels = [value(lstm.kernel, weights), value(lstm.recurrent_kernel, weights)]
        return [(np.concatenate(kernels), value(lstm.bias, weights), LSTM), *dense]

    def exact(self, weights: Any, request: ActionRequest) -> Array:
        """The policy's outputs, with bits that don't depend on which other units are in the batch.

        Each unit has a fixed row in a block of a fixed size. If each unit has its own weights, a
        block is one row.
        """
        size = 1 if isinstance(weights, dict) else self._block_size
        blocks, rows = np.divmod(request.units, size)
        width = sum(output.shape[1] for output in self._policy.outputs)
        outputs = np.zeros((len(rows), width), np.float32)
        for block in np.unique(blocks).tolist():
            in_block = blocks == block
            padded = []
            for array in request.encoded:
                padded.append(np.zeros((size, *array.shape[1:]), array.dtype))
                padded[-1][rows[in_block]] = array[in_block]
            block_weights = weights[block] if isinstance(weights, dict) else weights
            outputs[in_block] = on_host(self.graph(*block_weights, *padded)[0])[rows[in_block]]
        return outputs

    def approximate(self, weights: Any, request: ActionRequest) -> Array:
        """The outputs in one batch, for async mode. Their rounding may depend on the batch."""
        outputs: Array = on_host(self.graph(*weights, *request.encoded)[0])
        return outputs

    def as_tensors(self, weights: Array) -> Tensors:
        """Split flat weights into tensors once, so that no call of the policy copies them."""
        return self._network.pieces(tf.constant(weights))

    @cached_property
    def graph(self) -> Graph:
        """It gives the policy's outputs, followed in each row by any memory."""

        def outputs(*tensors: tf.Tensor) -> Tensors:
            call = self._network.bound(list(tensors[: -len(blank)]), self._policy)
            return [tf.concat(keras.tree.flatten(call(list(tensors[-len(blank) :]))), 1)]

        blank = self._observations.blank(1)
        if self._memory_size:
            blank.append(np.zeros((1, self._memory_size), np.float32))
        signature = [tf.TensorSpec(v.shape, v.dtype) for v in self._network.variables]
        signature += [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in blank]
        return Graph(outputs, signature)
