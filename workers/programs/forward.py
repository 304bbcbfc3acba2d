"""One shard's pass through a compiled model: its loss, its metrics and its changes to state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend import keras_private
from workers.backend.fused import fused_batch_norm
from workers.backend.graphs import Tensors
from workers.backend.scope import ShardScope
from workers.backend.weights import kernels
from workers.comm.communicator import ALONE, Communicator
from workers.data.binding.binding import training_flag
from workers.data.feed import Batch
from workers.programs.fed_model import CompiledModel
from workers.programs.losses import LossTerm, LossTerms, number_of_terms, total_counts
from workers.programs.sharded import ShardMapper
from workers.programs.shared_lookups import SharedLookups, SparseGradients, find_shared_lookups
from workers.whole_batch import split
from workers.whole_batch.plan import SplitPlan


@dataclass(frozen=True)
class Pass:
    scope: ShardScope
    row_share: tf.Tensor
    loss: tf.Tensor  # scaled, and weighted so that the shards' gradients add up to the batch's
    tape: tf.GradientTape
    sums: Callable[[str], Tensors]  # what it adds to the metric sums, in a dtype; the loss is first
    counts: Sequence[tf.Tensor | None] = ()  # what Keras divides each term of the loss by
    terms: Sequence[LossTerm] = ()


Finish = Callable[[Pass], Tensors]


class Passes(Protocol):
    """Runs shards through a model. A `Finish` turns each `Pass` into the graph's outputs."""

    outputs: ShardMapper

    def map(self, batches: Sequence[Any], group: Communicator) -> Iterator[Tensors | None]: ...


def summed(done: Pass) -> Tensors:
    """What a pass adds to the metrics, as one vector."""
    return [tf.concat([tf.reshape(part, [-1]) for part in done.sums("float64")], 0)]


class Forward:
    """The passes of a compiled model, by its own loss and metrics."""

    def __init__(
        self,
        compiled: CompiledModel,
        training: bool,
        weight_noise: float | None,
        finish: Finish,
        is_on_gpu: bool = False,
        plan: SplitPlan | None = None,
    ) -> None:
        self._sees_all_rows = bool(plan and plan.sees_all_rows)
        self._is_on_gpu = is_on_gpu
        self._noise = weight_noise
        self._compiled = compiled
        self._model = compiled.model
        self._training = training
        self.is_eager = self._model.run_eagerly
        self.loss_terms = number_of_terms(self._model)
        self._ones = np.ones(1 + self.loss_terms)
        self.outputs = compiled.function(lambda *inputs: finish(self.run(*inputs)), plan)
        # TensorFlow prunes this graph to what the masks need, which is usually the ids alone.
        counts = compiled.function(lambda *inputs: self._count(self.run(*inputs)), plan)
        probe = self._run_alone(compiled.example)
        goes_by_rows = all(count is None for count in probe.counts)
        self.counts = None if goes_by_rows else counts

    def map(self, batches: Sequence[Batch], group: Communicator) -> Iterator[Tensors | None]:
        totals = self._totals(batches, group)
        return self.outputs.map(batches, lambda batch: self.extras(batch, totals), group)

    def extras(self, batch: Batch, totals: Array | None = None) -> list[Array]:
        """The `key` and `shares` of `run`. A loss that has no `counts` needs no `totals`."""
        totals = self._ones[1:] if totals is None else totals
        return [batch.key, np.array([batch.rows / batch.step_rows, *totals])]

    def counts_of(self, arrays: list[tf.Tensor]) -> list[float]:
        """Each term's count over one batch, found eagerly."""
        done = self._run_alone(arrays)
        return [0.0 if count is None else float(count) for count in done.counts]

    def shared_lookups(self) -> SharedLookups:
        weights = self._model.trainable_weights

        def gradients_on(arrays: Tensors) -> SparseGradients:
            done = self._run_alone(arrays)
            found = done.tape.gradient(done.loss, [weight.value for weight in weights])
            pairs = zip(weights, found, strict=True)
            return [(weight, each) for weight, each in pairs if isinstance(each, tf.IndexedSlices)]

        return find_shared_lookups(gradients_on, self._compiled.example)

    def _run_alone(self, arrays: Tensors) -> Pass:
        """An eager pass, as if those rows were a whole batch."""
        return self.run(tf.zeros(2, tf.int64), tf.constant(self._ones), *arrays)

    def _totals(self, batches: Sequence[Batch], group: Communicator) -> Array:
        if self.counts is None:
            return self._ones[1:]
        results = self.counts.map(batches, lambda batch: [batch.key, self._ones], group)
        return total_counts(results, self.loss_terms, group)

    def run(self, key: tf.Tensor, shares: tf.Tensor, *arrays: Any) -> Pass:
        """`shares` is this shard's share of the rows, then each term's count over all shards."""
        model = self._model
        binding = self._compiled.binding
        shard = split.current()
        if self._sees_all_rows:
            terms = LossTerms(model, tf.ones((), tf.float64), None)
        else:
            terms = LossTerms(model, shares[0], shares[1:])
        scope = ShardScope(key, self._compiled.metrics.reset)
        with scope, shard.step(scope, arrays) as seen:
            rows = tf.shape(seen[0])[0]
            x, y, weight = binding.pack(seen)
            with tf.GradientTape(watch_accessed_variables=self._training) as tape:
                if self._noise:
                    scope.perturb(kernels(model), self._noise)
                with fused_batch_norm(self._is_on_gpu, shard.norm_kernel):
                    predicted = model(x, **training_flag(model, self._training))
                with terms.weighted(rows), binding.masking(predicted, seen):
                    loss = keras_private.compute_loss(
                        model, x, y, predicted, weight, self._training
                    )
                scaled = model.optimizer.scale_loss(loss * tf.cast(shares[0], loss.dtype))
            keras_private.loss_tracker(model).update_state(loss, sample_weight=rows)
            is_masked = self._compiled.masks_metrics
            with binding.masking(predicted, seen) if is_masked else nullcontext():
                model.compute_metrics(x, y, predicted, sample_weight=weight)

        def sums(dtype: str) -> Tensors:
            return list(map(shard.part_of, self._compiled.metrics.added_in(scope, dtype)))

        return Pass(scope, shares[0], scaled, tape, sums, terms.counts, terms.unreduced)

    @staticmethod
    def _count(done: Pass) -> Tensors:
        zero = tf.zeros((), tf.float64)
        return [tf.stack([zero if count is None else count for count in done.counts])]


class Scoring:
    def __init__(self, compiled: CompiledModel) -> None:
        self.size = compiled.metrics.size
        self.results = compiled.metrics.results
        self._forward = Forward(compiled, False, None, summed)

    def score(self, batches: Sequence[Batch]) -> Iterable[Array]:
        return (each[0].numpy() for each in self._forward.map(batches, ALONE) if each)
