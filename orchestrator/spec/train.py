"""The sections of a job that say how it trains: `train`, `init_from`, and what is recorded."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from orchestrator.spec import kfac
from orchestrator.spec.schedules import Schedule
from orchestrator.spec.sections import (
    TEXT,
    Count,
    Duration,
    Few,
    Flag,
    Mode,
    Named,
    Positive,
    Rules,
    Section,
    Text,
    Texts,
    Weight,
    Whole,
    Words,
    written_as,
)

PACKED_LENGTH = 128  # tokens, by default
# The keys that act on the optimizer that a model was compiled with.
OF_THE_OPTIMIZER = ("optimizer", "schedule", "reduce_lr_on_plateau", "clip_norm", "clip_value",
                    "weight_decay", "rate_changes")  # fmt: skip


class EarlyStopping(Section):
    metric: Text = "loss"
    patience: Whole = 3
    mode: Mode | None = None
    min_delta: Weight = 0.0
    restore_best: Flag = False


class Plateau(Section):
    """The defaults are those of Keras's ReduceLROnPlateau."""

    metric: Text = "loss"
    patience: Whole = 10
    mode: Mode | None = None
    min_delta: Weight = 1e-4
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    cooldown: Whole = 0
    min_lr: Weight = 0.0


class RateChange(Section):
    """The learning rate from a step on. It replaces the job's own, and its schedule."""

    step: Whole  # the steps before it; in an RL job, environment steps
    learning_rate: Weight | None = None  # by default, the one that the run began with
    schedule: Schedule | None = None
    lr_reductions: Whole = 0  # by plateaus before `learning_rate` was set, which no longer count


class Train(Section):
    batch_size: Count = 32
    batch_tokens: Count | None = None
    pack: Flag | Count | None = None
    epochs: Count | None = None
    steps: Count | None = None
    max_time: Duration | None = None
    shards: Few | None = None
    threads: Few | None = None
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16"] | None = None
    recompute: Flag | None = None
    xla: Literal["auto"] | Flag | None = None
    whole_batch: Literal["auto", "always"] | Flag | None = None
    deterministic: Flag | None = None
    log_every: Count = 50
    callbacks: Text | None = None
    objective: Text | None = None
    early_stopping: EarlyStopping | None = None
    reduce_lr_on_plateau: Plateau | None = None
    optimizer: Named | None = None
    schedule: Schedule | None = None  # of the learning rate
    schedules: dict[str, Schedule] | None = None  # of hyperparameters
    rate_changes: list[RateChange] | None = None  # `orch resume --set` adds these
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    weight_decay: Weight | None = None
    weight_noise: Weight | None = None
    gradient_noise: Weight | None = None

    @property
    def packed_length(self) -> int | None:
        """The length to which examples are packed into a row, if they are."""
        return PACKED_LENGTH if self.pack is True else self.pack or None

    @property
    def uses_kfac(self) -> bool:
        return bool(self.optimizer and self.optimizer["name"].lower() == kfac.NAME)

    def allows_whole_batch(self, run_format: int) -> bool:
        """A run of format 1 began before there was a choice, and keeps its arithmetic."""
        return run_format > 1 and self.whole_batch is not False

    def all_schedules(self) -> dict[str, Schedule]:
        """By their job keys."""
        found = {f"train.schedules.{name}": each for name, each in (self.schedules or {}).items()}
        for index, change in enumerate(self.rate_changes or []):
            if change.schedule:
                found[f"train.rate_changes.{index}.schedule"] = change.schedule
        return found | ({"train.schedule": self.schedule} if self.schedule else {})

    def rate_at(self, step: int) -> RateChange:
        """What sets the learning rate after that many steps: the last change, or the job itself."""
        made = [change for change in self.rate_changes or [] if change.step <= step]
        return made[-1] if made else RateChange(step=0, schedule=self.schedule)

    def first_set(self, *names: str) -> str:
        """The job key of the first of those names that is set, or an empty string."""
        return next((f"train.{name}" for name in names if getattr(self, name)), "")


class InitFrom(Section):
    path: Text
    checkpoint: Text | None = None
    rename: dict[Text, Words] = Field(default_factory=dict)  # from the stored name to the model's
    transpose: dict[Text, list[Whole]] | None = None  # for stored tensors, the order of their axes
    skip: Texts | None = None

    @model_validator(mode="before")
    @classmethod
    @written_as(TEXT)
    def _from_path(cls, values: Any) -> Any:
        return {"path": values} if isinstance(values, str) else values


class Profile(Section):
    # The first and the last. With `every`, the same stretch comes again after that many steps.
    steps: Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None
    every: Count | None = None

    @property
    def first(self) -> range:
        """The steps of the first trace."""
        first, last = self.steps or [self.every or 1] * 2
        return range(first, last + 1)

    def start_of(self, step: int) -> int | None:
        """The first step of the trace that has this step, if one has."""
        since_first = step - self.first.start
        offset = since_first % self.every if self.every else since_first
        return step - offset if since_first >= 0 and offset < len(self.first) else None

    def rules(self) -> Rules:
        return [
            (not (self.steps or self.every), "profile", "set steps or every, or both."),
            (not self.first, "profile.steps", "give the first step, and then the last."),
            (self.every and self.every < len(self.first), "profile.every",
             f"a trace has {len(self.first)} steps, so each would begin inside the one before."),
        ]  # fmt: skip


class TensorBoard(Section):
    histograms: Flag = False
    images: Annotated[Whole, Field(le=256)] = 0  # how many rows
    every: Count | None = None
