"""The sections of a job that say how it trains: `train`, `init_from`, and what is recorded."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from orchestrator.spec.schedules import Schedule
from orchestrator.spec.sections import (
    Count,
    Duration,
    Few,
    Flag,
    Mode,
    Named,
    Positive,
    Section,
    Text,
    Texts,
    Weight,
    Whole,
)

# The keys that act on the optimizer that a model was compiled with.
OF_THE_OPTIMIZER = ("optimizer", "schedule", "reduce_lr_on_plateau", "clip_norm", "clip_value",
                    "weight_decay")  # fmt: skip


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


class Train(Section):
    batch_size: Count = 32
    batch_tokens: Count | None = None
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
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    weight_decay: Weight | None = None
    weight_noise: Weight | None = None
    gradient_noise: Weight | None = None

    def allows_whole_batch(self, run_format: int) -> bool:
        """A run of format 1 began before there was a choice, and keeps its arithmetic."""
        return run_format > 1 and self.whole_batch is not False

    def all_schedules(self) -> dict[str, Schedule]:
        """By their job keys."""
        found = {f"train.schedules.{name}": each for name, each in (self.schedules or {}).items()}
        return found | ({"train.schedule": self.schedule} if self.schedule else {})

    def first_set(self, *names: str) -> str:
        """The job key of the first of those names that is set, or an empty string."""
        return next((f"train.{name}" for name in names if getattr(self, name)), "")


class InitFrom(Section):
    path: Text
    checkpoint: Text | None = None
    rename: dict[Text, Text] = Field(default_factory=dict)  # from the stored name to the model's
    skip: Texts | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, values: Any) -> Any:
        return {"path": values} if isinstance(values, str) else values


class Profile(Section):
    steps: Annotated[list[Count], Field(min_length=2, max_length=2)]  # the first and the last


class TensorBoard(Section):
    histograms: Flag = False
    images: Annotated[Whole, Field(le=256)] = 0  # how many rows
    every: Count | None = None
