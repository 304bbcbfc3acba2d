"""Finding out which variables some eager code changes, wherever it keeps them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf

from workers.backend import keras_private, tf_private
from workers.backend.memory import bytes_of, on_host
from workers.backend.patches import patched


def has_changed(variable: tf.Variable, before: tf.Tensor) -> bool:
    old, new = (np.asarray(on_host(each)) for each in (before, variable.read_value()))
    if old.ctypes.data == new.ctypes.data:  # TensorFlow copies a buffer that is shared, to write
        return False
    return not np.array_equal(bytes_of(old), bytes_of(new))


@contextmanager
def changes_to_variables(undo: bool = False) -> Iterator[list[tf.Variable]]:
    """After the block, the list has the variables that it changed.

    What a layer's `build` assigns to its own new variables is no change.
    """
    before: dict[int, tuple[tf.Variable, tf.Tensor] | None] = {}
    thread = threading.get_ident()
    changed: list[tf.Variable] = []
    after_build = getattr(keras.Layer, keras_private.AFTER_BUILD)

    def on_use(handle: tf.Tensor, variable: tf.Variable | None) -> None:
        if variable is None or id(variable) in before or threading.get_ident() != thread:
            return
        before[id(variable)] = None  # reading it comes here again
        with tf.init_scope():
            before[id(variable)] = variable, variable.read_value()

    def keep_what_build_assigned(layer: keras.Layer) -> None:
        after_build(layer)
        for variable in keras_private.own_variables(layer):
            before.pop(id(keras_private.stored_value(variable)), None)

    try:
        with (
            tf_private.watching_resources(on_use),
            patched(keras.Layer, keras_private.AFTER_BUILD, keep_what_build_assigned),
        ):
            yield changed
    finally:
        for variable, value in filter(None, before.values()):
            if has_changed(variable, value):
                changed.append(variable)
                if undo:
                    variable.assign(value)
