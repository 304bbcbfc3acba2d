"""Replacing the registered names in a job with the settings or code that they stand for.

This happens once, when the job is created, so a stored run can be read without the registry.
"""

from __future__ import annotations

import copy
import re
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.bundle.code import is_served
from orchestrator.bundle.snapshot import snapshot
from orchestrator.errors import JobError, nearest
from orchestrator.references import is_function
from orchestrator.spec import registry
from orchestrator.spec.models import MODELS
from orchestrator.spec.registry import BUILT_IN, Entry
from orchestrator.spec.sections import Values

# For each kind of preset, a nested section that it may set.
_EXTRA_SECTIONS = {"hparams_set": "train", "algorithm": "hparams"}


def resolve(job: Values, folder: Path) -> None:
    """Resolve the names in `job` in place. The spec later refuses values of a wrong type."""
    if isinstance(model := job.get("model"), str) and not is_function(model):
        if re.search(r"[./:\\]", model):
            raise JobError(f"write FILE:FUNCTION, like model.py:build, not {model!r}.", "model")
        job["model"] = _reference_of(registry.find("model", model, folder, "model"))
    _resolve_hparams_set(job, folder)
    _resolve_algorithm(job, folder)  # second, so that a set overrides an algorithm's defaults
    if isinstance(job.get("problems"), str | dict):
        job["problems"] = [job["problems"]]
    if isinstance(problems := job.get("problems"), list):
        job["problems"] = [
            _resolve_problem(p, folder, f"problems.{i}") for i, p in enumerate(problems)
        ]
    if isinstance(train := job.get("train"), dict):
        _resolve_schedule(train, "schedule", folder, "train")
        if isinstance(schedules := train.get("schedules"), dict):
            for name in schedules:
                _resolve_schedule(schedules, name, folder, "train.schedules")
    if isinstance(sweep := job.get("sweep"), dict) and isinstance(sweep.get("space"), str):
        sweep["space"] = _preset("hparams_range", sweep["space"], folder, "sweep.space")


def settings_of(entry: Entry, folder: Path, key: str | None = None) -> Values:
    """Return a preset's settings. For a user's preset, this calls their function."""
    if entry.origin == BUILT_IN:
        return dict(copy.deepcopy(entry.target))
    try:
        if callable(entry.target):
            given = _portable_copy(entry.target())
        else:
            with snapshot(folder, {key or entry.kind: entry.target}, {}).imported() as load:
                loaded = load(entry.target)
                given = _portable_copy(loaded() if callable(loaded) else loaded)
    except JobError:
        raise
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        cause = traceback.format_exception_only(error)[-1].strip()
        raise JobError(
            f"{entry.name!r} raised {cause}, at {where.filename}:{where.lineno}.", key
        ) from None
    if not isinstance(given, dict):
        raise JobError(f"{entry.name!r} must return a dict, but it returned {given!r:.60}.", key)
    section = _EXTRA_SECTIONS.get(entry.kind)
    if section and not isinstance(inner := given.get(section, {}), dict):
        raise JobError(f"the {section} of {entry.name!r} must be a dict, not {inner!r:.60}.", key)
    return given


def _resolve_algorithm(job: Values, folder: Path) -> None:
    if isinstance(rl := job.get("rl"), dict) and isinstance(name := rl.get("algorithm"), str):
        entry = registry.find("algorithm", name, folder, "rl.algorithm")
        if entry.origin == BUILT_IN:
            return
        given = settings_of(entry, folder, "rl.algorithm")
        if "algorithm" not in given:
            message = f"{name!r} must name the built-in one that it extends, under 'algorithm'."
            raise JobError(message, "rl.algorithm")
        job["hparams"] = _merge(given.pop("hparams", {}), job.get("hparams"))
        job["rl"] = given | rl | {"algorithm": given["algorithm"]}


def _resolve_hparams_set(job: Values, folder: Path) -> None:
    model = job.get("model")
    built_in = MODELS.get(model) if isinstance(model, str) else None
    if built_in:
        job["hparams_set"] = job.get("hparams_set") or built_in.SET
    name = job.get("hparams_set")
    if not isinstance(name, str):
        return
    defaults = _preset("hparams_set", name, folder, "hparams_set")
    train = defaults.pop("train", {})
    own = job.get("hparams")
    if built_in:
        for key in defaults:
            if key not in built_in.model_fields:
                message = f"{name} has {key!r}, which {model} lacks. Try {built_in.SET}."
                raise JobError(message, "hparams_set")
    elif isinstance(own, dict) and not job.get("rl"):
        # Built-in models and algorithms check their own names. A user's model has only the set.
        for key in own:
            if key not in defaults:
                message = f"the set {name} has no such name. {nearest(key, defaults)}"
                raise JobError(message, f"hparams.{key}")
    job["hparams"] = _merge(defaults, own)
    if train:
        job["train"] = _merge_train(train, job.get("train") or {})


def _merge_train(defaults: Values, train: Any) -> Any:
    """Merge a job's `train` section over its hparams set's.

    The job's optimizer or schedule is merged with the set's if both are of the same kind, and
    replaces it otherwise.
    """
    if not isinstance(train, dict):
        return train
    if {"clip_norm", "clip_value"} & {*train}:
        defaults = {key: value for key, value in defaults.items() if not key.startswith("clip_")}
    merged = defaults | train
    for key, kind_key in ("optimizer", "name"), ("schedule", "decay"):
        preset, own = defaults.get(key), train.get(key)
        if isinstance(preset, str):
            preset = {kind_key: preset}
        if isinstance(own, str):
            own = {kind_key: own}
        if isinstance(preset, dict) and isinstance(own, dict):
            preset_kind = preset.get(kind_key)
            own_kind = own.get(kind_key, preset_kind)
            is_same_kind = str(own_kind).lower() == str(preset_kind).lower()
            merged[key] = preset | own if is_same_kind else own
    return merged


def _resolve_problem(problem: Any, folder: Path, key: str) -> Any:
    own = {"problem": problem} if isinstance(problem, str) else problem
    if not isinstance(own, dict) or not isinstance(name := own.get("problem"), str):
        return problem
    given = {"name": name} | _preset("problem", name, folder, key)
    if {"eval", "eval_fraction"} & {*own}:
        given |= {"eval": None, "eval_fraction": None}
    return given | {k: value for k, value in own.items() if k != "problem"}


def _resolve_schedule(section: Values, name: str, folder: Path, prefix: str) -> None:
    if isinstance(given := section.get(name), str) or callable(given):
        given = section[name] = {"decay": given}
    decay = given.get("decay") if isinstance(given, dict) else None
    if given and isinstance(decay, str) and not is_function(decay):
        given["decay"] = _reference_of(
            registry.find("schedule", decay, folder, f"{prefix}.{name}.decay")
        )


def _preset(kind: str, name: str, folder: Path, key: str) -> Values:
    return settings_of(registry.find(kind, name, folder, key), folder, key)


def _reference_of(entry: Entry) -> Any:
    return entry.name if entry.origin == BUILT_IN else entry.target


def _merge(defaults: Values, own: Any) -> Any:
    return defaults | (own or {}) if isinstance(own, dict | None) else own


def _portable_copy(value: Any) -> Any:
    """Copy a value, and replace each function from a job's files with its `FILE:NAME`."""
    if isinstance(value, Mapping):
        return {key: _portable_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_portable_copy(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    module = sys.modules.get(getattr(value, "__module__", ""))
    name = getattr(value, "__name__", "")
    if module and is_served(module) and getattr(module, name, None) is value:
        return f"{module.__file__}:{name}"
    return value
