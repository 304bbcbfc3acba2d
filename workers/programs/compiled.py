"""The step of a model that learns by one loss and one optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.spec.job import Spec
from workers.backend import gpu
from workers.backend.fused import fused_adam
from workers.backend.graphs import Graph, Tensors, tensor_view
from workers.backend.memory import leading
from workers.backend.recompute import recompute
from workers.backend.weights import dtype_of
from workers.comm.communicator import ALONE, Communicator, Partial
from workers.comm.layout import Layout
from workers.data.feed import Batch
from workers.programs.forward import Finish, Forward, Pass, Passes
from workers.programs.sharded import ShardFunction, overlap_exchange
from workers.programs.shared_lookups import SharedLookups
from workers.programs.split_function import SplitFunction
from workers.programs.step_graphs import StageGraphs, StepGraphs
from workers.programs.xla import Compiler
from workers.protocols import Arrays, Program, Stage, StepResult
from workers.whole_batch import split

_RANDOM_IN_LOOP = "a layer draws random numbers in a loop, and gets the same at each turn."


class CompiledProgram(Program[Sequence[Batch]]):
    has_one_stage = True  # so that several steps can be taken in one graph
    losses = slice(1)  # any other metric may be NaN, as it may in `fit`
    divergence_advice = (
        "Lower the learning rate, clip the gradients, or look for NaN, or labels out of range, in "
        "the data."
    )

    def __init__(
        self,
        model: keras.Model,
        spec: Spec,
        passes: Callable[[Finish], Passes],
        first: Batch,
        compiler: Compiler,
        finds_shared_lookups: bool = False,
    ) -> None:
        """Trace the gradient and the update, on the first batch. This changes no state."""
        if spec.train.recompute and model.run_eagerly:
            raise JobError(
                "this rewires the traced step, so not with run_eagerly.", "train.recompute"
            )
        self._model = model
        self._spec = spec
        self._dtype = dtype_of(model)
        self._compiler = compiler
        self.is_scaled = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        self._last_total: Partial | None = None
        self.layout: Layout  # the first trace makes it
        self.passes = passes(self._differentiate)
        self._shared_lookups = SharedLookups()
        if finds_shared_lookups and spec.train.shards != 1:
            assert isinstance(self.passes, Forward)
            self._shared_lookups = self.passes.shared_lookups()

        def compute_first() -> None:
            self._examples = list(self._compute([first], ALONE))

        compiler.prepare_shards([self.passes.outputs], compute_first)
        self._update = Graph(self._optimize, self.layout.signature())

    @cached_property
    def update_graph(self) -> Graph:
        return self._compiler.prepare_update(self._update)

    def stages(
        self, step: int, batch: Sequence[Batch], communicator: Communicator
    ) -> Iterator[Stage]:
        yield Stage(batch, self._compute, self._metrics, self._apply, layout=self.layout)

    def finish(self, step: int, batch: Sequence[Batch], metrics: Sequence[Array]) -> StepResult:
        (sums,) = metrics
        return StepResult(1, sums, interrupted=False, feedback=sums)

    def take_example(self) -> Partial:
        """The first batch's result. It is as large as the model, so it is not kept."""
        return self._examples.pop()

    def update(self, total: Partial) -> None:
        with gpu.updating():
            self.update_graph(tensor_view(total.dense), *total.sparse)

    def warm_up(self, total: Partial) -> None:
        """Run the update once. The caller then puts the model's and its optimizer's state back."""
        self.update(total)

    def graphs(self) -> StepGraphs:
        assert isinstance(self.passes, Forward)
        stage = StageGraphs(self.passes.outputs, self._update, self.layout.metrics)
        return StepGraphs([stage], self.passes.loss_terms, self.passes.counts)

    def can_skip_overflow(self) -> bool:
        return can_lower_loss_scale(self._model.optimizer)

    def gradients(self) -> Arrays:
        """For an embedding, these are only the rows that the step reached."""
        if self._last_total is None:
            return {}
        _, _, gradients = self.layout.unpack(self._last_total.dense, self._last_total.sparse)
        scale = float(self._model.optimizer.scale_loss(tf.constant(1.0)))
        found = {weight.path: gradients[id(weight)] for weight in self.layout.dense}
        found |= {weight.path: gradients[id(weight)].values for weight in self.layout.sparse}
        return {path: gradient.numpy() / scale for path, gradient in found.items()}

    def variables(self) -> list[tf.Variable]:
        forward = self.passes.outputs
        read = forward.variables() if isinstance(forward, ShardFunction | SplitFunction) else []
        return [*read, *self._update.variables]

    def warnings(self) -> list[str]:
        found = self._shared_lookups.warnings(self._spec.train.shards or 1, [self._model.optimizer])
        if self._draws_in_loop:
            found.append(_RANDOM_IN_LOOP)
        return found + self._compiler.warnings

    def platform(self) -> dict[str, str]:
        return self._compiler.platform()

    def caveats(self) -> list[str]:
        return self.passes.outputs.caveats()

    # The stage

    def _compute(self, batches: Sequence[Batch], communicator: Communicator) -> Iterator[Partial]:
        overlap_exchange(self.passes.outputs, communicator)
        outputs = self.passes.map(batches, communicator)
        # With run_eagerly, the layout doesn't exist until the first output has been computed.
        return (self.layout.partial(each) for each in outputs)

    def _metrics(self, total: Partial) -> Array:
        return leading(total.dense, self.layout.metrics)

    def _apply(self, total: Partial) -> None:
        if self._spec.tensorboard:
            self._last_total = total
        self.update(total)

    # Traced

    def _differentiate(self, done: Pass) -> Tensors:
        self._draws_in_loop = done.scope.drew_in_loop
        weights = self._model.trainable_weights
        dtype = self._dtype
        recomputes = self._spec.train.recompute and not tf.executing_eagerly()
        forward_ops = len(done.loss.graph.get_operations()) if recomputes else 0
        found = done.tape.gradient(done.loss, [weight.value for weight in weights])
        if forward_ops:
            recompute(done.loss, forward_ops)
        gradients = {id(w): g for w, g in zip(weights, found, strict=True) if g is not None}
        sums = done.sums(dtype)
        if not hasattr(self, "layout"):
            self.layout = self._lay_out(done, sums, gradients)
        shard = split.current()
        share = tf.cast(done.row_share, dtype)
        changes = [shard.change(done.scope, variable, share) for variable in self.layout.changed]
        return self.layout.pack(sums, changes, gradients)

    def _lay_out(self, done: Pass, sums: Tensors, gradients: dict[int, Any]) -> Layout:
        if not gradients:
            raise JobError(
                "the loss depends on no trainable weight, so nothing can learn.", "model"
            )
        reached = [weight for weight in self._model.trainable_weights if id(weight) in gradients]
        sparse = {id(w) for w in reached if isinstance(gradients[id(w)], tf.IndexedSlices)}
        sparse -= self._shared_lookups.dense
        return Layout(
            self._dtype,
            sum(part.shape.num_elements() for part in sums),
            changed=list(done.scope.changed.values()),
            dense=[weight for weight in reached if id(weight) not in sparse],
            sparse=[weight for weight in reached if id(weight) in sparse],
        )

    def _optimize(self, flat: tf.Tensor, *sparse: tf.Tensor) -> Tensors:
        """Unscaling, clipping, weight decay and averaging all happen in the optimizer's `apply`."""
        sums, changes, gradients = self.layout.unpack(flat, sparse)
        for variable, change in zip(self.layout.changed, changes, strict=True):
            if self.is_scaled:  # a step that overflows changes nothing
                change = tf.where(tf.math.is_finite(sums[0]), change, tf.zeros_like(change))
            add_to(variable, change)
        self._apply_gradients(gradients)
        keep_copy_on_write(self.layout.sparse)
        return [sums[0]]

    def _apply_gradients(self, gradients: dict[int, Any]) -> None:
        weights = [weight for weight in self._model.trainable_weights if id(weight) in gradients]
        optimizer = self._model.optimizer
        with fused_adam(optimizer), self._compiler.tracing_update(optimizer):
            optimizer.apply([gradients[id(weight)] for weight in weights], weights)


def keep_copy_on_write(tables: list[keras.Variable]) -> None:
    """After a scatter, TensorFlow would copy the whole table at every read."""
    for table in tables:
        tf.raw_ops.DisableCopyOnRead(resource=table.value.handle)


def can_lower_loss_scale(optimizer: keras.Optimizer) -> bool:
    """Once the scale is down to 1, it can't be the cause of an overflow."""
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return is_scaled and bool(optimizer.dynamic_scale.numpy() > 1)


def add_to(variable: keras.Variable, change: tf.Tensor) -> None:
    if keras.backend.is_float_dtype(variable.dtype):
        variable.assign_add(tf.cast(change, variable.dtype))
    else:
        whole = tf.cast(variable.value, tf.int64) + tf.cast(tf.round(change), tf.int64)
        variable.assign(tf.cast(whole, variable.dtype))
