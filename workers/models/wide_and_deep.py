"""Wide and deep (Cheng et al., 2016): a linear model to memorise, and an MLP to generalise."""

from __future__ import annotations

from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

from orchestrator.errors import JobError, nearest
from orchestrator.formats import sparse
from orchestrator.spec.sections import Values
from workers.data.summary import Summary
from workers.models.labels import Head, moments, standardized
from workers.models.parts import dense

MOST_WORDS = 100_000  # a column with more values is hashed


class Bag(NamedTuple):
    """Some ids for each row, whose embeddings are summed."""

    ids: keras.KerasTensor
    size: int  # how many ids there can be
    values: keras.KerasTensor | None = None  # what a sparse row multiplies each by


def build(hparams: Values, data: Summary) -> keras.Model:
    head = Head(hparams, data)
    categorical = _categorical(hparams, data)
    buckets = hparams["buckets"]
    inputs = {}
    ids = {}  # a `Bag` for each categorical feature
    numeric = []
    pairs = {k: v for k, v in sparse.pairs_in(data.features).items() if k in data.sparse_sizes}
    for name in pairs:
        inputs[name] = keras.Input((None,), dtype="int64", name=_input_name(name))
        inputs[pairs[name]] = keras.Input((None,), name=_input_name(pairs[name]))
    bags = [_known(inputs[name], inputs[pairs[name]], data.sparse_sizes[name]) for name in pairs]
    for name in [name for name in data.features if name not in inputs]:
        column = data.example[name]
        is_text = column.dtype.kind not in "biuf"
        if is_text:
            dtype = "string"
        elif name in categorical:
            dtype = "int64"
        else:
            dtype = "float32"
        shape = (column[:1].size,)
        given = inputs[name] = keras.Input(shape, dtype=dtype, name=_input_name(name))
        words = data.vocabularies.get(name, [])
        if name in categorical and 0 < len(words) <= MOST_WORDS:
            lookup = layers.StringLookup(vocabulary=words, oov_token="\x00")
            ids[name] = Bag(lookup(given), lookup.vocabulary_size())
        elif name in categorical:
            ids[name] = Bag(layers.Hashing(buckets)(given), buckets)
        if name not in categorical or not (is_text or "categorical" in hparams):
            numeric.append(standardized(ops.cast(given, "float32"), *moments(data, [name])))

    crossed = [
        Bag(layers.HashedCrossing(buckets)((ids[a].ids, ids[b].ids)), buckets)
        for a, b in hparams["crosses"]
    ]
    scores = [
        _embed_and_sum(bag, head.width, "zeros", f"wide_{i}")
        for i, bag in enumerate([*ids.values(), *crossed, *bags])
    ]
    if numeric:
        scores.append(dense(hparams, head.width, "wide_numbers")(layers.Concatenate()(numeric)))

    if hparams["embedding_width"]:
        deep = _deep(hparams, [*ids.values(), *bags], numeric)
        scores.append(dense(hparams, head.width, "deep_scores")(deep))
    return head.model(inputs, layers.Add()(scores), "wide_and_deep")


def _deep(hparams: Values, bags: list[Bag], numeric: list[keras.KerasTensor]) -> keras.KerasTensor:
    limit = 0.05 * hparams["initializer_gain"]
    embedded = [
        _embed_and_sum(
            bag,
            hparams["embedding_width"],
            keras.initializers.RandomUniform(-limit, limit),
            f"deep_{i}",
        )
        for i, bag in enumerate(bags)
    ]
    x = layers.Concatenate()(embedded + numeric)
    for index, width in enumerate(hparams["hidden"]):
        x = layers.Dropout(hparams["dropout"])(
            dense(hparams, width, f"hidden_{index}", activation="relu")(x)
        )
    return x


def _embed_and_sum(bag: Bag, width: int, initializer: object, name: str) -> keras.KerasTensor:
    rows = layers.Embedding(bag.size, width, initializer, name=name)(bag.ids)
    if bag.values is not None:
        rows *= ops.cast(ops.expand_dims(bag.values, -1), rows.dtype)
    return ops.sum(rows, 1)


def _known(indices: keras.KerasTensor, values: keras.KerasTensor, size: int) -> Bag:
    """An index past those of the training rows has no weight, so it counts for nothing."""
    is_known = ops.less(indices, size)
    return Bag(
        indices * ops.cast(is_known, "int64"), size, values * ops.cast(is_known, values.dtype)
    )


def _input_name(column: str) -> str | None:
    """TensorFlow allows only some characters in a name."""
    return column if column.isidentifier() and column.isascii() else None


def _categorical(hparams: Values, data: Summary) -> list[str]:
    """The categorical features. By default, an integer column is both categorical and numeric."""
    kinds = {name: data.example[name].dtype.kind for name in data.features}
    texts = [name for name, kind in kinds.items() if kind not in "biuf"]
    integers = [
        name for name, kind in kinds.items() if kind in "biu" and data.example[name].ndim == 1
    ]
    chosen = [*texts, *hparams.get("categorical", integers)]
    for key, names, known in [
        ("categorical", chosen, [*texts, *(n for n, kind in kinds.items() if kind in "biu")]),
        ("crosses", np.ravel(hparams["crosses"]).tolist(), chosen),
    ]:
        if unknown := [name for name in names if name not in known]:
            message = f"{unknown[0]!r} is not a categorical feature. {nearest(unknown[0], known)}"
            raise JobError(message, f"hparams.{key}")
    for name in np.ravel(hparams["crosses"]).tolist():
        if (size := data.example[name][:1].size) > 1:
            message = f"{name!r} has {size} values a row. Only single values can be crossed."
            raise JobError(message, "hparams.crosses")
    return chosen
