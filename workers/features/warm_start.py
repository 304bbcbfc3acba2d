"""`init_from`: matching a model's layers with stored ones, by name, and reporting on that."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Protocol

import keras

from orchestrator.errors import JobError, listed, nearest
from orchestrator.formats.arrays import Array
from orchestrator.formats.pretrained import Layer, Pretrained, StoredRows
from orchestrator.spec.train import InitFrom
from orchestrator.text import aligned
from workers.backend import keras_private
from workers.backend.keras_private import to_snake_case
from workers.features.foreign_weights import ForeignWeights, torch_warnings
from workers.programs.intercept import is_remote_table
from workers.state import Weights

Key = tuple[str, ...]


@dataclass(frozen=True)
class WarmStartReport:
    note: str  # one line
    table: str  # a row for each layer
    warnings: list[str]


def layers_of(model: keras.Model) -> Iterator[tuple[keras.Layer, Layer]]:
    """Each layer that has weights of its own, with its variables in the order that Keras saves."""
    seen: set[int] = set()

    def walk(
        layer: keras.Layer, path: list[str], models: list[str]
    ) -> Iterator[tuple[keras.Layer, Layer]]:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        if variables := keras_private.own_variables(layer):
            yield layer, Layer(path, models, variables)
        for inner in keras_private.direct_sublayers(layer):
            inner_models = [*models, inner.name] if isinstance(inner, keras.Model) else models
            yield from walk(inner, [*path, inner.name], inner_models)

    return walk(model, [], [])


def describe_layers(weights: Weights) -> bytes:
    """Where this run's checkpoints have each layer's variables, for a later run's `init_from`."""
    with weights.as_keras() as model:
        layers = [
            [layer.path, layer.models, list(map(weights.location, layer.arrays))]
            for _, layer in layers_of(model)
        ]
    return json.dumps(layers).encode()


class Target(Protocol):
    """The task whose model is started."""

    weights: Weights

    def load_table(self, layer: Any, stored: Any) -> bool: ...

    def finish_warm_start(self, source: Pretrained) -> list[str]: ...


def start(target: Target, source: Pretrained, rules: InitFrom) -> WarmStartReport:
    with target.weights.as_keras() as model:
        if source.tensors:
            report = _load_tensors(target, model, source.tensors, rules)
        else:
            report = _load_layers(target, model, source.layers, rules)
    return replace(report, warnings=[*report.warnings, *target.finish_warm_start(source)])


def _load_tensors(
    target: Target, model: keras.Model, tensors: dict[str, Array], rules: InitFrom
) -> WarmStartReport:
    ours = list(layers_of(model))
    _check_skips(rules, [each for _, each in ours], [])
    foreign = ForeignWeights(tensors, rules)
    rows, from_torch = [], []
    takers: dict[str, str] = {}  # by stored tensor: the layer that has it
    for layer, own in ours:
        if _is_skipped(own, rules):
            rows.append([_name(own), "skipped", ""])
        elif not (match := foreign.match(layer, own)):
            rows.append([_name(own), "new", ""])
        elif other := takers.get(match.names[0]):
            message = f"both {other} and {_name(own)} match the stored {match.names[0]}."
            raise JobError(f"{message} Give it one's whole path in init_from.rename.", "init_from")
        else:
            _load(target, layer, own, [match.layer])
            rows.append([_name(own), "loaded", match.described])
            takers |= dict.fromkeys(match.names, _name(own))
            if match.is_torch:
                from_torch.append(layer)
    report = _report(rows, [name for name in tensors if name not in takers], rules)
    warnings = torch_warnings(from_torch, keras_private.all_layers(model))
    new = [name for name, state, _ in rows if state == "new"]
    if new and len(takers) < len(tensors) / 2:
        warnings.append(
            f"most of the tensors in {rules.path} are unused, while {listed(new, 3)} found none. "
            "If their names only differ, pair them in init_from.rename."
        )
    return replace(report, warnings=warnings)


def _report(rows: list[list[str]], unused: list[str], rules: InitFrom) -> WarmStartReport:
    """Each row has a layer's name, its state, and what it was loaded from."""
    states = [state for _, state, _ in rows]
    if "loaded" not in states:
        raise JobError(
            f"no layer matches. The model has: {listed(name for name, _, _ in rows)}. "
            f"{rules.path} has: {listed(unused)}. Pair them in init_from.rename.",
            "init_from",
        )
    counts = [f"{states.count(s)} {s}" for s in ("loaded", "new", "skipped") if s in states]
    note = f"init_from, in layers with weights: {', '.join(counts)}; {len(unused)} unused"
    table = [["layer", "state", "from"], *rows, *(["", "unused", name] for name in unused)]
    return WarmStartReport(note, aligned(table), [])


