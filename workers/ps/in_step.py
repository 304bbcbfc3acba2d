"""Sync mode: dense gradients go through the workers' ordered sum, and rows' go to the shards."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from orchestrator.core.tables.arrays import Array
from workers.collective.exchange import Exchange, Partial
from workers.collective.tree import on_host
from workers.data.feed import Batch
from workers.ps.tables import Tables
from workers.task import Stride
from workers.training.objective import KerasObjective


class InStep:
    """The ordinary objective, with an exchange that knows the shards."""

    def __init__(self, inner: KerasObjective, tables: Tables) -> None:
        self._inner, self._tables = inner, tables

    def learn(self, step: int, batches: list[Batch], exchange: Exchange, interrupt: bool) -> Stride:
        self._tables.stand_at(step)
        partials = self._inner.compute(batches, exchange.gather)
        total, terms = self._reduce(step, partials, exchange, interrupt)
        sums = self._inner.apply(step, total)
        self._tables.terms = terms  # the next pull has the shards apply them
        return Stride(1, sums, total.interrupted)

    def _reduce(
        self, step: int, partials: Iterable[Partial], exchange: Exchange, interrupt: bool
    ) -> tuple[Partial, Array]:
        tables, layout, optimizing = self._tables, self._inner.layout, self._tables.optimizing
        rest, gradients = zip(*(tables.split(layout, each) for each in partials), strict=True)
        tables.client.stage(dict(zip(exchange.held, gradients, strict=True)))
        total = self._inner.with_noise(step, exchange.reduce(rest, interrupt))

        norms, others = np.zeros(len(tables.layers)), []
        if optimizing.needs_norms:
            norms = tables.client.norms(step)
            dense = on_host(total.dense)[layout.first_gradient :]
            others = [
                np.sqrt(np.square(a, dtype=float).sum()) for a in (dense, *total.sparse[1::2])
            ]
        factors = optimizing.factors(np.append(norms, others))[: len(norms)]
        count = optimizing.iterations
        rate = optimizing.rate(count, is_table=True)
        terms = np.array([[rate, count + 1, factor] for factor in factors])
        return tables.with_stubs(layout, total, norms), terms
