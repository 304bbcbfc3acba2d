"""A model, bound to the columns that feed it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.core.errors import JobError
from orchestrator.core.spec import Data
from orchestrator.core.tables.arrays import Array
from workers.data.blocks import Columns
from workers.training.slots import output_names, targets, ways_in


class Binding:
    """`encode` makes flat arrays of columns, and `pack` gives those the model's own structure."""

    def __init__(self, model: keras.Model, inputs: Any, data: Data, example: Columns) -> None:
        self._x = inputs
        x = keras.tree.map_structure(lambda slot: tf.convert_to_tensor(slot.fill(example)), inputs)
        outputs = model(x, **training_flag(model, False))  # this also builds a lazy model
        if not any(
            t.shape[:1] == [len(next(iter(example.values())))] for t in keras.tree.flatten(outputs)
        ):
            raise JobError("the model must give one output for each row of its batch.", "model")
        self.output_names = output_names(model, outputs)
        self._y, self._weight = targets(model, outputs, data)

    def encode(self, columns: Columns) -> Columns:
        return _encoded([self._x, self._y, self._weight], columns)

    def encode_inputs(self, columns: Columns) -> Columns:
        return _encoded(self._x, columns)

    def holding(self, arrays: Sequence[Array], value: int) -> list[str]:
        """The input columns in which a batch has that whole number."""
        found: list[str] = []
        for slot, array in zip(keras.tree.flatten(self._x), arrays, strict=False):
            if array.dtype.kind in "iuf":
                has = (np.trunc(array) == value).reshape(len(array), -1).any(0)
                apart = len(has) == len(slot.columns)
                found += compress(slot.columns, has) if apart else slot.columns * bool(has.any())
        return found

    def pack(self, arrays: Sequence[Any]) -> tuple[Any, Any, Any]:
        """(x, y, sample weight), with None for what the arrays don't reach."""
        rest = iter(arrays)
        x, y, weight = (
            keras.tree.map_structure(lambda slot: slot and next(rest, None), structure)
            for structure in (self._x, self._y, self._weight)
        )
        return x, y, weight


def bind(
    build: Callable[[], keras.Model], data: Data, example: Columns
) -> tuple[keras.Model, Binding]:
    """Build the model, and find the way in which it takes its columns."""
    model = build()
    failures: list[Exception] = []
    for inputs in ways_in(model, data, example):
        model = build() if failures else model  # a call that failed may have built half of it
        try:
            return model, Binding(model, inputs, data, example)
        except Exception as error:
            failures.append(error)
    raise failures[0]


def training_flag(model: keras.Model, training: bool) -> dict[str, bool]:
    return {"training": training} if model._call_has_training_arg else {}


def _encoded(structure: Any, columns: Columns) -> Columns:
    slots = filter(None, keras.tree.flatten(structure))
    return {str(index): slot.fill(columns) for index, slot in enumerate(slots)}
