"""The hyperparameters of each built-in model. The models are built in `workers/models`."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from orchestrator.errors import JobError, listed
from orchestrator.spec.schedules import Schedule
from orchestrator.spec.sections import (
    Count,
    Flag,
    Positive,
    Rules,
    Section,
    Text,
    Values,
    Weight,
    Whole,
    checked,
    enforce,
)

Rate = Annotated[float, Field(ge=0, lt=1)]
Width = Annotated[Count, Field(le=65_536)]
WidthOrZero = Annotated[Whole, Field(le=65_536)]
Depth = Annotated[Count, Field(le=256)]
ImageShape = Annotated[list[Width], Field(min_length=2, max_length=3)]
Initializer = Literal[
    "glorot_uniform", "glorot_normal", "he_uniform", "he_normal", "lecun_uniform", "lecun_normal",
    "orthogonal",
]  # fmt: skip
BALANCE_WEIGHT = 0.01
# The hyperparameters that a model reads at each step.
_SCHEDULABLE = ("dropout", "attention_dropout", "label_smoothing", "balance_weight")


class Hparams(Section):
    SET: ClassVar[str]  # the default of the job's `hparams_set`
    READS_TEXT: ClassVar[bool] = False
    NEEDS_SPARSE_SIZES: ClassVar[bool] = False  # it sizes a table by the rows' largest index

    lr: Positive = 1e-3
    dropout: Rate = 0.1
    initializer: Initializer = "glorot_uniform"
    initializer_gain: Positive = 1.0

    def rules(self) -> Rules:
        """Their keys are the hyperparameters' names."""
        return []


class _SequenceHparams(Hparams):
    READS_TEXT = True

    label_smoothing: Rate = 0.1


class Transformer(_SequenceHparams):
    """An encoder and a decoder; or if no problem has a source, the decoder alone."""

    SET = "transformer_tiny"

    lr: Positive = 2e-3
    width: Width = 128
    layers: Depth = 2
    heads: Depth = 4
    filter_width: Width = 256
    attention_dropout: Rate = 0.0

    def rules(self) -> Rules:
        message = f"this must be a multiple of twice hparams.heads ({self.heads})."
        return [(self.width % (2 * self.heads), "width", message)]


class TransformerMoe(Transformer):
    """A transformer in which some feed-forward layers are mixtures of experts."""

    SET = "transformer_moe_tiny"

    experts: Annotated[Count, Field(ge=2, le=256)] = 8
    top_k: Count = 2
    experts_every: Count = 2  # layers
    balance_weight: Weight = BALANCE_WEIGHT

    def rules(self) -> Rules:
        return [
            *super().rules(),
            (self.top_k > self.experts, "top_k", f"there are only {self.experts} experts."),
            (self.experts_every > self.layers, "experts_every",
             f"with hparams.layers at {self.layers}, no layer would have experts."),
        ]  # fmt: skip


class Lstm(_SequenceHparams):
    """An LSTM encoder and decoder, with attention."""

    SET = "lstm_attention"

    lr: Positive = 3e-3
    width: Width = 128
    layers: Depth = 1


class _LabelHparams(Hparams):
    task: Literal["auto", "classification", "regression"] = "auto"


class Mlp(_LabelHparams):
    """Dense layers over columns of numbers, which it normalises."""

    SET = "mlp_base"

    hidden: list[Width] = [128, 128]
    activation: Literal["relu", "gelu", "silu", "tanh"] = "relu"


class Resnet(_LabelHparams):
    """A residual network over one image a row."""

    SET = "resnet_tiny"

    dropout: Rate = 0.0
    initializer: Initializer = "he_normal"
    filters: Annotated[list[Width], Field(min_length=1)] = [16, 32]  # one number for each stage
    blocks: Depth = 1  # residual blocks in each stage
    image_shape: ImageShape | None = None


