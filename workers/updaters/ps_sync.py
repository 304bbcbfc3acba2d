"""Parameter servers in sync mode.

Workers send the gradients of table rows to the servers, which keep them unapplied, and then sum the
dense gradients among themselves. That sum proves that every worker's rows have arrived. The next
step's first pull has the servers apply them.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from orchestrator.formats.arrays import Array
from workers.backend.memory import on_host
from workers.comm.communicator import Communicator, Partial
from workers.comm.layout import Layout
from workers.protocols import Stage, StepResult
from workers.ps.tables import Tables
from workers.updaters.noise import GradientNoise


class SyncUpdate:
    def __init__(self, tables: Tables, noise: GradientNoise) -> None:
        self._tables = tables
        self._noise = noise
        self._step = 0
        self._terms = tables.terms

    def begin(self, step: int, group: Communicator) -> Communicator:
        self._step = step
        self._tables.set_step(step)
        return group

    def reduce(
        self, stage: Stage, partials: Iterable[Partial], communicator: Communicator, interrupt: bool
    ) -> Partial:
        tables = self._tables
        layout = stage.layout
        if layout is None:  # this stage of a model's own step reaches no table
            return communicator.reduce(partials, interrupt)
        local_parts = []
        by_shard = {}
        for shard, partial in zip(communicator.held, partials, strict=True):
            local_part, by_shard[shard] = tables.split(layout, partial)
            local_parts.append(local_part)
        tables.catch_up()
        tables.client.stage(by_shard)
        total = communicator.reduce(local_parts, interrupt)
        total = self._noise.added(total, layout, self._step)

        table_norms = np.zeros(len(tables.layers))
        other_norms: list[float] = []
        if tables.optimizer.needs_norms:
            table_norms = tables.client.norms(self._step)
            other_norms = _norms_of_local_gradients(layout, total)
        self._terms = self._update_terms(table_norms, other_norms)
        return tables.with_stub_gradients(layout, total, table_norms)

    def apply(self, stage: Stage, total: Partial) -> None:
        stage.apply(total)

    def finish(self, result: StepResult) -> StepResult:
        self._tables.terms = self._terms
        return result

    def _update_terms(self, table_norms: Array, other_norms: list[float]) -> Array:
        """For each table: the learning rate, the update's number, and the gradient's factor."""
        optimizer = self._tables.optimizer
        factors = optimizer.factors(np.append(table_norms, other_norms))[: len(table_norms)]
        done = optimizer.iterations
        rate = optimizer.rate(done, is_table=True)
        return np.array([[rate, done + 1, factor] for factor in factors])


def _norms_of_local_gradients(layout: Layout, total: Partial) -> list[float]:
    dense = on_host(total.dense)[layout.first_gradient :]
    sparse_rows = total.sparse[1::2]
    return [np.sqrt(np.square(array, dtype=float).sum()) for array in (dense, *sparse_rows)]
