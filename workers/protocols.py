"""The parts that the training loop is made of. `loop.py` shows how they work together.

A `Feed` says which batch a step gets. A `Program` says what to compute on it, as `Stage`s. An
`Updater` sums each stage over the shards, and has it applied. `StatePart`s hold all that resumes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.protocols import Feedback, Files, Logged
from workers.comm.communicator import Communicator, Partial
from workers.spool import Spool

if TYPE_CHECKING:
    from workers.comm.layout import Layout

Arrays = dict[str, Array]
SavedArrays = Mapping[str, Array]  # a lookup may read the array from a file
BatchT = TypeVar("BatchT")
BatchT_co = TypeVar("BatchT_co", covariant=True)


@dataclass(frozen=True)
class StepResult:
    """The outcome of one turn of the loop, which every worker takes whole or not at all."""

    steps: int  # one; or those of an RL round, or of `SeveralSteps`
    sums: Array  # what the turn adds to the metric sums. It may have a row for each step.
    interrupted: bool  # some worker was asked to stop
    feedback: Any = None  # for `Feed.commit`
    logged: list[Logged] | None = None  # in async mode, what all the workers have logged
    has_learned: bool = True  # false for a turn that only moves state to or from a script


@dataclass(frozen=True)
class Stage:
    """The work between two exchanges: compute on each shard, sum the results, and apply the sum."""

    # What is particular to this worker's shards, such as their batches. An audit pickles it.
    inputs: Any
    # From such inputs, it gives a `Partial` for each of those shards. It changes no state.
    compute: Callable[[Any, Communicator], Iterable[Partial]]
    # It takes the metric sums out of the total. A stage of several steps gives a row for each.
    metrics: Callable[[Partial], Array]
    # It changes this worker's own variables. Only an updater calls it.
    apply: Callable[[Partial], None]
    # It undoes `apply`, if the group breaks in a later stage of the same step.
    undo: Callable[[], None] | None = None
    # Where the gradients lie in a `Partial`, for an updater that adds noise or sends them away.
    layout: Layout | None = None
    # If true, `compute` gives one `Partial`, which is already the total over all shards.
    is_summed: bool = False
    # How many steps of this turn come before the stage. An RL round has many steps.
    step_offset: int = 0

    @classmethod
    def of_total(cls, total: Array, apply: Callable[[Partial], None] = lambda _: None) -> Self:
        """A stage with nothing left to compute or sum. Its `total` is also its metrics."""
        return cls(total, lambda *_: [Partial(total)], lambda _: total, apply, is_summed=True)


@dataclass(frozen=True)
class ExportedModel:
    digest: str  # of the weights
    files: dict[str, Spool]

    def beside(self, others: Files) -> ExportedModel:
        """Add small files that go with the model, such as a vocabulary."""
        added = {name: Spool.of([data]) for name, data in others.items()}
        return ExportedModel(self.digest, self.files | added)


class Feed(Protocol[BatchT_co]):
    def stream(
        self, steps: range, communicator: Communicator, /
    ) -> Generator[BatchT_co, None, None]:
        """Yield this worker's batch for each turn within those steps. This changes no state."""

    def commit(self, feedback: Any, /) -> None:
        """Record that the turn for the last batch has been taken."""


class Program(Generic[BatchT]):
    """What a step computes. Subclasses implement `stages` and `finish`."""

    # For the NaN check: which of a stage's metrics must be finite, and what to say if one is not.
    losses = slice(None)
    loss_name = "the loss"
    divergence_advice = "Lower the learning rate, or look for NaN in the data."

    def stages(self, step: int, batch: BatchT, communicator: Communicator) -> Iterator[Stage]:
        """Yield the stages of a turn. Each one is applied before the next is asked for."""
        raise NotImplementedError

    def finish(self, step: int, batch: BatchT, metrics: Sequence[Array]) -> StepResult:
        """End the turn, given each stage's metrics. The loop fills in `interrupted`."""
        raise NotImplementedError

    def can_skip_overflow(self) -> bool:
        """Does a loss scale turn a loss that is not finite into a skipped step?"""
        return False

    def gradients(self) -> Arrays:
        """The last step's gradients, by the paths of their weights, if the program keeps them."""
        return {}

    def variables(self) -> list[Any]:
        """The `tf.Variable`s that a step reads. A callback may set any of them."""
        return []

    def state_parts(self) -> dict[str, StatePart]:
        """What it learns besides the weights and their optimizer's state."""
        return {}

    def notes(self) -> list[str]:
        return []

    def platform(self) -> dict[str, str]:
        """The choices, made from the job, on which its bits depend. The run records them."""
        return {}

    def caveats(self) -> list[str]:
        """Reasons why the program is not reproducible."""
        return []

    def warnings(self) -> list[str]:
        return []


class Updater(Protocol):
    """The only code that moves gradients between processes, or has weights changed."""

    def begin(self, step: int, group: Communicator) -> Communicator:
        """Start a turn. Returns the workers that share its batch."""

    def reduce(
        self, stage: Stage, partials: Iterable[Partial], communicator: Communicator, interrupt: bool
    ) -> Partial:
        """Return the total over all shards. A request to stop travels with it."""

    def apply(self, stage: Stage, total: Partial) -> None: ...

    def finish(self, result: StepResult) -> StepResult:
        """End the turn. No collective may follow the last stage's."""


class StatePart(Protocol):
    """Something that a checkpoint holds, as named arrays."""

    def get(self) -> Arrays:
        """Return arrays that no later step changes. The caller must not change them either."""

    def set(self, arrays: SavedArrays) -> None:
        """Take this part's own arrays out of those of the whole state."""


class Hooks:
    """The user's code around the steps. This base class is for a job that has none.

    The functions that `before_step` and `at_epoch_end` return run on one worker, whose state the
    others then take. So a file is written once, and a change to the model holds for all.
    `after_step` runs on every worker.
    """

    @property
    def leader_calls(self) -> int:
        """How many of those functions have run. It tells which worker's state is the newest."""
        return 0

    @property
    def changed_final_weights(self) -> bool:
        """Did the hooks change the weights as the run ended?"""
        return False

    def before_step(self, step: int) -> Callable[[], None] | None:
        return None

    def after_step(self, step: int, sums: Array) -> None:
        pass

    def at_epoch_end(self, step: int, feedback: Feedback) -> Callable[[], None] | None:
        return None

    def is_stopped(self, communicator: Communicator) -> bool:
        return False

    def get(self) -> Arrays:
        return {}

    def set(self, arrays: SavedArrays) -> None:
        pass

    def caveats(self) -> list[str]:
        return []

    def warnings(self) -> list[str]:
        """All that the user should be told about what the hooks have done so far."""
        return []


def digest(arrays: Iterable[Array]) -> str:
    """The SHA-256 of the arrays' bytes, one after another."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()
