"""Building a `data` job's model, binding it to the columns, and finding out how it learns."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import keras
import tensorflow as tf

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError
from orchestrator.protocols import Setup
from orchestrator.spec import capabilities
from orchestrator.spec.train import OF_THE_OPTIMIZER
from workers.data.binding.binding import overrides
from workers.data.blocks import Columns
from workers.data.summary import EXAMPLE_ROWS
from workers.features.export import rebuilt
from workers.features.schedules import Schedules
from workers.models.building import bound_model, call_with_hparams, data_for, takes_data
from workers.programs.fed_model import BoundModel, CompiledModel
from workers.programs.own_objective import OwnObjective
from workers.programs.sharded import ShardThreads
from workers.programs.traced_step import TracedStep
from workers.tasks.supervised_data import SupervisedData


class SupervisedModel:
    """A job's Keras model, bound to its columns.

    The model learns by the job's `objective`, or else by its `own_step`, or else as `compiled`.
    """

    def __init__(
        self, setup: Setup, load: Load, data: SupervisedData, schedules: Schedules
    ) -> None:
        self._setup, self._spec, self._load = setup, setup.spec, load
        self._data = data
        self._schedules = schedules
        self._example_rows = EXAMPLE_ROWS
        try:
            self._build()
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            self._build_on_whole_batch(error)

    @cached_property
    def compiled(self) -> CompiledModel:
        return CompiledModel(self.bound)

    @property
    def fails_on_few_rows(self) -> bool:
        """Could the step be traced only on a whole batch?"""
        return self._example_rows != EXAMPLE_ROWS

    @property
    def keeps_sparse_gradients(self) -> bool:
        """Does the optimizer get each embedding's gradient in the same slices as in `fit`?"""
        return self._setup.run_format > 1 and not self._spec.ps

    def encode(self, columns: Columns, training: bool) -> Columns:
        """The columns as the model's step, or the objective, takes them."""
        if not self._spec.train.objective:
            return self.binding.encode(columns, training)
        whole = self.binding.encoding.after(columns, training)
        excluded = self._spec.data.exclude or []
        return {name: whole[name] for name in sorted(whole) if name not in excluded}

    def call_user_function(self, reference: str, named: dict[str, Any]) -> Any:
        """Call a function of the user's that may take `hparams` and `data`, as `build` does."""
        if takes_data(function := self._load(reference)):
            named |= {"data": data_for(self._spec, self._load, self.binding.encoding)}
        return call_with_hparams(function, self._spec.hparams, **named)

    def anew(self) -> keras.Model:
        """Build the model again, with plain numbers for the hyperparameters on a schedule."""
        summary, hparams = self._data.summary, self._schedules.plain
        return rebuilt(self._spec, self._load, summary, hparams, self._example_rows)[0]

    def _build(self) -> None:
        with self._data.locating():
            self.bound = self._data.bound(self._bind)
            self.model, self.binding = self.bound.model, self.bound.binding
            self.objective = self._users_objective()
            self.own_step = self._users_train_step()
            self.metric_sums = self.objective or self.own_step or self.compiled.metrics

    def _build_on_whole_batch(self, error: Exception) -> None:
        """The step may count on the batch's size. If that is not the cause, raise the `error`."""
        self._example_rows = self._spec.train.batch_size
        keras.backend.clear_session(free_memory=False)
        try:
            self._build()
        except Exception:
            raise error from error.__cause__
        if self._data.summary.rows % self._example_rows and not self._spec.data.drop_remainder:
            raise JobError(
                f"the step fails on fewer than {self._example_rows} rows, and the last batch of an "
                "epoch is short. Set data.drop_remainder: true.",
                "model",
            )

    def _bind(self, kind: Callable[..., BoundModel] = BoundModel) -> BoundModel:
        spec, summary = self._spec, self._data.summary
        model, binding = bound_model(
            spec, self._load, summary, self._schedules.hparams, self._example_rows
        )
        rows = min(spec.train.batch_size, summary.rows)
        return kind(model, binding, rows, spec.train.shards or 1, ShardThreads.of(self._setup))

    def _users_objective(self) -> OwnObjective | None:
        if not self._spec.train.objective:
            return None
        objective = self.call_user_function(self._spec.train.objective, {"model": self.model})
        example = self.encode(self.binding.example, training=True)
        return OwnObjective(objective, self.model, self._spec, example)

    def _users_train_step(self) -> TracedStep | None:
        if not overrides(self.model, "train_step"):
            return None
        if self._setup.purpose == "train":
            capabilities.check(self._spec, capabilities.OWN_STEP)
        step = self._trace_train_step()
        setting = self._spec.train.first_set(*OF_THE_OPTIMIZER)
        if setting and step.optimizers != [self.model.optimizer]:
            raise JobError(
                "this acts on the optimizer that the model was compiled with, but its own "
                "train_step calls others. Leave it out.",
                setting,
            )
        return step

    def _trace_train_step(self) -> TracedStep:
        return TracedStep(self.bound, "train_step", self.keeps_sparse_gradients)
