"""A model's own `train_step` or `test_step`, as a pure function of one shard."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.protocols import Metrics
from workers.backend.graphs import Tensors
from workers.backend.memory import on_host
from workers.backend.weights import dtype_of
from workers.comm.layout import flattened
from workers.data.feed import Batch
from workers.programs.fed_model import FedModel
from workers.programs.intercept import Shadows, ShadowScope, Update, call_step, is_remote_table
from workers.programs.metrics import MetricSums
from workers.programs.shared_lookups import SharedLookups, SparseGradients, find_shared_lookups
from workers.whole_batch import split

_PROBE_BUCKETS = 61  # a probe folds a table's gradient into this many rows


@dataclass(frozen=True)
class StepOutputs:
    """What one shard's step gives, each weighted so that the shards' add up to the batch's."""

    updates: list[Update]
    changed: list[keras.Variable]
    parts: Tensors  # the metric sums, then the changes, and then each update's tensors
    table_gradients: list[Tensors]  # for each update, the ids and then the rows of each table


@dataclass(frozen=True)
class ProbeOutputs:
    """One shard's step, run eagerly to be looked at. It is weighted as `StepOutputs` is."""

    sums: Array  # of the metrics
    changes: list[tuple[keras.Variable, tf.Tensor]]
    gradients: list[Tensors]  # of each call to an optimizer
    updates: list[Update]  # those calls, with the very tensors that the step gave


