"""What takes the place of a model's `train_function`: its step, traced here and run on workers."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.protocols import Metrics, coupling_warning
from orchestrator.runs.fits import FitRun
from workers.backend import keras_private
from workers.backend.graphs import to_tensor
from workers.backend.weights import parameters
from workers.checks.whole_batch import Choice
from workers.data.feed import Batch
from workers.programs.step_graphs import StepGraphs
from workers.programs.variables import storable
from workers.programs.xla import Compiler
from workers.protocols import Arrays
from workers.script.batches import ReadAhead
from workers.script.building import BuiltStep
from workers.script.journal import Journal
from workers.script.shipping import Shipper
from workers.script.steps import RemoteSteps
from workers.script.variables import MetricState, VariableWatch
from workers.whole_batch.plan import SplitPlan

_SLOW_INPUT_AFTER = 5.0  # seconds of training, before the input can be called the bottleneck
_SLOW_INPUT_SHARE = 0.8


class RemoteTraining:
    def __init__(
        self, model: keras.Model, run: FitRun, batches: ReadAhead, cleanup: ExitStack
    ) -> None:
        """Build and trace the step on the first of the coming batches. This changes no variable."""
        self._run = run
        self._batches = batches
        first = batches.coming[0]
        journal = Journal()
        cleanup.callback(journal.close)
        self._step = BuiltStep(model, batches.structure, first)
        plan = self._choose_shards(first.rows) if run.is_new else self._choose(first.rows).plan
        if run.is_new:
            run.start(journal.serve)  # the workers load TensorFlow while the step is traced

        arrays = first.split(run.shards, first.rows)[0]
        shard = Batch(arrays, len(arrays[0]), first.rows, np.zeros(2, np.int64))
        self._warnings: list[str] = []

        compiler = Compiler(run.spec, run.folder.format)

        def trace() -> StepGraphs:
            program = self._step.trace(run.spec, shard, compiler, plan)
            self._warnings = program.warnings()
            return program.graphs()

        self.shipper = Shipper(trace, shard, run.spec, compiler)
        self.steps = RemoteSteps(run, journal, self.shipper, batches, first.rows)
        self._metrics = MetricState(self._step.metric_variables)
        self._watch = VariableWatch([self.steps.variables, self._metrics.lazy])
        self._variables = self._saved_variables(model)
        self._last_step = np.zeros(0)  # its sums
        self._logged = np.zeros_like(self._metrics.sums)  # the metrics' sums since the last event
        self._seconds = 0.0
        self._seconds_reading = 0.0
        cleanup.enter_context(self._watch.watching())
        if run.is_new:
            run.record_parameters(parameters(model))
            for warning in self._warnings:
                run.warn(warning)

    @property
    def variable_types(self) -> list[list[Any]]:
        return [[each.shape.as_list(), each.dtype.name] for each in self._variables]

    def take_step(self, iterator: Iterator[Any]) -> bool:
        """Returns False if the epoch has no batch left."""
        began = time.perf_counter()
        read_before = self._batches.seconds
        with self._watch.paused():
            sums = self.steps.take(iterator)
            if sums is None:
                return False
            self._metrics.add(sums)
        self._last_step = sums
        self._logged += sums[len(sums) - len(self._logged) :]
        self._run.step += 1
        if self._run.step % self._run.spec.train.log_every == 0:
            self.record_step()
        self._seconds += time.perf_counter() - began
        self._seconds_reading += self._batches.seconds - read_before
        return True

    def logs(self) -> Metrics:
        """What the model's `train_step` would have returned from the last step."""
        with self._watch.paused():
            return self._step.logs.of(self._last_step, self._metrics.sums)

    def record_step(self) -> None:
        """Record the metrics since the last such event, as a job does."""
        if self._run.logged < self._run.step and self._last_step.size:
            with self._watch.paused():
                self._run.record_step(self._step.logs.of(self._last_step, self._logged))
            self._logged[:] = 0
            self._report_findings()

    def fetch_all(self) -> None:
        with self._watch.paused():
            self.steps.variables.refresh_all()
            self._metrics.take_edits()
            self._metrics.lazy.refresh_all()

    def get(self) -> Arrays:
        self.fetch_all()
        with self._watch.paused():
            values = [storable(each.numpy()) for each in self._variables]
        sums = {"metrics": self._metrics.sums.copy(), "logged": self._logged.copy()}
        return sums | {f"variable.{index}": value for index, value in enumerate(values)}

    def set(self, arrays: Arrays) -> None:
        """Call this only before the first step."""
        with self._watch.paused():
            self._metrics.take_edits()
            for index, variable in enumerate(self._variables):
                stored = arrays[f"variable.{index}"].view(variable.dtype.as_numpy_dtype)
                variable.assign(to_tensor(stored), read_value=False)
        self._metrics.sums = arrays["metrics"].copy()
        self._logged = arrays["logged"].copy()

    def _choose(self, rows: int) -> Choice:
        """A fit that resumes makes the same choice again. The step's fingerprint confirms that."""
        run = self._run
        shards = run.shards_for(rows)
        if shards == 1:
            return Choice()
        return self._step.choose(run.spec, rows // shards)

    def _choose_shards(self, rows: int) -> SplitPlan | None:
        run = self._run
        choice = self._choose(rows)
        train = run.spec.train
        keeps_shards = choice.is_turned_off and train.shards is not None
        run.create(1 if choice.unresolved and not keeps_shards else rows)
        if keeps_shards and choice.unresolved:
            run.warn(coupling_warning(choice.unresolved))
        elif choice.unresolved:
            run.warn(
                f"{choice.unresolved}. So that the step sees the whole batch, as in `fit`, this "
                "fit has one shard and one worker."
            )
        if choice.note:
            run.note(choice.note)
        if run.shards > 1:
            for difference in filter(None, [*choice.warnings, choice.own_norms]):
                run.warn(difference)
        return choice.plan

    def _saved_variables(self, model: keras.Model) -> list[tf.Variable]:
        owners = [model, *self._step.optimizers, *model.metrics]
        own = [keras_private.stored_value(each) for owner in owners for each in owner.variables]
        shipper = self.shipper
        captured = [v for index, v in enumerate(shipper.variables) if index not in shipper.scratch]
        return list({id(each): each for each in own + captured if each.dtype != tf.string}.values())

    def _report_findings(self) -> None:
        run = self._run
        for caveat in self.shipper.caveats:
            run.caveat(caveat)
        if self._watch.has_stale_use:
            run.caveat(
                "another thread, such as the input pipeline's, reads the model's weights. It sees "
                "them as they were when a callback or an epoch's end last fetched them."
            )
        is_slow = self._seconds_reading > _SLOW_INPUT_SHARE * self._seconds
        if is_slow and self._seconds > _SLOW_INPUT_AFTER:
            run.warn(
                "the script's input pipeline is the bottleneck, and the workers wait for it. More "
                "workers won't help. Cache its results, or move its heavy work into the model."
            )
        if self._seconds > _SLOW_INPUT_AFTER:
            self._seconds = self._seconds_reading = 0.0
