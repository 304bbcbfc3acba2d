"""A step whose code sees the whole batch, while its calls to row-wise layers see one shard.

Every shard runs the same code on the same *whole* tensors. A call to a row-wise layer takes the
shard's *own* rows of its arguments, and its results are gathered. A result that only goes on to
another such call is never gathered, since the gather has no use and is pruned.

As in every other step, the shards' gradients must add up to the batch's, each weighted by its share
of the rows. That weight comes in at one of two places, so a backward pass has one of two scales:

| whose tape | the share multiplies | a whole tensor's gradient | an own tensor's gradient |
| ---------- | -------------------- | ------------------------- | ------------------------ |
| the step's | the tape's results   | true                      | true / share             |
| orch's     | the compiled loss    | true * share              | true                     |
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from workers.backend import keras_private
from workers.backend.patches import patched
from workers.backend.scope import ShardScope
from workers.backend.stateless import drawing_from
from workers.whole_batch.boundaries import Regions
from workers.whole_batch.calls import LayerCall, is_dense, moved
from workers.whole_batch.collectives import ShardPosition
from workers.whole_batch.plan import SplitPlan, Unsplittable
from workers.whole_batch.split import NormSplit, with_gradient

# A cross-entropy finds its logits behind these operations, so they are done after the gather.
_ACTIVATIONS = {"Sigmoid": tf.sigmoid, "Softmax": tf.nn.softmax}


class _Phase(Enum):
    WHOLE = auto()  # the step's own code
    ROW_WISE = auto()  # inside a call that has the shard's rows
    GRADIENT = auto()  # the step's own code is taking a gradient
    AFTER = auto()  # orch is taking the gradient of a compiled loss, weighted by the shard's share


class CallSplit(NormSplit):
    # `step` sets these.
    _scope: ShardScope
    _arrays: Sequence[tf.Tensor]
    _shard_key: tf.Tensor

    def __init__(self, plan: SplitPlan, position: ShardPosition) -> None:
        super().__init__(plan, position)
        self._row_wise = plan.row_wise_calls or {}
        self._phase = _Phase.AFTER
        self._regions = Regions(position.start.graph)
        self._own_of: dict[Any, tf.Tensor] = {}  # what each gathered tensor was gathered from
        self._bypassed: set[Any] = set()  # gathered tensors for which a call got that original
        self._before_mean: dict[Any, Any] = {}  # for each averaged gradient, this shard's
        self._has_own_rows: dict[int, bool] = {}  # by a batch norm's id, at its last call

    @contextmanager
    def step(self, scope: ShardScope, arrays: Sequence[Any]) -> Iterator[Sequence[Any]]:
        self._scope = scope
        self._shard_key = scope.key
        self._arrays = arrays
        scope.key = self._position.gather(scope.key[None])[0]  # whole tensors get the same draws
        whole = [self._whole(array, self._position.static_step_rows) for array in arrays]
        replacements: list[tuple[type, str, Callable[..., Any]]] = [
            (keras.Layer, "__call__", self._call),
            (tf.GradientTape, "gradient", self._gradient),
            (tf.GradientTape, "watch", self._watch),
            (tf.GradientTape, "jacobian", self._jacobian),
            (tf.GradientTape, "batch_jacobian", self._jacobian),
        ]
        with ExitStack() as stack:
            for owner, name, method in replacements:
                stack.enter_context(patched(owner, name, partial(method, getattr(owner, name))))
            stack.enter_context(drawing_from(lambda: scope.key))
            with self._regions.whole(), self._in_phase(_Phase.WHOLE):
                yield whole

    def check(self) -> None:
        self._regions.check(self._arrays)

    def part_of(self, total: tf.Tensor) -> tf.Tensor:
        """Every shard has seen all rows, so only the first one counts."""
        return tf.where(tf.equal(self._position.start, 0), total, tf.zeros_like(total))

    def weighted(self, gradient: Any, share: tf.Tensor) -> Any:
        if (own := self._before_mean.get(_identity_of(gradient))) is not None:
            return super().weighted(own, share)  # the step never needed the mean
        if isinstance(gradient, tf.IndexedSlices):  # each slice must reach the optimizer once
            values = tf.cast(self._position.own_rows(gradient.values), share.dtype)
            return tf.IndexedSlices(values, self._position.own_rows(gradient.indices))
        return self.part_of(tf.cast(gradient, share.dtype))

    # Calls to layers

    def _call(
        self, usual: Callable[..., Any], layer: keras.Layer, *args: Any, **kwargs: Any
    ) -> Any:
        if self._phase is not _Phase.WHOLE or not self._position.is_current_graph():
            return usual(layer, *args, **kwargs)
        call = LayerCall(layer, args, kwargs)
        has_rows = self._row_wise.get(call.kind, ())
        length = call.arguments[has_rows.index(True)].shape[0] if has_rows else None
        if not (has_rows and self._position.can_divide(length)):
            return usual(layer, *args, **kwargs)
        with self._regions.crossing():
            arguments = list(map(self._argument, call.arguments, has_rows))
            with self._row_wise_call(layer):
                # The identities put each argument's first use inside the call.
                inside = [moved(a, tf.identity) if is_dense(a) else a for a in arguments]
                results = call.run(usual, inside)
            return keras.tree.map_structure(partial(self._result, length), results)

    @contextmanager
    def _row_wise_call(self, layer: keras.Layer) -> Iterator[None]:
        scope = self._scope
        step_key = scope.key
        scope.key = self._shard_key
        with self._regions.call_of(layer.name), self._in_phase(_Phase.ROW_WISE):
            yield
        scope.key = step_key
        self._regions.allow(scope.state_mapping.values())

    def _argument(self, value: Any, has_rows: bool) -> Any:
        if has_rows:
            return moved(value, self._own)
        if is_dense(value):
            return moved(value, lambda tensor: tf.identity(self._shared(tensor)))
        return value

    def _result(self, length: int | None, value: Any) -> Any:
        if value is None:
            return None
        activation = _ACTIVATIONS.get(value.op.type)
        if activation is None or keras_private.get_logits(value) is not None:
            return moved(value, lambda tensor: self._whole(tensor, length))
        whole = activation(self._whole(value.op.inputs[0], length))
        if (mask := keras_private.get_keras_mask(value)) is not None:
            keras_private.set_keras_mask(whole, self._whole(mask, length))
        self._own_of[whole.ref()] = value
        return whole

    def _own(self, whole: tf.Tensor) -> tf.Tensor:
        if (own := self._own_of.get(whole.ref())) is None:
            return self._sliced(whole)
        self._bypassed.add(whole.ref())
        return tf.identity(own)

    def _whole(self, own: tf.Tensor, length: int | None) -> tf.Tensor:
        whole = self._gathered(own, length)
        self._own_of[whole.ref()] = own
        return whole

    def _pools(self, norm: keras.layers.BatchNormalization) -> bool:
        if self._phase in (_Phase.WHOLE, _Phase.ROW_WISE):
            self._has_own_rows[id(norm)] = self._phase is _Phase.ROW_WISE
        return self._plan.covers(norm) and self._has_own_rows[id(norm)]

    # The step's own gradients

    def _watch(self, usual: Callable[..., None], tape: tf.GradientTape, tensor: Any) -> None:
        """A gradient must pass through a watched tensor, so calls can't take its original."""
        for each in filter(is_dense, keras.tree.flatten(tensor)):
            own = self._own_of.pop(each.ref(), None)
            if any(own is array for array in self._arrays):  # no tape followed its earlier uses
                self._bypassed.discard(each.ref())
        usual(tape, tensor)

    def _gradient(
        self,
        usual: Callable[..., Any],
        tape: tf.GradientTape,
        target: Any,
        sources: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Give the step the batch's gradients, which it may clip, measure or combine."""
        if self._phase is not _Phase.WHOLE:
            return usual(tape, target, sources, *args, **kwargs)
        if self._bypassed & {each.ref() for each in filter(is_dense, tf.nest.flatten(sources))}:
            raise Unsplittable("the step takes a gradient at a tensor between two layers")
        with self._regions.crossing(), self._in_phase(_Phase.GRADIENT):
            gradients = usual(tape, target, sources, *args, **kwargs)
            own = tf.nest.flatten(gradients)
            means = self._means(own)
        for mean, gradient in zip(means, own, strict=True):
            if mean is not None:
                self._before_mean[_identity_of(mean)] = gradient
        return tf.nest.pack_sequence_as(gradients, means)

    def _jacobian(self, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._phase is _Phase.WHOLE:
            raise Unsplittable("the step takes a Jacobian")
        return usual(*args, **kwargs)

    def _means(self, gradients: list[Any]) -> list[Any]:
        """Dense float32 gradients, which most are, share one sum."""
        joined = {
            index: each
            for index, each in enumerate(gradients)
            if is_dense(each) and each.dtype == tf.float32 and each.shape.is_fully_defined()
        }
        means = {i: self._mean(each) for i, each in enumerate(gradients) if i not in joined}
        if joined:
            flat = self._averaged(tf.concat([tf.reshape(g, [-1]) for g in joined.values()], 0))
            parts = tf.split(flat, [each.shape.num_elements() for each in joined.values()])
            for (index, gradient), part in zip(joined.items(), parts, strict=True):
                means[index] = tf.reshape(part, gradient.shape)
        return [means[index] for index in range(len(gradients))]

    def _mean(self, gradient: Any) -> Any:
        if isinstance(gradient, tf.IndexedSlices):
            values = self._position.gather(self._times_share(gradient.values))
            indices = self._position.gather(gradient.indices)
            return tf.IndexedSlices(values, indices, gradient.dense_shape)
        return None if gradient is None else self._averaged(gradient)

    # Moving a tensor between a shard and the whole batch. Each move is the gradient of another.

    def _gathered(self, own: tf.Tensor, length: int | None) -> tf.Tensor:
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            return self._over_share(self._sliced(gradient))

        return with_gradient(partial(self._position.gather, length=length), backward, own)

    def _sliced(self, whole: tf.Tensor) -> tf.Tensor:
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            return self._as_whole(partial(self._gathered, length=whole.shape[0]), gradient)

        return with_gradient(self._position.own_rows, backward, whole)

    def _shared(self, whole: tf.Tensor) -> tf.Tensor:
        """A whole tensor that a row-wise call takes as it is, such as a set of prototypes."""
        return with_gradient(tf.identity, partial(self._as_whole, self._total), whole)

    def _total(self, own: tf.Tensor) -> tf.Tensor:
        def backward(gradient: tf.Tensor) -> tf.Tensor:
            return self._over_share(self._shared(gradient))

        def forward(part: tf.Tensor) -> tf.Tensor:
            return tf.cast(self._position.sum(_widened(part)), part.dtype)

        return with_gradient(forward, backward, own)

    def _averaged(self, own: tf.Tensor) -> tf.Tensor:
        return self._total(self._times_share(own))

    def _as_whole(self, join: Callable[[tf.Tensor], tf.Tensor], gradient: tf.Tensor) -> tf.Tensor:
        """The gradient of a whole tensor, from the shards' gradients of what they took from it."""
        if self._phase is _Phase.AFTER:
            return self._times_share(join(gradient))
        return join(self._times_share(gradient))

    def _summed_gradient(self, gradient: tf.Tensor) -> tf.Tensor:
        if self._phase is not _Phase.GRADIENT:
            return self._summed(gradient)
        return self._over_share(self._summed(self._times_share(gradient)))

    def _times_share(self, tensor: tf.Tensor) -> tf.Tensor:
        return _scaled(tensor, self._position.share)

    def _over_share(self, tensor: tf.Tensor) -> tf.Tensor:
        return _scaled(tensor, 1 / self._position.share)

    @contextmanager
    def _in_phase(self, phase: _Phase) -> Iterator[None]:
        before = self._phase
        self._phase = phase
        try:
            yield
        finally:
            self._phase = before


def _identity_of(gradient: Any) -> Any:
    return (gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient).ref()


def _scaled(tensor: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    """In half precision, the factor itself would be off by up to 0.4%."""
    wide = _widened(tensor)
    return tf.cast(wide * tf.cast(factor, wide.dtype), tensor.dtype)


def _widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype.size < tf.float32.size else tensor
