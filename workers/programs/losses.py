"""Making the losses of the shards add up to the loss of the whole batch.

Keras divides each term of a loss by its own count: rows, unmasked elements, or summed weights. A
shard's term must therefore be weighted by its share of that count, which is not always its share
of the rows. All else (regularisers, `add_loss`, a model's own `compute_loss`) is weighted by rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend import keras_private
from workers.backend.graphs import Tensors
from workers.backend.keras_private import apply_mask, get_keras_mask
from workers.backend.patches import overridden
from workers.comm.communicator import Communicator


@dataclass(frozen=True)
class LossTerm:
    """One term of a loss, before it is masked, weighted and reduced."""

    loss: keras.Loss
    predicted: tf.Tensor
    values: tf.Tensor


class LossTerms:
    """The compiled terms of one shard's loss.

    Within `weighted()`, the model's loss times `row_share` is this shard's part of the whole.
    `totals` has each term's count over the whole batch. It is None if the loss sees that batch.
    """

    def __init__(self, model: keras.Model, row_share: tf.Tensor, totals: tf.Tensor | None) -> None:
        self._model = model
        self._row_share = row_share
        self._totals = totals
        self.counts: list[tf.Tensor | None] = [None] * number_of_terms(model)  # None: by rows
        self.unreduced: list[LossTerm] = []
        self._values: dict[int, tf.Tensor] = {}

    @contextmanager
    def weighted(self, rows: tf.Tensor) -> Iterator[None]:
        if not self.counts:
            yield
            return
        terms = keras_private.loss_terms(self._model)
        weighted = [
            term._replace(loss=partial(self._call, index, term.loss))
            for index, term in enumerate(terms)
        ]
        keras_private.set_loss_terms(self._model, weighted)
        try:
            yield
        finally:
            keras_private.set_loss_terms(self._model, terms)
        # Keras weights each output's reported loss by the batch size only when that is static.
        for index, tracker in enumerate(keras_private.loss_term_trackers(self._model)):
            if index in self._values:
                tracker.reset_state()
                tracker.update_state(self._values[index], sample_weight=rows)

    def _call(self, index: int, loss: keras.Loss, y: Any, predicted: Any, weight: Any) -> Any:
        with _watching(loss) as seen:
            value = loss(y, predicted, weight)
        self.unreduced += seen
        unreduced = [term.values for term in seen]
        row_share = tf.cast(self._row_share, value.dtype)
        if loss.reduction in ("sum", "none", None):
            value = value / row_share
        elif (
            self._totals is not None
            and (count := _count(loss, unreduced, predicted, weight)) is not None
        ):
            self.counts[index] = count
            share = tf.math.divide_no_nan(count, self._totals[index])
            value = value * (tf.cast(share, value.dtype) / row_share)
        self._values[index] = value
        return value


def number_of_terms(model: keras.Model) -> int:
    return len(keras_private.loss_terms(model))


def total_counts(by_shard: Iterable[Tensors | None], terms: int, group: Communicator) -> Array:
    """Each term's count over the whole batch, from the outputs of this worker's shards."""
    counts = [np.zeros(terms) if outputs is None else outputs[0].numpy() for outputs in by_shard]
    totals: Array = group.all_gather_rows(np.array(counts)).sum(axis=0)
    return totals


def _count(loss: keras.Loss, unreduced: list[Any], predicted: Any, weight: Any) -> tf.Tensor | None:
    """What Keras divided this term by, up to a constant; or None if it is the row count."""
    if not unreduced or unreduced[0].shape.rank == 0:  # the loss took its own mean
        return None
    masks = [m for m in (get_keras_mask(predicted), get_keras_mask(unreduced[0])) if m is not None]
    mask = masks[0] & masks[-1] if masks else None
    if loss.reduction == "mean_with_sample_weight":
        mask = apply_mask(weight, mask, "float64", loss.reduction)
    return None if mask is None else tf.stop_gradient(tf.reduce_sum(tf.cast(mask, tf.float64)))


@contextmanager
def _watching(loss: keras.Loss) -> Iterator[list[LossTerm]]:
    """Catch a loss's values before they are reduced: `ignore_class` puts its mask on those."""
    seen: list[LossTerm] = []
    call = loss.call

    def watched(y: Any, predicted: Any) -> Any:
        seen.append(LossTerm(loss, predicted, call(y, predicted)))
        return seen[-1].values

    with overridden(loss, call=watched):
        yield seen
