"""Finding out whether an objective couples the rows of a batch, as a contrastive loss does.

Such an objective changes with the number of shards. The probe computes it eagerly on a few rows,
whole and cut in two, and compares the results. It changes no state.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from orchestrator.protocols import Metrics
from workers.backend import keras_private
from workers.backend.graphs import Tensors
from workers.backend.patches import patched
from workers.backend.scope import ShardScope
from workers.checks import probing
from workers.checks.probing import Conditions
from workers.data.blocks import Columns
from workers.programs.forward import CompiledModel, Forward, Packing, summed
from workers.programs.own_objective import OwnObjective
from workers.programs.traced_step import TracedStep

# The relative differences that rounding can't explain, in float32.
_LOSS, _METRIC, _GRADIENT, _STATE = 1e-4, 1e-3, 1e-3, 1e-2

_MAGNIFICATION = 1e6  # of gradients, to reach the bound at which a step clips them
_ROUNDS = 2  # a difference must show in every round, since rounding may tip one comparison


@dataclass(frozen=True)
class Coupling:
    cause: str = ""  # a clause that names what couples rows in the objective
    metrics: list[str] = field(default_factory=list)  # those that change when a batch is cut
    batch_norms: list[Any] = field(default_factory=list)  # the layers, of those that train
    failure: str = ""  # why the probe could not run


@dataclass(frozen=True)
class Quantity:
    """Something that the objective computes from some rows, weighted as a shard's would be."""

    value: Array
    tolerance: float


@dataclass(frozen=True)
class Measurement:
    quantities: dict[tuple[str, int], Quantity]  # by the clause that blames each, and its number
    metrics: Metrics = field(default_factory=dict)


class ProbedObjective(Protocol):
    """An objective, in the form that the probe runs."""

    rows: list[Array]
    is_input: list[bool]  # for each of those arrays

    def measure(
        self, rows: list[Array], cuts: Sequence[slice], conditions: Conditions, seed: int
    ) -> Measurement:
        """The total over shards that hold those slices of the rows."""


def probe(objective: ProbedObjective, model: keras.Model) -> Coupling:
    found = _probe_in_rounds(objective, model)
    if isinstance(objective, TrainStep) and objective.alters_gradients and not found.cause:
        # Clipping shows only on gradients that are large enough, as later ones may be.
        with objective.magnified():
            if _probe_in_rounds(objective, model).cause:
                return replace(
                    found, cause="the model's train_step clips or rescales its gradients"
                )
    return found


def needing_whole_batch(model: keras.Model) -> Coupling:
    """For a step that can't be probed, since it counts on the size of its batch."""
    return Coupling("the step fails on fewer rows than a whole batch", [], batch_norms_of(model))


def batch_norms_of(model: keras.Model) -> list[Any]:
    """For a model that no probe has run: all that may train."""
    layers = keras_private.all_layers(model)
    return [x for x in layers if isinstance(x, keras.layers.BatchNormalization) and x.trainable]


def _probe_in_rounds(objective: ProbedObjective, model: keras.Model) -> Coupling:
    causes: list[str] = []
    metrics: list[str] = []
    for round_ in range(_ROUNDS):
        with probing.perturbed_weights(model, round_):
            try:
                conditions, new_causes, new_metrics = _compare(objective, model, round_)
            except Exception as error:  # the user's code, which may still train on real batches
                return Coupling(batch_norms=batch_norms_of(model), failure=probing.one_line(error))
        causes = [each for each in new_causes if round_ == 0 or each in causes]
        metrics = [each for each in new_metrics if round_ == 0 or each in metrics]
        if not causes and not metrics:
            break
    norms = list({id(layer): layer for layer in conditions.batch_norms}.values())
    if causes and isinstance(objective, TrainStep):
        metrics = []  # it logs that very loss
    return Coupling(causes[0] if causes else "", metrics, norms)


