"""A model, bound to the columns that feed it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.core.errors import JobError
from orchestrator.core.tables.arrays import Array
from workers.data.blocks import Columns
from workers.data.encoding import Encoding
from workers.training import scaling
from workers.training.slots import (
    NotNumbers,
    Slot,
    losses_of,
    output_names,
    plain_targets,
    targets,
    ways_in,
)

Example = Callable[[Encoding], Columns]  # a few rows, as far as the transform takes them
_OF_AMOUNTS = ("mean", "mse", "mae", "mape", "msle", "huber", "log_cosh", "logcosh")  # losses


class Binding:
    """`encode` makes flat arrays of columns, and `pack` gives those the model's own structure."""

    def __init__(
        self,
        model: keras.Model,
        inputs: Any,
        encoding: Encoding,
        example: Example,
        is_called: bool = True,
    ) -> None:
        """A model that does all its work in its own train_step needn't be called on its rows."""
        self.inputs = {name for slot in keras.tree.flatten(inputs) for name in slot.columns}
        self._x, self.encoding = inputs, _fitted(encoding, keras.tree.flatten(inputs))
        self.example = example(self.encoding)
        ready = self.encoding.after(self.example, training=True)
        self._scales = scaling.scales(keras.tree.flatten(inputs), self.encoding, ready)
        self._y = self._weight = None
        self.output_names: list[str] = []
        self.losses: dict[str, Any] = {}
        if not is_called:
            self._y, self._weight = plain_targets(self.encoding.bound)
            self._fit_labels(losses_of(model, self.encoding.data.label or []))
            return
        x, _, _ = self.pack(
            list(map(tf.convert_to_tensor, self.encode_inputs(self.example).values()))
        )
        outputs = model(x, **training_flag(model, False))  # this also builds a lazy model
        rows = len(next(iter(self.example.values())))
        if not any(each.shape[:1] == [rows] for each in keras.tree.flatten(outputs)):
            raise JobError("the model must give one output for each row of its batch.", "model")
        self.output_names = output_names(model, outputs)
        self._y, self._weight = targets(model, outputs, self.encoding.bound)
        self.losses = losses_of(model, self.output_names)
        self._fit_labels({label: self.losses[name] for name, label in self.labels().items()})

    def encode(self, columns: Columns, training: bool = True) -> Columns:
        return self._encoded(
            [self._x, self._y, self._weight], self.encoding.after(columns, training)
        )

    def encode_inputs(self, columns: Columns) -> Columns:
        inputs = {name: array for name, array in columns.items() if name in self.inputs}
        return self._encoded(self._x, self.encoding.after(inputs, training=False))

    def labels(self) -> dict[str, str]:
        """By output, its label, where that is one column."""
        slots = zip(self.output_names, keras.tree.flatten(self._y), strict=False)
        return {name: slot.columns[0] for name, slot in slots if slot and not slot.columns[1:]}

    def standalone(self, model: keras.Model) -> keras.Model:
        """The model as users load it: with any normalising in front."""
        if not any(self._scales):
            return model
        ready = self.encoding.after(self.example, training=False)
        raw = [slot.fill(ready) for slot in keras.tree.flatten(self._x)]
        return scaling.wrapped(model, self._x, raw, self._scales)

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

    def _fit_labels(self, losses: dict[str, Any]) -> None:
        """Labels of text become one-hot rows, where their loss takes those."""
        encoding, one_hot = self.encoding, []
        for label, loss in losses.items():
            classes = encoding.class_names(label) or []
            name = getattr(loss, "name", getattr(loss, "__name__", str(loss))).lower()
            if classes and name.startswith("categorical"):
                one_hot.append(label)
            is_declared = label in (encoding.data.dtypes or {})
            if classes[2:] and name.startswith(_OF_AMOUNTS) and not is_declared:
                raise NotNumbers(label)  # as prices with a currency's sign, they are no classes
        self.encoding = encoding.fitted(one_hot=one_hot)

    def _encoded(self, structure: Any, columns: Columns) -> Columns:
        arrays = [slot.fill(columns) for slot in filter(None, keras.tree.flatten(structure))]
        for index, scale in enumerate(self._scales):
            arrays[index] = scale(arrays[index]) if scale else arrays[index]
        return {str(index): array for index, array in enumerate(arrays)}


def bind(
    build: Callable[[], keras.Model], encoding: Encoding, example: Example
) -> tuple[keras.Model, Binding]:
    """Build the model, and find the way in which it takes its columns."""
    model, columns = build(), example(encoding)
    failures: list[Exception] = []
    ways = ways_in(model, encoding.data, encoding.features(columns), columns)
    for inputs in ways if overrides(model, "call") else []:
        model = build() if failures else model  # a call that failed may have built half of it
        try:
            return model, Binding(model, inputs, encoding, example)
        except Exception as error:
            failures.append(error)
    if failures and (not overrides(model, "train_step") or isinstance(failures[0], JobError)):
        raise failures[0]
    model = build() if failures else model  # as a GAN's, its `call` takes something else
    return model, Binding(model, ways[0], encoding, example, is_called=False)


def training_flag(model: keras.Model, training: bool) -> dict[str, bool]:
    return {"training": training} if model._call_has_training_arg else {}


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def _fitted(encoding: Encoding, slots: list[Slot]) -> Encoding:
    """With what the model's inputs say of the columns."""
    ids = {name for slot in slots if "int" in (slot.dtype or "") for name in slot.columns}
    longest = encoding.summary.longest
    lists = [s.shape for s in slots if s.shape and not s.columns[1:] and s.columns[0] in longest]
    return encoding.fitted(ids=ids, length=next((shape[0] for shape in lists if shape[0]), None))
