"""What every kind of job gives to the worker, and to the features that work with all of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.formats.pretrained import Pretrained
from orchestrator.protocols import (
    Decoded,
    ExportTarget,
    Metrics,
    Pace,
    Score,
    Search,
    Setup,
    TaskInfo,
)
from workers.comm.communicator import Communicator, Partial
from workers.comm.layout import Layout
from workers.features.evaluation import Evaluation
from workers.features.schedules import Schedules
from workers.models.building import call_with_hparams
from workers.protocols import Arrays, ExportedModel, Feed, Program, StatePart, Updater
from workers.state import Weights
from workers.updaters.noise import GradientNoise
from workers.updaters.replicated import ReplicatedUpdate


class Task:
    """A model with its data. A subclass sets the attributes, and overrides what applies to it."""

    weights: Weights
    schedules: Schedules
    metric_count: int  # how many sums the training metrics are computed from
    steps_per_epoch = 0
    pace = Pace()
    # From a step and a shard, where each of its rows came from. Without it, a NaN is not traced.
    places: Callable[[int, int], Sequence[str]] | None = None
    model_lacks = ""  # what `weights.model` lacks, compared with the exported model

    def __init__(self, setup: Setup, load: Load) -> None:
        self._setup, self._spec, self._load = setup, setup.spec, load
        self.state_parts: dict[str, StatePart] = {}  # besides the weights

    def info(self) -> TaskInfo:
        """What the driver must know. Before training, this also traces and checks the step."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop any work in the background."""

    # Training

    @property
    def feed(self) -> Feed[Any]:
        raise NotImplementedError

    @property
    def program(self) -> Program[Any]:
        raise NotImplementedError

    def feed_and_updater(self) -> tuple[Feed[Any], Updater]:
        noise = GradientNoise(self._spec, self.weights.model.optimizer)
        return self.feed, ReplicatedUpdate(noise)

    def in_turns(self, feed: Feed[Any]) -> tuple[Feed[Any], Program[Any]]:
        """The feed and the program for the loop. They may take several steps in each turn."""
        return feed, self.program

    def metrics(self, sums: Array) -> Metrics:
        raise NotImplementedError

    @property
    def feed_seconds(self) -> float:
        """The time so far in which another thread has made this worker's batches."""
        return 0.0

    def synchronize(self, step: int) -> int:
        """Bring any state that other actors keep to the same step as this worker, and return it."""
        return step

    def caveats(self) -> list[str]:
        """Reasons, found during training, why the run is not reproducible."""
        return []

    def warnings(self) -> dict[str, str]:
        """Warnings that have come up during training, by topic. Heartbeats ask on their thread."""
        return {}

    def _as_applied(self, layout: Layout | None, total: Partial) -> Partial:
        """A stage's total, in the form in which the updater would give it to this worker."""
        return total

    # For the features

    def call_user_function(self, reference: str) -> Any:
        """Call a function that the job names, with the arguments that its `model` would get."""
        return call_with_hparams(self._load(reference), self._spec.hparams)

    def untracked_variables(self) -> list[Any]:
        """The `tf.Variable`s that a step reads, and that no part of the state holds."""
        return []

    def load_table(self, layer: Any, stored: Any) -> bool:
        """Start an embedding that lives elsewhere from stored rows. False if it is a local one."""
        return False

    def finish_warm_start(self, source: Pretrained) -> list[str]:
        """Take what the earlier run knew besides its layers' weights. Returns any warnings."""
        return []

    def pictures(self, step: int) -> Arrays:
        """The inputs and outputs of that step that are images."""
        return {}

    # Using the model

    def evaluate(self, communicator: Communicator, evaluation: Evaluation) -> Score | None:
        """Score the model, with the group. Returns None if that was interrupted."""
        raise NotImplementedError

    def predict(self, start: int, stop: int) -> Arrays:
        raise NotImplementedError

    def decode(self, lines: dict[int, str], search: Search) -> list[Decoded]:
        raise JobError("only the model of a job with problems can decode.")

    def examples(self, problem: str | None) -> Sequence[tuple[str, str]]:
        raise JobError("only a job with problems has examples to decode.")

    def take_segment(self, unit: int, segment: bytes) -> None:
        """Before an export, take one segment of the tables in a checkpoint."""
        raise NotImplementedError

    def export(self, target: ExportTarget) -> ExportedModel:
        raise NotImplementedError
