"""Getting the user's model, and refusing one that can't be trained in shards."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError
from orchestrator.formats import columns
from orchestrator.spec.job import Spec
from orchestrator.spec.models import MODELS, builder
from orchestrator.spec.sections import Values
from workers.backend import keras_private, optimizers
from workers.backend.keras_private import global_seed_generator
from workers.data.binding.binding import Binding, bind, overrides
from workers.data.blocks import Columns
from workers.data.encoding import Encoding
from workers.data.feed import transformed
from workers.data.order import Stream, generator
from workers.data.summary import EXAMPLE_ROWS, Summary
from workers.models.preprocessors import has_preprocessor, with_preprocessor


def takes_data(build: Callable[..., Any]) -> bool:
    return "data" in inspect.signature(build).parameters


def call_with_hparams(function: Callable[..., Any], hparams: Values, **named: Any) -> Any:
    """Call a user's function, with the job's `hparams` if it has a place for them."""
    hparams = copy.deepcopy(hparams)
    others = [p for p in inspect.signature(function).parameters.values() if p.name not in named]
    if any(p.name == "hparams" and p.kind != p.POSITIONAL_ONLY for p in others):
        return function(hparams=hparams, **named)
    if others and (others[0].default is others[0].empty or not others[0].default):
        if others[0].kind is others[0].POSITIONAL_OR_KEYWORD:
            return function(**{others[0].name: hparams}, **named)
        if others[0].kind in (others[0].POSITIONAL_ONLY, others[0].VAR_POSITIONAL):
            return function(hparams, **named)
    return function(**named)


def seeded_call(spec: Spec, load: Load, function: str) -> Any:
    """Call a function that gives rows, with the job's seed."""
    seed_generator = keras_private.has_global_seed_generator() and global_seed_generator()
    keras.utils.set_random_seed(spec.seed)  # this drops Keras's generator, which a model may use
    try:
        return call_with_hparams(load(function), spec.hparams)
    finally:
        if seed_generator:
            keras_private.set_global_seed_generator(seed_generator)


def example_rows(spec: Spec, load: Load, encoding: Encoding, count: int = EXAMPLE_ROWS) -> Columns:
    """A few example rows, after the transform."""
    rows, sample = np.arange(count), encoding.summary.sample
    example = encoding.before({name: array[rows % len(array)] for name, array in sample.items()})
    if spec.data.transform:
        random = generator(spec.seed, Stream.SCORING)
        example = transformed(load(spec.data.transform), example, random, training=False)
    for key, names in ("features", spec.data.features), ("label", spec.data.label):
        columns.require(names or [], list(example), "the transformed batch", f"data.{key}")
    return example


def data_for(spec: Spec, load: Load, encoding: Encoding) -> Summary:
    """What a `build` function gets as `data`."""
    example, labels = example_rows(spec, load, encoding), spec.data.label or []
    return replace(
        encoding.summary, features=encoding.features(example), labels=labels, example=example
    )


def bound_model(
    spec: Spec, load: Load, summary: Summary, hparams: Values, rows: int = EXAMPLE_ROWS
) -> tuple[keras.Model, Binding]:
    """The model, built on that many rows."""
    encoding = Encoding(spec.data, summary)
    data = data_for(spec, load, encoding)
    first = built(spec, load, hparams, data)
    unused = [first]
    runs_preprocessor = has_preprocessor(first) and summary.run_format > 1
    preprocessing = None
    if runs_preprocessor:
        preprocessing = with_preprocessor(first, spec, load, data.features, data.example)
    fed, load_fed = preprocessing or (spec, load)
    is_own = overrides(first, "compute_loss") or overrides(first, "train_step")
    has_own_loss = is_own or spec.train.objective
    if getattr(first, "loss", None) is not None and not fed.data.label and not has_own_loss:
        raise JobError("the model's loss needs labels. Name their column here.", "data.label")

    def build() -> keras.Model:
        return unused.pop() if unused else built(spec, load, hparams, data)

    example = partial(example_rows, fed, load_fed, count=rows)
    model, binding = bind(build, Encoding(fed.data, summary), example)
    binding.preprocessing = preprocessing
    if spec.model in MODELS and summary.run_format > 1:  # a user's loss may ignore some labels
        binding.refuse_unknown_classes()
    return model, binding


def built(spec: Spec, load: Load, hparams: Values, data: Any) -> keras.Model:
    """What the job's function returns, checked, with the optimizer that the job asks for."""
    build = load(builder(spec.model))
    keras.utils.set_random_seed(spec.seed)
    if precision := spec.train.precision:
        keras.config.set_dtype_policy(precision)
    named = {"data": copy.deepcopy(data)} if takes_data(build) else {}
    model = call_with_hparams(build, hparams, **named)
    global_seed_generator()  # made now: inside a shard's scope it would have no value
    if spec.problems and isinstance(model, keras.Model) and not model.compiled:
        model.compile("adam")  # orch supplies the loss, so the user need not compile it
    if reason := _why_not_trainable(model, spec):
        raise JobError(reason, "model")
    policies = {x.dtype_policy.name for x in keras_private.all_layers(model) if x is not model}
    if precision and precision not in policies:
        raise JobError(
            "the model's layers set their own precision, or were loaded with it.", "train.precision"
        )
    if not model.compiled:
        model.optimizer = model.loss = None
    elif model.optimizer is not None:
        optimizers.configure(model, spec.train)
    return model


def _why_not_trainable(model: Any, spec: Spec) -> str | None:
    if not isinstance(model, keras.Model):
        return f"the function must return a compiled keras.Model, but it returned {model!r:.60}."
    if spec.problems and (
        model.loss or keras_private.has_compiled_metrics(model) or overrides(model, "compute_loss")
    ):
        return (
            "a job with problems has its own loss and metrics. Compile the model with only an "
            "optimizer, and have it return logits."
        )
    is_own = overrides(model, "train_step")
    if spec.problems and (is_own or (overrides(model, "test_step") and spec.has_eval)):
        return (
            f"a job with problems can't call a model's own {'train' if is_own else 'test'}_step. "
            "Move its logic to call or add_loss."
        )
    if is_own and spec.train.objective:
        return (
            "the model has its own train_step, and the job a train.objective. Keep one of the two."
        )
    has_own_update = is_own or spec.train.objective
    if not has_own_update and (not model.compiled or model.optimizer is None):
        return "the model is not compiled. Call model.compile(optimizer=..., loss=...) on it."
    if not (has_own_update or overrides(model, "call")):
        return f"{type(model).__name__} has no method call."
    stateful = [x.name for x in keras_private.all_layers(model) if getattr(x, "stateful", False)]
    if stateful:
        return (
            f"layer {stateful[0]!r} carries state from batch to batch, which shards can't share. "
            "Set stateful=False, and put whole sequences in the rows."
        )
    return None
