"""The rows of a supervised job: to train on, to evaluate on, and to predict on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from orchestrator.core import columns
from orchestrator.core.roles import Setup
from workers.data.blocks import Blocks
from workers.data.prepare import Preparer, Selection


class Sources:
    """Each source is only prepared if it is asked for."""

    def __init__(self, setup: Setup, preparer: Preparer) -> None:
        self._setup, self._data, self._preparer = setup, setup.spec.data, preparer
        self.stamps: dict[str, dict[str, Any]] = {}  # of all that was prepared

    @property
    def train(self) -> Blocks:
        return self._parts[0]

    def evaluation(self, names: list[str]) -> Blocks:
        """The rows to score, with the columns that the training rows have."""
        if sources := self._setup.rows or self._data.eval:
            return self._prepare(sources, partial(self._all_of, names, []))
        return self._parts[1]

    def unlabelled(self, names: list[str]) -> Blocks:
        """The rows to predict on, which need no labels or weights."""
        features = self._data.features
        needed = [n for n in names if (n in features if features else n not in self._data.targets)]
        spare = [name for name in names if name not in needed] if self._data.transform else []
        return self._prepare(self._setup.rows or [], partial(self._all_of, needed, spare), needed)

    @cached_property
    def _parts(self) -> Sequence[Blocks]:
        choose = partial(columns.columns_to_read, self._data, self._setup.code)
        whole, fraction = self._prepare(self._data.train, choose), self._data.eval_fraction
        return whole.split(fraction, self._setup.spec.seed) if fraction else [whole]

    def _prepare(
        self, sources: list[str], choose: Any, complete: list[str] | None = None
    ) -> Blocks:
        if complete is None and self._data.features:
            complete = [*self._data.features, *self._data.targets]
        blocks = self._preparer.prepare(sources, Selection(choose, complete))
        self.stamps |= blocks.stamps
        return blocks

    def _all_of(
        self, needed: list[str], spare: list[str], available: Sequence[str], origin: str
    ) -> list[str]:
        columns.require(needed, available, origin, None if self._setup.rows else "data.eval")
        return needed + [name for name in spare if name in available]
