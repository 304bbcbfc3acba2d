"""A quick check of a job's data sources, before the run starts.

It opens only the first few files of each. The workers check the other files, and the sources that
are functions.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from orchestrator.bundle.code import Code
from orchestrator.errors import JobError
from orchestrator.formats import columns
from orchestrator.formats.columns import Header
from orchestrator.references import is_function, is_uri
from orchestrator.spec.data import Data
from orchestrator.spec.job import Spec
from orchestrator.spec.problems import Parallel, Problem

_FILES_CHECKED = 8  # of each source


def check(
    spec: Spec, code: Code, tables: Mapping[str, Any], open_uris: bool, run_format: int
) -> None:
    """Check that the sources have the job's columns.

    `tables` maps references to the tables that were passed as Python objects. Sources that are URIs
    are skipped unless `open_uris` is set.
    """
    data = spec.data
    needed: list[str] | None = None
    for key, sources in data.sources().items():
        for index, source in enumerate(sources):
            if is_uri(source) and not open_uris:
                continue
            with _errors_at(f"data.{key}.{index}"):
                headers = _headers(source, tables, data, run_format, key == "train")
            for origin, header in headers.items():
                if needed is None:
                    # Whether these are features depends on the model, so the workers check them.
                    optional = columns.not_named(data, code, [*header.index, *header.partitions])
                    chosen = columns.columns_to_read(data, code, header.names, origin)
                    needed = [name for name in chosen if name not in optional]
                excluded = [] if key == "train" else data.exclude or []
                required = [name for name in needed if name not in excluded]
                columns.require(required, header.names, origin, f"data.{key}")
    for index, problem in enumerate(spec.problems or []):
        if open_uris or not any(map(is_uri, problem.sources().values())):
            _check_problem(problem, tables, f"problems.{index}", data.encoding, run_format)


def _headers(
    source: str, tables: Mapping[str, Any], data: Data, run_format: int, is_training: bool
) -> dict[str, Header]:
    from orchestrator.formats import readers
    from orchestrator.formats.discovery import expand
    from orchestrator.formats.row_groups.files import check_can_stream
    from orchestrator.formats.splits import check_one_split

    if source in tables:
        return {"the table": Header(tables[source].column_names)}
    if is_function(source):
        return {}
    files = expand([source], encoding=data.encoding, run_format=run_format)
    check_one_split(source, files)
    if data.stream and is_training:
        check_can_stream(files)
    if not data.image and files[0].kind == "images":
        raise JobError(f"{source} holds images. Give their size, like data.image: {{size: 64}}.")
    if not data.audio and files[0].kind == "audio":
        raise JobError(f"{source} holds audio. Set data.audio, like {{sample_rate: 16000}}.")
    return {file.name: readers.header(file) for file in files[:_FILES_CHECKED]}


def _check_problem(
    problem: Problem, tables: Mapping[str, Any], prefix: str, encoding: str | None, run_format: int
) -> None:
    from orchestrator.formats import texts
    from orchestrator.formats.splits import check_one_split

    for key, source in problem.sources().items():
        is_parallel = isinstance(getattr(problem, key.partition(".")[0]), Parallel)
        names = [] if is_parallel else texts.columns_of(problem)
        with _errors_at(f"{prefix}.{key}"):
            if source in tables:
                texts.require(names, tables[source].column_names, "the table")
            elif not is_function(source):
                files = texts.files([source], names, encoding, run_format)
                check_one_split(source, files)
                for file in files[:_FILES_CHECKED]:
                    texts.check(file, names, is_parallel)


@contextmanager
def _errors_at(key: str) -> Iterator[None]:
    """Attribute any `JobError` in the block to the job key `key`."""
    try:
        yield
    except JobError as error:
        raise JobError(str(error), key) from None
