"""Which parts of a step see the whole batch. `checks/whole_batch.py` makes this choice."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import keras

from workers.whole_batch.calls import CallKind


class Unsplittable(Exception):
    """Shards would not add up to `fit`'s step. The message is a clause that says why."""


@dataclass(frozen=True)
class SplitPlan:
    has_all_norms: bool  # if not, only synchronized batch norm takes the whole batch's statistics
    # If this is set, the step's code sees the whole batch, and only these calls to layers see a
    # shard's rows. For each, it tells which of the flat arguments have rows.
    row_wise_calls: Mapping[CallKind, tuple[bool, ...]] | None = None

    @property
    def sees_all_rows(self) -> bool:
        return self.row_wise_calls is not None

    def covers(self, norm: keras.layers.BatchNormalization) -> bool:
        return bool(self.has_all_norms or norm.synchronized)
