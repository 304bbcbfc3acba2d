"""The type of each column over all of a source's blocks, any of which may store a narrower one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array, is_ragged, items_of, ragged, to_arrow, to_numpy
from orchestrator.formats.integers import EXACT_IN_FLOAT64, Extent, converted
from workers.data.blocks import Columns, joined, length_of


@dataclass
class BlockTypes:
    dtypes: dict[str, np.dtype[Any]] = field(default_factory=dict)
    longest: dict[str, int] = field(default_factory=dict)  # of lists that differ in length
    extents: dict[str, Extent] = field(default_factory=dict)

    def learn(self, chunks: Iterable[tuple[str, Columns]]) -> Iterator[tuple[str, Columns]]:
        """Pass on the chunks, each with the name of its source, and record their types.

        Refuses a column whose kind of value changes between chunks.
        """
        kinds: dict[str, str] = {}
        lengths: dict[str, set[int]] = defaultdict(set)  # each column's least and greatest
        rows: dict[str, int] = defaultdict(int)  # so far, by source
        for origin, columns in chunks:
            for name, array in columns.items():
                lists: Any = []
                if is_ragged(array):
                    lists = array
                elif array.ndim > 1:
                    lists = array[:1]  # all rows have the same length
                if found := lengths[name] | set(map(len, lists)):
                    lengths[name] = {min(found), max(found)}
                    if len(lengths[name]) > 1 or not min(found):
                        self.longest[name] = max(found)
                items = max(lists, key=len) if found and len(lists) else array
                if not len(items) and name in kinds:
                    continue
                kind = _kind_of(items, is_list=len(lists) > 0)
                if kinds.setdefault(name, kind) != kind:
                    raise JobError(
                        f"{origin}: from row {rows[origin] + 1}, column {name!r} holds {kind}, but "
                        f"the rows before hold {kinds[name]}."
                    )
                self.dtypes[name] = np.result_type(items, self.dtypes.get(name, items))
                if items.dtype.kind in "biuf":
                    extent = Extent.of(items_of(array) if is_ragged(array) else array)
                    self.extents[name] = extent | self.extents.get(name, extent)
            rows[origin] += length_of(columns)
            yield origin, columns

    def keep_integers_exact(self) -> None:
        """Call this after the last chunk. Whole numbers that floats would round get 64 bits."""
        for name, extent in self.extents.items():
            if self.dtypes[name].kind == "f" and (wide := extent.wide_dtype()) is not None:
                self.dtypes[name] = wide

    def to_json(self) -> dict[str, Any]:
        return {
            "dtypes": {name: dtype.str for name, dtype in self.dtypes.items()},
            "longest": self.longest,
            "extents": {name: astuple(extent) for name, extent in self.extents.items()},
        }

    @classmethod
    def from_json(cls, index: dict[str, Any]) -> Self:
        dtypes = {name: np.dtype(dtype) for name, dtype in index["dtypes"].items()}
        extents = {name: Extent(*each) for name, each in index["extents"].items()}
        return cls(dtypes, index["longest"], extents)

    def arrays(self, tables: list[pa.Table], names: Sequence[str]) -> Columns:
        """Join blocks, and give each column its type."""
        found = {}
        wide = {name for name in names if self._exceeds_float64(name)} - set(self.longest)
        plain = [name for name in names if name not in self.longest and name not in wide]
        if plain:
            parts = [table.select(plain) for table in tables]
            schema = pa.unify_schemas([t.schema for t in parts], promote_options="permissive")
            whole = pa.concat_tables(
                t if t.schema == schema else t.cast(schema, False) for t in parts
            )
            found = {name: self._to_column_dtype(name, to_numpy(whole[name])) for name in plain}
        for name in wide:  # blocks may differ in type, and Arrow would join them as floats
            found[name] = joined(
                [self._to_column_dtype(name, to_numpy(table[name])) for table in tables]
            )
        for name in set(names) & set(self.longest):
            rows = (row for table in tables for row in to_numpy(table[name]))
            found[name] = ragged(self._to_column_dtype(name, row) for row in rows)
        return {name: found[name] for name in names}

    def _exceeds_float64(self, name: str) -> bool:
        return self.extents.get(name, Extent()).magnitude >= EXACT_IN_FLOAT64

    def _to_column_dtype(self, name: str, array: Array) -> Array:
        """Integers with gaps anywhere are masked in every block, so that all batches are alike."""
        array = converted(array, self.dtypes[name])
        has_gaps = array.dtype.kind in "iu" and self.extents.get(name, Extent()).has_gaps
        return np.ma.asarray(array) if has_gaps else array


def _kind_of(items: Array, is_list: bool) -> str:
    """Describe a column's values, given one of its lists or else all its rows."""
    kind = "numbers" if items.dtype.kind in "biuf" else "text"
    if not is_list:
        return kind
    return f"lists of {kind} of shape {items.shape[1:]}" if items.ndim > 1 else f"lists of {kind}"


def to_block(columns: Columns) -> pa.Table:
    """Booleans are stored as bytes, which Arrow can concatenate with another block's integers."""
    plain = {k: v.view(np.uint8) if v.dtype == bool else v for k, v in columns.items()}
    return pa.table({name: to_arrow(array) for name, array in plain.items()})
