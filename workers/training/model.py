"""Getting the user's model, and refusing one that can't be trained in shards."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras.src.random.seed_generator import global_seed_generator

from orchestrator.core.code import Load
from orchestrator.core.errors import JobError
from orchestrator.core.spec import Spec
from workers.data.blocks import Columns
from workers.data.feed import transformed
from workers.data.order import Stream, generator
from workers.data.summary import EXAMPLE_ROWS, Summary
from workers.training.binding import Binding, bind


def takes_data(build: Callable[..., Any]) -> bool:
    return "data" in inspect.signature(build).parameters


def call_with_hparams(function: Callable[..., Any], spec: Spec, **named: Any) -> Any:
    """Call a user's function, with the job's `hparams` if it has a place for them."""
    hparams = copy.deepcopy(spec.hparams)
    others = [p for p in inspect.signature(function).parameters.values() if p.name not in named]
    if any(p.name == "hparams" and p.kind != p.POSITIONAL_ONLY for p in others):
        return function(hparams=hparams, **named)
    if others and (others[0].default is others[0].empty or not others[0].default):
        if others[0].kind is others[0].POSITIONAL_OR_KEYWORD:
            return function(**{others[0].name: hparams}, **named)
        if others[0].kind in (others[0].POSITIONAL_ONLY, others[0].VAR_POSITIONAL):
            return function(hparams, **named)
    return function(**named)


def bound_model(spec: Spec, load: Load, summary: Summary) -> tuple[keras.Model, Binding, Columns]:
    """The model, built on a few transformed rows, which are returned with it."""
    rows = np.arange(EXAMPLE_ROWS)
    example = {name: array[rows % len(array)] for name, array in summary.sample.items()}
    if spec.data.transform:
        random = generator(spec.seed, Stream.SCORING)
        example = transformed(load(spec.data.transform), example, random, training=False)
    build = load(spec.model)
    return *bind(lambda: _build(build, spec, summary), spec.data, example), example


def _build(build: Callable[..., Any], spec: Spec, summary: Summary) -> keras.Model:
    keras.utils.set_random_seed(spec.seed)
    named = {"data": copy.deepcopy(summary)} if takes_data(build) else {}
    model = call_with_hparams(build, spec, **named)
    global_seed_generator()  # made now: inside a shard's scope it would have no value
    if problem := _problem(model, spec):
        raise JobError(problem, "model")
    if model.loss is not None and not spec.data.label and not _overrides(model, "compute_loss"):
        raise JobError("the model's loss needs labels. Name their column here.", "data.label")
    return model


def _problem(model: Any, spec: Spec) -> str | None:
    if not isinstance(model, keras.Model):
        return f"the function must return a compiled keras.Model, but it returned {model!r:.60}."
    if _overrides(model, "train_step"):
        return (
            f"{type(model).__name__} has its own train_step, which this version can't keep in sync "
            "across workers. Move its logic to compute_loss or add_loss."
        )
    if _overrides(model, "test_step") and spec.data.has_eval:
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
