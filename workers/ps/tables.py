"""A model's tables, as one worker sees them."""

from __future__ import annotations

import random
from dataclasses import replace

import keras
import numpy as np

from orchestrator.errors import JobError, nearest
from orchestrator.formats.arrays import Array
from orchestrator.formats.pretrained import StoredRows
from orchestrator.protocols import Setup
from workers.backend import keras_private
from workers.backend.memory import on_host
from workers.comm.communicator import Partial
from workers.comm.layout import Layout
from workers.protocols import Arrays, SavedArrays
from workers.ps.catalog import Catalog, Table
from workers.ps.client import Client
from workers.ps.dense import DenseTables
from workers.ps.describe import TableOptimizer, initializer_of
from workers.ps.optimizers import UpdateRule
from workers.ps.partition import Sparse, merged
from workers.ps.remote_embedding import RemoteEmbedding, remote_layers
from workers.ps.server import Gradients
from workers.services import Services


class Tables:
    def __init__(
        self, model: keras.Model, optimizer: keras.Optimizer, setup: Setup, services: Services
    ) -> None:
        """`optimizer` is the one to which the step gives the tables' gradients."""
        spec = setup.spec
        self._trains = setup.purpose == "train"
        assert spec.ps
        self.spec = spec
        self._ps = spec.ps
        self._services = services
        self.layers = remote_layers(model)
        self._check_names(model)
        self.optimizer = TableOptimizer(optimizer, spec.ps.optimizer)
        self.terms = np.full((len(self.layers), 3), np.nan)  # of the last step, in sync mode
        self.pulled_step = 0  # the step of the rows that were last pulled
        self._dense: DenseTables | None = None
        self._step: int | None = None  # None until `synchronize`; every row then reads as 0
        # For each table, sorted ids and their rows. None until this step's first pull.
        self._cached: list[Sparse] | None = None
        self._stored: dict[int, StoredRows] = {}  # by table: where `init_from` has its rows
        self._set_catalog(list(map(self._table, self.layers)))

    def add_dense(self, dense: DenseTables) -> None:
        """Have the servers keep the dense variables too."""
        self._dense = dense
        self._set_catalog([*self.catalog.tables, *dense.tables])

    def start_from(self, layer: RemoteEmbedding, rows: StoredRows) -> None:
        """Have that table begin with those rows. `synchronize` sends them."""
        self._stored[self.layers.index(layer)] = rows

    def get(self) -> Arrays:
        """The terms of the last step, which the servers may not have applied yet."""
        return {"terms": self.terms}

    def set(self, arrays: SavedArrays) -> None:
        self.terms = arrays["terms"]

    def synchronize(self, step: int) -> int:
        """Bring the servers and this worker to the same step, and return it."""
        initial = self._dense.values() if self._dense and step == 0 else {}
        reached = self.client.join(step, initial)
        if self._stored and reached == 0:
            self._send_stored_rows()
        if self._dense:  # in async mode, the servers' step is the true one
            step = reached
        self.set_step(step)
        self.catch_up()
        return step

    def set_step(self, step: int) -> None:
        self._step = step
        self._cached = None

    def catch_up(self) -> None:
        """The servers apply a step at the next one's first pull, so pull if nothing has yet."""
        if self._cached is None:
            self.pull(self._no_ids())

    def pull(self, ids: list[Array]) -> list[Array]:
        """The rows of each table's sorted ids, which replace those in the cache.

        A step with masks asks for the same ids twice.
        """
        cached = self._cached
        if cached is None or not all(map(np.array_equal, ids, (known for known, _ in cached))):
            cached = self._cached = self._fetch(ids)
        return [rows for _, rows in cached]

    def rows(self, table: int, ids: Array) -> Array:
        """The rows of one table, which join those in the cache, so a step pulls each only once."""
        cached = self._cached or self._zeros(self._no_ids())
        known, rows = cached[table]
        if len(missing := np.setdiff1d(ids, known)):
            wanted = self._no_ids()
            wanted[table] = missing
            _, new_rows = self._fetch(wanted)[table]
            known, rows = merged(np.concatenate([known, missing]), np.concatenate([rows, new_rows]))
            cached[table] = known, rows
            self._cached = cached
        return rows[known.searchsorted(ids)]

    def split(self, layout: Layout, partial: Partial) -> tuple[Partial, Gradients]:
        """Return the partial without the tables' gradients, and those gradients."""
        others, gradients = [], {}
        for table, ids, rows in zip(
            self._table_indices(layout), partial.sparse[::2], partial.sparse[1::2], strict=True
        ):
            if table is None:
                others += [ids, rows]
            else:
                gradients[table] = merged(
                    on_host(ids), on_host(rows).astype(np.float32, copy=False)
                )
        return replace(partial, sparse=others), gradients

    def with_stub_gradients(self, layout: Layout, total: Partial, norms: Array) -> Partial:
        """Give each stub a gradient that has its table's norm.

        Keras then clips the dense gradients, and skips an overflow, as it would with whole tables.
        """
        others, sparse = iter(total.sparse), []
        for table, variable in zip(self._table_indices(layout), layout.sparse, strict=True):
            if table is None:
                sparse += [next(others), next(others)]
            else:
                row = np.zeros(variable.shape, layout.dtype)
                row[0, 0] = norms[table]
                sparse += [np.zeros(1, np.int64), row]
        return replace(total, sparse=sparse)

    def _fetch(self, ids: list[Array]) -> list[Sparse]:
        if self._step is None:
            return self._zeros(ids)
        if self._dense:
            self.pulled_step, rows = self.client.pull(ids + self._dense.ids)
            self._dense.assign(*rows[len(ids) :])
        else:
            self.pulled_step, rows = self.client.pull(ids, self._step, self.terms)
        return list(zip(ids, rows[: len(ids)], strict=True))

    def _zeros(self, ids: list[Array]) -> list[Sparse]:
        return [
            (each, np.zeros((len(each), layer.output_dim), np.float32))
            for each, layer in zip(ids, self.layers, strict=True)
        ]

    def _no_ids(self) -> list[Array]:
        return [np.zeros(0, np.int64) for _ in self.layers]

    def _send_stored_rows(self) -> None:
        """Stream the rows a chunk at a time. The servers take each chunk once, from any worker.

        So workers share the chunks out, and none trains until the servers have them all.
        """
        chunks = {(table, i) for table, rows in self._stored.items() for i in range(rows.chunks)}
        order = random.Random()  # with a different order on each worker, few are sent twice
        while missing := sorted(chunks - self.client.chunks_taken(chunks)):
            table, index = order.choice(missing)
            self._services.note(f"loading tables: {len(missing):,} parts to go")
            self.client.load_chunk((table, index), *self._stored[table].chunk(index))
        self._services.note("")

    def _table_indices(self, layout: Layout) -> list[int | None]:
        """Which table each sparse gradient is for, if any."""
        tables = {id(layer.stub): index for index, layer in enumerate(self.layers)}
        return [tables.get(id(variable)) for variable in layout.sparse]

    def _table(self, layer: RemoteEmbedding) -> Table:
        if layer.trainable:
            rule = self.optimizer.rule(layer.stub, is_table=True)
        else:
            rule = UpdateRule("add")
        rows, width = int(layer.input_dim), int(layer.output_dim)
        return Table(layer.name, rows, width, initializer_of(layer), rule)

    def _set_catalog(self, tables: list[Table]) -> None:
        self.catalog = Catalog(tuple(tables))
        self.client = Client(self._services, self.catalog, self._ps.shards, self._trains)

    def _check_names(self, model: keras.Model) -> None:
        known = [
            x.name for x in keras_private.all_layers(model) if isinstance(x, keras.layers.Embedding)
        ]
        if missing := [n for n in self._ps.tables or [] if n not in {x.name for x in self.layers}]:
            message = (
                f"the function builds no Embedding {missing[0]!r}. {nearest(missing[0], known)}"
            )
            raise JobError(message, "ps.tables")
        if not self.layers and self._ps.optimizer:
            message = "this is for tables, and the model has no Embedding. Use train.optimizer."
            raise JobError(message, "ps.optimizer")
        if not self.layers and self._ps.mode == "sync":
            raise JobError(
                "the model has no Embedding layer that could move. Leave this out.", "ps"
            )