class TracedStep:
    def __init__(
        self,
        bound: FedModel,
        name: str,
        keeps_sparse: bool = False,
        seeds: keras.random.SeedGenerator | None = None,
    ) -> None:
        """This runs the step once eagerly, which creates whatever is only made on first use.

        Without `keeps_sparse`, a local embedding's gradient is made dense. That differs from `fit`,
        where Adam squares the slices of an id that is repeated before it adds them. `tf.random`
        draws from `seeds`, or else from Keras's global generator.
        """
        self.bound = bound
        self._model = bound.model
        self._call = partial(call_step, getattr(bound.model, name), seeds=seeds)
        self.dtype = dtype_of(self._model)
        self.shared_lookups = SharedLookups()
        logs, self.updates = self._run_eagerly(bound.example, keeps_sparse)
        if name != "train_step" and self.updates:
            raise JobError(
                "the model's test_step calls an optimizer, but scoring must change nothing.",
                "model",
            )
        self._model.built = True
        self.first_logs = logs
        self._log_shapes = {key: value.shape for key, value in logs.items()}
        # A mean that is fed one number a batch must count each shard by its share of the rows.
        means = (m for m in self._model.metrics if isinstance(m, keras.metrics.Mean))
        self._per_batch_means = {id(v) for m in means if m.count.numpy() == 1 for v in m.variables}
        if keeps_sparse and any(update.tables for update in self.updates):
            self.shared_lookups = find_shared_lookups(self._sparse_gradients, bound.example)
            if self.shared_lookups.dense:
                _, self.updates = self._run_eagerly(bound.example, keeps_sparse)
        self._sparse = {(i, id(v)) for i, update in enumerate(self.updates) for v in update.tables}
        self.metrics = MetricSums(self._model)
        self.optimizers = list({id(u.optimizer): u.optimizer for u in self.updates}.values())
        log_sizes = sum(shape.num_elements() for shape in self._log_shapes.values())
        self.size = 1 + log_sizes + self.metrics.size  # the first sum counts the rows
        self.metric_parts = 1 + len(self._log_shapes) + len(self.metrics.reset)

    def results(self, sums: Array) -> Metrics:
        """What the step returns: exactly where a Keras metric has that name, and else as a mean."""
        metric_states = sums[self.size - self.metrics.size :]
        exact = self.metrics.results(metric_states) if self.metrics.size else {}
        if not metric_states[:2].any() and [m.name for m in self._model.metrics].count("loss") == 1:
            exact.pop("loss", None)  # the step doesn't feed the tracker that `compile` made
        return {name: exact.get(name, mean) for name, mean in self.means(sums).items()}

    def means(self, sums: Array) -> Metrics:
        """The mean over rows of each value that the step returns."""
        ends = np.cumsum([1, *(shape.num_elements() for shape in self._log_shapes.values())])
        rows, *log_totals, _ = np.split(sums, ends)
        return {
            name: (total.reshape(shape) / max(rows[0], 1)).tolist()
            for (name, shape), total in zip(self._log_shapes.items(), log_totals, strict=True)
        }

    def run(
        self, shadows: Shadows, key: tf.Tensor, share: tf.Tensor, arrays: Sequence[tf.Tensor]
    ) -> StepOutputs:
        """`share` is the shard's share of the batch's rows."""
        dtype = self.dtype
        shard = split.current()
        scope = ShadowScope(key, self.metrics.reset, shadows)
        with scope, shard.step(scope, arrays) as seen:
            logs = self._call(
                self.bound.binding.as_data(seen),
                scope.updates,
                lambda variable, _: (len(scope.updates), id(variable)) in self._sparse,
            )
        if list(logs) != list(self._log_shapes) or len(scope.updates) != len(self.updates):
            raise JobError(
                "the model's step does something else from call to call, by state that is in "
                "Python. As in `fit`, it is traced once, so keep that state in a weight.",
                "model",
            )
        rows, share = tf.cast(tf.shape(arrays[0])[0], dtype), tf.cast(share, dtype)
        parts = [rows, *(rows * tf.cast(value, dtype) for value in logs.values())]
        added = self.metrics.added_in(scope, dtype)
        for (variable, _), part in zip(self.metrics.reset, added, strict=True):
            parts.append(
                share * part if id(variable) in self._per_batch_means else shard.part_of(part)
            )
        changed = list(scope.changed.values())
        parts += [shard.change(scope, variable, share) for variable in changed]
        table_gradients: list[Tensors] = []
        for update in scope.updates:
            parts += [shard.weighted(tensor, share) for tensor in update.tensors]
            table_gradients.append([])
            for gradient in update.table_gradients:
                slices = shard.weighted(gradient, share)
                table_gradients[-1] += [tf.cast(slices.indices, tf.int64), slices.values]
        return StepOutputs(scope.updates, changed, parts, table_gradients)

    def probe(self, key: tf.Tensor, share: float, arrays: Tensors) -> ProbeOutputs:
        """No update is applied, so code after an optimizer's call reads the same weights."""
        done = self.run([], key, tf.constant(share, tf.float64), arrays)
        parts = iter(done.parts[self.metric_parts :])
        changes = [(variable, next(parts)) for variable in done.changed]
        gradients = [[next(parts) for _ in update.tensors] for update in done.updates]
        sparse = [tensor for of_update in done.table_gradients for tensor in of_update]
        for ids, rows in zip(sparse[::2], sparse[1::2], strict=True):
            gradients.append(
                [tf.math.unsorted_segment_sum(rows, ids % _PROBE_BUCKETS, _PROBE_BUCKETS)]
            )
        sums = flattened(done.parts[: self.metric_parts], "float64").numpy()
        return ProbeOutputs(sums, changes, gradients, done.updates)

    def _run_eagerly(
        self, arrays: Tensors, keeps_sparse: bool
    ) -> tuple[dict[str, tf.Tensor], list[Update]]:
        def stays_sparse(variable: keras.Variable, gradient: Any) -> bool:
            is_sparse = keeps_sparse and isinstance(gradient, tf.IndexedSlices)
            return is_sparse and id(variable) not in self.shared_lookups.dense

        updates: list[Update] = []
        local_variables = [each for each in self._model.variables if not is_remote_table(each)]
        before = [variable.numpy() for variable in local_variables]
        try:
            return self._call(self.bound.binding.as_data(arrays), updates, stays_sparse), updates
        finally:
            for variable, value in zip(local_variables, before, strict=True):
                variable.assign(value)

    def _sparse_gradients(self, arrays: Tensors) -> SparseGradients:
        _, updates = self._run_eagerly(arrays, keeps_sparse=True)
        return [
            pair for each in updates for pair in zip(each.tables, each.table_gradients, strict=True)
        ]


class OwnStepScorer:
    """Evaluation by a model's `test_step`."""

    def __init__(self, bound: FedModel) -> None:
        self._step = TracedStep(bound, "test_step")
        self.size = self._step.size
        self.results = self._step.results
        self._sums = bound.function(self._sums_of_shard)

    def score(self, batches: Sequence[Batch]) -> Iterable[Array]:
        return (on_host(each[0]) for each in self._sums.map(batches, shard_arguments) if each)

    def _sums_of_shard(self, key: tf.Tensor, share: tf.Tensor, *arrays: tf.Tensor) -> Tensors:
        parts = self._step.run([], key, share, arrays).parts
        return [flattened(parts[: self._step.metric_parts], "float64")]


def shard_arguments(batch: Batch) -> list[Array]:
    """The `key` and the `share` that `TracedStep.run` takes."""
    return [batch.key, np.array(batch.rows / batch.step_rows)]
