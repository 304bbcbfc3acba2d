"""Reading a `Dataset`, a `PyDataset` or a generator as tables, without importing TensorFlow."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from itertools import count, islice
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats import pipelines
from orchestrator.formats.arrays import Array, ragged, to_arrow
from orchestrator.formats.in_memory import to_table
from orchestrator.formats.tfrecord import is_text

_TABLE_ROWS = 256  # the size of a table, unless the Dataset has batches of its own
_REREAD_ROWS = 1024  # how many rows of a second pass are compared with the first


Elements = Callable[[Any], Iterator[Any]]  # reads one pass over a Dataset, as NumPy's arrays


def _as_numpy(dataset: Any) -> Iterator[Any]:
    yield from dataset.as_numpy_iterator()


def tables_of(
    rows: Any,
    origin: str,
    warn: Callable[[str], object] | None = warnings.warn,
    elements: Elements = _as_numpy,
    may_be_endless: bool = False,
) -> Iterator[pa.Table]:
    """Convert whatever a source function returned to tables. A Dataset is never held whole.

    `warn` is called if the rows may change from pass to pass. None skips that check.
    """
    if not (hasattr(rows, "element_spec") or _is_python_input(rows)):
        yield to_table(rows, origin)
        return
    if is_endless(rows) and not may_be_endless:
        raise JobError(
            f"{origin} gives a Dataset that never ends. Leave out repeat(), or its generator's "
            "`while True`; or end it with take(n). A function in data.train may give an endless "
            "one if the job sets train.steps."
        )
    if _is_python_input(rows):
        batches = _python_batches(rows, origin)
        if warn:
            warn(random_rows_warning(origin))
    else:
        batches = _batches(rows, origin, elements)
        if warn and pipelines.draws_anew(rows):
            warn(random_rows_warning(origin))
        elif warn and pipelines.may_vary(rows):
            batches = _batches_then_recheck(rows, origin, warn)
    is_text_column: dict[str, bool] = {}  # the first batch decides this for each column of bytes
    for columns in batches:
        if len(set(map(len, columns.values()))) > 1:
            sizes = ", ".join(f"{name} has {len(array)}" for name, array in columns.items())
            raise JobError(
                f"{origin} gives a batch whose parts have different numbers of rows ({sizes}), but "
                "a job's source is one table. `orch run` trains such a script as it is."
            )
        table = pa.table({name: to_arrow(array) for name, array in columns.items()})
        for index, (name, array) in enumerate(columns.items()):
            is_bytes = array.dtype == object and isinstance(array.flat[0], bytes)
            if is_bytes and is_text_column.setdefault(name, all(map(is_text, array.flat))):
                decode = np.vectorize(lambda each: each.decode(errors="replace"), [object])
                table = table.set_column(index, name, to_arrow(decode(array)))
        yield table


def is_endless(rows: Any) -> bool:
    if hasattr(rows, "element_spec"):
        return pipelines.is_endless(rows)
    if inspect.isgenerator(rows):
        return pipelines.never_returns(rows.gi_code)
    return _is_python_input(rows) and getattr(rows, "num_batches", 0) is None


def _is_python_input(rows: Any) -> bool:
    """Is it a generator or a `PyDataset`? As in `fit`, each of their elements is a batch."""
    return isinstance(rows, Iterator) or hasattr(rows, "on_epoch_end")


def _python_batches(rows: Any, origin: str) -> Iterator[dict[str, Array]]:
    def columns(element: Any) -> dict[str, Array]:
        whole = tuple(element) if isinstance(element, list) else element
        return {name: np.asarray(value) for name, value in _columns_of(whole, origin).items()}

    if isinstance(rows, Iterator):
        yield from map(columns, rows)
        return
    rows.on_epoch_end()  # `fit` calls this before its first epoch too
    rows.on_epoch_begin()
    for index in count() if rows.num_batches is None else range(rows.num_batches):
        yield columns(rows[index])


def unused_weights(rows: Any, origin: str, data: Mapping[str, Any]) -> list[str]:
    """Return a warning if `fit` would take sample weights from the rows, but the job takes none.

    A job with no label gets no warning: its third element may well be a triplet's last image.
    """
    element = getattr(rows, "element_spec", None)
    if not isinstance(element, tuple) or len(element) != 3:
        return []
    if data.get("weight") or not data.get("label"):
        return []
    names = list(_columns_of(((), (), element[2]), origin))
    listed = [name for key in ("features", "exclude") for name in np.ravel(data.get(key) or [])]
    if not set(names).isdisjoint(listed):
        return []
    return [
        f"{origin} gives a Dataset of (x, y, weight), but the job sets no data.weight, so its rows "
        f"are not weighted as in `fit`. Set data.weight: [{', '.join(names)}]; or if these are not "
        "weights, name them in data.features or data.exclude."
    ]


def _batches_then_recheck(
    rows: Any, origin: str, warn: Callable[[str], object]
) -> Iterator[dict[str, Array]]:
    """Yield the batches. Then start a second pass, and warn if it has a row the first lacked."""
    row_hashes = _row_hasher(rows, origin)
    seen = [np.zeros(0, np.int64)]
    for columns in _batches(rows, origin):
        seen.append(np.fromiter(row_hashes(columns), np.int64))
        yield columns
    second_pass = (each for columns in _batches(rows, origin) for each in row_hashes(columns))
    if not np.isin(list(islice(second_pass, _REREAD_ROWS)), np.concatenate(seen)).all():
        warn(random_rows_warning(origin))


def random_rows_warning(origin: str) -> str:
    return (
        f"{origin} may give other rows on each pass. `fit` would draw new ones in each epoch, but "
        "here orch reads it once and keeps those. It is read anew if a function in data.train "
        "gives it, and the job has no data.eval_fraction, data.balance or async ps."
    )


def _row_hasher(rows: Any, origin: str) -> Callable[[dict[str, Array]], Iterator[int]]:
    """A row's hash leaves out padding, which depends on the other rows of its batch."""
    specs = _columns_of(rows.element_spec, origin)
    uneven = {name for name, spec in specs.items() if not spec.shape[1:].is_fully_defined()}
    padding = pipelines.padding_values(rows)

    def content(name: str, cell: Any) -> Any:
        values = np.asarray(cell, object if isinstance(cell, bytes) else None).ravel()
        if values.dtype == object:
            return tuple(value for value in values if value not in padding)
        if name in uneven:
            values = values[~np.isin(values, [p for p in padding if not isinstance(p, bytes)])]
        return values.tobytes()

    def row_hashes(columns: dict[str, Array]) -> Iterator[int]:
        for cells in zip(*columns.values(), strict=True):
            yield hash(tuple(map(content, columns, cells)))

    return row_hashes