class Shufflenet(_LabelHparams):
    """ShuffleNet v1 or v2, over one image a row."""

    SET = "shufflenet_v2"

    dropout: Rate = 0.0
    initializer: Initializer = "he_normal"
    version: Literal[1, 2] = 2
    groups: Depth = 1  # of version 1's convolutions
    stem_filters: Width = 24
    filters: Annotated[list[Width], Field(min_length=1)] = [116, 232, 464]  # for each stage
    blocks: list[Depth] = [4, 8, 4]  # in each stage
    last_filters: WidthOrZero = 1024
    small_images: Flag = False  # the stem then keeps an image's size, where it would quarter it
    image_shape: ImageShape | None = None

    def rules(self) -> Rules:
        is_v1 = self.version == 1
        multiple = 4 * self.groups if is_v1 else 2
        widths = [self.stem_filters, *self.filters]
        return [
            (len(self.blocks) != len(self.filters), "blocks",
             f"give a number for each of the {len(self.filters)} stages in hparams.filters."),
            (self.groups > 1 and not is_v1, "groups", "only version 1 has groups."),
            (any(each % multiple for each in self.filters), "filters",
             f"each must be a multiple of {multiple}."),
            (self.stem_filters % self.groups, "stem_filters", "this must be a multiple of groups."),
            (is_v1 and widths != sorted(set(widths)), "filters",
             "in version 1, each stage must have more than the one before, and than the stem."),
        ]  # fmt: skip


class WideAndDeep(_LabelHparams):
    """A linear model over categories and their crosses, plus an MLP over their embeddings."""

    SET = "wide_and_deep_base"
    NEEDS_SPARSE_SIZES = True

    lr: Positive = 3e-3
    hidden: list[Width] = [64, 32]
    embedding_width: WidthOrZero = 16  # with 0, there is no deep part
    buckets: Annotated[Count, Field(ge=2)] = 10_000  # hash buckets for integers and crosses
    categorical: list[Text] | None = None  # by default, the text and integer columns
    crosses: list[Annotated[list[Text], Field(min_length=2, max_length=2)]] = []

    def rules(self) -> Rules:
        return [
            (getattr(self, key) and not self.embedding_width, key,
             "this is for the deep part, which a model with an embedding_width of 0 lacks.")
            for key in ("hidden", "dropout")
        ]  # fmt: skip


MODELS: dict[str, type[Hparams]] = {
    "transformer": Transformer, "transformer_moe": TransformerMoe, "lstm": Lstm,
    "mlp": Mlp, "resnet": Resnet, "shufflenet": Shufflenet, "wide_and_deep": WideAndDeep,
}  # fmt: skip


def builder(model: str) -> str:
    """Return the `module:function` reference of the function that builds a job's model."""
    return f"workers.models.{model}:build" if model in MODELS else model


def with_defaults(job: Values) -> Values:
    """Fill in a built-in model's hyperparameters, check them, and return the job's settings."""
    name = job["model"]
    kind = MODELS[name]
    if ("problems" in job) != kind.READS_TEXT:
        fitting = [other for other in MODELS if MODELS[other].READS_TEXT != kind.READS_TEXT]
        section = "problems" if kind.READS_TEXT else "data"
        raise JobError(
            f"{name} needs a job with {section}. Choose from: {', '.join(fitting)}.", "model"
        )
    hparams = checked(kind, job.get("hparams", {}), "hparams.")
    enforce(hparams.rules(), "hparams.")
    for key, schedule in (job.get("train", {}).get("schedules") or {}).items():
        if isinstance(value := getattr(hparams, key, None), int | float):
            _check_schedule(kind, key, Schedule.model_validate(schedule).levels(value))
    return job | {"hparams": hparams.model_dump(exclude_none=True)}


def _check_schedule(kind: type[Hparams], name: str, levels: list[float]) -> None:
    key = f"train.schedules.{name}"
    if name not in _SCHEDULABLE:
        others = listed(each for each in _SCHEDULABLE if each in kind.model_fields)
        hint = "train.schedule moves the learning rate"
        raise JobError(
            f"this is fixed once the model is built. Choose from: {others}; {hint}.", key
        )
    if outside := [level for level in levels if not 0 <= level < 1]:
        raise JobError(f"this gives {outside[0]:g}, but {name} must be from 0 to below 1.", key)
