"""Which problem a step learns from, and the batches that it takes of that."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.spec.job import Spec
from workers.comm.communicator import Communicator
from workers.comm.tree import share
from workers.data.feed import Batch
from workers.data.order import Stream, generator, layer_key
from workers.protocols import Arrays, SavedArrays
from workers.seq.buckets import Batches
from workers.seq.corpus import Corpus

LOSS_DECAY = 0.9  # of a problem's moving average loss, at each of its batches


@dataclass(frozen=True)
class TokenBatch(Batch):
    problem: int = 0
    step_tokens: int = 0  # the tokens to predict, over all of the step's shards


@dataclass
class ProblemStats:
    """All that the choice of problems depends on, besides the step. Checkpoints hold it."""

    taken: Array  # batches of each problem
    losses: Array  # each problem's moving average

    @classmethod
    def initial(cls, problems: int, vocabulary: int) -> ProblemStats:
        return cls(np.zeros(problems, np.int64), np.full(problems, math.log(vocabulary)))

    def get(self) -> Arrays:
        return {"problems.taken": self.taken.copy(), "problems.losses": self.losses.copy()}

    def set(self, arrays: SavedArrays) -> None:
        self.taken[:] = arrays["problems.taken"]
        self.losses[:] = arrays["problems.losses"]


def probabilities(choice: str | None, losses: Array) -> Array:
    weights = np.exp(losses - losses.max()) if choice == "adaptive" else np.ones(len(losses))
    shares: Array = weights / weights.sum()
    return shares


class TokenFeed:
    """A step takes one problem's batch; or, if they are distributed, a smaller one of each.

    It doesn't prefetch, since the choice may depend on the loss of the step before.
    """

    def __init__(
        self,
        corpora: list[Corpus],
        spec: Spec,
        problem_stats: ProblemStats,
        losses_in: Callable[[Array], dict[int, float]],
    ) -> None:
        """`losses_in` finds each problem's loss in a step's metric sums."""
        self._corpora = corpora
        self._spec = spec
        self._problem_stats = problem_stats
        self._losses_in = losses_in
        count = len(corpora)
        shards = spec.train.shards or 1
        tokens = spec.train.batch_tokens or 1
        self._row_length = spec.train.packed_length
        self._is_distributed = spec.problem_choice == "distributed"
        self._shards = [
            share(shards, p, count) if self._is_distributed else range(shards) for p in range(count)
        ]
        self._batches = [
            Batches(corpus.lengths, tokens * len(self._shards[p]) // shards, spec.seed, p)
            for p, corpus in enumerate(corpora)
        ]
        epochs = [batches.per_epoch for batches in self._batches]
        self.steps_per_epoch = max(epochs) if self._is_distributed else sum(epochs)
        self._chosen: list[int] = []

    def stream(
        self, steps: range, communicator: Communicator
    ) -> Generator[Sequence[Batch], None, None]:
        for step in steps:
            yield self.batches(step, communicator.held)

    def batches(self, step: int, shards: Sequence[int]) -> list[TokenBatch]:
        self._chosen = self._choose(step)
        rows = self._rows_by_problem()
        step_rows = sum(map(len, rows.values()))
        tokens = sum(self._corpora[p].tokens(rows[p]) for p in rows)
        batches = []
        for shard in shards:
            problem, own = self._rows_of(shard, rows)
            arrays = self._corpora[problem].arrays(own, self._row_length) if len(own) else []
            key = layer_key(self._spec.seed, step, shard)
            batches.append(TokenBatch(arrays, len(own), step_rows, key, (), problem, tokens))
        return batches

    def places(self, shard: int) -> list[str]:
        """The problem and the row of each of a shard's examples, in the step under way."""
        problem, own = self._rows_of(shard, self._rows_by_problem())
        name = (self._spec.problems or [])[problem].name
        corpus = self._corpora[problem]
        numbers = corpus.rows[own] + 1
        into = np.arange(len(own))
        if self._row_length and len(own):  # the examples of a packed row share one place
            into = corpus.packed(own, self._row_length)
        rows = ("+".join(map(str, numbers[into == row])) for row in np.unique(into))
        return [f"the problem {name!r}, row {row}" for row in rows]

    def _rows_by_problem(self) -> dict[int, Array]:
        return {p: self._batches[p].rows(int(self._problem_stats.taken[p])) for p in self._chosen}

    def _rows_of(self, shard: int, rows: dict[int, Array]) -> tuple[int, Array]:
        """A shard's problem, and its part of that problem's rows."""
        problem = next(p for p in rows if shard in self._shards[p])
        shards = self._shards[problem]
        part = share(len(rows[problem]), shards.index(shard), len(shards))
        return problem, rows[problem][part.start : part.stop]

    def commit(self, feedback: Array) -> None:
        """The feedback is the step's metric sums, which are the same on every worker."""
        self._problem_stats.taken[self._chosen] += 1
        averages = self._problem_stats.losses
        for problem, loss in self._losses_in(feedback).items():
            averages[problem] += (1 - LOSS_DECAY) * (loss - averages[problem])

    def _choose(self, step: int) -> list[int]:
        if self._is_distributed:
            return list(range(len(self._corpora)))
        cumulative = np.cumsum(probabilities(self._spec.problem_choice, self._problem_stats.losses))
        drawn = generator(self._spec.seed, Stream.PROBLEMS, step).random()
        return [int(np.searchsorted(cumulative[:-1], drawn, side="right"))]
