"""A finite `tf.data.Dataset` as tables. This needs no import of TensorFlow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.core.errors import JobError
from orchestrator.core.tables.arrays import Array, ragged, to_arrow, to_table
from orchestrator.core.tables.tfrecord import is_text

_ROWS = 256  # in a table, unless the data set comes in batches
_INFINITE = -1


def tables_of(rows: Any, origin: str) -> Iterator[pa.Table]:
    """What a function returned, of any kind. A data set is never held whole."""
    if not hasattr(rows, "element_spec"):
        yield to_table(rows, origin)
        return
    if rows.cardinality() == _INFINITE or any(
        getattr(s, "_count", 0) == _INFINITE for s in _stages(rows) if "Repeat" in type(s).__name__
    ):
        raise JobError(f"{origin} gives a Dataset that never ends. Leave out repeat().")
    texts: dict[str, bool] = {}
    for columns in _batches(rows, origin):
        table = pa.table({name: to_arrow(array) for name, array in columns.items()})
        for index, (name, array) in enumerate(columns.items()):
            is_bytes = array.dtype == object and isinstance(array.flat[0], bytes)
            if is_bytes and texts.setdefault(name, all(map(is_text, array.flat))):
                decode = np.vectorize(lambda each: each.decode(errors="replace"), [object])
                table = table.set_column(index, name, to_arrow(decode(array)))
        yield table


def _batches(rows: Any, origin: str) -> Iterator[dict[str, Array]]:
    specs = _named(rows.element_spec, origin)
    if odd := next(
        (name for name, spec in specs.items() if type(spec).__name__ != "TensorSpec"), None
    ):
        raise JobError(
            f"{origin}: {odd!r} is not a plain tensor. Make it one, as with to_tensor()."
        )
    if _is_batched(rows, list(specs.values())):
        yield from (_named(batch, origin) for batch in rows.as_numpy_iterator())
    elif all(spec.shape.is_fully_defined() for spec in specs.values()):
        yield from (_named(batch, origin) for batch in rows.batch(_ROWS).as_numpy_iterator())
    else:
        elements = (_named(element, origin) for element in rows.as_numpy_iterator())
        while some := list(islice(elements, _ROWS)):
            yield {name: _stacked([element[name] for element in some]) for name in specs}


def _stacked(values: list[Any]) -> Array:
    arrays = [np.asarray(value, object if isinstance(value, bytes) else None) for value in values]
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else ragged(arrays)


def _is_batched(rows: Any, specs: list[Any]) -> bool:
    """By its last stage that batches or unbatches; or if it has none, by its shapes."""
    if any(spec.shape.rank == 0 for spec in specs):
        return False
    for stage in _stages(rows):
        if "batch" in (name := type(stage).__name__.lower()):
            return "unbatch" not in name
    return (
        bool(specs[1:])
        and all(s.shape[:1].as_list() == [None] for s in specs)
        and any(s.shape.rank > 1 for s in specs)
    )


def _stages(rows: Any) -> Iterator[Any]:
    """From the last back to the first."""
    yield rows
    for before in rows._inputs():
        yield from _stages(before)


def _named(element: Any, origin: str) -> dict[str, Any]:
    """A dict's keys are columns. A tuple is x, y and weight, as `fit` takes them."""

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
