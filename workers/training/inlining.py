"""Users' own `@tf.function`s, run as a part of whatever calls them.

Such a function keeps its first trace, and with it the seeds and the weights that one scope gave it
then. So every later step would draw the same numbers, or read the wrong weights, in silence.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx, converter
from tensorflow.python.autograph.impl.api import converted_call
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function


@contextmanager
def inlined() -> Iterator[None]:
    """In this thread alone: a transform may be running in another."""
    usual, thread = Function.__call__, threading.get_ident()

    def call(function: Function, *given: Any, **named: Any) -> Any:
        python = function.python_function
        library = (getattr(python, "__module__", None) or "").partition(".")[0]
        if threading.get_ident() != thread or library in ("tensorflow", "keras"):
            return usual(function, *given, **named)
        if tf.executing_eagerly() or not function._autograph:
            return python(*given, **named)
        options = converter.ConversionOptions(True, True, optional_features=None)
        with ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED):  # for its `if` and `for` on tensors
            return converted_call(python, given, named, options=options)

    with mock.patch.object(Function, "__call__", call):
        yield
