"""A trained model as the files that users load."""

from __future__ import annotations

import inspect
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import keras

from orchestrator.core.errors import JobError
from orchestrator.core.models import builder
from orchestrator.core.roles import Files, Saved, Setup
from workers.data.summary import Summary
from workers.task import digest
from workers.training.model import bound_model
from workers.training.state import ModelState

_PARTS = {  # what Keras describes in a file, and what is left if it can't
    "get_compile_config": "model.keras will load uncompiled",
    "get_config": "model.keras will hold only weights, for `load_weights` or `result.load_model()`",
}


def unsavable(model: keras.Model) -> dict[str, str]:
    """A warning for each part of the model that lacks a `get_config`."""
    found = {}
    for method, outcome in _PARTS.items():
        try:
            keras.saving.serialize_keras_object(getattr(model, method)())
        except (NotImplementedError, TypeError, ValueError) as error:
            found[method] = f"{outcome}. Keras says: {' '.join(str(error).split()):.300}"
    return found


def exported(
    model: keras.Model, saved_model: bool, anew: Callable[[], keras.Model] | None
) -> Saved:
    """A model that reads a schedule can't be saved, so its weights move to one built `anew`."""
    if anew:
        trained, model = model, anew()
        model.set_weights(trained.get_weights())
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)
        for ours, theirs in zip(
            model.optimizer.variables, trained.optimizer.variables, strict=True
        ):
            ours.assign(theirs)
    with ModelState(model).finalized():
        return Saved(digest(model.get_weights()), saved_files(model, saved_model))


def saved_files(model: keras.Model, saved_model: bool) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        if saved_model:
            model.export(folder, format="tf_saved_model", verbose=False)
        else:
            with _without(model, list(unsavable(model))):
                model.save(Path(folder, "model.keras"))
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def load_saved(data: bytes, setup: Setup) -> keras.Model:
    """Load a `.keras` file, with the classes and functions that the run's own code defines."""
    with setup.code.imported() as load, tempfile.NamedTemporaryFile(suffix=".keras") as file:
        file.write(data)
        file.flush()
        known: dict[str, Any] = {}
        build = setup.spec.rl.network if setup.spec.rl else builder(setup.spec.model)
        for name, value in getattr(build and load(build), "__globals__", {}).items():
            if inspect.isclass(value) or inspect.isfunction(value):
                known |= {name: value, keras.saving.get_registered_name(value): value}
        try:
            return keras.saving.load_model(file.name, custom_objects=known, safe_mode=False)
        except (TypeError, ValueError, NotImplementedError, KeyError) as error:
            cause = str(error).strip().splitlines()[0]
        if setup.spec.kind != "data":
            raise JobError(f"Keras can't load the model: {cause:.200} Export it as a SavedModel.")
        warnings.warn(
            f"building the model anew, as Keras can't load it: {cause:.200}", stacklevel=3
        )
        summary = Summary.from_files(setup.summary or {})
        model, *_ = bound_model(setup.spec, load, summary, setup.spec.hparams)
        model.optimizer.build(model.trainable_weights)
        model.load_weights(file.name)
        return model


@contextmanager
def _without(model: keras.Model, methods: list[str]) -> Iterator[None]:
    vars(model).update(dict.fromkeys(methods, dict))
    try:
        yield
    finally:
        for method in methods:
            del vars(model)[method]
