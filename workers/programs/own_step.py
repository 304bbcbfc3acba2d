"""A model with its own `train_step`, in shards, with any number of optimizers.

The step is cut into stages (`stage_plan.py`). Each is a pure function of a shard, whose outputs are
summed like any other's. So such a model gets the same weights on any number of workers.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend import gpu
from workers.backend.graphs import Graph, Tensors
from workers.backend.memory import leading
from workers.comm.communicator import ALONE, Communicator, Partial
from workers.comm.layout import Layout, flattened
from workers.data.feed import Batch
from workers.programs.compiled import add_to, can_lower_loss_scale, keep_copy_on_write
from workers.programs.sharded import ShardMapper, overlap_exchange
from workers.programs.stage_plan import Buffer, StagePlan
from workers.programs.step_graphs import StageGraphs, StepGraphs
from workers.programs.traced_step import TracedStep, shard_arguments
from workers.programs.xla import Compiler
from workers.protocols import Program, Stage, StepResult
from workers.whole_batch.plan import SplitPlan


class OwnStepProgram(Program[Sequence[Batch]]):
    loss_name = "a loss or a metric"
    divergence_advice = "Lower the learning rates, or look for NaN in the data."

    def __init__(
        self, step: TracedStep, shards: int, compiler: Compiler, plan: SplitPlan | None = None
    ) -> None:
        self._shards = shards
        self._compiler = compiler
        self._step = step
        self._updates = step.updates
        self._stages = StagePlan(step)
        self._buffers = self._stages.buffers
        self._totals: list[tf.Tensor] = []  # of the stages of the step under way
        self._before: Tensors = []  # the values of the `early_variables` as that step began

        self._computes: list[ShardMapper] = []
        self._applies: list[Graph] = []
        for stage, buffer in enumerate(self._buffers):
            self._computes.append(step.bound.function(partial(self._pack, stage), plan))
            self._applies.append(Graph(partial(self._optimize, stage), buffer.layout.signature()))
        self._begin = Graph(self._save_early_variables, []) if self._stages.shadows else None
        dense_specs = [buffer.layout.signature()[0] for buffer in self._buffers]
        self._end = Graph(self._apply_changes, dense_specs)

    def prepare(self, first: Batch) -> None:
        """Make the graphs ready to run in this process. This changes no variable of the model's."""

        def compute_first() -> None:
            for stage in range(len(self._buffers)):
                list(self._compute(stage, [first], ALONE))

        self._compiler.prepare_shards(self._computes, compute_first)
        self._applies = list(map(self._compiler.prepare_update, self._applies))

    @property
    def plain_layout(self) -> Layout | None:
        """The layout of a step that is one call to an optimizer and no more, or else None."""
        is_plain = len(self._buffers) == len(self._updates) == 1 and not self._stages.assigned[0]
        return self._buffers[0].layout if is_plain else None

    def stages(
        self, step: int, batch: Sequence[Batch], communicator: Communicator
    ) -> Iterator[Stage]:
        self._totals = []
        self._before = self._begin() if self._begin else []
        for stage, buffer in enumerate(self._buffers):
            yield Stage(
                inputs=batch,
                compute=partial(self._compute, stage),
                metrics=partial(self._metrics, buffer),
                apply=partial(self._apply, stage),
                undo=self._undo if stage == 0 else None,
                layout=buffer.layout if stage == self._stages.main_stage else None,
            )

    def finish(self, step: int, batch: Sequence[Batch], metrics: Sequence[Array]) -> StepResult:
        return StepResult(1, np.concatenate(metrics)[self._stages.metric_order], interrupted=False)

    def graphs(self) -> StepGraphs:
        metric_counts = [buffer.metric_count for buffer in self._buffers]
        return StepGraphs(
            stages=list(map(StageGraphs, self._computes, self._applies, metric_counts)),
            begin=self._begin,
            early_variables=self._stages.early_variables,
            scratch=[shadow for shadows in self._stages.shadows for shadow in shadows.values()],
            end=self._end,
            metric_order=self._stages.metric_order,
        )

    def can_skip_overflow(self) -> bool:
        return any(map(can_lower_loss_scale, self._step.optimizers))

    def variables(self) -> list[tf.Variable]:
        return self._stages.read_variables

    def warnings(self) -> list[str]:
        shared = self._step.shared_lookups.warnings(self._shards, self._step.optimizers)
        return shared + self._compiler.warnings

    def platform(self) -> dict[str, str]:
        return self._compiler.platform()

    def caveats(self) -> list[str]:
        found = (caveat for compute in self._computes for caveat in compute.caveats())
        return list(dict.fromkeys(found))

    # A stage

    def _compute(
        self, stage: int, batches: Sequence[Batch], group: Communicator
    ) -> Iterable[Partial]:
        overlap_exchange(self._computes[stage], group)
        outputs = self._computes[stage].map(batches, shard_arguments, group)
        return map(self._buffers[stage].layout.partial, outputs)

    @staticmethod
    def _metrics(buffer: Buffer, total: Partial) -> Array:
        return leading(total.dense, buffer.metric_count)

    def _apply(self, stage: int, total: Partial) -> None:
        with gpu.updating():
            self._applies[stage](total.dense, *total.sparse)
        self._totals.append(total.dense)
        if len(self._totals) == len(self._buffers):
            self._end(*self._totals)

    def _undo(self) -> None:
        for variable, value in zip(self._stages.early_variables, self._before, strict=True):
            variable.assign(value)

    # Traced

    def _pack(self, stage: int, *inputs: tf.Tensor) -> Tensors:
        """This traces the whole step. TensorFlow prunes away what the stage doesn't need."""
        done = self._stages.run_step(*inputs)
        buffer = self._buffers[stage]
        parts = [
            *(done.parts[index] for index in buffer.leading),
            tf.zeros(buffer.padding),
            *(done.parts[index] for index in buffer.trailing),
        ]
        packed = [flattened(parts, self._step.dtype)]
        for index in self._stages.updates_of(stage):
            packed += done.table_gradients[index]
        return packed

    def _unpack(self, stage: int, total: tf.Tensor) -> dict[int, tf.Tensor]:
        buffer = self._buffers[stage]
        sizes = [
            *map(self._stages.size, buffer.leading),
            buffer.padding,
            *map(self._stages.size, buffer.trailing),
        ]
        pieces = tf.split(total, sizes)
        del pieces[len(buffer.leading)]
        return {
            index: tf.reshape(piece, self._stages.shapes[index])
            for index, piece in zip(buffer.leading + buffer.trailing, pieces, strict=True)
        }

    def _save_early_variables(self) -> Tensors:
        self._refresh_shadows(0, (each for update in self._updates for each in update.touched))
        return [tf.identity(variable.value) for variable in self._stages.early_variables]

    def _optimize(self, stage: int, total: tf.Tensor, *sparse: tf.Tensor) -> Tensors:
        outputs = self._unpack(stage, total)
        slices = zip(sparse[::2], sparse[1::2], strict=True)
        for index in self._stages.updates_of(stage):
            update = self._updates[index]
            if not (update.variables or update.tables):
                continue
            first = self._stages.first_output_of_update[index]
            gradients = [
                tf.cast(outputs[output], variable.dtype)
                for output, variable in enumerate(update.variables, first)
            ]
            for output, place in enumerate(self._stages.assigned[index], first + len(gradients)):
                add_to(update.local[place], outputs[output])
            for table, (ids, rows) in zip(update.tables, slices, strict=False):
                shape = tf.constant([*table.shape])
                gradients.append(tf.IndexedSlices(tf.cast(rows, table.dtype), ids, shape))
            with self._compiler.tracing_update(update.optimizer):
                update.optimizer.apply(gradients, update.variables + update.tables)
            keep_copy_on_write(update.local[len(update.variables) :])
            self._refresh_shadows(index + 1, update.touched)
        return [total[0]]

    def _refresh_shadows(self, first_update: int, variables: Iterable[keras.Variable]) -> None:
        """Copy these variables to their shadows, for that update and the later ones."""
        for variable in variables:
            for shadows in self._stages.shadows[first_update:]:
                if id(variable) in shadows:
                    shadows[id(variable)].assign(variable.value)

    def _apply_changes(self, *totals: tf.Tensor) -> Tensors:
        """State such as batch norm's changes last, since each stage runs the whole step."""
        outputs: dict[int, tf.Tensor] = {}
        for stage, total in enumerate(totals):
            outputs |= self._unpack(stage, total)
        for index, variable in enumerate(self._stages.changed, self._step.metric_parts):
            add_to(variable, outputs[index])
        return [totals[0][0]]
