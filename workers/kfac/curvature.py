"""What K-FAC knows of the curvature: the averaged factors, and their damped inverses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from orchestrator.spec.kfac import Kfac
from workers.kfac.blocks import Block, Shape

_ROUNDING = 1e-6  # of a factor's trace. Less damping might leave a float32 sum indefinite.


@dataclass(frozen=True)
class Factors:
    """Moving averages over the batches that have been measured. None of them changes in place."""

    batches: int
    loss: float  # the unit in which a step's norm is bounded
    arrays: list[Array]  # each block's A, and then its G

    @classmethod
    def of_batch(cls, sums: Array, blocks: Sequence[Block]) -> Self:
        """`sums` has the loss, and then each block's `sums`, over all the shards."""
        shapes = [(), *chain.from_iterable([(), *block.factor_shapes] for block in blocks)]
        loss, *parts = split(sums, shapes)
        arrays = []
        for count, inputs, gradients in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            arrays += [inputs / max(count, 1), gradients.copy()]
        return cls(1, float(loss), arrays)

    def averaged_with(self, new: Factors, decay: float) -> Factors:
        """The first few batches count equally, so that the average doesn't start from zero."""
        share = max(1 - decay, 1 / (self.batches + 1))
        pairs = zip(self.arrays, new.arrays, strict=True)
        arrays = [old + share * (now - old) for old, now in pairs]
        return Factors(self.batches + 1, self.loss + share * (new.loss - self.loss), arrays)


def damped_inverse(factor: Array, settings: Kfac) -> Array:
    """Invert `factor + sqrt(damping) * its mean eigenvalue`.

    That is the paper's factored damping, with a strength that follows the block's own curvature, so
    no scale of the inputs or of the loss needs another value. TensorFlow does the work, since the
    bits of NumPy's LAPACK depend on the machine's cores.
    """
    diagonal = factor if factor.ndim == 1 else np.diagonal(factor)
    trace = float(diagonal.sum(dtype=np.float64))
    if trace < np.finfo(factor.dtype).tiny / _ROUNDING:  # no signal reaches the layer yet
        return np.zeros_like(factor)
    damping = trace * max(math.sqrt(settings.damping) / len(factor), _ROUNDING)
    if factor.ndim == 1:
        return 1 / (factor + damping)
    identity = tf.eye(len(factor), dtype=factor.dtype)
    lower = tf.linalg.cholesky(factor + damping * identity)
    half = tf.linalg.triangular_solve(lower, identity)
    return np.asarray(tf.matmul(half, half, transpose_a=True))


def preconditioned(gradient: tf.Tensor, of_inputs: tf.Tensor, of_outputs: tf.Tensor) -> tf.Tensor:
    """Multiply by the two inverses. One with a single axis is a diagonal."""
    left = of_inputs[:, None] * gradient if len(of_inputs.shape) == 1 else of_inputs @ gradient
    return left * of_outputs if len(of_outputs.shape) == 1 else left @ of_outputs


def split(flat: Array, shapes: Sequence[Shape]) -> list[Array]:
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    parts = np.split(flat, ends[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
