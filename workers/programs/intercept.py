"""Running a model's own `train_step` or `test_step` with no side effects.

Its calls to optimizers are intercepted: they record the gradients, and update nothing. Code after
such a call must read the updated weights, and code before it the old ones. So the old values are
kept in *shadow* variables, which the earlier code reads once the real ones have been updated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from orchestrator.errors import JobError
from workers.backend import keras_private
from workers.backend.inlining import inlined
from workers.backend.keras_private import BaseOptimizer, get_stateless_scope
from workers.backend.patches import classes_defining, patched
from workers.backend.scope import ShardScope

Shadows = list[dict[int, tf.Variable]]  # for each update, by the id of a variable that it changes
StaysSparse = Callable[[keras.Variable, Any], bool]  # takes a local variable and its gradient


class TableStub(keras_private.TensorFlowVariable):
    """A variable of one row that stands for an embedding table on the parameter servers."""


def is_remote_table(variable: keras.Variable) -> bool:
    return isinstance(variable, TableStub)


@dataclass(frozen=True)
class Update:
    """One call to an optimizer."""

    optimizer: keras.Optimizer
    variables: list[keras.Variable]  # those with dense gradients
    gradients: list[tf.Tensor]
    tables: list[keras.Variable]  # those with sparse ones, such as the stubs of remote embeddings
    table_gradients: list[tf.IndexedSlices]
    changes: dict[int, tf.Tensor]  # by index in `local`: what the step assigned before the call

    @property
    def local(self) -> list[keras.Variable]:
        return [*self.variables, *(each for each in self.tables if not is_remote_table(each))]

    @property
    def has_remote_tables(self) -> bool:
        return any(map(is_remote_table, self.tables))

    @property
    def tensors(self) -> list[tf.Tensor]:
        return [*self.gradients, *self.changes.values()]

    @property
    def touched(self) -> list[keras.Variable]:
        """The variables, and the optimizer's step count and loss scale, which the step may read."""
        return [*self.local, *(each for each in self.optimizer.variables if not each.shape)]


class ShadowScope(ShardScope):
    def __init__(self, key: tf.Tensor, reset_metrics: list[Any], shadows: Shadows) -> None:
        super().__init__(key, reset_metrics)
        self.updates: list[Update] = []
        self._shadows = shadows

    def stored(self, variable: keras.Variable) -> Any:
        coming = self._shadows[len(self.updates) :]
        return next(
            (each[id(variable)] for each in coming if id(variable) in each),
            keras_private.stored_value(variable),
        )

    def get_current_value(self, variable: keras.Variable) -> Any:
        value = super().get_current_value(variable)
        if variable.trainable and id(variable) in self.changed:  # so that a later tape watches it
            return self.standing_for(variable, value)
        return value

    def hand_over(self, variables: list[keras.Variable]) -> dict[int, tf.Tensor]:
        """Remove and return the step's assignments to those variables, such as clipped weights.

        The optimizer's update must start from the assigned values.
        """
        changes = {}
        for place, variable in enumerate(variables):
            if id(variable) in self.changed:
                changes[place] = self.change_of(variable, variable.dtype)
                del self.changed[id(variable)], self.state_mapping[id(variable)]
        return changes


def call_step(
    step: Callable[[Any], Any],
    data: Any,
    updates: list[Update],
    stays_sparse: StaysSparse = lambda variable, gradient: False,
    seeds: keras.random.SeedGenerator | None = None,
) -> dict[str, tf.Tensor]:
    """Call the step, and append its optimizer calls to `updates`. Returns its logs."""
    with _intercepted(updates, stays_sparse), _seeded(seeds), inlined():
        logs = step(data)
    if not isinstance(logs, dict):
        raise JobError(
            f"the model's step must return a dict of metrics, not {logs!r:.60}.", "model"
        )
    return flat_logs(logs)


