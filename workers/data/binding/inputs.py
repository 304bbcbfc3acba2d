"""Which columns go to which of a model's inputs."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np

from orchestrator.errors import JobError, nearest
from orchestrator.formats.columns import spellings
from orchestrator.spec.data import Data
from workers.backend import keras_private
from workers.data.binding import id_inputs
from workers.data.binding.slots import Slot, check_names, names_of
from workers.data.blocks import Columns
from workers.data.encoding import mask_of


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


def _declared_input_slots(inputs: Any, features: list[str], data: Data, example: Columns) -> Any:
    """The slots of a model that declares its inputs, as a functional model does."""
    key = "data.features"
    tensors = keras.tree.flatten(inputs)
    names = names_of(inputs, [tensor.name for tensor in tensors])
    masks = [mask for mask in map(mask_of, data.features or []) if mask in example]
    offered = dict.fromkeys([*data.features, *masks]) if data.features else example
    # A label is never matched loosely: `Price` as the label must not feed an input `price`.
    known = [n for n in offered if n in names or n not in data.targets]
    matched = spellings(names, known)
    if data.inputs:
        check_names(data.inputs, names, "input")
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
