"""`data.normalize`: the same arithmetic on a batch, and in front of the exported model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.spec.data import CATEGORIES
from workers.backend import keras_private
from workers.data.binding.slots import Slot
from workers.data.blocks import Columns
from workers.data.encoding import Encoding
from workers.data.statistics import pooled


@dataclass(frozen=True)
class Scale:
    """The normalisation of one input: `x * factor + offset`. Each array broadcasts over a row."""

    factor: Array
    offset: Array
    fill: Array  # for a missing value; NaN where the job has none

    def __call__(self, array: Array) -> Array:
        scaled: Array = array.astype(np.float32, copy=False) * self.factor + self.offset
        return scaled.astype(array.dtype) if array.dtype.kind == "f" else scaled


def scales(slots: list[Slot], encoding: Encoding, example: Columns) -> list[Scale | None]:
    """A Scale for each slot, or None if it has none. `example` is rows as the model gets them."""
    chosen = _columns_to_normalize(slots, encoding, example)

    def scale(slot: Slot) -> Scale:
        parts = {
            name: _moments(name, encoding, example[name], name in chosen) for name in slot.columns
        }
        as_float64 = Slot(slot.columns, slot.key, slot.shape, "float64")

        def as_row(index: int) -> Array:
            """One of the three moments, laid out as a row of this input."""
            columns = {name: moments[index] for name, moments in parts.items()}
            return _compact(as_float64.fill(columns)[0])

        mean = as_row(0)
        std = as_row(1)
        fill = as_row(2)
        return Scale(
            np.asarray(1 / std, np.float32),
            np.asarray(-mean / std, np.float32),
            fill.astype(np.float32),
        )

    return [scale(slot) if chosen & {*slot.columns} else None for slot in slots]


def with_scaling(
    model: keras.Model, structure: Any, example: list[Array], by_input: list[Scale | None]
) -> keras.Model:
    """Wrap the model in stock Keras layers that normalise raw values. They add no weights."""
    stated = keras_private.flat_inputs(model)
    inputs, scaled = [], []
    for index, (array, scale) in enumerate(zip(example, by_input, strict=False)):
        own = stated[index] if stated else None
        dtype = "string" if array.dtype == object else array.dtype.name
        x = keras.Input(
            own.shape[1:] if own is not None else array.shape[1:],
            dtype=dtype,
            name=getattr(own, "name", None),
        )
        inputs.append(x)
        if scale and not np.isnan(scale.fill).all():
            gaps = keras.ops.cast(keras.ops.isnan(x), x.dtype)
            is_filled = np.isfinite(scale.fill)
            x = keras.ops.where(
                keras.ops.logical_and(gaps, is_filled), np.nan_to_num(scale.fill), x
            )
        if scale:
            x = keras.layers.Rescaling(
                scale.factor.tolist(), scale.offset.tolist(), dtype="float32"
            )(x)
        scaled.append(x)
    outputs = model(keras.tree.pack_sequence_as(structure, scaled))
    if isinstance(outputs, list | tuple) and (names := getattr(model, "output_names", None)):
        named = zip(names, outputs, strict=True)
        outputs = [keras.layers.Identity(name=name, dtype=x.dtype)(x) for name, x in named]
    whole = keras.Model(
        keras.tree.pack_sequence_as(structure, inputs), outputs, name=f"normalized_{model.name}"
    )
    whole.compile(
        **keras_private.compile_arguments(model)
        | {"optimizer": model.optimizer, "auto_scale_loss": False}
    )
    return whole


def _columns_to_normalize(slots: list[Slot], encoding: Encoding, example: Columns) -> set[str]:
    """The columns that `data.normalize` asks for. Refuses any that can't be normalised."""
    data = encoding.data
    summary = encoding.summary
    feeding_floats = [
        name
        for slot in slots
        if slot.dtype is None or "float" in slot.dtype
        for name in slot.columns
        if example[name].dtype.kind in "iuf"
    ]
    eligible = [
        name
        for name in feeding_floats
        if name in summary.mean
        and name not in summary.longest
        and (data.dtypes or {}).get(name) not in CATEGORIES
    ]
    if isinstance(data.normalize, list):
        chosen = data.normalize
    else:
        chosen = eligible if data.normalize else []
    ineligible = [name for name in chosen if name not in eligible]
    if ineligible or (data.normalize and not eligible):
        what = f"{ineligible[0]!r} is not" if ineligible else "no column is"
        raise JobError(
            f"{what} a feature of numbers, of a fixed shape, that feeds a float input.",
            "data.normalize",
        )
    untransformed = encoding.before({name: array[:1] for name, array in summary.sample.items()})
    for name in chosen:
        if not _is_same_or_cropped(untransformed[name], example[name][:1]):
            raise JobError(
                f"the transform changes {name!r} in evaluation too, so the mean and deviation of "
                "the stored values don't apply to it. List only the other columns here.",
                "data.normalize",
            )
    return set(chosen)


def _is_same_or_cropped(before: Array, after: Array) -> bool:
    if after.shape[-1:] == before.shape[-1:] and after.ndim > 2 and np.isin(after, before).all():
        return True
    return before.shape == after.shape and np.allclose(before, after, equal_nan=True)


def _moments(name: str, encoding: Encoding, column: Array, is_chosen: bool) -> list[Array]:
    """A column's mean, standard deviation and fill value, each shaped as one row.

    As in Keras's Normalization layer, an array has one mean for each index of its last axis.
    """
    mean, std = np.zeros(()), np.ones(())
    if is_chosen:
        mean, std = encoding.summary.mean[name], encoding.summary.std[name]
        count, mean, squares = pooled(1, mean, np.square(std), tuple(range(mean.ndim - 1)))
        std = np.where(squares > 0, np.sqrt(squares / count), 1)
    fill = encoding.fill_of(name)
    if fill is None or np.shape(fill) not in ((), column.shape[1:]):
        fill = np.nan
    return [np.broadcast_to(each, (1, *column.shape[1:])) for each in (mean, std, fill)]


def _compact(row: Array) -> Array:
    """Drop the leading axes along which the row is constant."""
    while row.ndim > 1 and np.array_equal(row, np.broadcast_to(row[0], row.shape), equal_nan=True):
        row = row[0]
    return row
