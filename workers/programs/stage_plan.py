"""Cutting a model's own `train_step` into stages, and laying out each stage's flat buffer.

A stage holds all that can be computed before the next optimizer must really act: a VAE has one, and
a GAN whose generator sees the updated discriminator has two. An **output** is an index into the
`parts` of `StepOutputs`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from workers.backend.graphs import Graph, Tensors
from workers.comm.layout import Layout
from workers.programs.intercept import Shadows, Update, read_by
from workers.programs.traced_step import StepOutputs, TracedStep


@dataclass(frozen=True)
class Buffer:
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


class StagePlan:
    # `_find_stages` sets these.
    shadows: Shadows
    read_variables: list[tf.Variable]
    changed: list[keras.Variable]  # by the step itself, as batch norm's are
    shapes: list[tf.TensorShape]  # by output
    assigned: list[list[int]]  # by update: the keys of its `changes`
    first_output_of_update: list[int]
    _stage_of_output: list[int]

    def __init__(self, step: TracedStep) -> None:
        self._step = step
        self._updates = step.updates
        self._main = main_update(step.updates)
        self._find_stages()

        self.main_stage = self._stage_of_update[self._main] if self._updates else None
        count = 1 + max(*self._stage_of_output, self.main_stage or 0)
        self.buffers = [self._buffer_of(stage) for stage in range(count)]
        self.metric_order = self._order_of_metrics()
        # Only an update that a later stage follows needs shadows, or may have to be undone.
        early_updates = sum(stage < count - 1 for stage in self._stage_of_update)
        self.shadows = self.shadows[:early_updates]
        changed_early = (
            variable
            for update in self._updates[:early_updates]
            for variable in (*update.local, *update.optimizer.variables)
        )
        self.early_variables = list({id(each): each for each in changed_early}.values())

    def run_step(self, key: tf.Tensor, share: tf.Tensor, *arrays: tf.Tensor) -> StepOutputs:
        return self._step.run(self.shadows, key, share, arrays)

    def _find_stages(self) -> None:
        """Trace the step with a shadow for everything, to see which updates each output awaits."""
        self.shadows = [
            {id(variable): tf.Variable(variable.value) for variable in update.touched}
            for update in self._updates
        ]
        signature = [
            tf.TensorSpec([2], tf.int64),
            tf.TensorSpec([], tf.float64),
            *map(tf.TensorSpec.from_tensor, self._step.bound.example),
        ]
        whole = Graph(lambda *inputs: self._assign_stages(self.run_step(*inputs)), signature)
        shadows = {id(shadow) for each in self.shadows for shadow in each.values()}
        self.read_variables = [
            variable for variable in whole.variables if id(variable) not in shadows
        ]

    def _assign_stages(self, done: StepOutputs) -> Tensors:
        """Give each update, and each output, the earliest stage in which it can be computed."""
        last_seen: dict[int, int] = {}  # by a handle's id: the last update that its value includes
        last_update: dict[int, int] = {}  # by a variable's id
        for index, update in enumerate(self._updates):
            for variable in update.touched:
                if id(variable) in last_update:
                    shadow = self.shadows[index][id(variable)]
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

        self.changed = done.changed
        self.shapes = [part.shape for part in done.parts]
        self.assigned = [list(update.changes) for update in done.updates]
        first_gradient = self._step.metric_parts + len(done.changed)
        self._stage_of_output = [earliest([part]) for part in done.parts[:first_gradient]]
        self.first_output_of_update = []
        for update, stage in zip(done.updates, self._stage_of_update, strict=True):
            self.first_output_of_update.append(len(self._stage_of_output))
            self._stage_of_output += [stage] * len(update.tensors)
        return done.parts[:1]

    def _buffer_of(self, stage: int) -> Buffer:
        first_change = self._step.metric_parts
        outputs = [index for index, each in enumerate(self._stage_of_output) if each == stage]
        changes = [index for index in outputs if 0 <= index - first_change < len(self.changed)]
        dense: list[keras.Variable] = []
        gradients: list[int] = []
        if stage == self.main_stage:
            dense = self._updates[self._main].variables
            first = self.first_output_of_update[self._main]
            gradients = list(range(first, first + len(dense)))
        trailing = changes + gradients
        leading = sorted(set(outputs) - set(trailing))
        layout = Layout(
            self._step.dtype,
            metrics=sum(map(self.size, leading)),
            changed=[self.changed[index - first_change] for index in changes],
            dense=dense,
            sparse=[table for i in self.updates_of(stage) for table in self._updates[i].tables],
        )
        metric_count = sum(self.size(index) for index in leading if index < first_change)
        return Buffer(leading, trailing, layout, metric_count)

    def updates_of(self, stage: int) -> list[int]:
        return [index for index, each in enumerate(self._stage_of_update) if each == stage]

    def _order_of_metrics(self) -> Array:
        """The indices that put the stages' metric sums, end to end, in the step's own order."""
        outputs = [
            np.full(self.size(index), index)
            for buffer in self.buffers
            for index in buffer.leading
            if index < self._step.metric_parts
        ]
        return np.argsort(np.concatenate(outputs), kind="stable")

    def size(self, output: int) -> int:
        return math.prod(self.shapes[output])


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
