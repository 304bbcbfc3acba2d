"""The turns of a compiled model's job. A lone worker takes several steps in each, by `Looping`."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.spec.job import Spec
from workers.backend import tf_private
from workers.backend.graphs import CalledGraph, is_repeatable
from workers.comm.communicator import Communicator
from workers.data.feed import Batch, RowFeed, prefetched
from workers.programs.compiled import CompiledProgram
from workers.programs.forward import Forward
from workers.programs.looping import MOST_STEPS, Inputs, Looping
from workers.programs.sharded import ShardFunction
from workers.programs.step_loop import StepLoop
from workers.programs.variables import KerasWeights
from workers.protocols import Program, Stage, StepResult


@dataclass(frozen=True)
class Turn:
    steps: list[list[Batch]]  # each step's shards
    stacked: list[Array]  # the loop's inputs for the first steps, or none


def can_take_several(spec: Spec, program: CompiledProgram) -> bool:
    """False if Python has a part in the step itself, or if a loop would round it differently."""
    if not isinstance(program.update_graph, CalledGraph):
        return False
    if spec.ps or spec.cluster.gpus_per_worker or spec.train.gradient_noise or spec.tensorboard:
        return False
    passes = program.passes
    return (
        program.has_one_stage
        and not program.is_scaled
        and isinstance(passes, Forward)
        and isinstance(passes.outputs, ShardFunction)
        and passes.counts is None
        and not passes.is_eager
    )


class SeveralSteps(Program[Turn]):
    """It is both the feed and the program, since the loop decides how long a turn is."""

    losses = CompiledProgram.losses
    divergence_advice = CompiledProgram.divergence_advice

    def __init__(
        self, feed: RowFeed, program: CompiledProgram, variables: KerasWeights, spec: Spec
    ) -> None:
        assert isinstance(program.passes, Forward)
        self._feed = feed
        self._program = program
        self._forward = program.passes
        self._variables = variables
        self._log_every = spec.train.log_every
        train = spec.train
        acts_between = train.callbacks or train.all_schedules() or spec.profile
        self._looping = Looping(variables, 1 if acts_between or spec.data.transform else MOST_STEPS)

    # The feed

    def stream(self, steps: range, group: Communicator) -> Generator[Turn, None, None]:
        def make(turn: range) -> Turn:
            batches = [self._feed.batches(step, group.held) for step in turn]
            inputs = map(self._inputs, batches) if group.size == 1 else ()
            return Turn(batches, self._looping.stack(inputs))

        self._feed.hold(group.held)
        return prefetched(make, self._turns(steps, group))

    def commit(self, feedback: Any) -> None:
        """Rows depend on the step alone."""

    def _turns(self, steps: range, group: Communicator) -> Iterator[range]:
        """A turn ends where metrics are logged, and with an epoch, whose last batch differs."""
        start = steps.start
        periods = (self._log_every, self._feed.steps_per_epoch)
        while start < steps.stop:
            length = self._looping.length if group.size == 1 else 1
            stop = min(start + length, steps.stop, *((start // p + 1) * p for p in periods))
            yield range(start, stop)
            start = stop

    def _inputs(self, shards: list[Batch]) -> list[Array]:
        return [each for b in shards if b.rows for each in (*self._forward.extras(b), *b.arrays)]

    # The program

    def stages(self, step: int, turn: Turn, communicator: Communicator) -> Iterator[Stage]:
        taken = 0
        if (rows := self._looping.take(turn.stacked)) is not None:
            taken = len(rows)
            yield Stage.of_total(rows)
        for offset, shards in enumerate(turn.steps[taken:], taken):
            with self._looping.timing(communicator):
                yield replace(self._stage(step + offset, shards, communicator), step_offset=offset)
        per_epoch = self._feed.steps_per_epoch
        may_be_short = per_epoch > 1 and (step + 1) % per_epoch == 0
        if self._looping.is_trial_over and communicator.size == 1 and not may_be_short:
            (shards,) = turn.steps
            self._looping.decide(
                self._inputs(shards),
                partial(self._loop, shards),
                partial(self._stage, step, shards, communicator),
                communicator,
            )

    def finish(self, step: int, turn: Turn, metrics: Sequence[Array]) -> StepResult:
        rows = np.vstack(metrics)
        return StepResult(len(rows), rows if len(rows) > 1 else rows[0], interrupted=False)

    def _stage(self, step: int, shards: list[Batch], communicator: Communicator) -> Stage:
        (stage,) = self._program.stages(step, shards, communicator)
        return stage

    def _loop(self, shards: list[Batch], example: Inputs) -> StepLoop | None:
        outputs = self._forward.outputs
        update = self._program.update_graph
        assert isinstance(outputs, ShardFunction)
        if outputs.caveats() or not all(batch.rows for batch in shards):
            return None
        graphs = [outputs.graph_for(self._forward.extras(batch), batch) for batch in shards]
        if not all(isinstance(graph, CalledGraph) for graph in graphs):
            return None
        if not self._variables.holds(tf_private.written_resources(update.traced)):
            return None  # the check of the loop could not undo its steps
        if not all(is_repeatable(each.traced.graph.as_graph_def()) for each in {*graphs, update}):
            return None
        calls = [each.traced for each in graphs]
        metric_count = self._program.layout.metrics
        return StepLoop(calls, update.traced, update.signature[0], metric_count, example)
