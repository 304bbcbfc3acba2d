"""Parsing job files (YAML 1.2) and `--set` overrides into plain values.

The file and line of each key are kept, so that errors can point to them.
"""

from __future__ import annotations

import copy
import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from orchestrator.errors import JobError, nearest
from orchestrator.text import encoding_of

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000  # with aliases expanded

_TAG = "tag:yaml.org,2002:"
_CONSTRUCTED = {_TAG + kind for kind in ("null", "bool", "int", "float")}
_AS_WRITTEN = {_TAG + kind for kind in ("str", "timestamp", "value", "map", "seq")}
_TEXT_KEYS = re.compile(  # keys whose values stay text, so that 007 doesn't become 7
    r"(name|data\.(label|features|weight|inputs|outputs|exclude|group)"
    r"|init_from(?!\.transpose)|environment\.variables"
    r"|problems\.\d+\.(name|source|target|reverse|copy))\b"
)
_SHORTHANDS = {  # a section may be one string, which then stands for these keys
    r"(train|ps)\.optimizer": ["name"],
    r"train\.schedule(s\.[^.]+)?|data\.balance\.[^.]+": ["decay"],
    r"problems\.\d+": ["problem"],
    r"problems\.\d+\.tokens": ["source", "target"],
}

Overrides = Mapping[str, Any] | Iterable[str]  # {"a.b": 1}, or ["a.b=1"]


@dataclass
class Settings:
    """A job's values before validation, and the place where each was set."""

    values: dict[str, Any]
    places: dict[str, str] = field(default_factory=dict)  # "train.epochs" -> "job.yaml:7"

    def override(self, overrides: Overrides) -> Settings:
        result = Settings(copy.deepcopy(self.values), dict(self.places))
        changes = parse_overrides(overrides)
        for key, value in changes.items():
            result._set(key, value)
        # A run's length is in epochs or in steps, so overriding one removes the other.
        for unit, other in ("epochs", "steps"), ("steps", "epochs"):
            if changes.get(f"train.{unit}") and f"train.{other}" not in changes:
                result.values["train"].pop(other, None)
        return result

    def _set(self, key: str, value: Any) -> None:
        path = key.split(".")
        target = self.values
        if path[0] == "problems" and path[1:] and isinstance(target.get("problems"), list):
            path[1] = str(_problem_index(target["problems"], path[1], key))
        *sections, name = path
        for depth, section in enumerate(sections, 1):
            here = ".".join(path[:depth])
            inner = _item(target, section)
            expanded = _shorthand_keys(here)
            if isinstance(inner, str) and expanded:
                # A language model has no source, so only its target has tokens.
                expanded = [each for each in expanded if each != "source" or _has_source(target)]
                _put(target, section, dict.fromkeys(expanded, inner))
            elif not isinstance(inner, list if here == "problems" else dict):
                _put(target, section, {})
                self.places[here] = "--set"
            target = _item(target, section)
        _put(target, name, value)
        key = ".".join(path)
        self.places = {k: place for k, place in self.places.items() if not k.startswith(f"{key}.")}
        self.places[key] = "--set"


def _shorthand_keys(section: str) -> list[str]:
    for pattern, keys in _SHORTHANDS.items():
        if re.fullmatch(pattern, section):
            return keys
    return []


def _has_source(problem: Mapping[str, Any]) -> bool:
    rows = problem.get("train")
    return "source" in (rows if isinstance(rows, dict) else problem) or "problem" in problem


def _item(within: Any, key: str) -> Any:
    return within[int(key)] if isinstance(within, list) else within.get(key)


def _put(within: Any, key: str, value: Any) -> None:
    within[int(key) if isinstance(within, list) else key] = value


def _problem_index(problems: list[Any], part: str, key: str) -> int:
    """Find the problem that part of a `--set` key refers to, by name or by index."""
    names = [str(p.get("name", p.get("problem")) if isinstance(p, dict) else p) for p in problems]
    if part in names:
        return names.index(part)
    if part.isdecimal() and int(part) < len(problems):
        return int(part)
    raise JobError(f"--set {key}: there is no problem {part!r}. {nearest(part, names)}")


