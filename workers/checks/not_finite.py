"""Finding the first layer of a shard's pass whose output or gradient is NaN or infinite."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workers.backend.graphs import Tensors
from workers.backend.memory import is_on_gpu, on_host
from workers.backend.patches import patched
from workers.comm.communicator import ALONE, Partial
from workers.comm.layout import Layout
from workers.data.feed import Batch
from workers.programs.sharded import run_eagerly
from workers.protocols import Stage

_CALL = keras.Operation.__call__  # a layer's own `__call__` ends in this


@dataclass(frozen=True)
class Finding:
    what: str  # such as "the output of the layer 'dense'"
    rows: list[int]  # the shard's rows for which it is not finite, if it has a value for each


def is_finite(values: Any, start: int = 0) -> bool:
    """Are the numbers of an array or a tensor finite, from that index on?

    A tensor on a GPU is checked there.
    """
    if is_on_gpu(values):
        return bool(tf.reduce_all(tf.math.is_finite(tf.reshape(values, [-1])[start:])))
    numbers = on_host(values).reshape(-1)[start:]
    with np.errstate(all="ignore"):
        # A dot product is the quickest pass over them, but it may overflow where they don't.
        return bool(np.isfinite(numbers @ numbers) or np.isfinite(numbers).all())


def first_not_finite(stage: Stage, batch: Batch) -> Finding | None:
    """Compute one shard again, outside any graph. This changes no state."""
    watcher = _Watcher(batch.rows)
    with run_eagerly(watcher.watch):
        (result,) = stage.compute([batch], ALONE)
    if watcher.finding or not stage.layout:
        return watcher.finding
    return _last_bad_gradient(stage.layout, result)


class _Watcher:
    def __init__(self, rows: int) -> None:
        self.finding: Finding | None = None
        self._rows = rows

    def watch(self, function: Callable[[], Tensors]) -> Tensors:
        """A shard may take several passes, such as one for its ids. The last is the real one."""
        self.finding = None
        with patched(keras.Operation, "__call__", self._call):
            return function()

    def _call(self, layer: keras.Operation, *arguments: Any, **keywords: Any) -> Any:
        name = f"the {'model' if isinstance(layer, keras.Model) else 'layer'} {layer.name!r}"
        at_inputs = partial(self._watched, f"the input of {name}", f"the gradient from {name}")
        at_outputs = partial(self._watched, f"the output of {name}", f"the gradient into {name}")
        outputs = _CALL(layer, *keras.tree.map_structure(at_inputs, arguments), **keywords)
        return keras.tree.map_structure(at_outputs, outputs)

    def _watched(self, what: str, its_gradient: str, value: Any) -> Any:
        """Check a tensor now, and return a copy whose gradient is checked as it passes."""
        if not (
            tf.executing_eagerly() and isinstance(value, tf.Tensor) and value.dtype.is_floating
        ):
            return value
        self._check(what, value)

        def checked(gradient: Any) -> Any:
            self._check(its_gradient, tf.convert_to_tensor(gradient))
            return gradient

        copy = tf.custom_gradient(lambda tensor: (tf.identity(tensor), checked))(value)
        vars(copy).update(vars(value))  # Keras keeps masks and logits there
        return copy

    def _check(self, what: str, value: tf.Tensor) -> None:
        is_bad = ~np.isfinite(on_host(value))
        if self.finding or not is_bad.any():
            return
        rows = []
        if is_bad.shape[:1] == (self._rows,):
            rows = np.flatnonzero(is_bad.reshape(self._rows, -1).any(axis=1)).tolist()
        self.finding = Finding(what, rows)


def _last_bad_gradient(layout: Layout, result: Partial) -> Finding | None:
    """The backward pass reaches the last weights first."""
    _, _, gradients = layout.unpack(result.dense, result.sparse)
    for weight in reversed([*layout.sparse, *layout.dense]):
        gradient = gradients[id(weight)]
        values = gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient
        if not is_finite(values):
            return Finding(f"the gradient of the weight {weight.path!r}", [])
    return None
