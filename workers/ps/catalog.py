"""The tables that the parameter servers keep, and how their rows are divided.

Row `id` of every table belongs to unit `id % units`, which spreads the frequent ids however they
are numbered. Initial values and checkpoints are made per unit, so they don't depend on the number
of servers. Server `unit % servers` keeps a unit.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from safetensors import numpy as safetensors

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.text import gib
from workers.ps.optimizers import UpdateRule

UNIT_BYTES = 64 << 20  # at most
_UNIT_MULTIPLE = 24  # most numbers of servers divide this, so each gets as many units


@dataclass(frozen=True)
class Initializer:
    """The distribution of a table's initial values."""

    kind: Literal["constant", "uniform", "normal", "truncated"] = "constant"
    centre: float = 0.0
    spread: float = 0.0  # half the range; or the deviation, before any truncation
    seed: int = 0

    def __post_init__(self) -> None:
        """JSON can't hold NumPy's numbers."""
        vars(self).update(centre=float(self.centre), spread=float(self.spread))

    def draw(self, random: np.random.Generator, size: int) -> Array:
        if self.kind == "constant":
            return np.full(size, self.centre, np.float32)
        if self.kind == "uniform":
            return self.centre + self.spread * (2 * random.random(size, np.float32) - 1)
        values = random.standard_normal(size, np.float32)
        while self.kind == "truncated":
            outliers = np.flatnonzero(np.abs(values) > 2)
            if not len(outliers):
                break
            values[outliers] = random.standard_normal(len(outliers), np.float32)
        return self.centre + self.spread * values


@dataclass(frozen=True)
class Table:
    name: str
    rows: int
    width: int
    start: Initializer
    rule: UpdateRule
    is_embedding: bool = True  # in async mode, the dense variables are packed into tables too

    @property
    def nbytes(self) -> int:
        """The size of the weights and of the optimizer's slots."""
        return 4 * self.rows * self.width * (1 + len(self.rule.slots))


@dataclass(frozen=True)
class Catalog:
    tables: tuple[Table, ...]

    @cached_property
    def units(self) -> int:
        total = sum(table.nbytes for table in self.embeddings.tables)
        return _UNIT_MULTIPLE * max(1, -(-total // (_UNIT_MULTIPLE * UNIT_BYTES)))

    @property
    def embeddings(self) -> Catalog:
        """The embedding tables, which come first. Inference needs only these."""
        return Catalog(tuple(table for table in self.tables if table.is_embedding))

    def bytes_on(self, server: int, servers: int, with_slots: bool) -> float:
        sizes = (t.nbytes if with_slots else 4 * t.rows * t.width for t in self.tables)
        return sum(sizes) * len(range(server, self.units, servers)) / self.units

    def too_large(self, problem: str) -> JobError:
        largest = sorted(self.tables, key=lambda table: -table.nbytes)[:5]
        total = sum(table.nbytes for table in self.tables)
        sizes = "; ".join(f"{t.name}, {t.rows:,} x {t.width}: {gib(t.nbytes)}" for t in largest)
        return JobError(
            f"the tables take {gib(total)} with the optimizer's slots ({sizes}). "
            f"{problem} Raise ps.shards and add nodes, or use smaller tables or fewer slots.",
            "ps.shards",
        )

    def segment(self, blocks: list[Array]) -> bytes:
        """Encode one unit, with this catalog. Each table's block is [rows, 1 + slots, width]."""
        text = json.dumps([asdict(table) for table in self.tables]).encode()
        arrays = {"catalog": np.frombuffer(text, np.uint8)}
        data: bytes = safetensors.save(arrays | {str(i): block for i, block in enumerate(blocks)})
        return data

    def ids(self, table: Table, unit: int) -> Array:
        """The ids in a unit. The unit's block may have one more row, as padding."""
        return np.arange(unit, table.rows, self.units)


def encode_changes(changes: list[tuple[Array, Array]]) -> bytes:
    """A segment that follows a unit's whole one. Each table has some rows' indices and values."""
    arrays = {f"rows.{index}": rows for index, (rows, _) in enumerate(changes)}
    arrays |= {str(index): values for index, (_, values) in enumerate(changes)}
    data: bytes = safetensors.save(arrays)
    return data


def decode_changes(segment: bytes) -> list[tuple[Array, Array]]:
    arrays = safetensors.load(segment)
    return [(arrays[f"rows.{index}"], arrays[str(index)]) for index in range(len(arrays) // 2)]


def decode_segment(segment: bytes) -> tuple[Catalog, list[Array]]:
    arrays = safetensors.load(segment)
    tables = tuple(
        Table(**each | {"start": Initializer(**each["start"]), "rule": UpdateRule(**each["rule"])})
        for each in json.loads(arrays["catalog"].tobytes())
    )
    return Catalog(tables), [arrays[str(index)] for index in range(len(tables))]