def _batches(rows: Any, origin: str, elements: Elements = _as_numpy) -> Iterator[dict[str, Array]]:
    specs = _columns_of(rows.element_spec, origin)
    for name, spec in specs.items():
        if type(spec).__name__ != "TensorSpec":
            raise JobError(
                f"{origin}: {name!r} is not a plain tensor. Make it one, as with to_tensor()."
            )
    if _is_batched(rows, list(specs.values())):
        yield from (_columns_of(batch, origin) for batch in elements(rows))
    elif all(spec.shape.is_fully_defined() for spec in specs.values()):
        yield from (_columns_of(batch, origin) for batch in elements(rows.batch(_TABLE_ROWS)))
    else:
        singles = (_columns_of(element, origin) for element in elements(rows))
        while chunk := list(islice(singles, _TABLE_ROWS)):
            yield {name: _stack_or_ragged([element[name] for element in chunk]) for name in specs}


def _stack_or_ragged(values: list[Any]) -> Array:
    arrays = [np.asarray(value, object if isinstance(value, bytes) else None) for value in values]
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else ragged(arrays)


def _is_batched(rows: Any, specs: list[Any]) -> bool:
    """Are the elements batches? The last batch or unbatch stage decides, or else the shapes."""
    if any(spec.shape.rank == 0 for spec in specs):
        return False
    for stage in pipelines.stages(rows):
        name = type(stage).__name__.lower()
        if "batch" in name:
            return "unbatch" not in name
    if len(specs) < 2:
        return False
    first_axes_vary = all(spec.shape[:1].as_list() == [None] for spec in specs)
    return first_axes_vary and any(spec.shape.rank > 1 for spec in specs)


def _columns_of(element: Any, origin: str) -> dict[str, Any]:
    """Flatten an element to named columns: a dict by its keys, and a tuple as x, y and weight."""

    def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from leaves(item, str(key))
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                yield from leaves(item, f"{name}_{index}")
        else:
            yield name, value

    parts = element if isinstance(element, tuple) else (element,)
    found = [
        leaf
        for part, name in zip(parts, ["x", "y", "weight"], strict=False)
        for leaf in leaves(part, name)
    ]
    if len(parts) > 3 or len(dict(found)) < len(found):
        raise JobError(
            f"{origin}: map the Dataset to a dict, with a name of its own for each column."
        )
    return dict(found)