def _compare(
    objective: ProbedObjective, model: keras.Model, seed: int
) -> tuple[Conditions, list[str], list[str]]:
    """The causes and the metrics that differ between the whole rows and their two parts."""
    everything = [slice(None)]
    rows = probing.perturbed_rows(objective.rows, objective.is_input, np.random.default_rng(seed))
    conditions = Conditions()
    try:
        whole = objective.measure(rows, everything, conditions, seed)
    except Exception:  # the model may check its values, and refuse made-up ones
        rows = objective.rows
        conditions = Conditions()
        whole = objective.measure(rows, everything, conditions, seed)

    middle = len(rows[0]) // 2
    try:
        cut = objective.measure(rows, [slice(middle), slice(middle, None)], conditions, seed)
    except Exception as error:
        cause = (
            f"the step runs on {len(rows[0])} rows, but not on {middle} ({probing.one_line(error)})"
        )
        return conditions, [cause], []

    factor = probing.tolerance_factor(model)
    quantities, metrics = _differences(whole, cut, factor)
    if quantities or metrics:
        # A value that also differs between two runs on the same rows is random, and shows nothing.
        redrawn = objective.measure(rows, everything, conditions, seed + _ROUNDS)
        sampled_quantities, sampled_metrics = _differences(whole, redrawn, 0)
        quantities = [key for key in quantities if key not in sampled_quantities]
        metrics = [name for name in metrics if name not in sampled_metrics]
    return conditions, [cause for cause, _ in quantities], metrics


def _differences(
    first: Measurement, second: Measurement, factor: float
) -> tuple[list[tuple[str, int]], list[str]]:
    quantities = [
        key
        for key, quantity in first.quantities.items()
        if key in second.quantities
        and probing.differ(
            quantity.value, second.quantities[key].value, quantity.tolerance * factor
        )
    ]
    metrics = [
        name
        for name, value in first.metrics.items()
        if probing.differ(value, second.metrics[name], _METRIC * factor)
    ]
    return quantities, metrics


def _added(parts: Iterable[dict[tuple[str, int], Quantity]]) -> dict[tuple[str, int], Quantity]:
    total: dict[tuple[str, int], Quantity] = {}
    for part in parts:
        for key, quantity in part.items():
            before = total[key].value if key in total else 0
            total[key] = Quantity(before + quantity.value, quantity.tolerance)
    return total


def _state_changes(
    changes: Iterable[tuple[keras.Variable, Any]],
) -> dict[tuple[str, int], Quantity]:
    """A variable with aggregation="sum" has asked for each shard's change to count in full."""
    return {
        (f"the change to {variable.path!r} is not a mean over rows", index): Quantity(
            np.asarray(change), _STATE
        )
        for index, (variable, change) in enumerate(changes)
        if variable.aggregation != "sum"
    }


class _ModelRows:
    """The encoded rows of a model that takes them as `fit` gives them."""

    def __init__(self, binding: Packing, rows: Columns) -> None:
        self.rows = [tf.convert_to_tensor(array).numpy() for array in rows.values()]
        inputs = keras.tree.flatten(binding.pack(self.rows)[0])
        self.is_input = [index < len(inputs) for index in range(len(self.rows))]


