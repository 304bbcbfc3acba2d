"""How columns become a model's inputs, labels and sample weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.core.columns import no_such_column
from orchestrator.core.errors import JobError, listed, nearest
from orchestrator.core.spec import Data
from orchestrator.core.tables.arrays import Array
from workers.data.blocks import Columns


class NotNumbers(JobError):
    """A column holds text, or dates, where the model needs numbers."""

    def __init__(self, column: str, where: str | None = None) -> None:
        super().__init__(
            f"column {column!r} must hold numbers{f', but {where}' if where else ''}. Mend the "
            "value, encode the column with data.transform, or leave it out with data.features."
        )
        self.column = column


@dataclass(frozen=True)
class Slot:
    """One array that the model or its loss is given: some columns, side by side."""

    columns: tuple[str, ...]
    key: str  # the job key that chose them
    shape: tuple[int | None, ...] | None = None  # of a row, where the model states it
    dtype: str | None = None

    def fill(self, columns: Columns) -> Array:
        if missing := [name for name in self.columns if name not in columns]:
            raise no_such_column(missing[0], list(columns), "the transformed batch", self.key)
        arrays = [self._checked(name, columns[name]) for name in self.columns]
        dtype = self._dtype(arrays)
        if len(arrays) == 1:
            return self._shaped(arrays[0].astype(dtype, copy=False))
        flat = [array.reshape(len(array), -1) for array in arrays]
        return self._shaped(np.concatenate(flat, axis=1, dtype=dtype, casting="unsafe"))

    def _checked(self, name: str, array: Array) -> Array:
        if self.dtype == "string":
            return array if array.dtype.kind in "OS" else array.astype(str)
        if array.dtype.kind not in "biuf":
            raise NotNumbers(name)
        return array

    def _dtype(self, arrays: list[Array]) -> Any:
        if self.dtype:
            return object if self.dtype == "string" else self.dtype
        common = np.result_type(*{array.dtype for array in arrays})
        return keras.config.floatx() if common.kind == "f" else common  # as `fit` does

    def _shaped(self, array: Array) -> Array:
        if self.shape is None:
            return array
        row = array.shape[1:]
        if len(row) == len(self.shape) and all(
            wanted in (None, size) for wanted, size in zip(self.shape, row, strict=True)
        ):
            return array
        if self.shape.count(None) > 1 and len(row) + 1 == len(self.shape) and self.shape[-1] == 1:
            return array[..., None]
        try:
            return array.reshape(len(array), *(size or -1 for size in self.shape))
        except ValueError:
            raise JobError(
                f"the model takes rows of shape {self.shape}, but the data gives {math.prod(row)} "
                f"values a row, from: {listed(self.columns)}. Choose the columns with "
                "data.features, or change the model's input.",
                self.key,
            ) from None


class Binding:
    """`encode` makes flat arrays of columns, and `pack` gives those the model's own structure."""

    def __init__(self, model: keras.Model, data: Data, example: Columns) -> None:
        self._x = _inputs(model, data, example)
        x = keras.tree.map_structure(lambda s: tf.convert_to_tensor(s.fill(example)), self._x)
        self._outputs = model(x, **training_flag(model, False))  # this also builds a lazy model
        self.output_names = _output_names(model, self._outputs)
        self._y = self._targets(data.label, "data.label")
        self._weight = self._targets(data.weight, "data.weight")
        if data.weight and len(data.weight) not in (1, len(self.output_names)):
            raise JobError("name one column, or one for each of the outputs.", "data.weight")

    def encode(self, columns: Columns) -> Columns:
        return _encoded([self._x, self._y, self._weight], columns)

    def encode_inputs(self, columns: Columns) -> Columns:
        return _encoded(self._x, columns)

    def pack(self, arrays: Sequence[Any]) -> tuple[Any, Any, Any]:
        """(x, y, sample weight), with None for what the arrays don't reach."""
        rest = iter(arrays)
        x, y, weight = (
            keras.tree.map_structure(lambda slot: slot and next(rest, None), structure)
            for structure in (self._x, self._y, self._weight)
        )
        return x, y, weight

    def _targets(self, names: list[str] | None, key: str) -> Any:
        if not names:
            return None
        outputs = self.output_names
        if len(outputs) == 1 and keras.tree.is_nested(self._outputs) and key == "data.label":
            return keras.tree.pack_sequence_as(self._outputs, [Slot(tuple(names), key)])
        if len(outputs) == 1 or (len(names) == 1 and key == "data.weight"):
            return Slot(tuple(names), key)
        if set(names) < set(outputs) and isinstance(self._outputs, dict):  # the rest have no loss
            return {name: Slot((name,), key) for name in names}
        if len(names) == 1:
            return Slot(tuple(names), key)
        if len(names) != len(outputs):
            raise JobError(f"name one column for each of the outputs: {listed(outputs)}.", key)
        ordered = outputs if set(names) == set(outputs) else names
        return keras.tree.pack_sequence_as(self._outputs, [Slot((n,), key) for n in ordered])


