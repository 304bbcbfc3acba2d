"""A summary of the training rows. It is the `data` argument that a `build` function may take."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

import numpy as np
import pyarrow as pa

from orchestrator.errors import JobError, nearest
from orchestrator.formats import sparse
from orchestrator.formats.arrays import to_numpy
from orchestrator.formats.in_memory import to_table
from orchestrator.protocols import RUN_FORMAT, Files
from workers.data.blocks import Blocks, Columns, joined, row_bytes, rows_of
from workers.data.order import Stream, generator
from workers.data.statistics import FEW_DISTINCT, LONGEST_ID, MOST_DISTINCT, gathered

EXAMPLE_ROWS = 7  # seldom equal to the number of columns, so the two axes aren't confused
SAMPLE_ROWS = 4096
SAMPLE_BYTES = 16 << 20


class NotListed(JobError, KeyError):
    __str__ = JobError.__str__  # a KeyError would quote its message


class Listed(dict[str, list[Any]]):
    """The distinct values of each column. Looking up any other column explains why it has none."""

    def __missing__(self, name: str) -> list[Any]:
        raise NotListed(
            f"the values of column {name!r} are not listed. data.vocabularies has the columns of "
            f"text, and data.classes the labels of text or whole numbers, with up to "
            f"{MOST_DISTINCT:,} values each; for more, use a Hashing layer. Set data.dtypes: "
            f"{{{name}: string}} if it is read as numbers; or if its values average over "
            f"{LONGEST_ID} characters, and are streamed or over {FEW_DISTINCT:,}. "
            f"{nearest(name, self)}".strip(),
            "model",
        )


@dataclass(frozen=True)
class Summary:
    """Statistics of the training rows, stored in the run so a model can be rebuilt without them."""

    rows: int
    sample: Columns  # rows drawn at random, for `adapt()`
    # The sorted values of each label of text or whole numbers.
    classes: dict[str, list[Any]] = field(default_factory=dict)
    counts: dict[str, list[int]] = field(default_factory=dict)  # of each of those classes
    vocabularies: dict[str, list[str]] = field(default_factory=dict)  # of each column of text
    mean: Columns = field(default_factory=dict)  # of each column of numbers, shaped as one row
    std: Columns = field(default_factory=dict)
    longest: dict[str, int] = field(default_factory=dict)  # of each column of uneven lists
    large: list[str] = field(default_factory=list)  # columns of integers that float32 would round
    one_hot_counts: dict[str, list[int]] = field(default_factory=dict)  # of each one-hot label

    # For the `indices` of each pair of sparse columns: one more than the largest.
    sparse_sizes: dict[str, int] = field(default_factory=dict)

    # How the training rows were read. Rows for evaluation and prediction must be read the same way.
    masks: list[str] = field(default_factory=list)  # the labels that were found to be masks
    units: dict[str, str] = field(default_factory=dict)  # of the times that became numbers
    run_format: int = RUN_FORMAT  # not stored: the run's folder has it

    # These come from the job, at each build.
    features: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    example: Columns = field(default_factory=dict)  # a few rows, after the transform

    def __post_init__(self) -> None:
        for key in "classes", "vocabularies":
            object.__setattr__(self, key, Listed(getattr(self, key)))
        if self.run_format == 1:  # such a run took sparse rows for any other lists
            object.__setattr__(self, "sparse_sizes", {})

    @property
    def shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {
            n: (None, *a[0].shape[1:]) if n in self.longest else a.shape[1:]
            for n, a in self.sample.items()
        }

    @property
    def dtypes(self) -> dict[str, np.dtype[Any]]:
        return {name: array.dtype for name, array in self.sample.items()}

    @classmethod
    def brief(cls, data: Blocks) -> Self:
        """A summary of only the first few rows, which is enough to build most models."""
        at_hand = data.sample
        first = at_hand.load([next(block for block, rows in enumerate(at_hand.counts) if rows)])
        sample = {name: array[:EXAMPLE_ROWS].copy() for name, array in first.items()}
        return cls(data.rows, sample, longest=data.longest, large=data.large)

    @classmethod
    def full(
        cls,
        data: Blocks,
        labels: list[str],
        seed: int,
        with_sample: bool = True,
        held_out: Blocks | None = None,
        declared: Collection[str] = (),
        most_distinct: int = MOST_DISTINCT,
    ) -> Self:
        """Summarise every row in one pass. Classes found only in `held_out` are included."""
        first = cls.brief(data).sample
        if with_sample:
            sample_rows = min(SAMPLE_ROWS, max(2, SAMPLE_BYTES // row_bytes(first)))
        else:
            sample_rows = EXAMPLE_ROWS
        random = generator(seed, Stream.SAMPLE)
        chosen = np.sort(random.choice(data.rows, min(data.rows, sample_rows), replace=False))
        samples = []

        def read_and_sample() -> Iterator[Columns]:
            for block, start in enumerate(accumulate(data.counts[:-1], initial=0)):
                if data.counts[block]:
                    here = chosen[(start <= chosen) & (chosen < start + data.counts[block])] - start
                    columns = data.load([block])
                    samples.append(rows_of(columns, here))
                    yield columns

        found = gathered(read_and_sample(), labels, declared, most_distinct)
        tallies = {name: each.values for name, each in found.items() if each.values}
        classes = {name: set(tallies[name]) for name in labels if name in tallies}
        if held_out and classes:
            blocks = (
                held_out.load([b], list(classes)) for b, rows in enumerate(held_out.counts) if rows
            )
            for name, each in gathered(blocks, labels, declared, most_distinct).items():
                classes[name] |= set(each.values or ())
        numbers = {
            name: each for name, each in found.items() if each.kind in ("bool", "int", "float")
        }
        return cls(
            data.rows,
            sample={name: joined([part[name] for part in samples]) for name in first},
            classes={name: sorted(values) for name, values in classes.items()},
            counts={
                n: [tallies[n][v] for v in sorted(classes[n])]
                for n in classes
                if found[n].shape in ((), (1,))
            },
            vocabularies={
                n: sorted(classes.get(n, v)) for n, v in tallies.items() if found[n].kind == "text"
            },
            mean={name: np.asarray(each.mean) for name, each in numbers.items()},
            std={name: each.std for name, each in numbers.items()},
            longest=data.longest,
            large=data.large,
            one_hot_counts={
                name: counts for name, each in found.items() if (counts := each.one_hot_counts)
            },
            sparse_sizes={
                name: int(found[name].high) + 1
                for name in sparse.pairs_in(numbers)
                if found[name].kind == "int" and found[name].shape and found[name].low >= 0
            },
        )

    def to_files(self) -> Files:
        table = to_table(self.sample, "the sample")
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, table.schema) as writer:
            writer.write_table(table)
        stored = ["rows", "classes", "counts", "vocabularies", "mean", "std", "longest"]
        stored += ["large", "one_hot_counts", "masks", "units"]
        if self.sparse_sizes:
            stored.append("sparse_sizes")
        about = {key: getattr(self, key) for key in stored}
        text = json.dumps(about, default=np.ndarray.tolist)
        return {"summary.json": text.encode(), "sample.arrow": sink.getvalue().to_pybytes()}

    @classmethod
    def from_files(cls, files: Files, run_format: int = RUN_FORMAT) -> Self:
        about = json.loads(files["summary.json"])
        for key in "mean", "std":
            about[key] = {name: np.array(values) for name, values in about[key].items()}
        table = pa.ipc.open_file(files["sample.arrow"]).read_all()
        sample = {name: to_numpy(table[name], masks_from=0).copy() for name in table.column_names}
        return cls(sample=sample, run_format=run_format, **about)
