"""What is known of the training rows. It is the `data` that a `build` function may take."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from orchestrator.core.roles import Files
from orchestrator.core.tables.arrays import Array, to_numpy, to_table
from workers.data.blocks import Blocks, Columns, row_bytes
from workers.data.order import Stream, generator

EXAMPLE_ROWS = 7  # seldom also the number of columns, for which it could be mistaken
SAMPLE_ROWS = 4096
SAMPLE_BYTES = 16 << 20
MOST_DISTINCT = 100_000


@dataclass(frozen=True)
class Summary:
    """It is kept in the run folder, so that a model can be built again without the data."""

    rows: int
    sample: Columns  # rows drawn at random, for `adapt()`
    classes: dict[str, list[Any]] = field(default_factory=dict)  # of each whole-number label
    vocabularies: dict[str, list[str]] = field(default_factory=dict)  # of each column of text
    mean: Columns = field(default_factory=dict)  # of each column of numbers, shaped as one row
    std: Columns = field(default_factory=dict)

    # These come from the job, at each build.
    features: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    example: Columns = field(default_factory=dict)  # a few rows, after the transform

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape[1:] for name, array in self.sample.items()}

    @property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        return {name: array.dtype for name, array in self.sample.items()}

    @classmethod
    def brief(cls, data: Blocks) -> Self:
        """Only the first few rows: enough to build a model on."""
        first = data.load([next(block for block, rows in enumerate(data.counts) if rows)])
        return cls(data.rows, {name: array[:EXAMPLE_ROWS].copy() for name, array in first.items()})

    @classmethod
    def full(cls, data: Blocks, labels: list[str], seed: int) -> Self:
        """One pass over every row."""
        first = cls.brief(data).sample
        size = min(data.rows, SAMPLE_ROWS, max(2, SAMPLE_BYTES // row_bytes(first)))
        chosen = np.sort(generator(seed, Stream.SAMPLE).choice(data.rows, size, replace=False))
        moments = {name: _Moments() for name, a in first.items() if a.dtype.kind in "biuf"}
        words: dict[str, set[Any]] = {n: set() for n, a in first.items() if type(a.flat[0]) is str}
        classes: dict[str, set[Any]] = {
            name: set() for name in labels if name in first and first[name].dtype.kind in "biu"
        }
        samples, start = [], 0
        for block in np.flatnonzero(data.counts).tolist():
            columns, stop = data.load([block]), start + data.counts[block]
            here = chosen[(start <= chosen) & (chosen < stop)] - start
            samples.append({name: array[here] for name, array in columns.items()})
            for name, running in moments.items():
                running.add(columns[name])
            for distinct in words, classes:
                for name in list(distinct):
                    distinct[name] |= set(columns[name].ravel().tolist()) - {None}
                    if len(distinct[name]) > MOST_DISTINCT:
                        del distinct[name]
            start = stop
        return cls(
            data.rows,
            sample={name: np.concatenate([part[name] for part in samples]) for name in first},
            classes={name: sorted(values) for name, values in classes.items()},
            vocabularies={name: sorted(values) for name, values in words.items()},
            mean={name: np.asarray(m.mean) for name, m in moments.items()},
            std={name: np.asarray(np.sqrt(m.squares / m.count)) for name, m in moments.items()},
        )

    def to_files(self) -> Files:
        table, sink = to_table(self.sample, "the sample"), pa.BufferOutputStream()
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        about = {
            key: getattr(self, key) for key in ("rows", "classes", "vocabularies", "mean", "std")
        }
        text = json.dumps(about, default=np.ndarray.tolist)
        return {"summary.json": text.encode(), "sample.arrow": sink.getvalue().to_pybytes()}

    @classmethod
    def from_files(cls, files: Files) -> Self:
        about = json.loads(files["summary.json"])
        for key in "mean", "std":
            about[key] = {name: np.array(values) for name, values in about[key].items()}
        table = pa.ipc.open_file(files["sample.arrow"]).read_all()
        return cls(sample={n: to_numpy(table[n]).copy() for n in table.column_names}, **about)


class _Moments:
    """A running mean and sum of squared deviations, by Chan's update."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0.0
        self.squares: Any = 0.0

    def add(self, rows: Array) -> None:
        values, total = rows.astype(np.float64), self.count + len(rows)
        shift = values.mean(axis=0) - self.mean
        self.squares += values.var(axis=0) * len(rows) + shift**2 * self.count * len(rows) / total
        self.mean += shift * len(rows) / total
        self.count = total
