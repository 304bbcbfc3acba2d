"""Finding out whether an objective couples the rows of a batch, as a contrastive loss does.

Such an objective changes with the number of shards. The probe computes it eagerly on a few rows,
whole and cut in two, and compares the results. It changes no state.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import keras
import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.protocols import Metrics
from workers.backend import keras_private
from workers.checks import probing
from workers.checks.conditions import HIGH_DRAW, LOW_DRAW, Conditions

METRIC_TOLERANCE = 1e-3  # the relative difference that rounding can't explain, in float32

_MOST_ACTIVATIONS = 1 << 25
_MOST_ROWS = 64  # of the larger sample
_MOST_VALUES = 1 << 20  # in its rows
_MOST_WORK = 1 << 28  # its rows times the model's parameters
_ROUNDS = 2  # a difference must show in every round, since rounding may tip one comparison


@dataclass(frozen=True)
class Coupling:
    cause: str = ""  # a clause that names what couples rows in the objective
    metrics: list[str] = field(default_factory=list)  # those that change when a batch is cut
    batch_norms: list[Any] = field(default_factory=list)  # the layers, of those that train
    failure: str = ""  # why the probe could not run
    zero_scalars: list[Any] = field(default_factory=list)  # variables that may rise in training

    def joined(self, later: Coupling) -> Coupling:
        """With the cause and the metrics that a later round has found."""
        metrics = list(dict.fromkeys([*self.metrics, *later.metrics]))
        return replace(self, cause=later.cause, metrics=metrics)


@dataclass(frozen=True)
class Quantity:
    """Something that the objective computes from some rows, weighted as a shard's would be."""

    value: Array
    tolerance: float


Quantities = dict[tuple[str, int], Quantity]  # by the clause that blames each, and its number


@dataclass(frozen=True)
class Measurement:
    quantities: Quantities
    metrics: Metrics = field(default_factory=dict)


class ProbedObjective(Protocol):
    """An objective, in the form that the probe runs."""

    rows: list[Array]
    is_input: list[bool]  # for each of those arrays
    takes_own_gradients: bool
    alters_gradients: bool  # between its tapes and its optimizers; `measure` finds that out

    def measure(
        self, rows: list[Array], cuts: Sequence[slice], conditions: Conditions, seed: int
    ) -> Measurement:
        """The total over shards that hold those slices of the rows."""


def find(
    objective: ProbedObjective,
    model: keras.Model,
    sample: Callable[[int], list[Array]],
    batch_rows: int,
    fails_on_few_rows: bool,
) -> Coupling:
    """What couples the objective's rows. `sample` gives that many rows, at most `batch_rows`."""
    if fails_on_few_rows:
        return _needing_whole_batch(model)
    count = _larger_sample(model, objective.rows, batch_rows)
    return probe(objective, model, lambda: sample(count) if count else None)


def probe(
    objective: ProbedObjective, model: keras.Model, more_rows: Callable[[], list[Array] | None]
) -> Coupling:
    """`more_rows` gives a larger sample, if the model is small enough for that."""
    with probing.zero_scalars_read(model) as zeros:
        found, conditions = _probe_in_rounds(objective, model, objective.rows)
    found = replace(found, zero_scalars=zeros)
    if found.cause or found.failure:
        return found

    # Some coupling doesn't show on a few rows at the first step. These rounds may fail, since the
    # conditions are made up.
    is_padded_later = any(map(probing.may_be_padded, objective.rows))
    if zeros or conditions.has_uniform_draws or is_padded_later:
        with probing.raised(zeros):
            rows = list(map(probing.padded, objective.rows))
            found = found.joined(_probe_in_rounds(objective, model, rows, LOW_DRAW)[0])
    if not found.cause and (larger := more_rows()):
        found = found.joined(_probe_in_rounds(objective, model, larger)[0])
    if not found.cause and objective.alters_gradients:
        with (
            probing.magnified_gradients()
        ):  # clipping shows only on gradients that are large enough
            found = found.joined(_probe_in_rounds(objective, model, objective.rows)[0])
    return found


