"""Finding the outermost calls to layers that treat each row apart, so that shards can share them.

A step runs eagerly on a few rows. Each call is tested as it comes. If it fails, the calls within
it are tested in their turn. Any doubt counts as a failure, which costs speed and never the result.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend.patches import patched
from workers.backend.scope import ShardScope
from workers.checks import probing
from workers.checks.conditions import HIGH_DRAW, LOW_DRAW, Conditions
from workers.whole_batch.calls import CallKind, LayerCall, is_dense, moved

_TOLERANCE = 1e-3  # in float32, between the results on a whole batch and on a part of it


class RowWiseCalls:
    def __init__(self, model: keras.Model, rows: int) -> None:
        self.has_weights = False  # is there any training to divide?
        self._rows = rows
        self._tolerance = _TOLERANCE * probing.tolerance_factor(model)
        self._usual = keras.Layer.__call__
        self._verdicts: dict[CallKind, set[tuple[bool, ...] | None]] = {}
        self._is_testing = True

    def testing(self) -> AbstractContextManager[None]:
        """Wrap one eager pass of the step."""
        return patched(keras.Layer, "__call__", self._call)

    def row_wise(self) -> dict[CallKind, tuple[bool, ...]]:
        """The kinds of call that were row-wise each time, and which arguments had the rows."""
        agreed = {kind: next(iter(each)) for kind, each in self._verdicts.items() if len(each) == 1}
        return {kind: has_rows for kind, has_rows in agreed.items() if has_rows}

    def _call(self, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        if not (self._is_testing and tf.executing_eagerly()):
            return self._usual(layer, *args, **kwargs)
        call = LayerCall(layer, args, kwargs)
        self._is_testing = False
        try:
            has_rows = self._verdict(call)
            self._verdicts.setdefault(call.kind, set()).add(has_rows)
            self.has_weights |= bool(has_rows and layer.trainable_weights)
            self._is_testing = has_rows is None
            return self._usual(layer, *args, **kwargs)
        finally:
            self._is_testing = True

    def _verdict(self, call: LayerCall) -> tuple[bool, ...] | None:
        """Any multiple of the batch's rows may be rows, as with two views of each image.

        That may be a coincidence. The traced step looks at the length again, for its own batch.
        """
        tensors = [each for each in call.arguments if tf.is_tensor(each)]
        lengths = [_length(each) for each in call.arguments]
        length = next((each for each in lengths if each and each % self._rows == 0), 0)
        if length < 2 or not all(map(is_dense, tensors)):
            return None
        has_rows = tuple(each == length for each in lengths)
        high, low = Conditions(HIGH_DRAW), Conditions(LOW_DRAW)
        try:
            is_row_wise = self._is_row_wise(call, has_rows, length, high)
            if is_row_wise and high.has_uniform_draws:  # it may mix rows only now and then
                is_row_wise = self._is_row_wise(call, has_rows, length, low)
        except Exception:  # the user's layer, which has only to work on the whole batch
            return None
        return has_rows if is_row_wise else None

    def _is_row_wise(
        self, call: LayerCall, has_rows: tuple[bool, ...], length: int, conditions: Conditions
    ) -> bool:
        def results_on(rows: Array) -> list[Array]:
            def taken(value: Any, is_cut: bool) -> Any:
                return moved(value, lambda tensor: tf.gather(tensor, rows)) if is_cut else value

            arguments = list(map(taken, call.arguments, has_rows))
            with conditions.held(0), ShardScope(tf.zeros(2, tf.int64), []) as scope:
                results = keras.tree.flatten(call.run(self._usual, arguments))
            of_norms = {id(each) for norm in conditions.batch_norms for each in norm.variables}
            if scope.losses or scope.changed.keys() - of_norms:
                raise ValueError("the call has effects, which must see the whole batch")
            if any(each is not None and _length(each) != len(rows) for each in results):
                raise ValueError("a result has no rows")
            return [each.numpy() for each in results if each is not None]

        every = np.arange(length)
        first, last = every[: length // 2], every[length // 2 :]
        whole = results_on(every)
        # With the same shapes, a row's result keeps all its bits when other rows are replaced.
        for kept in first, last:
            rows = np.resize(kept, length)
            rows[kept] = kept
            if not all(map(_same_at(kept), whole, results_on(rows))):
                return False
        # It must not depend on the row's index, or on the number of rows, either.
        return all(map(self._is_close, [each[last] for each in whole], results_on(last)))

    def _is_close(self, first: Array, second: Array) -> bool:
        if first.shape != second.shape or first.dtype == object:
            return np.array_equal(first, second)
        return not probing.differ(first, second, self._tolerance)


def _same_at(rows: Array) -> Callable[[Array, Array], bool]:
    return lambda first, second: np.array_equal(first[rows], second[rows])


def _length(value: Any) -> int | None:
    return value.shape[0] if is_dense(value) and value.shape.rank else None
