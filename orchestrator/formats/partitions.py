"""Hive partitions: columns whose values are in the names of folders, as in `country=fr/`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import pyarrow as pa

from orchestrator.formats import cells
from orchestrator.formats.cells import ColumnTypes, Hints


@dataclass(frozen=True)
class Partition:
    """One partition column of one file."""

    name: str
    value: str | None
    values: tuple[str | None, ...]  # the values in all the source's files, which decide the type

    def column(self, rows: int, hints: Hints) -> pa.Array:
        """Repeat the value for `rows` rows. Its type is inferred as for a column of a CSV."""
        types = ColumnTypes([self.name], hints)
        types.narrow({self.name: pa.array(self.values, pa.string())})
        kind = found if (found := types.kind(self.name)) in _PLAIN_KINDS else "text"
        return pa.repeat(cells.convert(pa.array([self.value], pa.string()), kind)[0], rows)


# Programs name these folders, so a comma in a name is never a decimal mark.
_PLAIN_KINDS = ("integer", "int64", "uint64", "1.234", "float", "boolean")


def partitions_of(paths: Sequence[str]) -> list[tuple[Partition, ...]]:
    """Return the partitions of each file, given the files' paths relative to their source."""
    from pyarrow import dataset

    folders = (folder for path in paths for folder in path.split("/")[:-1])
    keys = dict.fromkeys(unquote(name.partition("=")[0]) for name in folders if "=" in name[1:])
    hive = dataset.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
    parsed = [dataset.get_partition_keys(hive.parse(path)) for path in paths]
    values = {key: tuple({each.get(key): None for each in parsed}) for key in keys}
    return [tuple(Partition(key, each.get(key), values[key]) for key in keys) for each in parsed]