def _larger_sample(model: keras.Model, example: Sequence[Array], batch_rows: int) -> int:
    """How many rows the probe's last round gets. It is 0 if they would cost too much."""
    values = max(1, sum(math.prod(array.shape[1:]) for array in example))
    parameters = max(1, sum(math.prod(weight.shape) for weight in model.weights))
    rows = min(batch_rows, _MOST_ROWS, _MOST_VALUES // values, _MOST_WORK // parameters)
    rows = min(rows, _MOST_ACTIVATIONS // max(1, _activations_of_a_row(model)))
    return rows if rows > len(example[0]) else 0


def _activations_of_a_row(model: keras.Model) -> int:
    """Roughly how many values the layers take in. An eager probe keeps them all, many times."""
    configs = (layer.get_build_config() or {} for layer in keras_private.all_layers(model))
    shapes = (config.get("input_shape") for config in configs)
    plain = (s for s in shapes if isinstance(s, list | tuple) and all(map(_is_size, s)))
    return sum(math.prod(size or 1 for size in shape[1:]) for shape in plain)


def _is_size(size: object) -> bool:
    return size is None or isinstance(size, int)


def _needing_whole_batch(model: keras.Model) -> Coupling:
    """For a step that can't be probed, since it counts on the size of its batch."""
    return Coupling("the step fails on fewer rows than a whole batch", [], batch_norms_of(model))


def batch_norms_of(model: keras.Model) -> list[Any]:
    """For a model that no probe has run: all that may train."""
    layers = keras_private.all_layers(model)
    return [x for x in layers if isinstance(x, keras.layers.BatchNormalization) and x.trainable]


def _probe_in_rounds(
    objective: ProbedObjective,
    model: keras.Model,
    rows: list[Array],
    uniform: float = HIGH_DRAW,
) -> tuple[Coupling, Conditions]:
    causes: list[str] = []
    metrics: list[str] = []
    for round_ in range(_ROUNDS):
        with probing.perturbed_weights(model, round_):
            try:
                conditions, new_causes, new_metrics = _compare(
                    objective, model, rows, uniform, round_
                )
            except Exception as error:  # the user's code, which may still train on real batches
                failure = probing.one_line(error)
                return Coupling(batch_norms=batch_norms_of(model), failure=failure), Conditions()
        causes = [each for each in new_causes if round_ == 0 or each in causes]
        metrics = [each for each in new_metrics if round_ == 0 or each in metrics]
        if not causes and not metrics:
            break
    norms = list({id(layer): layer for layer in conditions.batch_norms}.values())
    if causes and objective.takes_own_gradients:
        metrics = []  # it logs that very loss
    return Coupling(causes[0] if causes else "", metrics, norms), conditions


def _compare(
    objective: ProbedObjective, model: keras.Model, given: list[Array], uniform: float, seed: int
) -> tuple[Conditions, list[str], list[str]]:
    """The causes and the metrics that differ between the whole rows and their two parts."""
    everything = [slice(None)]
    rows = probing.perturbed_rows(given, objective.is_input, np.random.default_rng(seed))
    conditions = Conditions(uniform)
    try:
        whole = objective.measure(rows, everything, conditions, seed)
    except Exception:  # the model may check its values, and refuse made-up ones
        rows = given
        conditions = Conditions(uniform)
        whole = objective.measure(rows, everything, conditions, seed)

    middle = len(rows[0]) // 2
    try:
        cut = objective.measure(rows, [slice(middle), slice(middle, None)], conditions, seed)
    except Exception:
        return conditions, [f"the step runs on {len(rows[0])} rows, but not on {middle}"], []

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
        if probing.differ(value, second.metrics[name], METRIC_TOLERANCE * factor)
    ]
    return quantities, metrics
