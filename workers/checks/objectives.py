"""Each kind of objective, in the form in which `coupling.py` probes it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend import keras_private
from workers.backend.graphs import Tensors
from workers.backend.patches import patched
from workers.backend.scope import ShardScope
from workers.checks import probing
from workers.checks.conditions import Conditions
from workers.checks.coupling import METRIC_TOLERANCE, Measurement, Quantities, Quantity
from workers.data.blocks import Columns
from workers.programs.fed_model import CompiledModel, Packing
from workers.programs.forward import Forward, summed
from workers.programs.own_objective import OwnObjective
from workers.programs.traced_step import TracedStep

# The relative differences that rounding can't explain, in float32.
_LOSS_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-3
_STATE_TOLERANCE = 1e-2

_GRADIENTS = "the gradients of the model's train_step are not a mean over rows"
_ALTERED_GRADIENTS = (
    "the model's train_step clips or alters its gradients, which are then not a mean over rows"
)


def _added(parts: Iterable[Quantities]) -> Quantities:
    total: Quantities = {}
    for part in parts:
        for key, quantity in part.items():
            before = total[key].value if key in total else 0
            total[key] = Quantity(before + quantity.value, quantity.tolerance)
    return total


def _state_changes(
    changes: Iterable[tuple[keras.Variable, Any]],
) -> Quantities:
    """A variable with aggregation="sum" has asked for each shard's change to count in full."""
    quantities = {}
    for index, (variable, change) in enumerate(changes):
        if variable.aggregation != "sum":
            cause = f"the change to {variable.path!r} is not a mean over rows"
            quantities[cause, index] = Quantity(np.asarray(change), _STATE_TOLERANCE)
    return quantities


class _ModelRows:
    """The encoded rows of a model that takes them as `fit` gives them."""

    def __init__(self, binding: Packing, rows: Columns) -> None:
        self.rows = [tf.convert_to_tensor(array).numpy() for array in rows.values()]
        inputs = keras.tree.flatten(binding.pack(self.rows)[0])
        self.is_input = [index < len(inputs) for index in range(len(self.rows))]


class CompiledLoss(_ModelRows):
    """Each term is compared apart, so that a small one is not lost in the total."""

    takes_own_gradients = alters_gradients = False

    def __init__(self, compiled: CompiledModel, rows: Columns) -> None:
        super().__init__(compiled.binding, rows)
        self._model = compiled.model
        self._metrics = compiled.metrics
        with Conditions().held(0):
            self._forward = Forward(compiled, True, None, summed)
        self._calls: list[tuple[keras.Loss, Any, Any]] = []  # of compiled losses, on all the rows
        self._totals: list[float] = []

    def measure(
        self, rows: list[Array], cuts: Sequence[slice], conditions: Conditions, seed: int
    ) -> Measurement:
        tensors = [tf.convert_to_tensor(array) for array in rows]
        if len(cuts) == 1:
            self._record_loss_calls(tensors, conditions, seed)
        key = tf.constant([seed, 0], tf.int64)
        parts = []
        sums = []
        for cut in cuts:
            share = len(rows[0][cut]) / len(rows[0])
            with conditions.held(seed):
                shares = tf.constant([share, *self._totals], tf.float64)
                done = self._forward.run(key, shares, *(tensor[cut] for tensor in tensors))
                with ShardScope(key, []):
                    parts.append(self._terms(cut, share))
            sums.append(summed(done)[0].numpy())
            parts.append(self._added_losses(done.scope, share))
            changed = done.scope.changed.values()
            parts.append(
                _state_changes((v, share * done.scope.change_of(v, "float64")) for v in changed)
            )
        metrics = self._metrics.results(np.sum(sums, 0))
        losses = [
            "loss",
            *(each.name for each in keras_private.loss_term_trackers(self._model)),
        ]
        for name in reversed(losses):
            if name in metrics:
                cause = f"the model's {name} is not a mean over rows"
                parts.append({(cause, 0): Quantity(metrics.pop(name), _LOSS_TOLERANCE)})
        return Measurement(_added(parts), metrics)

    def run(self, key: tf.Tensor, share: tf.Tensor, arrays: Tensors) -> Tensors:
        shares = tf.stack([share, *np.ones(self._forward.loss_terms)])
        return summed(self._forward.run(key, shares, *arrays))

    def _record_loss_calls(
        self, tensors: list[tf.Tensor], conditions: Conditions, seed: int
    ) -> None:
        """A pass that finds each term's count, and what each compiled loss is given."""
        call = keras.Loss.__call__
        terms = keras_private.loss_terms(self._model)
        compiled = {id(term.loss) for term in terms}
        self._calls = []

        def record(loss: keras.Loss, y_true: Any, y_pred: Any, *args: Any, **kwargs: Any) -> Any:
            has_rows = all(
                tf.is_tensor(each) and each.shape[:1] == tensors[0].shape[:1]
                for each in (y_true, y_pred)
            )
            if id(loss) in compiled and has_rows:
                self._calls.append((loss, y_true, y_pred))
            return call(loss, y_true, y_pred, *args, **kwargs)

        with conditions.held(seed), patched(keras.Loss, "__call__", record):
            self._totals = self._forward.counts_of(tensors)

    def _terms(self, cut: slice, share: float) -> Quantities:
        """Each compiled loss by itself, on outputs that are rescaled row by row.

        An untrained deep model gives nearly the same output for every row. Without the rescaling,
        Dice would differ from a mean over rows by less than rounding.
        """
        found = {}
        for index, (loss, y, predicted) in enumerate(self._calls):
            scaled = tf.cast(predicted, loss.dtype) * probing.row_scales(predicted)
            with suppress(Exception):  # it may need more than its arguments; the total still tells
                values = np.asarray(loss.call(tf.cast(y[cut], loss.dtype), scaled[cut]), float)
                is_summed = loss.reduction in ("sum", "none", None)
                value = values.sum() if is_summed else share * values.mean()
                name = "function" if loss.name in ("loss", "lambda") else loss.name
                cause = f"the loss {name} is not a mean over rows"
                found[cause, index] = Quantity(value, _LOSS_TOLERANCE)
        return found

    @staticmethod
    def _added_losses(scope: ShardScope, share: float) -> Quantities:
        cause = "a term that a layer gives to add_loss is not a mean over rows"
        return {
            (cause, index): Quantity(
                np.asarray(share * np.asarray(loss, float).sum()), _LOSS_TOLERANCE
            )
            for index, loss in enumerate(scope.losses)
        }


