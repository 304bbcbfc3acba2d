"""Getting the user's model, and refusing early what could only fail late."""

from __future__ import annotations

import copy
import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from keras.src.random.seed_generator import global_seed_generator

from orchestrator.core.code import Code
from orchestrator.core.errors import JobError
from orchestrator.core.roles import Files
from orchestrator.core.spec import Spec
from workers.data.summary import Summary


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


def build_model(build: Callable[..., Any], spec: Spec, summary: Summary) -> keras.Model:
    keras.utils.set_random_seed(spec.seed)
    named = {"data": copy.deepcopy(summary)} if takes_data(build) else {}
    model = call_with_hparams(build, spec, **named)
    global_seed_generator()  # made now: inside a shard's scope it would have no value
    if problem := _problem(model, spec):
        raise JobError(problem, "model")
    if model.loss is not None and not spec.data.label and not _overrides(model, "compute_loss"):
        raise JobError("the model's loss needs labels. Name their column here.", "data.label")
    return model


def saved_files(model: keras.Model, saved_model: bool) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        if saved_model:
            model.export(folder, format="tf_saved_model", verbose=False)
        else:
            model.save(Path(folder, "model.keras"))
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def load_saved(data: bytes, reference: str, code: Code) -> keras.Model:
    """Load a `.keras` file, with the classes and functions that the run's own code defines."""
    with code.imported() as load, tempfile.NamedTemporaryFile(suffix=".keras") as file:
        file.write(data)
        file.flush()
        known: dict[str, Any] = {}
        for name, value in getattr(load(reference), "__globals__", {}).items():
            if inspect.isclass(value) or inspect.isfunction(value):
                known |= {name: value, keras.saving.get_registered_name(value): value}
        return keras.saving.load_model(file.name, custom_objects=known, safe_mode=False)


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
    try:
        keras.saving.serialize_keras_object(model)
    except (NotImplementedError, TypeError, ValueError) as error:
        return f"Keras could not save this model once it was trained: {str(error).strip()}"
    return None


def _overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)
