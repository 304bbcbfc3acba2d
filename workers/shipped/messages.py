"""What a script's process and its workers send each other.

The script appends **orders** to one journal, and every worker carries all of them out, in that
order. An order's index in the journal is its **position**. Variables, lookup tables and graphs are
named by their indices in the `ShippedStep`.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

from orchestrator.formats.arrays import Array
from workers.whole_batch.segments import Segments

Values = dict[int, Array]  # of variables, by their indices
TensorType = tuple[tuple[int, ...], str]  # a shape and a dtype


@dataclass(frozen=True)
class ShippedGraph:
    name: str
    functions: list[bytes]  # `FunctionDef`s: those that it calls, and then its own
    input_types: list[str]  # the names of their dtypes
    output_types: list[str]
    is_repeatable: bool  # it may run once more, unnoticed, but for the variables that it writes
    writes_variables: bool
    # Each captured input is a constant, or the index of a resource. Tables follow the variables.
    captured: list[Array | int]
    compiled: ShippedGraph | None = None  # the same under XLA
    segments: Segments | None = None  # with collectives, these take the place of `functions`


@dataclass(frozen=True)
class ShippedStage:
    apply: ShippedGraph
    outputs: list[TensorType]  # of a shard with no rows, which adds zeros
    metric_count: int  # the first output starts with this many metric sums


@dataclass(frozen=True)
class ShippedStep:
    """All of a step that doesn't depend on the batch's shape. See `programs/step_graphs.py`."""

    modules: list[str]  # to import, for the operations that they register
    variables: list[TensorType]
    tables: list[tuple[Array, Array]]  # the keys and the values of each
    stages: list[ShippedStage]
    loss_terms: int | None
    needs_counts: bool
    has_collectives: bool  # every worker then takes part in each graph, even one that has no rows
    begin: ShippedGraph | None
    early_variables: list[int]
    end: ShippedGraph | None
    metric_order: Array | None


@dataclass(frozen=True)
class Shard:
    arrays: list[Array]
    rows: int
    graphs: tuple[int, ...]  # for its shapes: one for each stage, and then any for the counts
    start: int = 0  # the index of its first row in the batch


@dataclass(frozen=True)
class Step:
    """Learn from one batch. The answer is what that adds to the metric sums."""

    number: int  # from which the layers draw their randomness
    rows: int
    shards: list[Shard]
    edits: Values = field(default_factory=dict)  # what callbacks have assigned since the last step

    def for_worker(self, held: range) -> Self:
        return replace(self, shards=self.shards[held.start : held.stop])


@dataclass(frozen=True)
class Read:
    """The first worker answers with those variables' values."""

    variables: tuple[int, ...] = ()


@dataclass(frozen=True)
class Load:
    values: Values


Order = Step | Read | Load
Answers = dict[int, Array | Values]  # by position


@dataclass(frozen=True)
class Prepare:
    """A new worker's request. The reply is a `Preparation`."""


@dataclass(frozen=True)
class Preparation:
    step: ShippedStep
    graphs: list[ShippedGraph]  # those that compute a shard, so far
    rehearsal: list[Order]  # carrying these out readies the graphs for the first real step


@dataclass(frozen=True)
class Follow:
    """A worker's request for the journal. The replies are `Orders`.

    The worker then sends `Answers`. With none, it asks for an order, so that a request to stop can
    travel with that order's collective.
    """

    position: int  # the worker has carried out all orders before this one
    held: range
    known_graphs: int


@dataclass(frozen=True)
class Orders:
    position: int  # of the first
    orders: list[Order]
    new_graphs: list[ShippedGraph]
