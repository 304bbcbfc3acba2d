"""What the built-in models share."""

from __future__ import annotations

from typing import Any

import keras
from keras import initializers, layers

from orchestrator.spec.sections import Values
from workers.seq.model import Problems

_VARIANCES = {"glorot": (1, "fan_avg"), "he": (2, "fan_in"), "lecun": (1, "fan_in")}


def initializer(hparams: Values) -> keras.Initializer:
    """Make a new initializer. Don't share one: it gives the same numbers each time it is used."""
    family, _, shape = hparams["initializer"].partition("_")
    gain = hparams["initializer_gain"]
    if family == "orthogonal":
        return initializers.Orthogonal(gain)
    scale, mode = _VARIANCES[family]
    distribution = "uniform" if shape == "uniform" else "truncated_normal"
    return initializers.VarianceScaling(scale * gain**2, mode, distribution)


def initializer_by_fans(hparams: Values, fan_in: int, fan_out: int) -> keras.Initializer:
    """The same, for a weight whose shape doesn't tell its fans. For orthogonal, it is normal."""
    family, _, shape = hparams["initializer"].partition("_")
    fans = {"fan_in": fan_in, "fan_avg": (fan_in + fan_out) / 2, "larger": max(fan_in, fan_out)}
    scale, mode = _VARIANCES.get(family, (1, "larger"))
    deviation = hparams["initializer_gain"] * (scale / fans[mode]) ** 0.5
    if shape == "uniform":
        return initializers.RandomUniform(-(3**0.5) * deviation, 3**0.5 * deviation)
    return initializers.RandomNormal(0, deviation)


def dense(hparams: Values, width: int, name: str, **options: Any) -> layers.Dense:
    return layers.Dense(width, kernel_initializer=initializer(hparams), name=name, **options)


def tokens(name: str) -> keras.KerasTensor:
    return keras.Input((None,), dtype="int32", name=name)


class Media:
    """The inputs for the vectors of images and of audio, which add to their tokens' embeddings."""

    def __init__(self, hparams: Values, data: Problems) -> None:
        self._widths = data.media
        self._projections = {
            name: dense(hparams, hparams["width"], f"{name}_projection", use_bias=False)
            for name in data.media
        }

    def inputs(self) -> dict[str, keras.KerasTensor]:
        return {name: keras.Input((None, size), name=name) for name, size in self._widths.items()}

    def added(self, embedded: Any, vectors: dict[str, Any]) -> Any:
        for name, each in vectors.items():
            embedded = embedded + self._projections[name](each)
        return embedded
