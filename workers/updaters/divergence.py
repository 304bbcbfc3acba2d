"""Saying where a NaN came from: which step, which shard's rows, and which layer.

A gradient that is not finite spoils the weights, and only the next step's loss shows it. By then
the evidence is gone. So each total is checked before it is applied, and a cause that is found is
kept until the run fails.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from itertools import groupby
from typing import Any

import numpy as np

from orchestrator.errors import listed
from workers.checks.not_finite import Finding, first_not_finite, is_finite
from workers.checks.probing import one_line
from workers.comm.communicator import Communicator, Partial, without_overlap
from workers.data.feed import Batch
from workers.protocols import Program, Stage, StepResult, Updater
from workers.state import Weights

Places = Callable[[int, int], Sequence[str]]  # of a step's shard: "FILE, row N" for each row

_MOST_ROWS = 128  # that a message lists
# An optimizer that clips each value survives an infinite gradient, and may meet one in every step.
_MOST_SEARCHES = 3  # in a stretch of steps, besides one for a loss that fails the run


class _Evidence(IntEnum):
    """What a worker has found. The one that has found the most describes it for all."""

    NOTHING = 0
    SHARD = 1
    LAYER = 2


class DiagnosedUpdate:
    """It looks for the cause of a total that is not finite, and leaves the update to another."""

    def __init__(
        self, updater: Updater, program: Program[Any], weights: Weights, places: Places
    ) -> None:
        self.cause = ""  # some sentences about the latest such total
        self._updater = updater
        self._program = program
        self._weights = weights
        self._places = places
        self._step = 0
        self._searches_left = 0

    def plan(self) -> None:
        """A search has collectives, so the workers begin to count them together."""
        self._searches_left = _MOST_SEARCHES

    def begin(self, step: int, group: Communicator) -> Communicator:
        self._step = step
        return self._updater.begin(step, group)

    def reduce(
        self, stage: Stage, partials: Iterable[Partial], communicator: Communicator, interrupt: bool
    ) -> Partial:
        total = self._updater.reduce(stage, partials, communicator, interrupt)
        if stage.is_summed or self._is_sound(stage, total) or self._program.can_skip_overflow():
            return total
        is_wanted = self._searches_left > 0 or not self._has_finite_losses(stage, total)
        self._searches_left -= 1
        if is_wanted and not self._weights.not_finite(self._weights.get()):
            self.cause = self._search(stage, communicator)
        return total

    def apply(self, stage: Stage, total: Partial) -> None:
        self._updater.apply(stage, total)

    def finish(self, result: StepResult) -> StepResult:
        return self._updater.finish(result)

    def _is_sound(self, stage: Stage, result: Partial) -> bool:
        """Are its losses and gradients finite? Other metrics need not be."""
        if not all(map(is_finite, result.sparse[1::2])):
            return False
        if is_finite(result.dense):  # the usual case, which reads no metric from a GPU
            return True
        first_gradient = stage.layout.first_gradient if stage.layout else 0
        return self._has_finite_losses(stage, result) and is_finite(result.dense, first_gradient)

    def _has_finite_losses(self, stage: Stage, result: Partial) -> bool:
        return bool(np.isfinite(stage.metrics(result)[self._program.losses]).all())

    def _search(self, stage: Stage, group: Communicator) -> str:
        """Every worker gets the same answer."""
        results = stage.compute(stage.inputs, without_overlap(group))
        is_bad = [not self._is_sound(stage, each) for each in results]
        shards = zip(group.held, stage.inputs, is_bad, strict=True)
        suspects = [(shard, batch) for shard, batch, bad in shards if bad and batch.rows]
        evidence, text = self._describe_first(stage, suspects)
        bad_shards = group.all_gather_rows(np.array(is_bad))
        step = self._step + stage.step_offset + 1
        if not bad_shards.any():
            return f"At step {step}, each shard's result is finite when it is computed again."
        best = int(group.all_gather_rows(np.array([evidence.value])).argmax())
        text = group.broadcast(text.encode() if group.rank == best else None, best).decode()
        count = f"{bad_shards.sum()} of {len(bad_shards)} shard{'s' * (len(bad_shards) > 1)}"
        return f"It began at step {step}, in {count}. {text}"

    def _describe_first(self, stage: Stage, bad: list[tuple[int, Batch]]) -> tuple[_Evidence, str]:
        """Describe one of those shards.

        Shards that share a batch norm spoil each other, so look for one that is bad by itself.
        """
        for shard, batch in bad:
            try:
                finding = first_not_finite(stage, batch)
            except Exception as error:  # it must not take the place of the run's own error
                why = f"Its layers can't be run one by one ({one_line(error)})."
                return _Evidence.SHARD, f"{self._rows_of(shard)} {why}"
            if finding:
                return _Evidence.LAYER, f"{self._describe(shard, finding)} {self._rows_of(shard)}"
        if not bad:
            return _Evidence.NOTHING, ""
        shard, _ = bad[0]
        return _Evidence.SHARD, f"No layer's output or gradient is at fault. {self._rows_of(shard)}"

    def _describe(self, shard: int, finding: Finding) -> str:
        text = f"In shard {shard}, the first value that is not finite is {finding.what}"
        places = self._places(self._step, shard)
        if places and 0 < len(finding.rows) < len(places):
            return f"{text}, for {_joined([places[row] for row in finding.rows])}."
        return f"{text}."

    def _rows_of(self, shard: int) -> str:
        places = self._places(self._step, shard)
        return f"Shard {shard} has {_joined(places) or 'rows that were drawn for this step'}."


def _joined(places: Sequence[str]) -> str:
    """Name each file once, as in "a.csv, rows 3, 17; b.csv, row 2"."""
    pairs = [place.rpartition(", row ")[::2] for place in places[:_MOST_ROWS]]
    parts = []
    for file, found in groupby(sorted(pairs), lambda pair: pair[0]):
        rows = sorted((row for _, row in found), key=lambda row: (len(row), row))
        parts.append(f"{file}, row{'s' * (len(rows) > 1)} {listed(rows, _MOST_ROWS)}")
    if more := max(0, len(places) - _MOST_ROWS):
        parts.append(f"and {more:,} more")
    return "; ".join(parts)
