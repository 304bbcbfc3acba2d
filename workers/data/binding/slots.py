"""Which columns go to which of a model's inputs, labels and sample weights."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import keras
import numpy as np

from orchestrator.errors import JobError, listed, nearest
from orchestrator.formats.arrays import Array
from orchestrator.formats.columns import no_such_column, spellings
from orchestrator.spec.data import Data
from workers.backend import keras_private
from workers.data.binding import id_inputs
from workers.data.blocks import Columns
from workers.data.casts import Cast, DoesNotFit
from workers.data.encoding import mask_of

_REGRESSION_LOSSES = ("mean", "mse", "mae", "mape", "msle", "huber", "log_cosh", "logcosh")


class NotNumbers(JobError):
    """A column holds text, or dates, where the model needs numbers."""

    def __init__(self, column: str, where: str | None = None) -> None:
        found = f", but {where}" if where else ""
        super().__init__(
            f"column {column!r} must hold numbers{found}. Fix the "
            f"value; or set data.dtypes: {{{column}: one_hot}} (or category, for ids; or int or "
            "float, for dates and for numbers stored as text), data.image, or data.exclude."
        )
        self.column = column


@dataclass(frozen=True)
class Slot:
    """One array that the model or its loss is given, made of one or more columns side by side."""

    columns: tuple[str, ...]
    key: str  # the job key that chose them
    shape: tuple[int | None, ...] | None = None  # of one row, if the model declares it
    dtype: str | None = None
    is_ids: bool = False  # only lookup layers read it
    table_size: int | None = None  # of the smallest table that it indexes

    def fill(self, columns: Columns, casts: Sequence[Cast] = ()) -> Array:
        """Build the array from a batch. `casts`, one per column, refuse values that don't fit."""
        arrays = self._arrays(columns)
        dtype = self._dtype(arrays)
        for cast, array in zip(casts, arrays, strict=False):
            if self.dtype or cast.dtype == dtype:  # an undeclared dtype may differ between batches
                cast.check(array)
        if len(arrays) == 1:
            return self._reshape(arrays[0].astype(dtype, copy=False))
        flat = [array.reshape(len(array), -1) for array in arrays]
        return self._reshape(np.concatenate(flat, axis=1, dtype=dtype, casting="unsafe"))

    def casts(self, example: Columns, truncated: Collection[str]) -> list[Cast]:
        dtype = self.dtype or np.dtype(self._dtype(self._arrays(example))).name
        return [Cast(name, dtype, self.is_ids, name in truncated) for name in self.columns]

    def takes(self, array: Array) -> bool:
        """Whether a single column's array can be reshaped to this slot's shape."""
        try:
            self._reshape(array)
        except JobError:
            return False
        return True

    def _arrays(self, columns: Columns) -> list[Array]:
        if missing := [name for name in self.columns if name not in columns]:
            raise no_such_column(missing[0], list(columns), "the transformed batch", self.key)
        return [self._check_kind(name, columns[name]) for name in self.columns]

    def _check_kind(self, name: str, array: Array) -> Array:
        if self.dtype == "string":
            if array.dtype.kind in "OSU":
                return array
            raise JobError(  # it is too late to convert: 007 has already become 7
                f"the model takes column {name!r} as text, but it was read as numbers. Set "
                f"data.dtypes: {{{name}: string}}.",
                self.key,
            )
        if array.dtype == object:
            return self._from_objects(name, array)
        if array.dtype.kind not in "biuf":
            raise NotNumbers(name)
        return array

    def _from_objects(self, name: str, array: Array) -> Array:
        """Convert an array of objects, which is how large integers and booleans hold gaps."""
        cells = array.ravel().tolist()
        if not all(cell is None or isinstance(cell, Real | np.bool_) for cell in cells):
            raise NotNumbers(name)
        if "int" not in (self.dtype or ""):
            return array.astype(np.float64)
        cast = Cast(name, self.dtype or "")
        limits = np.iinfo(self.dtype or "")
        if self.dtype == "int64":  # wrap around, as the values of a uint64 column do
            cells = [c - 2**64 if type(c) is int and 2**63 <= c < 2**64 else c for c in cells]
        for cell in cells:
            if cell is None or cell % 1 or not limits.min <= cell <= limits.max:
                raise DoesNotFit(cast, np.nan if cell is None else cell)
        return np.array(cells, self.dtype).reshape(array.shape)

    def _dtype(self, arrays: list[Array]) -> Any:
        if self.dtype:
            return object if self.dtype == "string" else self.dtype
        common = np.result_type(*{array.dtype for array in arrays})
        return keras.config.floatx() if common.kind == "f" else common  # as `fit` does

    def _reshape(self, array: Array) -> Array:
        if self.shape is None:
            return array
        row = array.shape[1:]
        if _fits(row, self.shape):
            return array
        if _fits((*row, 1), self.shape):
            return array[..., None]
        # With several axes on both sides, a reshape would scramble what needs a transpose.
        given = [size for size in row if size != 1]
        wanted = [size for size in self.shape if size != 1]
        try:
            if len(given) > 1 and len(wanted) > 1 and not _fits(given, wanted):
                raise ValueError
            return array.reshape(len(array), *(size or -1 for size in self.shape))
        except ValueError:
            raise JobError(
                f"the model takes rows of shape {self.shape}, but the data gives rows of shape "
                f"{row}, from: {listed(self.columns)}. Choose the columns with "
                "data.features, or change the model's input.",
                self.key,
            ) from None


