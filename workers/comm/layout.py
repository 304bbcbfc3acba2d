"""Where each part of a shard's result lies in its flat buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workers.comm.communicator import Partial

_ALIGNED = 16  # numbers


@dataclass(frozen=True)
class Layout:
    """The buffer holds the metric sums, the changes to state, and then the dense gradients.

    Sparse gradients follow it as pairs of (ids, rows). A variable that the loss never reaches is
    in neither list.
    """

    dtype: str
    metrics: int
    changed: list[keras.Variable]
    dense: list[keras.Variable]
    sparse: list[keras.Variable]

    @property
    def sizes(self) -> list[int]:
        """The metrics are padded, so that gradients start where a slice of them needs no copy."""
        changes = [math.prod(v.shape) for v in self.changed]
        padding = -(self.metrics + sum(changes)) % _ALIGNED
        return [self.metrics + padding, *changes, *(math.prod(v.shape) for v in self.dense)]

    @property
    def first_gradient(self) -> int:
        return sum(self.sizes[: 1 + len(self.changed)])

    def pack(self, sums: list[Any], changes: list[Any], gradients: dict[int, Any]) -> list[Any]:
        dense = [tf.convert_to_tensor(gradients[id(v)]) for v in self.dense]
        sums = [*sums, tf.zeros(self.sizes[0] - self.metrics)]
        packed = [flattened([*sums, *changes, *dense], self.dtype)]
        for slices in (gradients[id(v)] for v in self.sparse):
            packed += [tf.cast(slices.indices, tf.int64), tf.cast(slices.values, self.dtype)]
        return packed

    def unpack(self, flat: Any, sparse: Any) -> tuple[Any, list[Any], dict[int, Any]]:
        """The inverse of `pack`, with the sums as one vector."""
        spans = zip(accumulate([0, *self.sizes]), self.sizes, strict=False)
        sums, *parts = (tf.slice(flat, [start], [size]) for start, size in spans)
        variables = self.changed + self.dense
        shaped = [tf.reshape(part, v.shape) for part, v in zip(parts, variables, strict=True)]
        changes, dense = shaped[: len(self.changed)], shaped[len(self.changed) :]
        gradients = {id(v): tf.cast(g, v.dtype) for v, g in zip(self.dense, dense, strict=True)}
        for v, ids, rows in zip(self.sparse, sparse[::2], sparse[1::2], strict=True):
            gradients[id(v)] = tf.IndexedSlices(
                tf.cast(rows, v.dtype), ids, tf.constant([*v.shape])
            )
        return sums, changes, gradients

    def signature(self) -> list[tf.TensorSpec]:
        specs = [tf.TensorSpec([sum(self.sizes)], self.dtype)]
        for v in self.sparse:
            specs += [
                tf.TensorSpec([None], tf.int64),
                tf.TensorSpec([None, *v.shape[1:]], self.dtype),
            ]
        return specs

    def partial(self, packed: list[Any] | None) -> Partial:
        """A shard with no rows adds zeros."""
        if packed is None:
            specs = self.signature()
            packed = [np.zeros([n or 0 for n in s.shape], s.dtype.as_numpy_dtype) for s in specs]
        return Partial(packed[0], packed[1:])


def flattened(parts: Sequence[tf.Tensor], dtype: str) -> tf.Tensor:
    return tf.concat([tf.reshape(tf.cast(part, dtype), [-1]) for part in parts], 0)
