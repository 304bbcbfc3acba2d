"""How the pass that is being traced relates to the other shards of its batch.

A program asks `current()` for the `Split`, and runs the model inside its `step`. There are three:

- `Split`: the shard sees only its own rows. This is the usual case, and it changes nothing.
- `NormSplit`: the same, but batch norm takes its moments from all shards.
- `CallSplit`, in `call_split.py`: the step sees the whole batch, and calls layers on the shard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from keras.layers import BatchNormalization

from workers.backend import keras_private
from workers.backend.fused import NormKernel
from workers.backend.patches import patched
from workers.backend.scope import ShardScope
from workers.whole_batch import norms
from workers.whole_batch.collectives import ShardPosition
from workers.whole_batch.plan import SplitPlan


class Split:
    @contextmanager
    def step(self, scope: ShardScope, arrays: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Wrap the user's code. It yields the arrays that this code is to see."""
        yield arrays

    def part_of(self, total: tf.Tensor) -> tf.Tensor:
        """This shard's part of a sum over the rows that the step has seen."""
        return total

    def weighted(self, gradient: Any, share: tf.Tensor) -> Any:
        """This shard's part of a gradient that the step gives to an optimizer."""
        if isinstance(gradient, tf.IndexedSlices):
            values = share * tf.cast(gradient.values, share.dtype)
            return tf.IndexedSlices(values, gradient.indices)
        return share * tf.cast(gradient, share.dtype)

    def change(self, scope: ShardScope, variable: keras.Variable, share: tf.Tensor) -> tf.Tensor:
        """This shard's part of the step's change to a variable."""
        change = scope.change_of(variable, share.dtype.name)
        return self.part_of(change) if variable.aggregation == "sum" else change * share

    def norm_kernel(self, norm: BatchNormalization) -> NormKernel | None:
        """What replaces the fused kernel for that batch norm, if anything."""
        return None


_CURRENT: ContextVar[Split | None] = ContextVar("split", default=None)


def current() -> Split:
    return _CURRENT.get() or Split()


class NormSplit(Split):
    def __init__(self, plan: SplitPlan, position: ShardPosition) -> None:
        self._plan = plan
        self._position = position

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Wrap the whole trace, since `keras.remat` calls layers again in the backward pass."""
        own_moments = getattr(BatchNormalization, keras_private.BATCH_NORM_MOMENTS)

        def moments(norm: BatchNormalization, inputs: tf.Tensor, mask: Any) -> norms.Moments:
            own: norms.Moments = own_moments(norm, inputs, mask)
            if not self._pools(norm):
                return own
            return norms.pooled(norms.counted(inputs, mask, norm.axis), own, self._summed)[1]

        token = _CURRENT.set(self)
        try:
            with patched(BatchNormalization, keras_private.BATCH_NORM_MOMENTS, moments):
                yield
        finally:
            _CURRENT.reset(token)

    def norm_kernel(self, norm: BatchNormalization) -> NormKernel | None:
        def kernel(images: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor) -> Any:
            return norms.fused(images, scale, offset, norm.epsilon, self._summed)

        return kernel if self._pools(norm) else None

    def check(self) -> None:
        """Once the trace has ended, raise `Unsplittable` if its shards would not add up."""

    def _pools(self, norm: BatchNormalization) -> bool:
        return self._plan.covers(norm)

    def _summed(self, part: tf.Tensor) -> tf.Tensor:
        """The sum over the shards. Every shard's loss depends on it, so its gradient is a sum."""
        return with_gradient(self._position.sum, self._summed_gradient, part)

    def _summed_gradient(self, gradient: tf.Tensor) -> tf.Tensor:
        return self._summed(gradient)


def with_gradient(
    forward: Callable[[tf.Tensor], tf.Tensor],
    backward: Callable[[tf.Tensor], tf.Tensor],
    tensor: tf.Tensor,
) -> tf.Tensor:
    """`forward(tensor)`, for a linear function whose transpose is `backward`."""
    if not tensor.dtype.is_floating:
        return forward(tensor)

    def with_transpose(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[Any], tf.Tensor]]:
        return forward(x), lambda gradient: backward(tf.convert_to_tensor(gradient))

    return tf.custom_gradient(with_transpose)(tensor)
