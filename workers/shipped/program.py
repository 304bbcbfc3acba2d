"""The program of a script's `fit`: each turn carries out one order of the script's journal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from orchestrator.errors import RunFailed
from orchestrator.formats.arrays import Array
from workers.backend import gpu
from workers.backend.graphs import Tensors, tensor_view
from workers.backend.memory import leading
from workers.comm.communicator import Communicator, Partial
from workers.data.order import layer_key
from workers.programs.looping import Inputs, Looping
from workers.programs.losses import total_counts
from workers.programs.overlap import Overlap
from workers.programs.sharded import ShardThreads
from workers.programs.step_loop import StepLoop
from workers.protocols import Program, Stage, StepResult, digest
from workers.shipped.feed import Turn
from workers.shipped.graphs import LoadedGraph, Resources, load_segments
from workers.shipped.messages import (
    Answers,
    Load,
    Read,
    Shard,
    ShippedGraph,
    ShippedStep,
    Step,
    Values,
)
from workers.whole_batch.running import LoadedSegments, SegmentRunner, ShardCall

_NO_SUMS = np.zeros(0)
_COUNTS = -1  # in `Shard.graphs`, the graph that counts the terms of the loss


class ShippedProgram(Program[Turn]):
    losses = slice(0)  # as in `fit`, a NaN is for the script's callbacks to act on

    def __init__(
        self, step: ShippedStep, graphs: list[ShippedGraph], seed: int, threads: ShardThreads
    ) -> None:
        """`graphs` are those that compute a shard. The feed appends to that list."""
        self.resources = Resources(step)
        self.looping = Looping(self.resources)
        self._step = step
        self._shipped_graphs = graphs
        self._seed = seed
        self._threads = threads
        self._overlap = Overlap(threads.width)
        self._runner = SegmentRunner()
        self.use_xla(True)
        self._begin = LoadedGraph(step.begin, self.resources) if step.begin else None
        self._end = LoadedGraph(step.end, self.resources) if step.end else None
        self._totals: list[tf.Tensor] = []  # of the stages of the step under way
        self._values_read: Values = {}
        self._most_rows = 0  # in a batch so far. The loop is for whole batches.

    def use_xla(self, is_used: bool) -> None:
        """Run the XLA version of each graph that has one, or only the plain ones."""
        self._uses_xla = is_used
        self._graphs: dict[int, LoadedGraph] = {}
        self._segments: dict[int, LoadedSegments] = {}
        self._applies = [self._load(stage.apply) for stage in self._step.stages]

    def compiled_parts(self) -> list[str]:
        parts = {"shards": self._shipped_graphs, "update": [s.apply for s in self._step.stages]}
        found = [name for name, graphs in parts.items() if any(each.compiled for each in graphs)]
        return found if self._uses_xla else []

    def stages(self, step: int, turn: Turn, communicator: Communicator) -> Iterator[Stage]:
        match turn.order:
            case Step() as order:
                yield from self._stages_of_steps([order, *turn.following], communicator)
            case Read(variables):
                self._read(variables, communicator)
                yield _barrier()
            case Load(values):
                yield _barrier()
                self.resources.assign(values)

    def finish(self, step: int, turn: Turn, metrics: Sequence[Array]) -> StepResult:
        answers: Answers = {}
        if isinstance(turn.order, Step):
            # Only a step of one stage shares its turn with others.
            rows = np.vstack(metrics) if len(self._applies) == 1 else [np.concatenate(metrics)]
            order = self._step.metric_order
            for position, sums in enumerate(rows, turn.position):
                answers[position] = sums if order is None else sums[order]
        elif isinstance(turn.order, Read) and self._values_read:
            answers[turn.position] = self._values_read
        self._values_read = {}
        return StepResult(
            steps=turn.position + 1 + len(turn.following) - step,
            sums=_NO_SUMS,
            interrupted=False,
            feedback=answers,
            logged=[],
            has_learned=isinstance(turn.order, Step),
        )

    def _read(self, variables: tuple[int, ...], communicator: Communicator) -> None:
        values = self.resources.read(variables)
        if communicator.size > 1:
            ours = np.frombuffer(digest(values.values()).encode(), np.uint8)
            if (communicator.all_gather_rows(ours[None]) != ours).any():
                raise RunFailed(
                    "the workers hold different weights. Their hardware differs or is faulty, or "
                    "the optimizer is not deterministic."
                )
        self._values_read = values if communicator.rank == 0 else {}

    # A step

    def _stages_of_steps(self, orders: list[Step], group: Communicator) -> Iterator[Stage]:
        first = orders[0]
        taken = 0
        self.resources.assign(first.edits)  # a step that is taken again assigns the same
        stacked = self.looping.stack(map(self._inputs, orders) if group.size == 1 else ())
        if (rows := self.looping.take(stacked)) is not None:
            taken = len(rows)
            yield Stage.of_total(rows)
        for order in orders[taken:]:
            with self.looping.timing(group):
                yield from self._stages_of_step(order)
        self._most_rows = max(self._most_rows, first.rows)
        if self.looping.is_trial_over and group.size == 1 and first.rows == self._most_rows:
            self.looping.decide(
                self._inputs(first),
                partial(self._loop, first),
                lambda: next(self._stages_of_step(first)),
                group,
            )

    def _inputs(self, order: Step) -> list[Array]:
        """Of all of a step's shards, if its loss needs no counts."""
        terms = self._step.loss_terms
        totals = None if terms is None else np.ones(terms)
        by_shard = self._shard_inputs(order, range(len(order.shards)), _weights(order, totals))
        return [array for inputs in by_shard for array in inputs]

    def _shard_inputs(self, order: Step, held: range, weights: list[Array]) -> list[list[Array]]:
        return [
            [layer_key(self._seed, order.number, index), weight, *shard.arrays]
            for index, shard, weight in zip(held, order.shards, weights, strict=True)
        ]

    def _loop(self, order: Step, example: Inputs) -> StepLoop | None:
        step = self._step
        stage, *later = step.stages
        if later or step.needs_counts or step.has_collectives or step.begin or step.end:
            return None
        if not all(shard.rows for shard in order.shards) or tf.config.get_visible_devices("GPU"):
            return None
        indices = [shard.graphs[0] for shard in order.shards]
        shards = [self._shipped_graphs[index] for index in indices]
        if not all(graph.is_repeatable for graph in (stage.apply, *shards)):
            return None
        if any(graph.writes_variables for graph in shards):  # a step that overflows runs twice
            return None
        calls = [self._loaded(index).call for index in indices]
        total = tf.TensorSpec(*stage.outputs[0])
        return StepLoop(calls, self._applies[0].call, total, stage.metric_count, example)

    def _stages_of_step(self, order: Step) -> Iterator[Stage]:
        self._totals = []
        before = self._begin() if self._begin else []
        for index, stage in enumerate(self._step.stages):
            yield Stage(
                inputs=order,
                compute=partial(self._compute, index),
                metrics=partial(_leading_sums, stage.metric_count),
                apply=partial(self._apply, index),
                undo=partial(self._undo, before) if index == 0 else None,
            )

    def _compute(self, stage: int, order: Step, communicator: Communicator) -> Iterator[Partial]:
        weights = _weights(order, self._loss_totals(order, communicator))
        self._overlap.follow(communicator)
        for outputs in self._run(stage, order, weights, communicator):
            dense, *sparse = outputs or [
                np.zeros(*each) for each in self._step.stages[stage].outputs
            ]
            yield Partial(dense, sparse)

    def _loss_totals(self, order: Step, communicator: Communicator) -> Array | None:
        """What Keras divides each term of a compiled loss by, over the whole batch."""
        terms = self._step.loss_terms
        if terms is None:
            return None
        if not self._step.needs_counts:
            return np.ones(terms)
        weights = [np.ones(1 + terms)] * len(order.shards)
        return total_counts(self._run(_COUNTS, order, weights, communicator), terms, communicator)

    def _run(
        self, graph: int, order: Step, weights: list[Array], group: Communicator
    ) -> Iterator[Tensors | None]:
        """The outputs of that graph of each shard, or None for a shard with no rows."""
        inputs = self._shard_inputs(order, group.held, weights)
        if self._step.has_collectives:
            shards = list(map(partial(self._shard_call, graph, order), order.shards, inputs))
            return iter(self._runner.run(shards, group))
        calls: list[Callable[[], Tensors]] = []
        for shard, its_inputs in zip(order.shards, inputs, strict=True):
            if shard.rows:
                loaded = self._loaded(shard.graphs[graph])
                if graph == _COUNTS:
                    calls.append(partial(loaded, *its_inputs))
                else:
                    calls.append(self._overlap.bind(loaded, its_inputs))
        results = self._threads.run(calls)
        return (next(results) if shard.rows else None for shard in order.shards)

    def _shard_call(
        self, graph: int, order: Step, shard: Shard, inputs: list[Array]
    ) -> ShardCall | None:
        if not shard.rows:
            return None
        if (index := shard.graphs[graph]) not in self._segments:
            shipped = self._chosen(self._shipped_graphs[index])
            self._segments[index] = load_segments(shipped, self.resources)
        return ShardCall(self._segments[index], inputs, shard.start, shard.rows, order.rows)

    def _loaded(self, index: int) -> LoadedGraph:
        if index not in self._graphs:
            self._graphs[index] = self._load(self._shipped_graphs[index])
        return self._graphs[index]

    def _load(self, graph: ShippedGraph) -> LoadedGraph:
        return LoadedGraph(self._chosen(graph), self.resources)

    def _chosen(self, graph: ShippedGraph) -> ShippedGraph:
        return graph.compiled if self._uses_xla and graph.compiled else graph

    def _apply(self, stage: int, total: Partial) -> None:
        dense = tensor_view(total.dense)
        with gpu.updating():
            self._applies[stage](dense, *total.sparse)
        if self._end:
            self._totals.append(dense)
            if len(self._totals) == len(self._applies):
                self._end(*self._totals)

    def _undo(self, before: Tensors) -> None:
        self.resources.assign(dict(zip(self._step.early_variables, before, strict=True)))


def _weights(order: Step, totals: Array | None) -> list[Array]:
    """Each shard's share of the rows. With a compiled loss, each term's total count follows."""
    shares = [shard.rows / order.rows for shard in order.shards]
    return [np.array(share if totals is None else [share, *totals]) for share in shares]


def _leading_sums(count: int, total: Partial) -> Array:
    return leading(total.dense, count)


def _barrier() -> Stage:
    """A stage that computes nothing. Its collective keeps the workers at the same position."""
    return Stage.of_total(_NO_SUMS)
