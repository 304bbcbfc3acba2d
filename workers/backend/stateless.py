"""Having `tf.random` draw from a key, in the graph that is being traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from workers.backend import tf_private
from workers.backend.patches import patched

_Draw = Callable[..., tf.Tensor]

# TensorFlow's stateful random kernels, and their stateless versions.
_STATELESS: dict[str, _Draw] = {
    "random_uniform": lambda key, shape, dtype: tf.random.stateless_uniform(
        shape, key, dtype=dtype
    ),
    "random_uniform_int": lambda key, shape, minval, maxval: tf.random.stateless_uniform(
        shape, key, minval, maxval, minval.dtype
    ),
    "random_standard_normal": lambda key, shape, dtype: tf.random.stateless_normal(
        shape, key, dtype=dtype
    ),
    "truncated_normal": lambda key, shape, dtype: tf.random.stateless_truncated_normal(
        shape, key, dtype=dtype
    ),
    "random_shuffle": lambda key, value: tf.random.experimental.stateless_shuffle(value, key),
    "random_gamma": lambda key, shape, alpha: tf.random.stateless_gamma(
        tf.concat([shape, tf.shape(alpha, shape.dtype)], 0), key, alpha, dtype=alpha.dtype
    ),
    "multinomial": lambda key, logits, num_samples, output_dtype: tf.random.stateless_categorical(
        logits, num_samples, key, output_dtype
    ),
}


@contextmanager
def drawing_from(key: Callable[[], tf.Tensor]) -> Iterator[None]:
    """Inside, each draw is seeded by what `key` then gives.

    A stateful kernel's numbers would depend on which shards its worker has computed before. Draws
    inside a loop stay stateful, since a key would give each turn the same numbers.
    """
    traced = tf.compat.v1.get_default_graph()
    stateful, _, _ = tf_private.random_op_modules()

    def replacement(usual: _Draw, stateless: _Draw) -> _Draw:
        def draw(*args: Any, seed: Any, seed2: Any, name: Any = None, **kwargs: Any) -> tf.Tensor:
            graph = tf.compat.v1.get_default_graph()
            while "Cond" in type(graph).__name__ and "While" not in type(graph).__name__:
                graph = graph.outer_graph
            if graph is not traced:
                return usual(*args, seed=seed, seed2=seed2, name=name, **kwargs)
            # As with stateful kernels, two operations that have the same seeds draw the same.
            return stateless(
                key() + tf.constant([seed or 0, seed2 or 0], tf.int64), *args, **kwargs
            )

        return draw

    with ExitStack() as patches:
        for name, stateless in _STATELESS.items():
            usual = getattr(stateful, name)
            patches.enter_context(patched(stateful, name, replacement(usual, stateless)))
        yield
