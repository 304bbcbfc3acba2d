"""Stratified sampling: each batch draws its classes by the job's shares, not by the data's."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.spec.job import Spec
from orchestrator.spec.schedules import Schedule
from workers.data import blocks
from workers.data.blocks import Blocks, Columns, rows_of
from workers.data.encoding import Encoding
from workers.data.order import Stream, generator

_SPAN_STEPS = 256  # steps whose classes are drawn together
_KEY = "data.balance"


class Balance:
    """Chooses each step's rows for `data.balance`.

    Each class cycles through its own rows, shuffled anew for each lap. A class's position is the
    sum of its counts in earlier steps. So a batch depends only on its step, and no state is saved.
    """

    def __init__(self, data: Blocks, spec: Spec, encoding: Encoding, steps_per_epoch: int) -> None:
        self._data = data
        self._seed = spec.seed
        self._size = spec.train.batch_size
        (label,) = spec.data.label or []
        if isinstance(spec.data.balance, dict):
            shares = encoding.by_class(spec.data.balance, _KEY, None)
        else:
            shares = encoding.by_class({}, _KEY, 1.0)
        self._curves = [
            each.curve(1, self._size, steps_per_epoch, lambda _: None)
            if isinstance(each, Schedule)
            else (lambda _, share=each: share)
            for each in shares
        ]
        labels = (data.load([b], [label])[label] for b in np.flatnonzero(data.counts).tolist())
        classes = np.concatenate(
            [encoding.class_places(block, _KEY).astype(np.int32) for block in labels]
        )
        cuts = np.cumsum(np.bincount(classes, minlength=len(shares)))[:-1]
        self._members = np.split(np.argsort(classes, kind="stable"), cuts)  # each class's rows
        self._taken_before_span = [np.zeros(len(shares), np.int64)]  # rows of each class
        self._span_counts = lru_cache(2)(self._draw_counts)
        self._rows = lru_cache(2)(self._choose_rows)
        self._orders: dict[int, tuple[int, Array]] = {}  # by class: a lap, and its order of rows
        is_small = len(data.counts) <= blocks.WINDOW_BLOCKS
        self._whole = data.load(range(len(data.counts))) if is_small else None

    def take(self, step: int, part: range) -> Columns:
        rows = self._rows(step)[part]
        if self._whole:
            return rows_of(self._whole, rows)
        return self._data.take(rows)

    def _choose_rows(self, step: int) -> Array:
        span, index = divmod(step, _SPAN_STEPS)
        while len(self._taken_before_span) <= span:
            last = len(self._taken_before_span) - 1
            taken = self._taken_before_span[last] + self._span_counts(last).sum(0)
            self._taken_before_span.append(taken)
        counts = self._span_counts(span)
        starts = self._taken_before_span[span] + counts[:index].sum(0)
        rows = []
        for label_class in np.flatnonzero(counts[index]).tolist():
            size = len(self._members[label_class])
            start = starts[label_class]
            for position in range(start, start + counts[index, label_class]):
                lap, place = divmod(position, size)
                rows.append(self._order(label_class, lap)[place])
        return np.asarray(generator(self._seed, Stream.ROWS, step).permutation(rows))

    def _draw_counts(self, span: int) -> Array:
        """The rows to take, as [steps, classes]. Each count is within one of its exact share."""
        steps = range(span * _SPAN_STEPS, (span + 1) * _SPAN_STEPS)
        shares = np.array([[curve(step) for curve in self._curves] for step in steps], float)
        shares *= [len(members) > 0 for members in self._members]
        bad = (shares < 0).any(1) | (shares.sum(1) <= 0)
        if bad.any():
            raise JobError(
                f"at step {steps[bad.argmax()]}, no class has a share, or one is below 0.", _KEY
            )
        edges = np.cumsum(shares, 1)
        offsets = generator(self._seed, Stream.CLASSES, span).random((_SPAN_STEPS, 1))
        reached = np.floor(self._size * (edges / edges[:, -1:]) + offsets).clip(0, self._size)
        return np.asarray(np.diff(reached, prepend=0), np.int64)

    def _order(self, label_class: int, lap: int) -> Array:
        if label_class not in self._orders or self._orders[label_class][0] != lap:
            random = generator(self._seed, Stream.LAPS, label_class, lap)
            self._orders[label_class] = lap, random.permutation(self._members[label_class])
        return self._orders[label_class][1]
