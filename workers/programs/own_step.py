"""A model with its own `train_step`, in shards, with any number of optimizers.

The step is cut into stages. A stage holds all that can be computed before the next optimizer must
really act: a VAE has one, and a GAN whose generator sees the updated discriminator has two. Each
stage is a pure function of a shard, whose outputs are summed like any other's. So such a model gets
the same weights on any number of workers.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from workers.backend import gpu
from workers.backend.graphs import Graph, Tensors
from workers.backend.memory import leading
from workers.comm.communicator import ALONE, Communicator, Partial
from workers.comm.layout import Layout, flattened
from workers.data.feed import Batch
from workers.programs.compiled import add_to, can_lower_loss_scale, keep_copy_on_write
from workers.programs.intercept import Shadows, Update, read_by
from workers.programs.sharded import ShardMapper, overlap_exchange
from workers.programs.step_graphs import StageGraphs, StepGraphs
from workers.programs.traced_step import StepOutputs, TracedStep, shard_arguments
from workers.programs.xla import Compiler
from workers.protocols import Program, Stage, StepResult
from workers.whole_batch.plan import SplitPlan


@dataclass(frozen=True)
class _Buffer:
    """Which of the step's outputs a stage's flat buffer holds, in order. Each is an index.

    The buffer ends with the state changes and then the gradients of one optimizer call, as
    `layout` describes. All other outputs come first, in the place that a layout has for metrics.
    """

    leading: list[int]
    trailing: list[int]
    layout: Layout
    metric_count: int  # the buffer starts with this many metric sums

    @property
    def padding(self) -> int:
        return self.layout.sizes[0] - self.layout.metrics


class OwnStepProgram(Program[Sequence[Batch]]):
    loss_name = "a loss or a metric"
    divergence_advice = "Lower the learning rates, or look for NaN in the data."
    _shadows: Shadows
    _stage_of_output: list[int]

    def __init__(
        self, step: TracedStep, shards: int, compiler: Compiler, plan: SplitPlan | None = None
    ) -> None:
        self._shards = shards
        self._compiler = compiler
        self._step, self._updates = step, step.updates
        self._main = main_update(step.updates)
        self._totals: list[tf.Tensor] = []  # of the stages of the step under way
        self._before: Tensors = []  # the values of `_early_variables` as that step began
        self._find_stages()

        self._main_stage = self._stage_of_update[self._main] if self._updates else None
        count = 1 + max(*self._stage_of_output, self._main_stage or 0)
        self._buffers = [self._buffer_of(stage) for stage in range(count)]
        # Only an update that a later stage follows needs shadows, or may have to be undone.
        early = [stage < count - 1 for stage in self._stage_of_update]
        self._shadows = self._shadows[: sum(early)]
        changed_early = (
            variable
            for update in self._updates[: sum(early)]
            for variable in (*update.local, *update.optimizer.variables)
        )
        self._early_variables = list({id(each): each for each in changed_early}.values())

        self._computes: list[ShardMapper] = []
        self._applies: list[Graph] = []
        for stage, buffer in enumerate(self._buffers):
            self._computes.append(step.bound.function(partial(self._pack, stage), plan))
            self._applies.append(Graph(partial(self._optimize, stage), buffer.layout.signature()))
        self._begin = Graph(self._save_early_variables, []) if self._shadows else None
        dense_specs = [buffer.layout.signature()[0] for buffer in self._buffers]
        self._end = Graph(self._apply_changes, dense_specs)
        self._metric_order = self._order_of_metrics()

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
        is_plain = len(self._buffers) == len(self._updates) == 1 and not self._assigned[0]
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
                layout=buffer.layout if stage == self._main_stage else None,
            )

    def finish(self, step: int, batch: Sequence[Batch], metrics: Sequence[Array]) -> StepResult:
        return StepResult(1, np.concatenate(metrics)[self._metric_order], interrupted=False)

    def graphs(self) -> StepGraphs:
        metric_counts = [buffer.metric_count for buffer in self._buffers]
        return StepGraphs(
            stages=list(map(StageGraphs, self._computes, self._applies, metric_counts)),
            begin=self._begin,
            early_variables=self._early_variables,
            scratch=[shadow for shadows in self._shadows for shadow in shadows.values()],
            end=self._end,
            metric_order=self._metric_order,
        )

    def can_skip_overflow(self) -> bool:
        return any(map(can_lower_loss_scale, self._step.optimizers))

    def variables(self) -> list[tf.Variable]:
        return self._read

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
    def _metrics(buffer: _Buffer, total: Partial) -> Array:
        return leading(total.dense, buffer.metric_count)

    def _apply(self, stage: int, total: Partial) -> None:
        with gpu.updating():
            self._applies[stage](total.dense, *total.sparse)
        self._totals.append(total.dense)
        if len(self._totals) == len(self._buffers):
            self._end(*self._totals)

    def _undo(self) -> None:
        for variable, value in zip(self._early_variables, self._before, strict=True):
            variable.assign(value)

    # Cutting the step into stages

    def _find_stages(self) -> None:
        """Trace the step with a shadow for everything, to see which updates each output awaits."""
        self._shadows = [
            {id(variable): tf.Variable(variable.value) for variable in update.touched}
            for update in self._updates
        ]
        signature = [
            tf.TensorSpec([2], tf.int64),
            tf.TensorSpec([], tf.float64),
            *map(tf.TensorSpec.from_tensor, self._step.bound.example),
        ]
        whole = Graph(lambda *inputs: self._assign_stages(self._run(*inputs)), signature)
        shadows = {id(shadow) for each in self._shadows for shadow in each.values()}
        self._read = [variable for variable in whole.variables if id(variable) not in shadows]

    def _assign_stages(self, done: StepOutputs) -> Tensors:
        """Give each update, and each output, the earliest stage in which it can be computed."""
        last_seen: dict[int, int] = {}  # by a handle's id: the last update that its value includes
        last_update: dict[int, int] = {}  # by a variable's id
        for index, update in enumerate(self._updates):
            for variable in update.touched:
                if id(variable) in last_update:
                    shadow = self._shadows[index][id(variable)]
                    last_seen[id(shadow.handle)] = last_update[id(variable)]
                last_seen[id(variable.value.handle)] = index
                last_update[id(variable)] = index

        def earliest(tensors: Tensors) -> int:
            awaited = [last_seen[handle] for handle in read_by(tensors) & last_seen.keys()]
            return max((self._stage_of_update[index] + 1 for index in awaited), default=0)

        self._stage_of_update: list[int] = []
        for update in done.updates:
            previous = self._stage_of_update[-1] if self._stage_of_update else 0
            table_rows = [gradient.values for gradient in update.table_gradients]
            self._stage_of_update.append(max(previous, earliest([*update.tensors, *table_rows])))

        self._changed = done.changed
        self._shapes = [part.shape for part in done.parts]
        self._assigned = [list(update.changes) for update in done.updates]
        first_gradient = self._step.metric_parts + len(done.changed)
        self._stage_of_output = [earliest([part]) for part in done.parts[:first_gradient]]
        self._first_output_of_update = []
        for update, stage in zip(done.updates, self._stage_of_update, strict=True):
            self._first_output_of_update.append(len(self._stage_of_output))
            self._stage_of_output += [stage] * len(update.tensors)
        return done.parts[:1]

    def _buffer_of(self, stage: int) -> _Buffer:
        first_change = self._step.metric_parts
        outputs = [index for index, each in enumerate(self._stage_of_output) if each == stage]
        changes = [index for index in outputs if 0 <= index - first_change < len(self._changed)]
        dense: list[keras.Variable] = []
        gradients: list[int] = []
        if stage == self._main_stage:
            dense = self._updates[self._main].variables
            first = self._first_output_of_update[self._main]
            gradients = list(range(first, first + len(dense)))
        trailing = changes + gradients
        leading = sorted(set(outputs) - set(trailing))
        layout = Layout(
            self._step.dtype,
            metrics=sum(map(self._size, leading)),
            changed=[self._changed[index - first_change] for index in changes],
            dense=dense,
            sparse=[table for i in self._updates_of(stage) for table in self._updates[i].tables],
        )
        metric_count = sum(self._size(index) for index in leading if index < first_change)
        return _Buffer(leading, trailing, layout, metric_count)

    def _updates_of(self, stage: int) -> list[int]:
        return [index for index, each in enumerate(self._stage_of_update) if each == stage]

    def _order_of_metrics(self) -> Array:
        """The indices that put the stages' metric sums, end to end, in the step's own order."""
        outputs = [
            np.full(self._size(index), index)
            for buffer in self._buffers
            for index in buffer.leading
            if index < self._step.metric_parts
        ]
        return np.argsort(np.concatenate(outputs), kind="stable")

    def _size(self, output: int) -> int:
        return math.prod(self._shapes[output])

    # Traced

    def _run(self, key: tf.Tensor, share: tf.Tensor, *arrays: tf.Tensor) -> StepOutputs:
        return self._step.run(self._shadows, key, share, arrays)

    def _pack(self, stage: int, *inputs: tf.Tensor) -> Tensors:
        """This traces the whole step. TensorFlow prunes away what the stage doesn't need."""
        done, buffer = self._run(*inputs), self._buffers[stage]
        parts = [
            *(done.parts[index] for index in buffer.leading),
            tf.zeros(buffer.padding),
            *(done.parts[index] for index in buffer.trailing),
        ]
        packed = [flattened(parts, self._step.dtype)]
        for index in self._updates_of(stage):
            packed += done.table_gradients[index]
        return packed

    def _unpack(self, stage: int, total: tf.Tensor) -> dict[int, tf.Tensor]:
        buffer = self._buffers[stage]
        sizes = [
            *map(self._size, buffer.leading),
            buffer.padding,
            *map(self._size, buffer.trailing),
        ]
        pieces = tf.split(total, sizes)
        del pieces[len(buffer.leading)]
        return {
            index: tf.reshape(piece, self._shapes[index])
            for index, piece in zip(buffer.leading + buffer.trailing, pieces, strict=True)
        }

    def _save_early_variables(self) -> Tensors:
        self._refresh_shadows(0, (each for update in self._updates for each in update.touched))
        return [tf.identity(variable.value) for variable in self._early_variables]

    def _optimize(self, stage: int, total: tf.Tensor, *sparse: tf.Tensor) -> Tensors:
        outputs = self._unpack(stage, total)
        slices = zip(sparse[::2], sparse[1::2], strict=True)
        for index in self._updates_of(stage):
            update = self._updates[index]
            if not (update.variables or update.tables):
                continue
            first = self._first_output_of_update[index]
            gradients = [
                tf.cast(outputs[output], variable.dtype)
                for output, variable in enumerate(update.variables, first)
            ]
            for output, place in enumerate(self._assigned[index], first + len(gradients)):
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
            for shadows in self._shadows[first_update:]:
                if id(variable) in shadows:
                    shadows[id(variable)].assign(variable.value)

    def _apply_changes(self, *totals: tf.Tensor) -> Tensors:
        """State such as batch norm's changes last, since each stage runs the whole step."""
        outputs: dict[int, tf.Tensor] = {}
        for stage, total in enumerate(totals):
            outputs |= self._unpack(stage, total)
        for index, variable in enumerate(self._changed, self._step.metric_parts):
            add_to(variable, outputs[index])
        return [totals[0][0]]


def main_update(updates: list[Update]) -> int:
    """The index of the optimizer call that has the remote tables, or else of the last one."""
    with_tables = [index for index, update in enumerate(updates) if update.has_remote_tables]
    if len(with_tables) > 1:
        raise JobError(
            "train_step gives embedding tables to more than one call of an optimizer, but the "
            "parameter servers make one update a step. Update all the tables in one call.",
            "ps",
        )
    return with_tables[0] if with_tables else len(updates) - 1
