"""Gymnasium's spaces as arrays: how observations are stored and encoded, and actions scaled."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from orchestrator.core import algorithms
from orchestrator.core.errors import JobError
from orchestrator.core.tables.arrays import Array

IMAGE_SIDE = 36  # the least that the built-in convolutions can take
CLIP = 10.0  # standard deviations

Frame = tuple[Array, ...]  # one observation: an array for each part
Stacks = list[Array]  # for each part, [rows, history, *shape]
Normalizer = dict[str, tuple[Array, Array]]  # by part: the mean and the standard deviation


@dataclass(frozen=True)
class Part:
    """A leaf of the observation space."""

    path: tuple[str | int, ...]
    kind: Literal["numbers", "bytes", "image", "classes"]
    shape: tuple[int, ...]
    first: int = 0  # class
    size: int = 0  # the number of classes; or for bytes and images, the largest value
    whole: bool = False  # numbers that are integers, such as tokens
    name: str = ""

    @property
    def dtype(self) -> str:
        return {"numbers": "float32", "classes": "int32"}.get(self.kind, "uint8")


class Observations:
    def __init__(self, space: spaces.Space[Any], history: int) -> None:
        self.space, self.history = space, history
        self.parts: list[Part] = []
        for part in _parts(space, ()):
            name = "_".join(["observation", *map(str, part.path)]).replace("/", "_")
            while name in {each.name for each in self.parts}:
                name += "_"
            self.parts.append(replace(part, name=name))
        self._layout = [(part.path, part.dtype, part.shape) for part in self.parts]

    @property
    def has_image(self) -> bool:
        return any(part.kind == "image" for part in self.parts)

    def frame(self, observation: Any) -> Frame:
        """A copy: an environment may write its next observation into the same array."""
        arrays = []
        for path, dtype, shape in self._layout:
            value = observation
            for key in path:
                value = value[key]
            array = np.array(value, dtype)
            arrays.append(array if array.shape == shape else array.reshape(shape))
        return tuple(arrays)

    def encode(self, stacks: Stacks, normalizer: Normalizer) -> list[Array]:
        """What a network takes. Images stay bytes; `export.py` does the same in Keras layers."""
        encoded = []
        for part, array in zip(self.parts, stacks, strict=True):
            if part.kind == "classes":
                classes = np.arange(part.first, part.first + part.size)
                array = (array[..., None] == classes).astype(np.float32)
            elif part.kind == "bytes":
                array = array * np.float32(1 / part.size)
            elif part.name in normalizer:
                mean, deviation = normalizer[part.name]
                array = np.minimum(np.maximum((array - mean) / deviation, -CLIP), CLIP)
            encoded.append(array if self.history > 1 else array[:, 0])
        return encoded

    def blank(self, rows: int) -> list[Array]:
        """Encoded observations, for tracing."""
        stacks = [np.zeros((rows, self.history, *p.shape), p.dtype) for p in self.parts]
        return self.encode(stacks, {})

    def nested(self, leaves: list[Any], mapping: Any = dict, sequence: Any = list) -> Any:
        """One value for each part, in the dicts and lists of the space."""
        rest = iter(leaves)

        def build(space: spaces.Space[Any]) -> Any:
            if isinstance(space, spaces.Dict):
                return mapping({key: build(inner) for key, inner in space.items()})
            return sequence([*map(build, space)]) if isinstance(space, spaces.Tuple) else next(rest)

        return build(self.space)


class Actions:
    """A policy's action is a class from 0, or numbers for which the bounds are -1 and 1."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space = space
        self.discrete = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.Discrete):
            self.kind, self.size, self._first = algorithms.DISCRETE, int(space.n), int(space.start)
        elif isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
            self.size = math.prod(space.shape)
            self.low, self.high = (a.reshape(-1).astype(float) for a in (space.low, space.high))
            bounded = np.maximum(-self.low, self.high) < 1e30  # the largest float is no bound
            low, high = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
            self.kind = algorithms.BOUNDED if bounded.all() else algorithms.UNBOUNDED
            self.centre, self.radius = (high + low) / 2, (high - low) / 2
        else:
            raise JobError(
                f"no algorithm can act in {space}. Wrap the environment so that its actions are "
                "Discrete, or a Box of floats.",
                "rl.env",
            )
        self.dtype = "int32" if self.discrete else "float32"
        self.shape: tuple[int, ...] = () if self.discrete else (self.size,)

    def for_environment(self, actions: Array) -> list[Any]:
        if self.discrete:
            return list((actions + self._first).tolist())
        scaled = np.minimum(np.maximum(self.centre + self.radius * actions, self.low), self.high)
        return [row.reshape(self.space.shape) for row in scaled.astype(self.space.dtype)]

    def blank(self, rows: int) -> Array:
        return np.zeros((rows, *self.shape), self.dtype)


def _parts(space: spaces.Space[Any], path: tuple[str | int, ...]) -> Iterator[Part]:
    shape = tuple(map(int, space.shape or ()))
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.spaces
        for key, each in inner.items() if isinstance(inner, Mapping) else enumerate(inner):
            yield from _parts(each, (*path, key))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        first, end = int(np.min(space.start)), int(np.max(space.start + counts))
        yield Part(path, "classes", shape, first, end - first)
    elif isinstance(space, spaces.MultiBinary):
        yield Part(path, "bytes", shape, size=1)
    elif isinstance(space, spaces.Box) and space.dtype == np.uint8:
        is_image = sum(side >= IMAGE_SIDE for side in shape) == 2
        yield Part(
            path, "image" if is_image else "bytes", shape, size=max(1, int(space.high.max()))
        )
    elif isinstance(space, spaces.Box):
        yield Part(path, "numbers", shape, whole=np.issubdtype(space.dtype, np.integer))
    else:
        raise JobError(
            f"a policy can't observe {space}. Wrap the environment so that it gives Box or "
            "Discrete observations, or a Dict of them.",
            "rl.env",
        )
