"""The task of a job with `problems` and `ps`: the experts, or other tables, are on the servers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from orchestrator.bundle.code import Load
from orchestrator.protocols import Decoded, ExportTarget, Search, Setup
from workers.features.export import as_files
from workers.protocols import ExportedModel, Feed, Updater
from workers.ps.on_demand import OnDemand
from workers.ps.remote_embedding import remote_embeddings
from workers.ps.tables import Tables
from workers.seq.model import SequenceModel
from workers.seq.passes import TokenPasses
from workers.services import Services
from workers.tasks.sequences import SequenceTask
from workers.tasks.with_tables import WeightsWithStubs, WithTables
from workers.updaters.noise import GradientNoise
from workers.updaters.ps_sync import SyncUpdate


class RemoteSequenceTask(WithTables, SequenceTask):
    def __init__(
        self, setup: Setup, load: Load, services: Services, note: Callable[[str], None]
    ) -> None:
        super().__init__(setup, load, note)
        model = self._model.keras
        self._use(Tables(model, model.optimizer, setup, services))
        self._on_demand = OnDemand(self._tables)
        self.weights = self._variables = WeightsWithStubs(model)

    def feed_and_updater(self) -> tuple[Feed[Any], Updater]:
        noise = GradientNoise(self._spec, self._model.keras.optimizer)
        return self.feed, SyncUpdate(self._tables, noise)

    def decode(self, lines: dict[int, str], search: Search) -> list[Decoded]:
        with self._on_demand.raising():
            return super().decode(lines, search)

    def export(self, target: ExportTarget) -> ExportedModel:
        model = self._built(self.schedules.plain).keras
        self._fill(model)
        return self._with_vocabulary(as_files(model, target))

    def _passes(self, *arguments: Any, **options: Any) -> TokenPasses:
        passes = super()._passes(*arguments, **options)
        passes.outputs = self._on_demand.with_own_errors(passes.outputs)
        return passes

    def _built_to_train(self) -> SequenceModel:
        assert self._spec.ps
        with remote_embeddings(self._spec.ps.tables):
            return super()._built_to_train()
