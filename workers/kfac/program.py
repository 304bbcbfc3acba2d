"""A step of K-FAC: the gradient, at times the factors and their inverses, and then the update."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.spec.job import Spec
from orchestrator.spec.kfac import KEY, Kfac
from workers.backend.graphs import Tensors
from workers.backend.memory import leading, on_host
from workers.backend.weights import dtype_of
from workers.comm.communicator import ALONE, Communicator, Partial
from workers.data.feed import Batch
from workers.kfac import fisher
from workers.kfac.blocks import Block, Call, recording
from workers.kfac.curvature import Factors, damped_inverse, split
from workers.kfac.optimizer import KfacOptimizer
from workers.programs.compiled import CompiledProgram
from workers.programs.forward import Pass, Passes
from workers.programs.xla import Compiler
from workers.protocols import Stage, StatePart, StepResult


class KfacProgram(CompiledProgram):
    has_one_stage = False
    divergence_advice = (
        "Lower train.optimizer.max_step_norm, raise its damping, or look for NaN, or labels out of "
        "range, in the data."
    )

    def __init__(
        self,
        model: keras.Model,
        spec: Spec,
        passes: Callable[..., Passes],
        first: Batch,
        compiler: Compiler,
        finds_shared_lookups: bool = False,
    ) -> None:
        if model.run_eagerly:
            raise JobError("kfac works on the traced step, so not with run_eagerly.", KEY)
        self._settings = Kfac.model_validate(spec.train.optimizer)
        # The factors only shape the step, so each shard measures them without the others' rows.
        self._measurer = FactorSums(model, partial(passes, plan=None), first, self._settings)
        self._kfac = KfacOptimizer(model, self._measurer.blocks, self._settings)
        super().__init__(model, spec, passes, first, compiler, finds_shared_lookups)

    def stages(
        self, step: int, batch: Sequence[Batch], communicator: Communicator
    ) -> Iterator[Stage]:
        """Only the last stage changes any state, so a broken group leaves nothing to undo."""
        (gradient,) = super().stages(step, batch, communicator)
        settings = self._settings
        # The curvature changes fastest at first, so the gaps begin at 1 step, and double.
        inverts = step % settings.invert_every == 0 or (
            step < settings.invert_every and step.bit_count() == 1
        )
        if not (inverts or step % settings.factors_every == 0):
            yield gradient
            return

        totals: dict[str, Partial] = {}

        def keep_as(name: str) -> Callable[[Partial], None]:
            def keep(total: Partial) -> None:  # a copy, since the next sum may use the same buffer
                totals[name] = Partial(np.array(on_host(total.dense)), total.sparse)

            return keep

        yield replace(gradient, apply=keep_as("gradient"))
        yield Stage(batch, self._measurer.compute, _check_sums, keep_as("factors"))
        measured = self._measurer.factors(totals["factors"].dense, batch[0].step_rows)
        factors = self._kfac.factors.averaged_with(measured, settings.factor_decay)
        if inverts:
            invert = partial(self._invert, factors)
            yield Stage(self._deal(communicator), invert, _no_metrics, keep_as("inverses"))

        def commit(_: Partial) -> None:
            self._kfac.set_factors(factors)
            if inverts:
                self._kfac.set_inverses(self._in_order(*totals["inverses"].sparse))
            gradient.apply(totals["gradient"])

        yield Stage.of_total(np.zeros(0), commit)

    def finish(self, step: int, batch: Sequence[Batch], metrics: Sequence[Array]) -> StepResult:
        return super().finish(step, batch, metrics[:1])

    def warm_up(self, total: Partial) -> None:
        before = {name: array.copy() for name, array in self._kfac.get().items()}
        super().warm_up(total)
        self._kfac.set(before)

    def state_parts(self) -> dict[str, StatePart]:
        return {"kfac": self._kfac}

    def variables(self) -> list[tf.Variable]:
        saved = set(map(id, self._kfac.variables.values()))
        return [variable for variable in super().variables() if id(variable) not in saved]

    def notes(self) -> list[str]:
        blocks = self._measurer.blocks
        ours = sum(math.prod(weight.shape) for block in blocks for weight in block.weights)
        others = sum(math.prod(weight.shape) for weight in self._model.trainable_weights) - ours
        kind = "true" if self._measurer.has_true_fisher else "empirical"
        note = f"kfac: {ours:,} weights in {len(blocks)} layers follow the {kind} Fisher matrix"
        return [
            f"{note}, and {others:,} follow {type(self._kfac.others).__name__}" if others else note
        ]

    def _apply_gradients(self, gradients: dict[int, Any]) -> None:
        self._kfac.apply(gradients)

    # The inverses

    def _deal(self, group: Communicator) -> list[list[int]]:
        """Deal the factors round-robin to the workers, largest first.

        A stage has inputs for each shard, so a worker's first shard gets all of that worker's.
        """
        shapes = self._kfac.shapes
        by_size = sorted(range(len(shapes)), key=lambda index: -math.prod(shapes[index]))
        return [by_size[group.rank :: group.size], *([] for _ in group.held[1:])]

    def _invert(
        self, factors: Factors, dealt: list[list[int]], group: Communicator
    ) -> Iterator[Partial]:
        """The inverses travel as sparse rows do: concatenated, after their indices."""
        for indices in dealt:
            inverses = [damped_inverse(factors.arrays[i], self._settings).ravel() for i in indices]
            flat = np.concatenate([np.zeros(0, self._dtype), *inverses])
            yield Partial(np.zeros(1, self._dtype), [np.array(indices, np.int64), flat])

    def _in_order(self, indices: Array, flat: Array) -> list[Array]:
        inverses = split(on_host(flat), [self._kfac.shapes[index] for index in indices])
        return [inverses[place] for place in np.argsort(indices)]


class FactorSums:
    """A second pass through the model, which gives each shard's sums for the factors."""

    def __init__(
        self, model: keras.Model, passes: Callable[..., Passes], first: Batch, settings: Kfac
    ) -> None:
        self._dtype = dtype_of(model)
        self._max_factor_size = settings.max_factor_size
        self._calls: list[Call] = []
        self.blocks: list[Block] = []  # the first trace finds them
        self.has_true_fisher = False
        self._passes = passes(self._measure)
        (example,) = self.compute([first], ALONE)
        self._size = example.dense.shape[0]

    def compute(self, batches: Sequence[Batch], group: Communicator) -> Iterator[Partial]:
        with recording(self._calls):  # a batch of a new shape is traced now
            outputs = self._passes.map(batches, group)
        self._calls.clear()
        return (Partial(each[0] if each else np.zeros(self._size, self._dtype)) for each in outputs)

    def factors(self, total: Array, rows: int) -> Factors:
        found = Factors.of_batch(total, self.blocks)
        if not self.has_true_fisher:  # each row's gradient came divided by the number of rows
            for of_gradients in found.arrays[1::2]:
                of_gradients *= rows
        return found

    def _measure(self, done: Pass) -> Tensors:
        # A call inside a loop or a branch lies in another graph, and can't be reached from here.
        calls = [call for call in self._calls if call.outputs.graph is done.loss.graph]
        outputs = [call.outputs for call in calls]
        self.has_true_fisher = fisher.has_true_fisher(done.terms)
        if self.has_true_fisher:
            gradients, unit = fisher.sampled_gradients(
                done.loss, done.terms, outputs, done.scope.key
            )
        else:  # any other loss may be negative, so steps are bounded in units of 1
            gradients, unit = tf.gradients(done.loss, outputs), done.row_share
        reached = [pair for pair in zip(calls, gradients, strict=True) if pair[1] is not None]
        if not reached:
            raise JobError(
                "kfac is for Dense and Conv2D layers, and the loss reaches none that it can train. "
                "Use another optimizer.",
                KEY,
            )
        if not self.blocks:
            layers = {id(call.layer): call.layer for call, _ in reached}
            self.blocks = [Block(layer, self._max_factor_size) for layer in layers.values()]
        sums = [tf.cast(unit, self._dtype)]
        for block in self.blocks:
            own = [pair for pair in reached if pair[0].layer is block.layer]
            sums += block.sums(own, self._dtype)
        return [tf.concat([tf.reshape(each, [-1]) for each in sums], 0)]


def _check_sums(total: Partial) -> Array:
    """The loop takes this for the stage's loss, and so ends the run if any sum is not finite."""
    return np.array([on_host(total.dense).sum(dtype=np.float64)])


def _no_metrics(total: Partial) -> Array:
    return leading(total.dense, 0)
