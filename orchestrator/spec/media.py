"""How images and audio are decoded: in a job's columns, and as the source of a sequence problem."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.spec.sections import Count, Flag, Section, one_item, written_as


@written_as(one_item)
def _as_pair(size: Any) -> Any:
    return size if isinstance(size, list) else [size, size]


Size = Annotated[  # a height and a width, or one number for both
    list[Annotated[Count, Field(le=16_384)]],
    Field(min_length=2, max_length=2),
    BeforeValidator(_as_pair),
]
Milliseconds = Annotated[float, Field(ge=1, le=1000)]


class ImageFormat(Section):
    size: Size
    channels: Literal[1, 3, 4] = 3


class AudioFormat(Section):
    sample_rate: Annotated[Count, Field(ge=1000, le=192_000)] = 16_000
    features: Literal["log_mel", "waveform"] = "log_mel"
    mels: Annotated[Count, Field(le=512)] = 80
    window_ms: Milliseconds = 25.0
    hop_ms: Milliseconds = 10.0
    normalize: Flag = True

    @model_validator(mode="before")
    @classmethod
    @written_as({"const": True})
    def _true_means_defaults(cls, values: Any) -> Any:
        return {} if values is True else values

    @model_validator(mode="after")
    def _only_spectra_have_frames(self) -> Self:
        for key in "mels", "window_ms", "hop_ms":
            is_changed = getattr(self, key) != AudioFormat.model_fields[key].default
            if is_changed and self.features == "waveform":
                raise ValueError(f"Input should have {key} only for log_mel features")
        return self


class Patches(ImageFormat):
    """An image as a sequence: its patches, row by row."""

    patch: Size = Field(default_factory=lambda: [8, 8])

    @property
    def width(self) -> int:
        return self.patch[0] * self.patch[1] * self.channels

    @property
    def count(self) -> int:
        return (self.size[0] // self.patch[0]) * (self.size[1] // self.patch[1])


class Frames(AudioFormat):
    """Audio as a sequence: its log-mel frames, of which `stack` at a time make one vector."""

    features: Literal["log_mel"] = "log_mel"
    stack: Annotated[Count, Field(le=64)] = 4

    @property
    def width(self) -> int:
        return self.mels * self.stack