class CompiledLoss(_ModelRows):
    """Each term is compared apart, so that a small one is not lost in the total."""

    takes_own_gradients = False

    def __init__(self, compiled: CompiledModel, rows: Columns) -> None:
        super().__init__(compiled.binding, rows)
        self._model, self._metrics = compiled.model, compiled.metrics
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
        key, parts, sums = tf.constant([seed, 0], tf.int64), [], []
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
        parts += [
            {(f"the model's {name} is not a mean over rows", 0): Quantity(metrics.pop(name), _LOSS)}
            for name in reversed(losses)
            if name in metrics
        ]
        return Measurement(_added(parts), metrics)

    def run(self, key: tf.Tensor, share: tf.Tensor, arrays: Tensors) -> Tensors:
        shares = tf.stack([share, *np.ones(self._forward.loss_terms)])
        return summed(self._forward.run(key, shares, *arrays))

    def _record_loss_calls(
        self, tensors: list[tf.Tensor], conditions: Conditions, seed: int
    ) -> None:
        """A pass that finds each term's count, and what each compiled loss is given."""
        call, terms = keras.Loss.__call__, keras_private.loss_terms(self._model)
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

    def _terms(self, cut: slice, share: float) -> dict[tuple[str, int], Quantity]:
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
                cause = f"the loss {loss.name} is not a mean over rows"
                found[cause, index] = Quantity(value, _LOSS)
        return found

    @staticmethod
    def _added_losses(scope: ShardScope, share: float) -> dict[tuple[str, int], Quantity]:
        cause = "a term that a layer gives to add_loss is not a mean over rows"
        return {
            (cause, index): Quantity(np.asarray(share * np.asarray(loss, float).sum()), _LOSS)
            for index, loss in enumerate(scope.losses)
        }


class TrainStep(_ModelRows):
    """A model's own step is checked by the gradients that it applies, not by its logs."""

    takes_own_gradients = True

    def __init__(self, step: TracedStep, binding: Packing, rows: Columns) -> None:
        super().__init__(binding, rows)
        self._step = step
        self._magnification = 1.0
        self.alters_gradients = False  # between its tapes and its optimizers; `measure` finds out

    @contextmanager
    def magnified(self) -> Iterator[None]:
        self._magnification = _MAGNIFICATION
        try:
            yield
        finally:
            self._magnification = 1.0

    def run(self, key: tf.Tensor, share: tf.Tensor, arrays: Tensors) -> Tensors:
        return self._step.run([], key, share, arrays).parts

    def measure(
        self, rows: list[Array], cuts: Sequence[slice], conditions: Conditions, seed: int
    ) -> Measurement:
        cause = "the gradients of the model's train_step are not a mean over rows"
        key, parts, sums = tf.constant([seed, 0], tf.int64), [], []
        for cut in cuts:
            share = len(rows[0][cut]) / len(rows[0])
            with conditions.held(seed), self._watching_tapes() as from_tapes:
                outcome = self._step.probe(key, share, [tf.convert_to_tensor(a[cut]) for a in rows])
            given = (
                g for each in outcome.updates for g in (*each.gradients, *each.table_gradients)
            )
            self.alters_gradients |= not set(map(id, given)) <= set(map(id, from_tapes))
            sums.append(outcome.sums)
            for index, gradients in enumerate(outcome.gradients):
                # In each layer, rounding may tip a few ReLUs, which moves a gradient but no loss.
                tolerance = _GRADIENT * math.sqrt(len(gradients))
                flat = np.concatenate([np.zeros(0, np.float32), *map(np.ravel, gradients)])
                parts.append({(cause, index): Quantity(flat, tolerance)})
            parts.append(_state_changes(outcome.changes))
        return Measurement(_added(parts), self._step.results(np.sum(sums, 0)))

    @contextmanager
    def _watching_tapes(self) -> Iterator[list[Any]]:
        """Collect the gradients that tapes give. Those of weights are magnified first."""
        usual, found = tf.GradientTape.gradient, []

        def magnified(source: Any, gradient: Any) -> Any:
            is_weight = isinstance(source, keras.Variable | tf.Variable)
            if gradient is None or not is_weight or self._magnification == 1:
                return gradient
            return tf.scalar_mul(self._magnification, gradient)

        def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
            plain = usual(tape, target, sources, *args, **kwargs)
            flat = list(map(magnified, tf.nest.flatten(sources), tf.nest.flatten(plain)))
            found.extend(flat)
            return tf.nest.pack_sequence_as(plain, flat)

        with patched(tf.GradientTape, "gradient", gradient):
            yield found


class ObjectiveSums:
    """What `compute` returns must add up over rows. Sums that draw from `rng` can't be checked."""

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
                parts.append({(cause, 0): Quantity(value, _METRIC)})
        return Measurement(_added(parts))
