"""Running a model's own `train_step` or `test_step` with no side effects.

Its calls to optimizers only hand their gradients over. Code that comes after such a call must still
read the updated weights, and code before it the old ones; so those are read from *shadows*, which
keep the old values while the real variables move on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from keras.src.optimizers.base_optimizer import BaseOptimizer

from orchestrator.core.errors import JobError
from workers.training.scope import ShardScope

Shadows = list[dict[int, tf.Variable]]  # for each update, those of the variables that it changes


@dataclass(frozen=True)
class Update:
    """One call to an optimizer."""

    optimizer: keras.Optimizer
    variables: list[keras.Variable]
    gradients: list[tf.Tensor]

    @property
    def touched(self) -> list[keras.Variable]:
        """With the optimizer's count of steps and its loss scale, which the step may read."""
        return [*self.variables, *(each for each in self.optimizer.variables if not each.shape)]


class ShadowScope(ShardScope):
    def __init__(self, key: tf.Tensor, reset_metrics: list[Any], shadows: Shadows) -> None:
        super().__init__(key, reset_metrics)
        self.updates: list[Update] = []
        self._shadows = shadows

    def stored(self, variable: keras.Variable) -> Any:
        coming = self._shadows[len(self.updates) :]
        return next(
            (each[id(variable)] for each in coming if id(variable) in each), variable._value
        )


def called(step: Callable[[Any], Any], data: Any, updates: list[Update]) -> dict[str, tf.Tensor]:
    """Call it, and add what it asks of optimizers to `updates`. Returns what it logs."""
    with _intercepted(updates), _seeded():
        logs = getattr(step, "python_function", step)(data)  # past any @tf.function
    if not isinstance(logs, dict):
        raise JobError(
            f"the model's step must return a dict of metrics, not {logs!r:.60}.", "model"
        )
    return {
        "_".join(map(str, path)): tf.convert_to_tensor(v)
        for path, v in keras.tree.flatten_with_path(logs)
    }


def read_by(tensors: Sequence[tf.Tensor]) -> set[int]:
    """In a graph that is being traced: the ids of the variables' handles that those depend on."""
    outside = {inner.op: id(outer) for outer, inner in tf.compat.v1.get_default_graph().captures}
    seen, coming = (
        set(),
        [
            tensor.op
            for tensor in tensors
            if hasattr(tensor, "op") and tf.is_symbolic_tensor(tensor)
        ],
    )
    while coming:
        if (op := coming.pop()) not in seen:
            seen.add(op)
            coming += [each.op for each in op.inputs]
    return {outside[op] for op in seen if op in outside}


@contextmanager
def _intercepted(updates: list[Update]) -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()

    def apply(optimizer: keras.Optimizer, gradients: Any, trainable_variables: Any = None) -> None:
        if tf.compat.v1.get_default_graph() is not graph:
            raise JobError(
                "train_step calls an optimizer inside tf.cond, a graph loop or a tf.function, "
                "where workers can't meet. Call it in train_step itself, or in a plain method.",
                "model",
            )
        variables = list(
            optimizer._trainable_variables if trainable_variables is None else trainable_variables
        )
        if not optimizer.built:
            optimizer.build(variables)
        pairs = [(v, g) for v, g in zip(variables, gradients, strict=True) if g is not None]
        updates.append(
            Update(optimizer, [v for v, _ in pairs], [tf.convert_to_tensor(g) for _, g in pairs])
        )

    with ExitStack() as patches:
        for kind in _family(BaseOptimizer):
            if "apply" in vars(kind):
                patches.enter_context(mock.patch.object(kind, "apply", apply))
        yield


@contextmanager
def _seeded() -> Iterator[None]:
    """Such steps often draw from tf.random, which would give every worker the same noise."""

    def drawn(draw: Callable[..., Any], *names: str) -> Callable[..., Any]:
        def call(shape: Any, *given: Any, **named: Any) -> Any:
            named = dict(zip((*names, "dtype"), given, strict=False)) | named
            seed = keras.src.random.seed_generator.draw_seed(None)
            return draw(shape, seed, **{k: v for k, v in named.items() if k != "seed"})

        return call

    with mock.patch.multiple(
        tf.random,
        normal=drawn(tf.random.stateless_normal, "mean", "stddev"),
        truncated_normal=drawn(tf.random.stateless_truncated_normal, "mean", "stddev"),
        uniform=drawn(tf.random.stateless_uniform, "minval", "maxval"),
    ):
        yield


def _family(kind: type) -> set[type]:
    return {kind}.union(*map(_family, kind.__subclasses__()))