def flat_logs(logs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    """Flatten the logs as `fit` does. The compiled metrics come as a nested dict."""
    found: dict[str, tf.Tensor] = {}
    for name, value in logs.items():
        found |= (
            flat_logs(value) if isinstance(value, Mapping) else {name: tf.convert_to_tensor(value)}
        )
    return dict(sorted(found.items()))


def read_by(tensors: Sequence[tf.Tensor]) -> set[int]:
    """The ids of the variable handles that those tensors depend on, in the graph being traced."""
    outside = {inner.op: id(outer) for outer, inner in tf.compat.v1.get_default_graph().captures}
    seen = set()
    pending = [t.op for t in tensors if hasattr(t, "op") and tf.is_symbolic_tensor(t)]
    while pending:
        op = pending.pop()
        if op not in seen:
            seen.add(op)
            pending += [each.op for each in op.inputs]
    return {outside[op] for op in seen if op in outside}


@contextmanager
def _intercepted(updates: list[Update], stays_sparse: StaysSparse) -> Iterator[None]:
    graph = tf.compat.v1.get_default_graph()
    scope = get_stateless_scope()

    def apply(optimizer: keras.Optimizer, gradients: Any, trainable_variables: Any = None) -> None:
        if tf.compat.v1.get_default_graph() is not graph:
            raise JobError(
                "train_step calls an optimizer inside tf.cond or a graph loop, where workers can't "
                "sum gradients. Call it at every step, outside any condition or loop on a tensor.",
                "model",
            )
        variables = list(
            keras_private.optimized_variables(optimizer)
            if trainable_variables is None
            else trainable_variables
        )
        if not optimizer.built:
            optimizer.build(variables)
        pairs = [(v, g) for v, g in zip(variables, gradients, strict=True) if g is not None]
        if any(is_remote_table(v) and not isinstance(g, tf.IndexedSlices) for v, g in pairs):
            raise JobError(
                "train_step makes the gradient of an embedding dense, but its table is on the "
                "parameter servers. Hand the tf.IndexedSlices to the optimizer as they are.",
                "ps",
            )
        update = Update(optimizer, [], [], [], [], {})
        for variable, gradient in pairs:
            if is_remote_table(variable) or stays_sparse(variable, gradient):
                update.tables.append(variable)
                update.table_gradients.append(_as_slices(gradient))
            else:
                update.variables.append(variable)
                update.gradients.append(tf.convert_to_tensor(gradient))
        if isinstance(scope, ShadowScope):
            update.changes.update(scope.hand_over(update.local))
        updates.append(update)

    def handle(variable: keras.Variable) -> tf.Tensor:
        return scope.stored(variable).handle

    with ExitStack() as patches:
        if isinstance(scope, ShadowScope):  # a tape asks for it, and an assigned value has none
            patches.enter_context(patched(keras_private.TensorFlowVariable, "handle", handle))
        for kind in classes_defining(BaseOptimizer, "apply"):
            patches.enter_context(patched(kind, "apply", apply))
        yield


def _as_slices(gradient: Any) -> tf.IndexedSlices:
    if isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.IndexedSlices(gradient, tf.range(tf.shape(gradient)[0]))


@contextmanager
def _seeded(seeds: keras.random.SeedGenerator | None) -> Iterator[None]:
    """Give tf.random the shard's own seed. Otherwise every worker would draw the same noise."""

    def seeded(draw: Callable[..., Any], *names: str) -> Callable[..., Any]:
        def call(shape: Any, *given: Any, **named: Any) -> Any:
            named = dict(zip((*names, "dtype"), given, strict=False)) | named
            seed = keras_private.draw_seed(seeds)
            return draw(shape, seed, **{k: v for k, v in named.items() if k != "seed"})

        return call

    normal = seeded(tf.random.stateless_normal, "mean", "stddev")
    truncated_normal = seeded(tf.random.stateless_truncated_normal, "mean", "stddev")
    uniform = seeded(tf.random.stateless_uniform, "minval", "maxval")
    with (
        patched(tf.random, "normal", normal),
        patched(tf.random, "truncated_normal", truncated_normal),
        patched(tf.random, "uniform", uniform),
    ):
        yield
