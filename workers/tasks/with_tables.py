"""What the tasks share whose models keep their embedding tables on parameter servers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from orchestrator import machine
from orchestrator.formats import pretrained
from orchestrator.formats.arrays import Array
from orchestrator.protocols import TaskInfo
from orchestrator.text import gib
from workers.comm.communicator import Partial
from workers.comm.layout import Layout
from workers.programs.variables import KerasWeights
from workers.ps.catalog import decode_segment
from workers.ps.remote_embedding import RemoteEmbedding, remote_layers, tables_hidden
from workers.ps.tables import Tables
from workers.tasks.base import Task

_COPIES = 4  # of the tables, at the peak of an export


class WeightsWithStubs(KerasWeights):
    def __init__(self, model: keras.Model, optimizers: Sequence[keras.Optimizer] = ()) -> None:
        super().__init__(model, optimizers)
        self._tables = {id(layer.stub): index for index, layer in enumerate(remote_layers(model))}

    def for_user_code(self) -> AbstractContextManager[Any]:
        return tables_hidden()

    def location(self, variable: keras.Variable) -> list[Any]:
        if id(variable) in self._tables:
            return [pretrained.TABLE, self._tables[id(variable)]]
        return super().location(variable)


class WithTables(Task):
    """It comes before another task among a class's bases, and that class calls `_use`."""

    model_lacks = "its tables"

    def _use(self, tables: Tables) -> None:
        self._tables = self.state_parts["tables"] = tables
        self._whole_tables: dict[int, Array] = {}  # only in an export

    def info(self) -> TaskInfo:
        size = sum(4 * table.rows * table.width for table in self._tables.catalog.tables)
        if self._setup.purpose == "export" and (free := machine.free_memory()) < _COPIES * size:
            too_large = (
                f"the tables take {gib(size)}, and putting them in a model takes {_COPIES} times "
                f"that, but {gib(free)} is free. `orch export --embeddings DIR` streams them."
            )
            return TaskInfo(too_large=too_large)
        return super().info()

    def synchronize(self, step: int) -> int:
        return self._tables.synchronize(step)

    def load_table(self, layer: Any, stored: Any) -> bool:
        if not isinstance(layer, RemoteEmbedding):
            return False
        self._tables.start_from(layer, pretrained.as_rows(stored))
        return True

    def take_segment(self, unit: int, segment: bytes) -> None:
        catalog, blocks = decode_segment(segment)
        for index, table in enumerate(catalog.embeddings.tables):
            if index not in self._whole_tables:
                self._whole_tables[index] = np.empty((table.rows, table.width), np.float32)
            ids = catalog.ids(table, unit)
            self._whole_tables[index][ids] = blocks[index][: len(ids), 0]

    def _fill(self, model: keras.Model) -> None:
        """Give a model that was built with whole tables this one's weights, and the tables'."""
        tables = {id(layer.stub): index for index, layer in enumerate(self._tables.layers)}
        for theirs, ours in zip(model.weights, self.weights.model.weights, strict=True):
            is_table = id(ours) in tables
            theirs.assign(self._whole_tables.pop(tables[id(ours)]) if is_table else ours.value)

    def _as_applied(self, layout: Layout | None, total: Partial) -> Partial:
        if layout is None:
            return total
        local_part, _ = self._tables.split(layout, total)
        norms = np.zeros(len(self._tables.layers))
        return self._tables.with_stub_gradients(layout, local_part, norms)
