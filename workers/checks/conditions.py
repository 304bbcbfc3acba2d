"""Holding constant what differs from shard to shard by design: random draws and batch norm.

The results of a batch can then be compared with those of its parts.
"""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from workers.backend import keras_private, tf_private
from workers.backend.fused import unfused_batch_norm
from workers.backend.inlining import inlined
from workers.backend.patches import patched

stateful, stateless, stateless_v2 = tf_private.random_op_modules()

Outcome = Callable[[dict[str, Any]], Any]  # a random operation's fixed result, from its arguments

_UNIFORM = [(stateless_v2, "stateless_random_uniform_v2"), (stateful, "random_uniform")]
HIGH_DRAW = 0.9  # most masks keep an element that draws this
LOW_DRAW = 0.02  # most layers that act with some probability do so on this

# Every element gets the same draw, so a row's draws don't depend on its index or the batch's shape.
_OUTCOMES: list[tuple[Any, str, Outcome]] = [
    (stateless_v2, "stateless_random_normal_v2", lambda _: 0.5),
    (stateless_v2, "stateless_truncated_normal_v2", lambda _: 0.5),
    (stateless_v2, "stateless_random_gamma_v3", lambda _: 1),
    (stateless_v2, "stateless_random_uniform_int_v2", lambda given: given["minval"]),
    (stateless_v2, "stateless_shuffle", lambda given: given["value"][::-1]),
    (stateless, "stateless_random_binomial", lambda _: 1),
    (stateless, "stateless_random_poisson", lambda _: 1),
    (stateless, "stateless_multinomial", lambda given: tf.argmax(given["logits"], 1)[:, None]),
    (stateful, "random_standard_normal", lambda _: 0.5),
    (stateful, "truncated_normal", lambda _: 0.5),
    (stateful, "random_gamma", lambda _: 1),
    (stateful, "random_uniform_int", lambda given: given["minval"]),
    (stateful, "random_shuffle", lambda given: given["value"][::-1]),
    (stateful, "multinomial", lambda given: tf.argmax(given["logits"], 1)[:, None]),
    (
        keras_private.backend_random,
        "shuffle",
        lambda given: tf.reverse(given["x"], [given["axis"]]),
    ),
]


class Conditions:
    """Fixes random draws and batch norm's moments, for the passes over a batch and over its parts.

    Run the whole batch first: that pass records the moments that the later ones reuse.
    """

    def __init__(self, uniform: float = HIGH_DRAW) -> None:
        self.has_uniform_draws = False
        self._uniform = uniform
        self.batch_norms: list[keras.layers.BatchNormalization] = []  # those that train
        self._scales: list[tf.Tensor] = []

    @contextmanager
    def held(self, seed: int) -> Iterator[None]:
        """Wrap one eager pass. `seed` is for the generators of Python and NumPy."""
        scales = iter(list(self._scales))

        def moments(layer: Any, inputs: tf.Tensor, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
            """Use one variance for all channels. A channel's own may be 0, and magnify errors."""
            if (scale := next(scales, None)) is None:
                scale = tf.stop_gradient(tf.reduce_mean(tf.square(inputs)))
                self._scales.append(scale)
                self.batch_norms.append(layer)
            zeros = tf.zeros(layer.moving_mean.shape, inputs.dtype)
            return zeros, zeros + scale

        def uniform(_: dict[str, Any]) -> float:
            self.has_uniform_draws = True
            return self._uniform

        outcomes = [*_OUTCOMES, *((module, name, uniform) for module, name in _UNIFORM)]
        with ExitStack() as stack:
            stack.enter_context(seeded_global_generators(seed))
            stack.enter_context(inlined())  # a user's tf.function would keep a trace of this pass
            stack.enter_context(unfused_batch_norm())
            batch_norm = keras.layers.BatchNormalization
            _patch_if_eager(stack, batch_norm, keras_private.BATCH_NORM_MOMENTS, moments)
            _patch_if_eager(stack, keras_private.backend_random, "dropout", _no_dropout)
            for module, name, outcome in outcomes:
                _patch_if_eager(
                    stack, module, name, _with_fixed_outcome(getattr(module, name), outcome)
                )
            yield


@contextmanager
def seeded_global_generators(seed: int) -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _no_dropout(inputs: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
    """Return the inputs unchanged, which is dropout's expected value."""
    return inputs


def _with_fixed_outcome(
    draw: Callable[..., tf.Tensor], outcome: Outcome
) -> Callable[..., tf.Tensor]:
    def call(*args: Any, **kwargs: Any) -> tf.Tensor:
        given = inspect.signature(draw).bind(*args, **kwargs)
        given.apply_defaults()
        drawn = draw(*args, **kwargs)
        value = outcome(given.arguments)
        if not tf.is_tensor(value):
            value = np.asarray(value)
        return tf.broadcast_to(tf.cast(value, drawn.dtype), drawn.shape)

    return call


def _patch_if_eager(stack: ExitStack, owner: Any, name: str, eager: Callable[..., Any]) -> None:
    """Patch only eager calls. A library may trace and cache a graph, which must stay unpatched."""
    usual = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        function = eager if tf.executing_eagerly() else usual
        return function(*args, **kwargs)

    stack.enter_context(patched(owner, name, call))