class TrainStep(_ModelRows):
    """A model's own step is checked by the gradients that it applies, not by its logs."""

    takes_own_gradients = True

    def __init__(self, step: TracedStep, binding: Packing, rows: Columns) -> None:
        super().__init__(binding, rows)
        self._step = step
        self.alters_gradients = False

    def run(self, key: tf.Tensor, share: tf.Tensor, arrays: Tensors) -> Tensors:
        return self._step.run([], key, share, arrays).parts

    def measure(
        self, rows: list[Array], cuts: Sequence[slice], conditions: Conditions, seed: int
    ) -> Measurement:
        key = tf.constant([seed, 0], tf.int64)
        parts = []
        sums = []
        for cut in cuts:
            share = len(rows[0][cut]) / len(rows[0])
            with conditions.held(seed), _watching_tapes() as from_tapes:
                outcome = self._step.probe(key, share, [tf.convert_to_tensor(a[cut]) for a in rows])
            given = (
                g for each in outcome.updates for g in (*each.gradients, *each.table_gradients)
            )
            self.alters_gradients |= not set(map(id, given)) <= set(map(id, from_tapes))
            sums.append(outcome.sums)
            cause = _ALTERED_GRADIENTS if self.alters_gradients else _GRADIENTS
            for index, gradients in enumerate(outcome.gradients):
                # In each layer, rounding may tip a few ReLUs, which moves a gradient but no loss.
                tolerance = _GRADIENT_TOLERANCE * math.sqrt(len(gradients))
                flat = np.concatenate([np.zeros(0, np.float32), *map(np.ravel, gradients)])
                parts.append({(cause, index): Quantity(flat, tolerance)})
            parts.append(_state_changes(outcome.changes))
        return Measurement(_added(parts), self._step.results(np.sum(sums, 0)))


def of_step(step: CompiledModel | TracedStep, rows: Columns) -> CompiledLoss | TrainStep:
    """The objective of a model that learns by its compiled loss, or by its own `train_step`."""
    if isinstance(step, TracedStep):
        return TrainStep(step, step.bound.binding, rows)
    return CompiledLoss(step, rows)


@contextmanager
def _watching_tapes() -> Iterator[list[Any]]:
    """Collect the gradients that tapes give."""
    usual = tf.GradientTape.gradient
    found = []

    def gradient(*args: Any, **kwargs: Any) -> Any:
        gradients = usual(*args, **kwargs)
        found.extend(tf.nest.flatten(gradients))
        return gradients

    with patched(tf.GradientTape, "gradient", gradient):
        yield found


class ObjectiveSums:
    """What `compute` returns must add up over rows. Sums that draw from `rng` can't be checked."""

    takes_own_gradients = alters_gradients = False

    def __init__(self, objective: OwnObjective, example: Columns, labels: Sequence[str]) -> None:
        self._compute = objective.sums_of
        self.rows = list(example.values())
        self.is_input = [name not in labels for name in example]

    def measure(
        self, rows: list[Array], cuts: Sequence[slice], conditions: Conditions, seed: int
    ) -> Measurement:
        parts = []
        for cut in cuts:
            with conditions.held(seed):
                sums = self._compute([a[cut].copy() for a in rows], np.random.default_rng(seed))
            for name, value in sums.items():
                cause = f"{name!r} in the objective's compute is not a sum over rows"
                parts.append({(cause, 0): Quantity(value, METRIC_TOLERANCE)})
        return Measurement(_added(parts))