def read(path: Path) -> Settings:
    """Read a job file, and detect its text encoding."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        others = [str(other) for other in path.parent.glob("*.y*ml")]
        raise JobError(f"{path}: no such file. {nearest(str(path), others)}".strip()) from None
    except OSError as error:
        raise JobError(f"{path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise JobError(f"{path}: a job file's size is limited to {MAX_BYTES // 1024} KiB.")
    text = raw.decode(encoding_of(raw), errors="replace")
    for number, line in enumerate(text.splitlines(), 1):
        # Bytes that could not be decoded are allowed in comments only.
        if re.match(r"(?:(?!(^|\s)#).)*\N{REPLACEMENT CHARACTER}", line):
            raise JobError(
                f"{path}:{number}: this line has bytes that are not text. Save it as UTF-8."
            )
    return parse(text, str(path))


def parse(text: str, name: str) -> Settings:
    reader = _Reader(name)
    values = reader.read(text)
    if not isinstance(values, dict):
        raise JobError(f"{name}:1: a job file holds keys and values, like 'model: model.py:build'.")
    return Settings(values, {"": name, **reader.places})


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    changes = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not all(key.strip().split(".")) or key.count(".") >= MAX_DEPTH:
            raise JobError(f"--set {override:.80}: write KEY=VALUE, like train.epochs=5.")
        changes[key.strip()] = _Reader(f"--set {key}").read(text, tuple(key.strip().split(".")))
    return changes


def load(text: str) -> dict[str, Any]:
    """Read what `dump` wrote. The limits on users' files don't apply to it."""
    return dict(YAML(typ="safe", pure=True).load(text))


def dump(values: Mapping[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None
    yaml.width = 100
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(dict(values), text)
    return text.getvalue()


class _Reader:
    """Builds values from YAML's nodes, which know their lines."""

    def __init__(self, name: str) -> None:
        self.places: dict[str, str] = {}
        self._name = name
        self._count = 0  # values built so far
        self._yaml = YAML(typ="safe", pure=True)

    def read(self, text: str, path: tuple[str, ...] = ()) -> Any:
        # Spaces at the end of a line mean nothing, but YAML trips over a tab there.
        text = re.sub(r"(?<![ \t])[ \t]+(?=\r?$)", "", text, flags=re.MULTILINE)
        text = text.replace(":\N{NO-BREAK SPACE}", ": ")  # as pasted from a web page
        try:
            self._check_nesting(text)
            root = self._yaml.compose(text)
            return None if root is None else self._value(root, path)
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            problem = ", ".join(filter(None, [error.context, error.problem]))
            if "\t" in "".join(text.splitlines()[mark.line : mark.line + 1]):
                problem = "YAML doesn't allow a tab here. Use spaces"
            raise JobError(f"{self._name}:{mark.line + 1}: {problem}.") from None
        except YAMLError as error:
            raise JobError(f"{self._name}: {str(error).splitlines()[0]}.") from None

    def _check_nesting(self, text: str) -> None:
        """Check the depth on the flat stream of parser events, before `compose` recurses."""
        depth = 0
        for event in YAML(typ="safe", pure=True).parse(text):
            if isinstance(event, events.CollectionStartEvent):
                depth += 1
            elif isinstance(event, events.CollectionEndEvent):
                depth -= 1
            self._check_depth(event, depth)

    def _check_depth(self, node: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(node, f"nesting is limited to {MAX_DEPTH} levels")

    def _value(self, node: Any, path: tuple[str, ...]) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise self._error(node, f"a job file is limited to {MAX_VALUES:,} values")
        self._check_depth(node, len(path))  # checked again, as an alias may contain itself
        if node.tag in _CONSTRUCTED and isinstance(node, nodes.ScalarNode):
            if _TEXT_KEYS.match(".".join(path)) and node.tag != _TAG + "null":
                return node.value
            try:
                return self._yaml.constructor.construct_object(node)
            except (ValueError, KeyError):
                raise self._error(node, f"can't read the value {node.value!r:.60}") from None
        if node.tag not in _AS_WRITTEN:
            raise self._error(node, f"the tag {node.tag} is not allowed")
        if isinstance(node, nodes.SequenceNode):
            return [self._item(item, item, (*path, str(i))) for i, item in enumerate(node.value)]
        return self._mapping(node, path) if isinstance(node, nodes.MappingNode) else node.value

    def _mapping(self, node: Any, path: tuple[str, ...]) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, nodes.ScalarNode):
                raise self._error(key, "a key must be a plain name")
            if key.tag == _TAG + "merge":
                bases = self._value(value, (*path, "<<"))
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise self._error(key, "only mappings can be merged with <<")
                    merged = base | merged
            elif key.value in own:
                first = self.places[".".join((*path, key.value))]
                raise self._error(key, f"duplicate key {key.value!r}, first set at {first}")
            else:
                own[key.value] = self._item(key, value, (*path, key.value))
        if len(path) > 1 and path[0] == "hparams":  # keys here may be class ids: keep their type
            own = {
                self._value(key, path): own[key.value] for key, _ in node.value if key.value in own
            }
        return merged | own

    def _item(self, start: Any, node: Any, path: tuple[str, ...]) -> Any:
        self.places[".".join(path)] = self._place(start)
        return self._value(node, path)

    def _place(self, node: Any) -> str:
        return f"{self._name}:{node.start_mark.line + 1}"

    def _error(self, node: Any, problem: str) -> JobError:
        return JobError(f"{self._place(node)}: {problem}.")
