"""The registry of everything that a job may refer to by name, built in or added by users.

Users add an entry with an entry point, or with a decorator, either in a file beside the job or in
the program that submits it. Those files are parsed and not run, so a lookup never has to import
TensorFlow.
"""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar, overload

from orchestrator.bundle.code import is_served
from orchestrator.errors import JobError, nearest
from orchestrator.spec.built_in import ENTRIES, LATER_NAMES
from orchestrator.spec.entry import BUILT_IN as BUILT_IN
from orchestrator.spec.entry import Entry as Entry

KINDS = ("model", "hparams_set", "hparams_range", "problem", "schedule", "algorithm")

Function = TypeVar("Function", bound=Callable[..., Any])


_decorated: dict[tuple[str, str], Entry] = {}


class _Decorator:
    def __init__(self, kind: str) -> None:
        self._kind = kind

    @overload
    def __call__(self, name: str) -> Callable[[Function], Function]: ...

    @overload
    def __call__(self, name: Function) -> Function: ...

    def __call__(self, name: Any) -> Any:
        if isinstance(name, str):
            return lambda function: self._add(name, function)
        return self._add(name.__name__, name)

    def _add(self, name: str, function: Function) -> Function:
        # An entry in a job's own files belongs to that job alone, so don't register it globally.
        if not is_served(sys.modules.get(function.__module__)):
            about = _first_line(inspect.getdoc(function))
            _decorated[self._kind, name] = Entry(self._kind, name, about, "this program", function)
        return function


class register:
    """Decorators, to use as `@orch.register.model` or as `@orch.register.model("name")`."""

    model = _Decorator("model")
    hparams_set = _Decorator("hparams_set")
    hparams_range = _Decorator("hparams_range")
    problem = _Decorator("problem")
    schedule = _Decorator("schedule")
    algorithm = _Decorator("algorithm")


def entries(kind: str, folder: Path) -> dict[str, Entry]:
    """Return all entries of one kind, by name.

    If users' entries share a name, this program's wins over the job folder's, which wins over an
    installed package's. None of them may reuse a built-in name of the first release.
    """
    built_in = {entry.name: entry for entry in ENTRIES if entry.kind == kind}
    added = [*_installed(kind), *_in_folder(kind, folder), *_decorated.values()]
    users = {entry.name: entry for entry in added if entry.kind == kind}
    for name, entry in users.items():
        if name in built_in and name not in LATER_NAMES:
            raise JobError(
                f"{entry.origin}: the {_display_name(kind)} {name!r} is built in. Rename yours."
            )
    return built_in | users


def find(kind: str, name: str, folder: Path, key: str) -> Entry:
    if name not in (known := entries(kind, folder)):
        raise JobError(f"there is no {_display_name(kind)} {name!r}. {nearest(name, known)}", key)
    return known[name]


def _installed(kind: str) -> Iterator[Entry]:
    for point in metadata.entry_points(group=f"orch.{kind}s"):
        package = point.dist.name if point.dist else point.module
        yield Entry(kind, point.name, point.value, package, f"{point.module}:{point.attr}")


def _in_folder(kind: str, folder: Path) -> Iterator[Entry]:
    seen: dict[str, str] = {}
    for path in sorted(filter(Path.is_file, folder.glob("[!.]*.py"))):
        for name, function in _decorated_in(path, kind):
            place = f"{path.name}:{function.lineno}"
            if seen.setdefault(name, place) != place:
                raise JobError(
                    f"{place}: the {_display_name(kind)} {name!r} is also at {seen[name]}."
                )
            about = _first_line(ast.get_docstring(function))
            yield Entry(kind, name, about, place, f"{path}:{function.name}")


def _decorated_in(path: Path, kind: str) -> Iterator[tuple[str, ast.FunctionDef]]:
    """Yield each top-level function that a file registers as `kind`, with its registered name."""
    try:
        source = path.read_bytes()
        body = ast.parse(source, str(path)).body if f"register.{kind}".encode() in source else []
    except SyntaxError as error:
        raise JobError(f"{path}:{error.lineno or 1}: SyntaxError: {error.msg}") from None
    except (OSError, ValueError) as error:
        raise JobError(f"can't read {path}: {error}") from None
    for function in (node for node in body if isinstance(node, ast.FunctionDef)):
        for decorator in function.decorator_list:
            called = decorator
            arguments: list[ast.expr] = []
            if isinstance(decorator, ast.Call):
                called = decorator.func
                arguments = [*decorator.args, *(keyword.value for keyword in decorator.keywords)]
            if ast.unparse(called).split(".")[-2:] != ["register", kind]:
                continue
            name = getattr(arguments[0], "value", None) if arguments else function.name
            if not isinstance(name, str):
                raise JobError(f"{path}:{decorator.lineno}: spell the name out, in quotes.")
            yield name, function


def _first_line(text: str | None) -> str:
    return (text or "").strip().partition("\n")[0]


def _display_name(kind: str) -> str:
    return kind.replace("_", " ")
