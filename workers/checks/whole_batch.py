"""Choosing how a step gets what it needs of the whole batch, as `train.whole_batch` asks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import listed
from orchestrator.formats.arrays import Array
from orchestrator.spec.job import Spec
from workers.backend.graphs import Tensors
from workers.checks import probing
from workers.checks.conditions import seeded_global_generators
from workers.checks.coupling import Coupling
from workers.checks.row_wise import RowWiseCalls
from workers.whole_batch.calls import CallKind
from workers.whole_batch.plan import SplitPlan, Unsplittable
from workers.whole_batch.tracing import traced_with_collectives

FEW_ROWS = 16  # on fewer, the statistics of batch norm are too noisy for `auto`
_MOSTLY_NOISE = 8  # rows, under which a run that has turned `train.whole_batch` off is warned
_ONE_SHARD = "For what `fit` computes, set train.shards and cluster.workers to 1."


class SplittableStep(Protocol):
    """A step that orch traces, in the form that the checks run."""

    rows: list[Array]
    is_input: list[bool]  # for each of those arrays
    takes_own_gradients: bool

    def run(self, key: tf.Tensor, share: tf.Tensor, arrays: Tensors) -> Tensors:
        """One pass, eagerly or in a graph. It changes no state."""


@dataclass(frozen=True)
class Choice:
    plan: SplitPlan | None = None  # with none, each shard sees only its own rows
    unresolved: str = ""  # what couples rows, and so needs one shard if `fit` is to be matched
    scores_whole_batches: bool = False  # an evaluation must not cut its batches
    note: str = ""  # what orch does about the coupling
    own_norms: str = ""  # the message, if some batch norm still sees only its shard's rows
    warnings: list[str] = field(default_factory=list)
    is_turned_off: bool = False  # by `train.whole_batch: false`, so shards that are set are kept

    def platform(self) -> dict[str, str]:
        """The bits depend on the plan, so the run records it."""
        if self.plan is None:
            return {}
        norms = "all batch norm" if self.plan.has_all_norms else "synchronized batch norm"
        return {
            "the whole batch for": f"the step and {norms}" if self.plan.sees_all_rows else norms
        }


def without_whole_batch(found: Coupling, shard_rows: int) -> Choice:
    """Each shard sees only its own rows. Say where that differs from `fit`."""
    warnings = _unchecked(found) + _metric_warnings(found)
    plain = [norm for norm in found.batch_norms if not norm.synchronized]
    if plain and shard_rows < _MOSTLY_NOISE:
        warnings.append(
            f"batch norm ({_names(plain)}) normalises each shard by itself, and a shard has only "
            f"{shard_rows} of the batch's rows. {_ONE_SHARD}"
        )
    unresolved = found.cause or _synchronized(found.batch_norms)
    own_norms = _own_norms(plain, shard_rows) if shard_rows >= _MOSTLY_NOISE else ""
    return Choice(unresolved=unresolved, own_norms=own_norms, warnings=warnings, is_turned_off=True)


def for_scoring_only(found: Coupling, spec: Spec, run_format: int) -> Choice:
    """For a job whose training never cuts a batch."""
    metrics = ["loss", *found.metrics] if found.cause else found.metrics
    if spec.train.allows_whole_batch(run_format):
        return Choice(scores_whole_batches=bool(metrics) or spec.train.whole_batch == "always")
    return Choice(warnings=_metric_warnings(Coupling(metrics=metrics)))


def choose(
    found: Coupling, spec: Spec, shard_rows: int, model: keras.Model, step: SplittableStep | None
) -> Choice:
    """With no `step`, only batch norm can be given the whole batch."""
    setting = spec.train.whole_batch
    plan = SplitPlan(has_all_norms=setting in (True, "always") or shard_rows < FEW_ROWS)
    pooled = [norm for norm in found.batch_norms if plan.covers(norm)]
    unpooled = [norm for norm in found.batch_norms if not plan.covers(norm)]
    choice = Choice(own_norms=_own_norms(unpooled, shard_rows), warnings=_unchecked(found))
    cause = found.cause or ("train.whole_batch is always" if step and setting == "always" else "")
    is_coupled = bool(cause or found.metrics)
    cause = cause or _why_pooled(pooled, spec, shard_rows)
    if not (cause or found.metrics):
        return choice

    try:
        if model.run_eagerly:
            raise Unsplittable("the model has run_eagerly")
        # A step's own tapes may have any target, so batch norm alone can't tell what they weigh.
        if step and (is_coupled or step.takes_own_gradients):
            plan = replace(plan, row_wise_calls=_row_wise_calls(model, step, found))
        if step:
            _try_tracing(step, plan)
    except Unsplittable as why:
        if cause:
            return Choice(unresolved=f"{cause}, and shards can't share the step, since {why}")
        warnings = choice.warnings + _metric_warnings(found)
        return replace(choice, scores_whole_batches=True, warnings=warnings)
    cause = cause or f"the metric {found.metrics[0]} is not a mean over rows"
    note = f"{cause}. {_action(plan, bool(pooled))}"
    return replace(choice, plan=plan, scores_whole_batches=is_coupled, note=note)


def _row_wise_calls(
    model: keras.Model, step: SplittableStep, found: Coupling
) -> dict[CallKind, tuple[bool, ...]]:
    """Each call is tested under all the conditions that may show coupling, if the step allows."""

    def find(rows: list[Array], zero_scalars: list[Any]) -> RowWiseCalls:
        key, share = tf.zeros(2, tf.int64), tf.ones((), tf.float64)
        calls = RowWiseCalls(model, len(rows[0]))
        with (
            probing.perturbed_weights(model, 0),
            probing.raised(zero_scalars),
            seeded_global_generators(0),
            calls.testing(),
        ):
            step.run(key, share, list(map(tf.convert_to_tensor, rows)))
        return calls

    perturbed = probing.perturbed_rows(step.rows, step.is_input, np.random.default_rng(0))
    try:
        calls = find(list(map(probing.padded, perturbed)), found.zero_scalars)
    except Exception:  # the model may check its values, and refuse made-up ones
        try:
            calls = find(step.rows, [])
        except Exception as error:
            raise Unsplittable(f"testing its layers raised {probing.one_line(error)}") from None
    if not calls.has_weights:
        raise Unsplittable("it calls no layer with weights that treats each row apart")
    return calls.row_wise()


def _try_tracing(step: SplittableStep, plan: SplitPlan) -> None:
    """Trace the step for about half of its rows. Only a graph shows some of the obstacles."""

    def run(key: tf.Tensor, share: tf.Tensor, *arrays: tf.Tensor) -> Tensors:
        return step.run(key, share, list(arrays))

    step_rows = len(step.rows[0])
    rows = -(-step_rows // 2)
    signature = [tf.TensorSpec([2], tf.int64), tf.TensorSpec([], tf.float64)]
    signature += [tf.TensorSpec.from_tensor(tf.constant(each[:rows])) for each in step.rows]
    try:
        with seeded_global_generators(0):
            graph = traced_with_collectives(run, signature, plan, rows, step_rows)
    except Exception as error:  # one shard may still work, since it is traced as `fit` is
        raise Unsplittable(_reason_of(error)) from None
    if plan.sees_all_rows and (caveats := graph.caveats()):
        raise Unsplittable(caveats[0].partition(". ")[0])


def _reason_of(error: Exception) -> str:
    """Keras raises a layer's error anew, with more text. The first one is then its context."""
    if not isinstance(error, Unsplittable):
        return f"tracing it in parts raised {probing.one_line(error)}"
    while isinstance(error.__context__, Unsplittable):
        error = error.__context__
    return str(error)


