"""The program of every algorithm that follows gradients. One turn is a round's steps.

A lone learner takes a whole chunk of steps in one graph loop, which is one stage. Several learners
must meet at each step, so each step is a stage. Both ways run the same functions, which are never
inlined, and so get the same bits. With one shard there is never a second learner, so the whole loop
may be compiled as one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from workers.backend import tf_private
from workers.backend.graphs import Graph, Tensors
from workers.backend.memory import on_host
from workers.comm.communicator import Communicator, Partial
from workers.comm.tree import tree_sum
from workers.programs import xla
from workers.protocols import Program, Stage, StepResult
from workers.rl.agents import Agent
from workers.rl.learner.compiling import uses_xla
from workers.rl.learner.metrics import MetricMeans
from workers.rl.learner.rounds import RoundBatches, RoundFeed
from workers.rl.learner.state import LearnerState
from workers.rl.learner.step import Step

# TensorFlow adds denormal numbers as 0, and NumPy doesn't. Sums of larger ones are never denormal.
_NEGLIGIBLE = 2.0**-100
_not_inlined = partial(
    tf.function, autograph=False, experimental_attributes={tf_private.NO_INLINE: True}
)


class GradientProgram(Program[RoundBatches]):
    LOGGED: tuple[str, ...] = ()  # the names of `samples`
    divergence_advice = (
        "Lower hparams.lr, or set rl.normalize_observations and rl.normalize_rewards."
    )

    def __init__(self, agent: Agent, state: LearnerState, feed: RoundFeed) -> None:
        self._state = state
        self._pace = feed.pace
        self._example = feed.example()
        self._chunk_steps = feed.spans[0].stop
        self._shards = agent.blueprint.spec.train.shards or 1
        self._run_format = agent.blueprint.run_format
        self._uses_xla = uses_xla(agent)
        self._step = Step(agent, list(self._example))
        self._shard_gradient = _not_inlined(self._compiled(self._flat_gradient))
        self._update = _not_inlined(self._compiled(self._updated))
        self.metric_sums = MetricMeans([*self._step.logged, *self.LOGGED, *feed.LOGGED])
        self.reset()
        self.draft: dict[str, Any] = {}  # the learned state during a round, until `finish`
        self.samples: dict[str, Any] = {}  # what `opening_stages` logs
        self._opening_count = 0
        self._errors: list[Array] = []  # each is [steps, held shards, rows]
        self._rates: Array  # a row for each step of the round

    def reset(self) -> None:
        """Start the optimizer's slots and the target networks from the networks' variables."""
        self._state.learned = self._step.initial

    def stages(self, step: int, batch: RoundBatches, communicator: Communicator) -> Iterator[Stage]:
        self.draft = dict(self._state.learned)
        self._errors = []
        self._rates = self._rates_from(step)
        self._opening_count = 0
        for stage in self.opening_stages(batch):
            self._opening_count += 1
            yield stage
        done = 0
        for chunk in batch.chunks:
            columns = [chunk[name] for name in self._example]
            count = len(columns[0])
            if communicator.size == 1:
                yield self._chunk_stage(done, columns)
            else:
                for index in range(count):
                    yield self._step_stage(done + index, [column[index] for column in columns])
            done += count

    def opening_stages(self, batch: RoundBatches) -> Iterator[Stage]:
        """Any stages that an algorithm takes before the round's steps. They may change `draft`."""
        return iter(())

    def finish(self, step: int, batch: RoundBatches, metrics: Sequence[Array]) -> StepResult:
        experience, samples = batch.conclude(np.concatenate(self._errors))  # perhaps a collective
        self._state.learned = self.draft
        means = np.concatenate(metrics[self._opening_count :])
        for index, (name, goal) in enumerate(self._step.logged.items()):
            was_due = self._rates[:, goal] >= 0
            samples[name] = means[was_due, index]
        sums = self.metric_sums.of(**samples, **self.samples)
        return StepResult(len(self._rates), sums, interrupted=False, feedback=experience)

    def warm_up(self, has_peers: bool) -> None:
        """Run the graphs once, so that the first round is as quick as any."""
        steps = self._chunk_steps if self._uses_xla else 1  # XLA compiles for each length
        learned = list(self._state.learned.values())
        rates = self._rates_from(0)[:steps]
        shape = (steps, self._shards)
        columns = [np.broadcast_to(a, (*shape, *a.shape)) for a in self._example.values()]
        try:
            self._chunk_graph(*learned, rates, *columns)
        except xla.COMPILE_ERRORS as error:
            if not self._uses_xla:
                raise
            message = f"the step can't run under XLA: {xla.cause_of(error)}. Set this to false."
            raise JobError(message, "train.xla") from None
        if has_peers:
            total, _ = self._gradient_graph(*learned, rates[0], *self._example.values())
            self._update_graph(*learned, rates[0], total)

    def platform(self) -> dict[str, str]:
        if self._run_format == 1 and not self._uses_xla:
            return {}
        return xla.platform(["shards", "update"] if self._uses_xla else [])

    def caveats(self) -> list[str]:
        return self._chunk_graph.caveats()

    def _rates_from(self, step: int) -> Array:
        return self._step.rates(range(step, step + self._pace.steps), self._pace.units_at(step))

    # Stages

    def _chunk_stage(self, first: int, columns: list[Array]) -> Stage:
        """All of a chunk's steps, on a learner that holds every shard."""
        rates = self._rates[first : first + len(columns[0])]
        learned: Tensors = []

        def compute(columns: list[Array], _: Communicator) -> list[Partial]:
            *learned[:], means, errors = self._chunk_graph(*self.draft.values(), rates, *columns)
            self._errors.append(on_host(errors))
            return [Partial(on_host(means))]

        def apply(_: Partial) -> None:
            self._set_draft(learned)

        return Stage(
            columns, compute, lambda total: total.dense, apply, is_summed=True, step_offset=first
        )

    def _step_stage(self, index: int, columns: list[Array]) -> Stage:
        rates = self._rates[index]
        own_errors: list[Array] = []

        def compute(inputs: list[Array], _: Communicator) -> list[Partial]:
            shards = zip(*inputs, strict=True)
            outputs = [
                self._gradient_graph(*self.draft.values(), rates, *shard) for shard in shards
            ]
            if inputs is columns:  # and not another learner's, in an audit
                own_errors[:] = [on_host(errors) for _, errors in outputs]
            return [Partial(on_host(dense)) for dense, _ in outputs]

        def metrics(total: Partial) -> Array:
            means: Array = total.dense[None, -len(self._step.logged) :].copy()
            return means

        def apply(total: Partial) -> None:
            self._errors.append(np.array([own_errors]))
            self._set_draft(self._update_graph(*self.draft.values(), rates, total.dense))

        return Stage(columns, compute, metrics, apply, step_offset=index)

    def _set_draft(self, learned: Tensors) -> None:
        self.draft = dict(zip(self.draft, learned, strict=True))

    # Graphs

    def _compiled(self, function: Callable[..., Tensors]) -> Callable[..., Tensors]:
        if not self._uses_xla:
            return function
        compiled = tf.function(function, jit_compile=True, autograph=False)
        return lambda *tensors: compiled(*tensors)

    @cached_property
    def _chunk_graph(self) -> Graph:
        *state, rates = self._signature

        def steps(*tensors: tf.Tensor) -> Tensors:
            def step(index: tf.Tensor, logs: Any, errors: Any, *learned: tf.Tensor) -> list[Any]:
                rates, *batch = (each[index] for each in tensors[len(state) :])
                shards = list(zip(*map(tf.unstack, batch), strict=True))
                after, means, step_errors = self._whole_step([*learned, rates], shards)
                return [
                    index + 1,
                    logs.write(index, means),
                    errors.write(index, step_errors),
                    *after,
                ]

            count = tf.shape(tensors[-1])[0]
            start = [0, tf.TensorArray(tf.float32, count), tf.TensorArray(tf.float32, count)]
            _, logs, errors, *learned = tf.while_loop(
                lambda index, *_: index < count, step, [*start, *tensors[: len(state)]]
            )
            return [*learned, logs.stack(), errors.stack()]

        example = self._example.values()
        columns = [tf.TensorSpec((None, self._shards, *a.shape), a.dtype) for a in example]
        loop = self._compiled(steps) if self._shards == 1 else steps
        return Graph(loop, [*state, tf.TensorSpec((None, *rates.shape)), *columns])

    def _whole_step(self, given: Tensors, shards: list[Any]) -> tuple[Tensors, Any, Any]:
        if len(shards) == 1:  # there is never another learner, so the two halves may overlap
            *gradients, means, errors = self._step.gradient(*given, *shards[0])
            return self._step.update(*given, *gradients), means, errors[None]
        dense, errors = zip(*(self._shard_gradient(*given, *each) for each in shards), strict=True)
        total = tree_sum(range(len(shards)), iter(dense), add=_not_inlined(lambda a, b: a + b))
        return self._update(*given, total), total[-self._step.sizes[-1] :], tf.stack(errors)

    @cached_property
    def _gradient_graph(self) -> Graph:
        columns = [tf.TensorSpec(array.shape, array.dtype) for array in self._example.values()]
        return Graph(lambda *tensors: self._shard_gradient(*tensors), self._signature + columns)

    @cached_property
    def _update_graph(self) -> Graph:
        total = tf.TensorSpec([sum(self._step.sizes)])
        return Graph(lambda *tensors: self._update(*tensors), [*self._signature, total])

    def _flat_gradient(self, *tensors: tf.Tensor) -> Tensors:
        *parts, errors = self._step.gradient(*tensors)
        dense = tf.concat(parts, 0)
        return [tf.where(tf.abs(dense) < _NEGLIGIBLE, 0.0, dense), errors]

    def _updated(self, *tensors: tf.Tensor) -> Tensors:
        *given, total = tensors
        return self._step.update(*given, *tf.split(total, self._step.sizes)[:-1])

    @property
    def _signature(self) -> list[tf.TensorSpec]:
        arrays = [*self._state.learned.values(), self._rates_from(0)[0]]
        return [tf.TensorSpec(array.shape) for array in arrays]
