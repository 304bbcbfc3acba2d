"""What the worker loop needs of a kind of job."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from orchestrator.core.roles import Facts, Metrics, Saved, Score
from orchestrator.core.tables.arrays import Array
from workers.collective.exchange import Exchange, Partial
from workers.data.feed import Batch

Arrays = dict[str, Array]


class Feed(Protocol):
    def batch(self, step: int, shard: int) -> Batch:
        """The same on every worker, whenever it is asked."""


class Objective(Protocol):
    def compute(
        self, batches: Sequence[Batch], gather: Callable[[Array], Array]
    ) -> Iterator[Partial]:
        """Pure. `gather` turns a row for each of these shards into a row for every shard."""

    def apply(self, step: int, total: Partial) -> Array:
        """The only place where state changes. Returns what the step adds to the metric sums."""


class State(Protocol):
    def get(self) -> Arrays:
        """A copy."""

    def set(self, arrays: Arrays) -> None: ...

    def not_finite(self, arrays: Arrays) -> str | None:
        """The name of a weight that has blown up."""


class Task(Protocol):
    sums: int  # how many metric sums there are

    @property
    def feed(self) -> Feed: ...

    @property
    def objective(self) -> Objective: ...

    @property
    def state(self) -> State: ...

    def facts(self) -> Facts: ...

    def metrics(self, sums: Array) -> Metrics: ...

    def evaluate(self, exchange: Exchange, interrupted: Callable[[], bool]) -> Score | None: ...

    def predict(self, start: int, stop: int) -> Arrays: ...

    def export(self, saved_model: bool) -> Saved: ...


def digest(arrays: Iterable[Array]) -> str:
    """SHA-256 of the arrays' bytes, one after another."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()
