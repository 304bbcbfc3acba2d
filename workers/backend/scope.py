"""Running a model with no side effects, so that shards can share it."""

from __future__ import annotations

from collections import Counter
from typing import Any, Self

import keras
import tensorflow as tf

from workers.backend import keras_private
from workers.backend.inlining import inlined


class ShardScope(keras.StatelessScope):
    """A scope in which variables are never written. `changed` lists those that would have been.

    Metrics start from their reset state. The shard's key is added to the state of every seed
    generator, even one that no layer tracks. So each shard draws its own numbers, and layers that
    were given equal seeds still draw equal ones.
    """

    def __init__(self, key: tf.Tensor, reset_metrics: list[tuple[keras.Variable, Any]]) -> None:
        super().__init__(reset_metrics, collect_losses=True)
        self.key = key
        self._metrics = {id(variable) for variable, _ in reset_metrics}
        # Draws are counted in Python, not in a tensor, so that one may sit inside a `tf.cond`.
        self._draws: Counter[int] = Counter()
        self.changed: dict[int, keras.Variable] = {}
        self.drew_in_loop = False
        self._perturbed: dict[int, tf.Tensor] = {}

    def __enter__(self) -> Self:
        self._inlining = inlined()
        self._inlining.__enter__()
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._inlining.__exit__(None, None, None)
        super().__exit__(*error)

    def perturb(self, weights: list[keras.Variable], deviation: float) -> None:
        """Add Gaussian noise to those weights for this scope. Call it under the gradient tape."""
        for index, weight in enumerate(weights):
            key = self.key + tf.constant([1 + index, 0], tf.int64)
            noise = tf.random.stateless_normal(weight.shape, key, 0, deviation, weight.dtype)
            self._perturbed[id(weight)] = keras_private.stored_value(weight) + noise
        self.state_mapping.update(self._perturbed)

    def get_current_value(self, variable: keras.Variable) -> Any:
        if (value := super().get_current_value(variable)) is not None:
            return value
        if variable.name == keras_private.SEED_VARIABLE_NAME:
            offset = tf.add(self.key, [0, self._draws[id(variable)]])
            return keras_private.stored_value(variable) + tf.cast(offset, variable.dtype)
        return self.stored(variable)

    def stored(self, variable: keras.Variable) -> Any:
        return keras_private.stored_value(variable)

    def standing_for(self, variable: keras.Variable, value: tf.Tensor) -> tf.Tensor:
        """A tensor that equals `value`, but whose gradient goes to the variable."""
        stored = self.stored(variable)
        return tf.stop_gradient(value) + (stored - tf.stop_gradient(stored))

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        variable, value = update
        if variable.name == keras_private.SEED_VARIABLE_NAME:
            self._draws[id(variable)] += 1
            self.drew_in_loop |= "While" in type(tf.compat.v1.get_default_graph()).__name__
            return
        if variable.trainable:  # as in spectral normalisation: its gradient must still reach it
            value = self.standing_for(variable, value)
        if id(variable) not in self._metrics:
            self.changed[id(variable)] = variable
        super().add_update((variable, value))

    def change_of(self, variable: keras.Variable, dtype: str) -> tf.Tensor:
        """The variable's value in this scope, minus the value with which it began."""
        new = self.get_current_value(variable)
        old = self._perturbed.get(id(variable), self.stored(variable))
        if variable.dtype == "bool" or variable.dtype.startswith("uint"):
            return tf.cast(new, dtype) - tf.cast(old, dtype)
        return tf.cast(new - old, dtype)
