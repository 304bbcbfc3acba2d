"""Parameter servers in async mode.

Every variable is on the servers, and each worker takes whole batches at its own pace. A step is one
update, whichever worker made it. The first server hands out the batches and numbers the updates.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.protocols import Logged, Metrics
from workers.comm.communicator import Communicator, LocalCommunicator, Partial
from workers.comm.layout import Layout
from workers.data.feed import Batch, RowFeed
from workers.protocols import Stage, StepResult
from workers.ps.dense import DenseTables
from workers.ps.sequencer import Admission
from workers.ps.server import Gradients
from workers.ps.tables import Tables
from workers.updaters.noise import GradientNoise


class ClaimedBatches:
    """The feed: the batches that the first server hands to this worker."""

    def __init__(self, rows: RowFeed, tables: Tables) -> None:
        self._rows = rows
        self._tables = tables
        self.until = 0  # the step at which all the workers stop
        self.index: int | None = None  # of the batch in hand

    def stream(self, steps: range, group: Communicator) -> Generator[list[Batch], None, None]:
        self.until = steps.stop
        self.index = self._tables.client.sequencer("claim", steps.stop)
        while self.index is not None:
            yield [self._rows.batch(self.index, 0)]
        # The other workers' last updates must land before anything is saved.
        group.all_gather_rows(np.zeros(1))

    def commit(self, admission: Admission | None) -> None:
        """An update that was too stale has no admission, and the same batch comes again."""
        if admission:
            self.index = admission.batch


class AsyncUpdate:
    def __init__(
        self,
        feed: ClaimedBatches,
        tables: Tables,
        dense: DenseTables,
        noise: GradientNoise,
        metrics: Callable[[Array], Metrics],
        last_step: int,
    ) -> None:
        self._feed = feed
        self._tables = tables
        self._dense = dense
        self._noise = noise
        self._metrics = metrics
        self._last_step = last_step
        self._alone = LocalCommunicator(1)
        self._step = 0
        self._gradients: Gradients = {}

    def begin(self, step: int, group: Communicator) -> Communicator:
        self._step = step
        self._tables.set_step(step)
        return self._alone

    def reduce(
        self, stage: Stage, partials: Iterable[Partial], communicator: Communicator, interrupt: bool
    ) -> Partial:
        total = communicator.reduce(partials, interrupt)
        return self._noise.added(total, stage.layout, self._feed.index or 0)

    def apply(self, stage: Stage, total: Partial) -> None:
        """The servers apply the update. This worker's variables are only a cache of theirs."""
        assert stage.layout
        self._gradients = self._clipped_gradients(stage.layout, total)

    def finish(self, result: StepResult) -> StepResult:
        """Ask for the update's number, and then push it.

        A request to stop goes to the first server, which then hands out no more batches.
        """
        tables = self._tables
        no_sums = np.zeros_like(result.sums)
        span = range(self._step, self._feed.until)
        admission: Admission | None = tables.client.sequencer(
            "admit", tables.pulled_step, result.sums, span, self._last_step, result.interrupted
        )
        if admission is None:
            return StepResult(0, no_sums, interrupted=False, logged=[])
        tables.client.push(self._gradients, self._update_terms(admission.step))
        logged = [
            Logged(window.step, window.time, self._metrics(window.sums) | window.metrics)
            for window in admission.windows
        ]
        steps = admission.step - self._step
        return StepResult(steps, no_sums, interrupted=False, feedback=admission, logged=logged)

    def _clipped_gradients(self, layout: Layout, total: Partial) -> Gradients:
        optimizer = self._tables.optimizer
        local_part, embeddings = self._tables.split(layout, total)
        parts = self._dense.parts(local_part)
        if optimizer.needs_norms:
            arrays = [rows for _, rows in embeddings.values()] + self._dense.gradients(parts)
            norms = np.sqrt([np.square(array, dtype=float).sum() for array in arrays])
            for array, factor in zip(arrays, optimizer.factors(norms).tolist(), strict=True):
                array *= factor
        return embeddings | self._dense.as_rows(parts)

    def _update_terms(self, step: int) -> Array:
        """For each table: the learning rate, the update's number, and the gradient's factor."""
        optimizer = self._tables.optimizer
        rates = {is_table: optimizer.rate(step - 1, is_table) for is_table in (True, False)}
        tables = self._tables.catalog.tables
        return np.array([[rates[table.is_embedding], step, 1] for table in tables])