def _fits(shape: Sequence[int | None], wanted: Sequence[int | None]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(theirs in (None, ours) for ours, theirs in pairs)


def input_candidates(
    model: keras.Model, data: Data, features: list[str], example: Columns
) -> list[Any]:
    """The structures of slots that the model might take as its input, the likeliest first."""
    if (inputs := keras_private.input_structure(model)) is not None:
        return [_declared_input_slots(inputs, features, data, example)]

    def slot(names: list[str], as_column: bool) -> Slot:
        first = example.get(names[0], np.zeros(0))
        is_text = len(names) == 1 and first.dtype.kind in "OUS" and _has_text_layer(model)
        shape = (1,) if as_column and len(names) == 1 and first.ndim == 1 else None
        return Slot(tuple(names), "data.features", shape, "string" if is_text else None)

    if data.inputs:
        return [
            {key: slot(names, axis) for key, names in data.inputs.items()} for axis in (False, True)
        ]
    # A subclassed model declares no inputs. Try each column as it is, and then with an axis added.
    joined = list(dict.fromkeys(slot(features, axis) for axis in (False, True)))
    dicts = [{name: slot([name], axis) for name in features} for axis in (False, True)]
    tuples = [tuple(each.values()) for each in dicts if len(features) > 1]
    if isinstance(model, keras.Sequential):
        return [*joined]
    # If the code of `call` has a feature's name as a constant, it probably indexes a dict with it.
    code = getattr(type(model).call, "__code__", None)
    constants = getattr(code, "co_consts", ())
    if any(name in constants for name in features):
        return [*dicts, *joined]
    return [*joined, *dicts, *tuples]


def targets(model: keras.Model, outputs: Any, data: Data) -> tuple[Any, Any]:
    """The slots of the labels and of the weights, in the structure of the outputs."""
    names = output_names(model, outputs)
    labels = data.label or []
    weights = data.weight or []
    weight = Slot(tuple(weights), "data.weight") if weights else None
    if len(weights) > 1 and (len(names) == 1 or len(weights) != len(labels)):
        raise JobError("name one column, or one for each output's label.", "data.weight")
    if not labels:
        return None, weight
    if data.outputs:
        _check_names(data.outputs, names, "output", needed=_outputs_with_loss(model, names))
    if len(names) == 1:
        return keras.tree.pack_sequence_as(outputs, [Slot(tuple(labels), "data.label")]), weight

    chosen = data.outputs
    if not chosen:
        needing_labels = names if len(labels) == len(names) else _outputs_with_loss(model, names)
        places = _match_labels(needing_labels, labels, ordered=not isinstance(outputs, dict))
        chosen = {name: [labels[place]] for name, place in places.items()}

    def pack_slots(columns: dict[str, list[str]], key: str) -> Any:
        slots = [Slot(tuple(columns[name]), key) if name in columns else None for name in names]
        return keras.tree.pack_sequence_as(outputs, slots)

    if len(weights) > 1:
        by_output = {name: [weights[labels.index(own[0])]] for name, own in chosen.items()}
        weight = pack_slots(by_output, "data.weight")
    return pack_slots(chosen, "data.label"), weight


def targets_without_outputs(data: Data) -> tuple[Any, Any]:
    """The slots of the labels and of the weights, for a model whose outputs are not known."""
    weight = Slot(tuple(data.weight), "data.weight") if data.weight else None
    if data.outputs:
        return {name: Slot(tuple(own), "data.label") for name, own in data.outputs.items()}, weight
    label = Slot(tuple(data.label), "data.label") if data.label else None
    return label, weight


def _check_names(
    given: Collection[str], names: list[str], what: str, needed: list[str] | None = None
) -> None:
    key = "data.inputs" if what == "input" else "data.label"
    if unknown := [name for name in given if name not in names]:
        raise JobError(f"the model has no {what} {unknown[0]!r}. {nearest(unknown[0], names)}", key)
    if left := [name for name in needed or names if name not in given]:
        raise JobError(f"the {what} {left[0]!r} needs its columns too.", key)


def _match_labels(outputs: list[str], labels: list[str], ordered: bool) -> dict[str, int]:
    """The index of each output's label: the only label, the one of its name, or the next unused."""
    if len(labels) == 1:
        return dict.fromkeys(outputs, 0)
    named = {name: labels.index(name) for name in outputs if name in labels}
    unnamed = [name for name in outputs if name not in named]
    left = [index for index in range(len(labels)) if index not in named.values()]
    if len(unnamed) != len(left):
        raise JobError(f"name one column for each of the outputs: {listed(outputs)}.", "data.label")
    if len(unnamed) > 1 and not ordered:
        message = (
            f"a dict has no order, so give each output its label: {{{unnamed[0]}: COLUMN, ...}}."
        )
        raise JobError(message, "data.label")
    return named | dict(zip(unnamed, left, strict=True))


def losses_by_output(model: keras.Model, names: list[str]) -> dict[str, Any]:
    """The loss that each output was compiled with, or None."""
    loss = getattr(model, "loss", None)
    if isinstance(loss, dict):
        return {name: loss.get(name) for name in names}
    if isinstance(loss, list | tuple) and len(loss) == len(names):
        return dict(zip(names, loss, strict=True))
    return dict.fromkeys(names, loss)


def loss_name(loss: Any) -> str:
    return str(getattr(loss, "name", getattr(loss, "__name__", loss))).lower()


def is_regression_loss(loss: Any) -> bool:
    return loss_name(loss).startswith(_REGRESSION_LOSSES)


def _outputs_with_loss(model: keras.Model, names: list[str]) -> list[str]:
    return [
        name for name, loss in losses_by_output(model, names).items() if loss is not None
    ] or names


def _declared_input_slots(inputs: Any, features: list[str], data: Data, example: Columns) -> Any:
    """The slots of a model that declares its inputs, as a functional model does."""
    key = "data.features"
    tensors = keras.tree.flatten(inputs)
    names = _names(inputs, [tensor.name for tensor in tensors])
    masks = [mask for mask in map(mask_of, data.features or []) if mask in example]
    offered = dict.fromkeys([*data.features, *masks]) if data.features else example
    # A label is never matched loosely: `Price` as the label must not feed an input `price`.
    known = [n for n in offered if n in names or n not in data.targets]
    matched = spellings(names, known)
    if data.inputs:
        _check_names(data.inputs, names, "input")
        chosen = [tuple(data.inputs[name]) for name in names]
        key = "data.inputs"
    elif len(tensors) == 1 and (
        data.features or not _is_named_after_column(names[0], tensors[0], features, example)
    ):
        chosen = [tuple(features)]
    elif unmatched := [name for name in names if name not in matched]:
        raise JobError(
            f"the model has several inputs, so each takes the column of its name, but there is no "
            f"feature {unmatched[0]!r}. {nearest(unmatched[0], features)} Say which columns "
            f"each takes: data.inputs: {{{unmatched[0]}: [...], ...}}.",
            key,
        )
    else:
        chosen = [(matched[name],) for name in names]
    slots = [
        Slot(own, key, x.shape[1:], x.dtype, id_inputs.is_ids(x), id_inputs.table_size(x))
        for own, x in zip(chosen, tensors, strict=True)
    ]
    return keras.tree.pack_sequence_as(inputs, slots)


def _is_named_after_column(name: str, tensor: Any, features: list[str], example: Columns) -> bool:
    """Whether a model's only input should get just the column of its name, and not all features.

    A name that matches only loosely counts if all the features together don't fit the input.
    """
    if name in features:
        return True
    if not spellings([name], features):
        return False
    arrays = [example[each] for each in features]
    width = sum(array[0].size if array.ndim > 1 else 1 for array in arrays)
    return None not in tensor.shape[1:] and math.prod(tensor.shape[1:]) != width


def _has_text_layer(model: keras.Model) -> bool:
    kinds = keras.layers.TextVectorization, keras.layers.StringLookup, keras.layers.Hashing
    return any(isinstance(layer, kinds) for layer in keras_private.all_layers(model))


def output_names(model: keras.Model, outputs: Any) -> list[str]:
    numbered = [f"output_{i}" for i in range(len(keras.tree.flatten(outputs)))]
    stated = getattr(model, "output_names", None) or []
    return _names(outputs, stated if len(set(stated)) == len(numbered) else numbered)


def _names(structure: Any, otherwise: list[str]) -> list[str]:
    """The keys of a dict, which are better names than those of its layers; or else `otherwise`."""
    if not isinstance(structure, dict):
        return otherwise
    return ["_".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(structure)]
