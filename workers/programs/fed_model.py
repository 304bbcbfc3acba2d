"""A built model together with the form of its batches, which is what programs are traced on."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol, Self

import keras
import tensorflow as tf

from workers.backend import keras_private
from workers.backend.graphs import Tensors
from workers.data.binding.binding import Binding, training_flag
from workers.programs.metrics import MetricSums
from workers.programs.sharded import ShardFunction, ShardMapper, ShardThreads
from workers.programs.split_function import SplitFunction
from workers.whole_batch.plan import SplitPlan
from workers.whole_batch.tracing import SplitGraphs


def first_pass(model: keras.Model, x: Any, y: Any, weight: Any) -> Any:
    """Create the variables that Keras makes on first use. Being eager, it has clear tracebacks."""
    with keras.StatelessScope():
        model(x, **training_flag(model, True))
    predicted = model(x, **training_flag(model, False))
    keras_private.compute_loss(model, x, y, predicted, weight, training=False)
    return predicted


class Packing(Protocol):
    """How a batch's flat arrays stand for what the model takes. See `Binding`."""

    @property
    def masks_labels(self) -> bool: ...

    def pack(self, arrays: Sequence[Any]) -> tuple[Any, Any, Any]: ...

    def as_data(self, arrays: Sequence[Any]) -> Any: ...

    def masking(self, outputs: Any, arrays: Sequence[Any]) -> AbstractContextManager[None]: ...


class FedModel(Protocol):
    """A built model, with an example of its batches, and the means to run functions over shards."""

    model: keras.Model

    @property
    def binding(self) -> Packing: ...

    @property
    def example(self) -> Tensors: ...

    def function(
        self, function: Callable[..., Tensors], plan: SplitPlan | None = None
    ) -> ShardMapper: ...


class BoundModel:
    """The `FedModel` of a job, whose batches are made of columns."""

    def __init__(
        self, model: keras.Model, binding: Binding, rows: int, shards: int, threads: ShardThreads
    ) -> None:
        """`rows` is the usual number of rows in a batch."""
        self.model = model
        self.binding = binding
        self._rows = rows
        self._shards = shards
        self._threads = threads

    def for_whole_batches(self) -> Self:
        """The same model, for batches that are not cut into shards."""
        other = copy.copy(self)
        vars(other)["_shards"] = 1
        return other

    @cached_property
    def example(self) -> Tensors:
        return list(map(tf.convert_to_tensor, self.binding.encode(self.binding.example).values()))

    def function(
        self, function: Callable[..., Tensors], plan: SplitPlan | None = None
    ) -> ShardMapper:
        shard_rows = -(-self._rows // self._shards)
        usual = [(shard_rows, *tensor.shape[1:]) for tensor in self.example]
        if plan:
            return SplitFunction(SplitGraphs(function, plan, usual, self._rows))
        return ShardFunction(function, list(usual), self._threads, self.model.run_eagerly)


class CompiledModel:
    """A model that learns by its compiled loss, with all that training and scoring share."""

    def __init__(self, bound: FedModel) -> None:
        self.model = model = bound.model
        self.binding = bound.binding
        self.example = bound.example
        self.function = bound.function

        x, y, weight = self.binding.pack(self.example)
        predicted = first_pass(model, x, y, weight)
        model.compute_metrics(x, y, predicted, sample_weight=weight)
        self.metrics = MetricSums(model)
        self.metrics.check_additive(
            lambda: model.compute_metrics(x, y, predicted, sample_weight=weight),
            tf.zeros(2, tf.int64),
        )
        self.masks_metrics = self.binding.masks_labels and self._metrics_take_masks(predicted)
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)

    def fed_by(self, bound: FedModel) -> Self:
        other = copy.copy(self)
        other.function = bound.function
        return other

    def _metrics_take_masks(self, predicted: Any) -> bool:
        """A metric that gives one value for each row can't take a mask for each label position."""
        x, y, weight = self.binding.pack(self.example)
        try:
            with keras.StatelessScope(), self.binding.masking(predicted, self.example):
                self.model.compute_metrics(x, y, predicted, sample_weight=weight)
        except (ValueError, tf.errors.InvalidArgumentError):
            return False
        return True
