"""The task of a job with `data` and `ps`: the model's embedding tables are on parameter servers."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError, listed
from orchestrator.protocols import ExportTarget, Setup
from workers.backend import keras_private
from workers.backend.graphs import Tensors
from workers.checks import whole_batch
from workers.comm.layout import Layout
from workers.data.binding.binding import overrides
from workers.data.feed import Batch
from workers.features.export import as_files
from workers.programs.compiled import CompiledProgram
from workers.programs.fed_model import BoundModel, CompiledModel
from workers.programs.own_step import OwnStepProgram
from workers.programs.sharded import ShardMapper
from workers.programs.stage_plan import main_update
from workers.programs.traced_step import TracedStep
from workers.protocols import ExportedModel, Feed, Updater
from workers.ps.dense import DenseTables
from workers.ps.lookups import TwoPasses
from workers.ps.remote_embedding import (
    MadeUpLookups,
    remote_embeddings,
)
from workers.ps.tables import Tables
from workers.services import Services
from workers.tasks.supervised import SupervisedTask
from workers.tasks.supervised_model import SupervisedModel
from workers.tasks.with_tables import WeightsWithStubs, WithTables
from workers.updaters.noise import GradientNoise
from workers.updaters.ps_async import AsyncUpdate, ClaimedBatches
from workers.updaters.ps_sync import SyncUpdate
from workers.whole_batch.plan import SplitPlan


class _BoundToTables(BoundModel):
    """Every function of the model first finds its ids, and is then run with their rows."""

    tables: Tables

    def function(
        self, function: Callable[..., Tensors], plan: SplitPlan | None = None
    ) -> ShardMapper:
        traced = partial(super().function, plan=plan)
        return TwoPasses(function, traced, self.tables.layers, self.tables.pull, self._blame)

    def _blame(self, batch: Batch, value: int) -> str:
        columns = self.binding.holding(batch.arrays, value)
        return f"in column {listed(map(repr, columns))}" if columns else "which the model computed"


class _ModelWithStubs(SupervisedModel):
    """A layer may only be built by the model's first pass, so that pass needs stubs too."""

    def _bind(self, kind: Callable[..., BoundModel] = BoundModel) -> BoundModel:
        with self._stubs():
            bound = super()._bind(_BoundToTables)
            if not overrides(bound.model, "train_step"):
                self.compiled = CompiledModel(bound)
        return bound

    def _trace_train_step(self) -> TracedStep:
        with self._stubs():
            return super()._trace_train_step()

    def _stubs(self) -> AbstractContextManager[Any]:
        assert self._spec.ps
        return remote_embeddings(self._spec.ps.tables)


class RemoteTablesTask(WithTables, SupervisedTask):
    _model_class = _ModelWithStubs

    def __init__(
        self, setup: Setup, load: Load, services: Services, note: Callable[[str], None]
    ) -> None:
        assert setup.spec.ps
        self._ps = setup.spec.ps
        super().__init__(setup, load, note)
        optimizers = self._own_step.optimizers if self._own_step else []
        self._optimizer = self._table_optimizer()
        bound = self._built.bound
        assert isinstance(bound, _BoundToTables)
        bound.tables = Tables(self._model, self._optimizer, setup, services)
        self._use(bound.tables)
        self.weights = self._variables = WeightsWithStubs(self._model, optimizers)
        if self._ps.mode == "async":  # a worker's batch is not that of its step
            self.places = None

    def feed_and_updater(self) -> tuple[Feed[Any], Updater]:
        tables, noise = self._tables, GradientNoise(self._spec, self._optimizer)
        if self._ps.mode == "sync":
            return self._data.renewing(self.feed), SyncUpdate(tables, noise)
        if tables.optimizer.is_scaled:
            raise JobError(
                "a loss scale can't adapt in async mode. Use sync, or bfloat16.", "ps.mode"
            )
        stubs = [layer.stub for layer in tables.layers]
        dense = DenseTables(self._async_layout(), stubs, tables.optimizer)
        tables.add_dense(dense)
        feed = ClaimedBatches(self.feed, tables)
        last_step = self._spec.length(self.steps_per_epoch)
        return feed, AsyncUpdate(feed, tables, dense, noise, self.metrics, last_step)

    def export(self, target: ExportTarget) -> ExportedModel:
        """The user's own model, built anew. Its optimizer starts afresh, with no slots to store."""
        model = self._built.anew()
        self._fill(model)
        return self._with_columns(as_files(model, target, self._binding.standalone))

    def _table_optimizer(self) -> keras.Optimizer:
        if not self._own_step:
            return self._model.optimizer
        if not (updates := self._own_step.updates):
            raise JobError("the model's train_step calls no optimizer. Leave this out.", "ps")
        return updates[main_update(updates)].optimizer

    def _async_layout(self) -> Layout:
        program = self.program
        assert isinstance(program, CompiledProgram | OwnStepProgram)
        layout = program.layout if isinstance(program, CompiledProgram) else program.plain_layout
        if layout is None:
            raise JobError(
                "in async mode the servers apply one update for each batch, so train_step must "
                "call one optimizer once, and neither assign weights before nor read them after. "
                "Use sync.",
                "ps.mode",
            )
        return layout

    # What to tell the user

    def _choose_whole_batch(self) -> whole_batch.Choice:
        with MadeUpLookups():
            if self._ps.mode == "sync":
                return super()._choose_whole_batch()
            # In async mode a worker trains on whole batches, and only evaluation would cut them.
            found, _ = self._probe_step()
        return whole_batch.for_scoring_only(found, self._spec, self._setup.run_format)

    def _initial_caveats(self) -> list[str]:
        caveats = super()._initial_caveats()
        if self._ps.mode == "async":
            caveats.append("in async mode, what is learned depends on timing. Set ps.mode to sync.")
        return caveats

    def _warnings(self) -> list[str]:
        warnings = super()._warnings()
        for layer in [] if self._ps.tables else keras_private.all_layers(self._model):
            if isinstance(layer, keras.layers.Embedding) and layer not in self._tables.layers:
                warnings.append(
                    f"{layer.name!r} stays whole on each worker: it is a subclass, or was made "
                    "outside the function."
                )
        return warnings
