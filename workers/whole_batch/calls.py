"""One call to a layer, as flat arguments whose rows can be replaced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from workers.backend import keras_private

CallKind = tuple[int, tuple[int | None, ...]]  # the layer's id, and the rank of each tensor
Move = Callable[[tf.Tensor], tf.Tensor]


class LayerCall:
    def __init__(self, layer: keras.Layer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.layer = layer
        self._structure = (tuple(args), kwargs)
        self.arguments: list[Any] = keras.tree.flatten(self._structure)

    @property
    def kind(self) -> CallKind:
        """It is the same for a batch of any size, and in a graph as in an eager pass."""
        ranks = (each.shape.rank if is_dense(each) else None for each in self.arguments)
        return id(self.layer), tuple(ranks)

    def run(self, call: Callable[..., Any], arguments: list[Any]) -> Any:
        args, kwargs = keras.tree.pack_sequence_as(self._structure, arguments)
        return call(self.layer, *args, **kwargs)


def is_dense(value: Any) -> bool:
    return isinstance(value, tf.Tensor)


def moved(tensor: tf.Tensor, move: Move) -> tf.Tensor:
    """`move(tensor)`, with what Keras has attached to the tensor moved in the same way.

    Those are its mask, and the logits from which a cross-entropy is computed if it can be.
    """
    result = move(tensor)
    if (mask := keras_private.get_keras_mask(tensor)) is not None:
        keras_private.set_keras_mask(result, move(mask))
    if (logits := keras_private.get_logits(tensor)) is not None:
        keras_private.set_logits(result, move(logits))
    return result
