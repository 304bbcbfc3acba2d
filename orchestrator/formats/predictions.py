"""Writing a model's outputs, beside the columns that are kept from its input."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats import readers, writers
from orchestrator.formats.arrays import Array, to_arrow
from orchestrator.formats.discovery import expand


def write(
    path: Path,
    outputs: Iterable[dict[str, Array]],
    sources: list[str],
    keep: list[str],
    encoding: str | None = None,
) -> int:
    """Write the outputs beside the `keep` columns of the input. Return the number of rows.

    The kept columns are read again from the sources, so that they keep their original types.
    """
    files = expand(sources, encoding=encoding)
    inputs = (t for file in files for t in readers.read(file, keep, as_ids=True))
    rows = 0

    def tables() -> Iterator[pa.Table]:
        nonlocal rows
        pending: list[pa.Table] = []  # input rows that are read, but not yet written
        for arrays in outputs:
            count = len(next(iter(arrays.values())))
            rows += count
            columns = {name: to_arrow(_drop_unit_axis(array)) for name, array in arrays.items()}
            if keep:
                while sum(map(len, pending)) < count:
                    pending.append(next(inputs))
                joined = pa.concat_tables(pending, promote_options="permissive")
                kept = joined.slice(0, count)
                pending = [joined.slice(count)]
                # An output often has the same name as its label, so avoid a clash.
                named = {
                    f"{name}_prediction" if name in keep else name: column
                    for name, column in columns.items()
                }
                columns = {name: kept[name] for name in keep} | named
            yield pa.table(columns)

    try:
        writers.write(path, tables())
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise JobError(f"can't write the kept columns to {path}: {error}") from None
    return rows


def _drop_unit_axis(array: Array) -> Array:
    return array[:, 0] if array.shape[1:] == (1,) else array
