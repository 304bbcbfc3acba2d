"""A quick look at the first files of a job's sources. The workers check the rest, and functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from orchestrator.core import columns
from orchestrator.core.code import Code
from orchestrator.core.errors import JobError
from orchestrator.core.problems import Parallel, Problem
from orchestrator.core.references import is_function, is_uri
from orchestrator.core.spec import Spec

_FIRST = 8  # files of a source


def check(spec: Spec, code: Code, tables: Mapping[str, Any], open_uris: bool) -> None:
    """`tables` has the rows that were given as objects, by their references."""
    needed: list[str] | None = None
    for key in "train", "eval":
        for index, source in enumerate(getattr(spec.data, key) or []):
            if is_uri(source) and not open_uris:
                continue
            with _blaming(f"data.{key}.{index}"):
                headers = _headers(source, tables, bool(spec.data.image))
            for origin, names in headers.items():
                needed = needed or columns.columns_to_read(spec.data, code, names, origin)
                spare = spec.data.exclude or [] if key == "eval" else []
                columns.require([n for n in needed if n not in spare], names, origin, f"data.{key}")
    for index, problem in enumerate(spec.problems or []):
        if open_uris or not any(map(is_uri, problem.sources().values())):
            _check_problem(problem, tables, f"problems.{index}")


def _headers(source: str, tables: Mapping[str, Any], has_size: bool) -> dict[str, list[str]]:
    from orchestrator.core.tables.files import expand
    from orchestrator.core.tables.readers import column_names

    if source in tables:
        return {"the table": tables[source].column_names}
    files = [] if is_function(source) else expand([source])[:_FIRST]
    if not has_size and (folder := next((f for f in files if f.kind == "images"), None)):
        raise JobError(
            f"{folder.name} holds images. Give their size, like data.image: {{size: 64}}."
        )
    return {file.name: column_names(file) for file in files}


def _check_problem(problem: Problem, tables: Mapping[str, Any], prefix: str) -> None:
    from orchestrator.core.tables import texts

    for key, source in problem.sources().items():
        is_plain = isinstance(getattr(problem, key.partition(".")[0]), Parallel)
        names = [] if is_plain else texts.columns_of(problem)
        with _blaming(f"{prefix}.{key}"):
            if source in tables:
                texts.require(names, tables[source].column_names, "the table")
            elif not is_function(source):
                for file in texts.files([source], names)[:_FIRST]:
                    texts.check(file, names, is_plain)


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except JobError as error:
        raise JobError(str(error), key) from None