def _load_layers(
    target: Target, model: keras.Model, stored: list[Layer], rules: InitFrom
) -> WarmStartReport:
    ours = list(layers_of(model))
    containers = {x.name for x in keras_private.all_layers(model) if isinstance(x, keras.Model)}
    kinds = {to_snake_case(type(x).__name__) for x in keras_private.all_layers(model)}
    stored = [replace(each, models=[*each.models, *containers]) for each in stored]
    _check_rules(rules, [each for _, each in ours], stored)

    # Keras numbers unnamed layers across the whole program, so they are matched by their order.
    by_order: dict[Key, list[tuple[Layer, list[str]]]] = defaultdict(list)
    by_name: dict[Key, list[tuple[Layer, list[str]]]] = defaultdict(list)
    for each, key in zip(stored, _numbered(stored, kinds), strict=True):
        renamed = replace(each, path=[rules.rename.get(name, name) for name in each.path])
        renamed = replace(renamed, models=[rules.rename.get(name, name) for name in each.models])
        if _short(renamed) != _short(each):
            by_name[_short(renamed)].append((each, renamed.path))
        else:
            by_order[key].append((each, renamed.path))

    rows, used = [], set()
    for (layer, own), key in zip(ours, _numbered([each for _, each in ours], kinds), strict=True):
        found = by_name.get(_short(own)) or by_order.get(key, [])
        found = [pair for pair in found if pair[1] == own.path] or found
        is_source_skipped = found and all(_is_skipped(each, rules) for each, _ in found)
        if _is_skipped(own, rules) or is_source_skipped:
            rows.append([_name(own), "skipped", ""])
        elif not found:
            rows.append([_name(own), "new", ""])
        else:
            _load(target, layer, own, [each for each, _ in found])
            rows.append([_name(own), "loaded", _name(found[0][0])])
            used.add(id(found[0][0]))
    return _report(rows, [_name(each) for each in stored if id(each) not in used], rules)


def _load(target: Target, layer: keras.Layer, own: Layer, found: list[Layer]) -> None:
    if len(found) > 1:
        message = f"{_name(own)} could be any of: {listed(map(_name, found))}."
        raise JobError(f"{message} Rename or skip their models.", "init_from")
    arrays = found[0].arrays
    given = [tuple(array.shape) for array in arrays]
    wanted = [
        (layer.input_dim, layer.output_dim) if is_remote_table(variable) else tuple(variable.shape)
        for variable in own.arrays
    ]
    if wanted != given:
        raise JobError(
            f"{_name(own)} has weights of shapes {wanted}, but the stored {_name(found[0])} has "
            f"{given}. To start it afresh, add {layer.name} to init_from.skip.",
            "init_from",
        )
    if not target.load_table(layer, arrays[0]):
        whole = [array.whole() if isinstance(array, StoredRows) else array for array in arrays]
        layer.load_own_variables({str(index): array for index, array in enumerate(whole)})


def _check_rules(rules: InitFrom, ours: list[Layer], stored: list[Layer]) -> None:
    here, there = ({name for each in layers for name in each.path} for layers in (ours, stored))
    for old, new in rules.rename.items():
        for name, known, whose in (old, there, "the stored model"), (new, here, "the model"):
            if name not in known:
                raise JobError(
                    f"{whose} has no layer {name!r}. {nearest(name, sorted(known))}",
                    "init_from.rename",
                )
    _check_skips(rules, ours, stored)


def _check_skips(rules: InitFrom, ours: list[Layer], stored: list[Layer]) -> None:
    here = {name for each in ours for name in each.path}
    for pattern in rules.skip or []:
        if not any(_matches(each, pattern) for each in (*ours, *stored)):
            raise JobError(
                f"no layer is named {pattern!r}. {nearest(pattern, sorted(here))}", "init_from.skip"
            )


def _is_skipped(layer: Layer, rules: InitFrom) -> bool:
    return any(_matches(layer, pattern) for pattern in rules.skip or [])


def _matches(layer: Layer, pattern: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in (*layer.path, "/".join(layer.path)))


def _short(layer: Layer) -> Key:
    """The path without enclosing models. A base model may be the top in one, and nested here."""
    return tuple(name for name in layer.path if name not in layer.models)


def _numbered(layers: list[Layer], kinds: set[str]) -> list[Key]:
    """The layers' short paths, with each automatic name (`dense_7`) replaced by its rank."""

    def parsed(name: str) -> tuple[str, int] | None:
        kind, number = re.fullmatch(r"(.*?)(?:_(\d+))?", name).groups()  # type: ignore[union-attr]
        return (kind, int(number or 0)) if kind in kinds else None

    siblings = defaultdict(set)
    for path in map(_short, layers):
        for depth, name in enumerate(path):
            if made := parsed(name):
                siblings[path[:depth], made[0]].add(made[1])

    def ranked(path: Key, depth: int) -> str:
        if not (made := parsed(path[depth])):
            return path[depth]
        return f"{made[0]} #{sorted(siblings[path[:depth], made[0]]).index(made[1])}"

    return [
        tuple(ranked(path, depth) for depth in range(len(path))) for path in map(_short, layers)
    ]


def _name(layer: Layer) -> str:
    return "/".join(layer.path) or "(the model's own)"
