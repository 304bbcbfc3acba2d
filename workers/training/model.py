"""Getting the user's model, and refusing one that can't be trained in shards."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras.src.random.seed_generator import global_seed_generator

from orchestrator.core import columns
from orchestrator.core.code import Load
from orchestrator.core.errors import JobError
from orchestrator.core.models import builder
from orchestrator.core.sections import Values
from orchestrator.core.spec import Spec
from workers.data.blocks import Columns
from workers.data.feed import transformed
from workers.data.order import Stream, generator
from workers.data.summary import EXAMPLE_ROWS, Summary
from workers.training import optimizers
from workers.training.binding import Binding, bind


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
    """What a source of rows returns."""
    keras.utils.set_random_seed(spec.seed)
    return call_with_hparams(load(function), spec.hparams)


def bound_model(
    spec: Spec, load: Load, summary: Summary, hparams: Values
) -> tuple[keras.Model, Binding, Columns]:
    """The model, built on a few transformed rows, which are returned with it."""
    rows = np.arange(EXAMPLE_ROWS)
    example = {name: array[rows % len(array)] for name, array in summary.sample.items()}
    if spec.data.transform:
        random = generator(spec.seed, Stream.SCORING)
        example = transformed(load(spec.data.transform), example, random, training=False)
    features = spec.data.features or [name for name in example if name not in spec.data.targets]
    for key, names in ("features", features), ("label", spec.data.label or []):
        columns.require(names, list(example), "the transformed batch", f"data.{key}")
    data = replace(summary, features=features, labels=spec.data.label or [], example=example)

    def build() -> keras.Model:
        model = built(spec, load, hparams, data)
        if model.loss is not None and not spec.data.label and not _overrides(model, "compute_loss"):
            raise JobError("the model's loss needs labels. Name their column here.", "data.label")
        return model

    return *bind(build, spec.data, example), example


def built(spec: Spec, load: Load, hparams: Values, data: Any) -> keras.Model:
    """What the job's function returns, checked, with the optimizer that the job asks for."""
    build = load(builder(spec.model))
    keras.utils.set_random_seed(spec.seed)
    named = {"data": copy.deepcopy(data)} if takes_data(build) else {}
    model = call_with_hparams(build, hparams, **named)
    global_seed_generator()  # made now: inside a shard's scope it would have no value
    if spec.problems and isinstance(model, keras.Model) and not model.compiled:
        model.compile("adam")  # its loss is ours, so it has little reason to be compiled
    if problem := _problem(model, spec):
        raise JobError(problem, "model")
    optimizers.configure(model, spec.train)
    return model


def _problem(model: Any, spec: Spec) -> str | None:
    if not isinstance(model, keras.Model):
        return f"the function must return a compiled keras.Model, but it returned {model!r:.60}."
    if spec.problems and (
        model.loss or model._compile_metrics or _overrides(model, "compute_loss")
    ):
        return (
            "a job with problems has its own loss and metrics. Compile the model with only an "
            "optimizer, and have it return logits."
        )
    if _overrides(model, "train_step"):
        return (
            f"{type(model).__name__} has its own train_step, which this version can't keep in sync "
            "across workers. Move its logic to compute_loss or add_loss."
        )
    if _overrides(model, "test_step") and spec.has_eval:
        return (
            f"{type(model).__name__} has its own test_step, which this version would not call. "
            "Move its logic to compute_loss or compute_metrics."
        )
    if not model.compiled or model.optimizer is None:
        return "the model is not compiled. Call model.compile(optimizer=..., loss=...) on it."
    if stateful := [x.name for x in model._flatten_layers() if getattr(x, "stateful", False)]:
        return (
            f"layer {stateful[0]!r} carries state from batch to batch, which shards can't share. "
            "Set stateful=False, and put whole sequences in the rows."
        )
    return None


def _overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)