def training_flag(model: keras.Model, training: bool) -> dict[str, bool]:
    return {"training": training} if model._call_has_training_arg else {}


def _encoded(structure: Any, columns: Columns) -> Columns:
    slots = filter(None, keras.tree.flatten(structure))
    return {str(index): slot.fill(columns) for index, slot in enumerate(slots)}


def _inputs(model: keras.Model, data: Data, example: Columns) -> Any:
    key = "data.features"
    features = data.features or [name for name in example if name not in data.targets]
    graph = getattr(model, "_functional", None) or model  # a Sequential wraps one, once it is built
    if (inputs := getattr(graph, "_inputs_struct", None)) is None:
        return _unstated_inputs(model, features, example)
    tensors = keras.tree.flatten(inputs)
    names = _names(inputs, [tensor.name for tensor in tensors])
    if len(tensors) == 1 and (data.features or names[0] not in features):
        chosen = [tuple(features)]
    elif unmatched := [name for name in names if name not in (data.features or example)]:
        raise JobError(
            f"the model has several inputs, so each takes the column of its name, but there is no "
            f"feature {unmatched[0]!r}. {nearest(unmatched[0], features)} Name the inputs after "
            "the columns: keras.Input(..., name=...).",
            key,
        )
    else:
        chosen = [(name,) for name in names]
    slots = [Slot(c, key, t.shape[1:], t.dtype) for c, t in zip(chosen, tensors, strict=True)]
    return keras.tree.pack_sequence_as(inputs, slots)


def _unstated_inputs(model: keras.Model, features: list[str], example: Columns) -> Any:
    """A subclassed model states no inputs. If its `call` spells a column, it wants a dict."""

    def slot(names: list[str]) -> Slot:
        first = example.get(names[0], np.zeros(0))
        is_text = len(names) == 1 and first.dtype.kind in "OUS" and _has_text_layer(model)
        shape = (1,) if len(names) == 1 and first.ndim == 1 else None
        return Slot(tuple(names), "data.features", shape, "string" if is_text else None)

    spelt = getattr(getattr(type(model).call, "__code__", None), "co_consts", ())
    if any(name in spelt for name in features):
        return {name: slot([name]) for name in features}
    return slot(features)


def _has_text_layer(model: keras.Model) -> bool:
    kinds = keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.Hashing
    return any(isinstance(layer, kinds) for layer in model._flatten_layers())


def _output_names(model: keras.Model, outputs: Any) -> list[str]:
    numbered = [f"output_{i}" for i in range(len(keras.tree.flatten(outputs)))]
    stated = getattr(model, "output_names", None) or []
    return _names(outputs, stated if len(set(stated)) == len(numbered) else numbered)


def _names(structure: Any, otherwise: list[str]) -> list[str]:
    """The keys of a dict name its entries better than the layers that made them do."""
    if not isinstance(structure, dict):
        return otherwise
    return ["_".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(structure)]
