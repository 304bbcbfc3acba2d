"""Async mode: every variable is on the shards, and each worker takes whole batches on its own."""

from __future__ import annotations

from collections.abc import Callable, Generator

import numpy as np

from orchestrator.core.roles import Logged, Metrics
from orchestrator.core.tables.arrays import Array
from workers.collective.exchange import Exchange, LocalExchange
from workers.data.feed import Batch, RowFeed
from workers.ps.dense import Dense
from workers.ps.ledger import Verdict
from workers.ps.tables import Tables
from workers.task import Stride
from workers.training.objective import KerasObjective


class FreeRunning:
    """Both the feed and the objective. A step is an update, whichever worker made it."""

    def __init__(
        self,
        rows: RowFeed,
        inner: KerasObjective,
        tables: Tables,
        dense: Dense,
        metrics: Callable[[Array], Metrics],
    ) -> None:
        self._rows, self._inner, self._tables, self._dense = rows, inner, tables, dense
        self._metrics, self._alone = metrics, LocalExchange(1)
        self._last = tables.spec.length(rows.steps_per_epoch)
        self._batch: int | None = None

    def stream(self, steps: range, exchange: Exchange) -> Generator[list[Batch], None, None]:
        self._until, self._batch = steps.stop, self._tables.client.ledger("claim", steps.stop)
        while self._batch is not None:
            yield [self._rows.batch(self._batch, shard) for shard in self._alone.held]
        exchange.gather(np.zeros(1))  # the others' last updates must land before anything is saved

    def commit(self, feedback: Verdict | None) -> None:
        """With no verdict, the same batch comes again."""
        self._batch = feedback.batch if feedback else self._batch

    def learn(self, step: int, batches: list[Batch], exchange: Exchange, interrupt: bool) -> Stride:
        tables, optimizing = self._tables, self._tables.optimizing
        tables.stand_at(step)
        total = self._alone.reduce(self._inner.compute(batches, self._alone.gather))
        total = self._inner.with_noise(self._batch or 0, total)
        sums = self._inner.sums_of(tables.read, total)
        rest, gradients = tables.split(self._inner.layout, total)
        parts = self._dense.parts(rest)
        if optimizing.needs_norms:
            arrays = [*(rows for _, rows in gradients.values()), *self._dense.gradients(parts)]
            norms = np.sqrt([np.square(array, dtype=float).sum() for array in arrays])
            for array, factor in zip(arrays, optimizing.factors(norms).tolist(), strict=True):
                array *= factor

        span, nothing = range(step, self._until), np.zeros_like(sums)
        verdict = tables.client.ledger("admit", tables.read, sums, span, self._last, interrupt)
        if verdict is None:
            return Stride(0, nothing, False, logged=[])
        rates = {kind: optimizing.rate(verdict.step - 1, kind) for kind in (True, False)}
        terms = np.array([[rates[t.is_embedding], verdict.step, 1] for t in tables.catalog.tables])
        tables.client.push(gradients | self._dense.as_rows(parts), terms)
        logged = [
            Logged(w.step, w.time, self._metrics(w.sums) | w.metrics) for w in verdict.windows
        ]
        return Stride(verdict.step - step, nothing, False, verdict, logged)