# What to tell the user


def _why_pooled(norms: Sequence[Any], spec: Spec, shard_rows: int) -> str:
    if not norms:
        return ""
    if spec.train.whole_batch in (True, "always"):
        return f"train.whole_batch is {str(spec.train.whole_batch).lower()}"
    few = f"batch norm ({_names(norms)}) would see only a shard's {shard_rows} rows"
    return few if shard_rows < FEW_ROWS else _synchronized(norms)


def _synchronized(norms: Sequence[Any]) -> str:
    name = next((norm.name for norm in norms if norm.synchronized), None)
    return f"the batch norm {name!r} has synchronized=True" if name else ""


def _action(plan: SplitPlan, has_norms: bool) -> str:
    if not plan.sees_all_rows:
        return "So batch norm takes its statistics from the whole batch, as in `fit`."
    parts = "the step and its batch norm see" if has_norms else "the step sees"
    return f"So {parts} the whole batch, as in `fit`, and the shards divide the layers' work."


def _own_norms(norms: Sequence[Any], shard_rows: int) -> str:
    if not norms:
        return ""
    return (
        f"batch norm ({_names(norms)}) takes its statistics from each shard's {shard_rows} rows. "
        "For those of the whole batch, as in `fit`, set train.whole_batch to true."
    )


def _metric_warnings(found: Coupling) -> list[str]:
    if not found.metrics:
        return []
    return [
        f"{listed(found.metrics)}: not a mean over rows, and computed on each shard's rows "
        f"alone. {_ONE_SHARD}"
    ]


def _unchecked(found: Coupling) -> list[str]:
    if not found.failure:
        return []
    return [
        "orch could not check that the objective is a mean over rows, as shards need: on a few "
        f"test rows it raised {found.failure}. {_ONE_SHARD}"
    ]


def _names(norms: Sequence[Any]) -> str:
    return listed([norm.name for norm in norms], 3)
