"""A trained model as the files that users load."""

from __future__ import annotations

import inspect
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import keras

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError, nearest
from orchestrator.protocols import ExportTarget, Saved, Setup
from orchestrator.spec.job import Spec
from orchestrator.spec.models import builder
from orchestrator.spec.sections import Values
from workers.backend import keras_private
from workers.backend.patches import overridden
from workers.data.binding.binding import Binding, overrides
from workers.data.summary import Summary
from workers.features import onnx_export, saved_model
from workers.models.building import bound_model
from workers.programs.fed_model import BoundModel, first_pass
from workers.programs.sharded import ShardThreads
from workers.programs.traced_step import TracedStep
from workers.programs.variables import KerasWeights, weights_digest
from workers.protocols import ExportedModel
from workers.spool import Spool

_PARTS = {  # the methods that describe a model in its file, and the result if one fails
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


def rebuilt(
    spec: Spec, load: Load, summary: Summary, hparams: Values, rows: int
) -> tuple[keras.Model, Binding]:
    """Build a `data` job's model again on that many rows, with every weight that a step makes."""
    keras.backend.clear_session(free_memory=False)
    bound = BoundModel(*bound_model(spec, load, summary, hparams, rows), 1, 1, ShardThreads(1))
    if overrides(bound.model, "train_step"):
        TracedStep(bound, "train_step")
    elif not spec.train.objective:
        first_pass(bound.model, *bound.binding.pack(bound.example))
    bound.model.built = True
    return bound.model, bound.binding


def exported(
    weights: KerasWeights,
    target: ExportTarget,
    rebuild: Callable[[], keras.Model] | None,
    standalone: Callable[[keras.Model], keras.Model] = lambda model: model,
) -> ExportedModel:
    """A model that reads a schedule can't be saved, so its weights move to one from `rebuild`."""
    model = weights.model
    with weights.finalized():
        if rebuild:
            trained = model
            model = rebuild()
            model.set_weights(trained.get_weights())
            if trained.optimizer is not None and trained.optimizer.built:
                if not model.optimizer.built:
                    model.optimizer.build(model.trainable_weights)
                model.optimizer.set_weights([each.numpy() for each in trained.optimizer.variables])
        model.built = True  # a model that is never called would otherwise stay unbuilt
        return as_files(model, target, standalone)


def as_files(
    model: keras.Model,
    target: ExportTarget,
    standalone: Callable[[keras.Model], keras.Model] = lambda model: model,
) -> ExportedModel:
    """`standalone` adds what the whole model needs to take raw inputs. A part is left as it is."""
    if target.part:
        part = _part_of(model, target.part)
        return ExportedModel(weights_digest(part), saved_files(part, target))
    return ExportedModel(weights_digest(model), saved_files(standalone(model), target))


def converted(data: bytes, setup: Setup, target: ExportTarget) -> Saved:
    """Export from a `.keras` file, which is all that a script's fit leaves of its model."""
    model = as_files(load_saved(data, setup), target)
    return Saved(model.digest, {name: file.read() for name, file in model.files.items()})


def _part_of(model: keras.Model, name: str) -> keras.Model:
    """A sub-model, by the attribute that holds it or by its own name, at any depth."""
    layers = keras_private.all_layers(model)
    parts = [layer for layer in layers if isinstance(layer, keras.Model) and layer is not model]
    named = [(part.name, part) for part in parts]
    named += [(key, v) for layer in layers for key, v in vars(layer).items() if _is_among(v, parts)]
    found = {id(part): part for key, part in named if key == name}
    if len(found) == 1:
        return found.popitem()[1]
    if found:
        raise JobError(f"{len(found)} sub-models are called {name!r}. Give one's own Keras name.")
    if not parts:
        raise JobError("--part names a keras.Model inside the model, and this one holds none.")
    known = sorted({key for key, _ in named if not key.startswith("_")})
    raise JobError(f"the model has no sub-model {name!r}. {nearest(name, known)}")


def _is_among(value: Any, parts: list[keras.Model]) -> bool:
    return any(value is part for part in parts)


def saved_files(model: keras.Model, target: ExportTarget) -> dict[str, Spool]:
    with tempfile.TemporaryDirectory() as folder:
        if target.format == "saved_model":
            saved_model.write(model, folder)
        elif target.format == "onnx":
            onnx_export.write(model, Path(folder, "model.onnx"))
        else:
            with (
                _without(model, list(unsavable(model))),
                _compiled_once(model),
                keras_private.saving_through_disk(),
            ):
                model.save(Path(folder, "model.keras"))
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): Spool(path.open("rb")) for path in paths}


def load_saved(data: bytes, setup: Setup) -> keras.Model:
    """Load a `.keras` file, with the classes and functions that the run's own code defines."""
    with setup.code.imported() as load, tempfile.NamedTemporaryFile(suffix=".keras") as file:
        file.write(data)
        file.flush()
        known: dict[str, Any] = {}
        spec = setup.spec
        build = spec.rl.network if spec.rl else spec.model and builder(spec.model)
        for name, value in getattr(build and load(build), "__globals__", {}).items():
            if inspect.isclass(value) or inspect.isfunction(value):
                known |= {name: value, keras.saving.get_registered_name(value): value}
        try:
            return keras.saving.load_model(file.name, custom_objects=known, safe_mode=False)
        except (TypeError, ValueError, NotImplementedError, KeyError) as error:
            cause = str(error).strip().splitlines()[0]
        if spec.script:
            raise JobError(f"Keras can't load the model: {cause:.200} Import its classes first.")
        if spec.kind != "data":
            raise JobError(f"Keras can't load the model: {cause:.200} Export it as a SavedModel.")
        warnings.warn(
            f"building the model anew, as Keras can't load it: {cause:.200}", stacklevel=3
        )
        summary = Summary.from_files(setup.summary or {}, setup.run_format)
        model, binding = rebuilt(spec, load, summary, spec.hparams, spec.train.batch_size)
        if model.optimizer is not None and not overrides(model, "train_step"):
            model.optimizer.build(model.trainable_weights)
        model = binding.standalone(model)
        with _compiled_once(model):
            model.load_weights(file.name)
        return model


def _without(model: keras.Model, methods: list[str]) -> AbstractContextManager[None]:
    """Make those config methods return an empty dict."""
    return overridden(model, **dict.fromkeys(methods, dict))


@contextmanager
def _compiled_once(model: keras.Model) -> Iterator[None]:
    """Hide a shared optimizer from inner models, or Keras would save it only under those."""
    with ExitStack() as patches:
        optimizer = getattr(model, "optimizer", None)
        for layer in model.layers:
            if optimizer is not None and getattr(layer, "optimizer", None) is optimizer:
                # Not by `setattr`, which would make Keras stop tracking the optimizer.
                attributes = vars(layer)
                patches.callback(
                    attributes.update, optimizer=layer.optimizer, compiled=layer.compiled
                )
                attributes.update(optimizer=None, compiled=False)
        yield
