"""An observation space as arrays: how observations are stored, and encoded for a network."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.protocols import RUN_FORMAT
from workers.rl import nesting
from workers.rl.actions import Actions as Actions  # users' agents import it here
from workers.rl.nesting import Path, Space, place_of

IMAGE_SIDE = 36  # the smallest side that the built-in convolutions can take
CLIP = 10.0  # normalised values are clipped to this many standard deviations
LARGEST_CODE = 31  # bytes that never exceed this are taken for codes, such as a grid's tiles
NOMINAL_BOUND = 128  # a declared upper bound this high says little about the bytes' values

Frame = tuple[Array, ...]  # one observation: an array for each part
Stacks = list[Array]  # for each part, [rows, history, *shape]
# By part: the mean and the standard deviation; or None for codes that are given as they are.
Normalizer = dict[str, tuple[Array, Array] | None]


@dataclass(frozen=True)
class Part:
    """A leaf of the observation space."""

    path: Path
    kind: Literal["numbers", "bytes", "image", "classes"]
    shape: tuple[int, ...]
    first: int = 0  # the lowest class
    size: int = 0  # the number of classes; or for bytes and images, the largest value
    whole: bool = False  # whether the numbers are integers, such as tokens
    name: str = ""
    space: Any = field(default=None, compare=False)  # as the environment declares it

    @cached_property
    def dtype(self) -> str:
        return {"numbers": "float32", "classes": "int32"}.get(self.kind, "uint8")

    @property
    def may_hold_codes(self) -> bool:
        return self.dtype == "uint8" and self.size >= NOMINAL_BOUND


class Observations:
    """An observation space as a flat list of parts, and their encoding for a network."""

    def __init__(self, space: Space, history: int, run_format: int = RUN_FORMAT) -> None:
        self.declared = space
        self.space = _without_text(space)
        self.history = history
        self.run_format = run_format
        self.parts: list[Part] = []
        for path, leaf in nesting.leaves(self.space):
            part = _part(leaf, path)
            name = "_".join(["observation", *map(str, part.path)]).replace("/", "_")
            while name in {each.name for each in self.parts}:
                name += "_"
            self.parts.append(replace(part, name=name))
        if not self.parts:
            message = f"the observation_space, {space}, is empty of numbers. Give the policy a Box."
            raise JobError(message, "rl.env")

    @property
    def has_image(self) -> bool:
        return any(part.kind == "image" for part in self.parts)

    @property
    def texts(self) -> list[Path]:
        """The items of text, such as MiniGrid's mission, which the policy is not given."""
        return [path for path, leaf in nesting.leaves(self.declared) if _is_text(leaf)]

    def encode(self, stacks: Stacks, normalizer: Normalizer) -> list[Array]:
        """The inputs of a network. Images stay bytes.

        `learner/export.py` does the same in Keras layers, and must be kept in agreement.
        """
        encoded = []
        for part, array in zip(self.parts, stacks, strict=True):
            if part.kind == "classes":
                classes = np.arange(part.first, part.first + part.size)
                array = (array[..., None] == classes).astype(np.float32)
            elif moments := normalizer.get(part.name):
                mean, deviation = moments
                array = np.minimum(np.maximum((array - mean) / deviation, -CLIP), CLIP)
            elif part.name in normalizer:
                array = array.astype(np.float32)
            elif part.kind == "bytes":
                array = array * np.float32(1 / part.size)
            encoded.append(array if self.history > 1 else array[:, 0])
        return encoded

    def blank(self, rows: int) -> list[Array]:
        """Encoded observations, for tracing."""
        stacks = [np.zeros((rows, self.history, *p.shape), p.dtype) for p in self.parts]
        return self.encode(stacks, {})

    def nested(self, leaves: list[Any], mapping: Any = dict, sequence: Any = list) -> Any:
        """Arrange one value for each part in the space's structure of dicts and lists."""
        return nesting.nested(self.space, leaves, mapping, sequence)


def _is_text(space: Space) -> bool:
    return space.dtype is not None and space.dtype.kind == "U"


def _without_text(space: Space) -> Space:
    """The space without the text in its Dicts. Text anywhere else is left, and then refused."""
    if isinstance(space, spaces.Dict):
        kept = [(key, _without_text(item)) for key, item in space.items() if not _is_text(item)]
        return spaces.Dict(kept)  # a list keeps its order, where a dict would be sorted
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_without_text(item) for item in space])
    return space


def _part(space: Space, path: Path) -> Part:
    shape = tuple(map(int, space.shape or ()))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        first = int(np.min(space.start))
        end = int(np.max(space.start + counts))
        return Part(path, "classes", shape, first, end - first, space=space)
    if isinstance(space, spaces.MultiBinary):
        return Part(path, "bytes", shape, size=1, space=space)
    if isinstance(space, spaces.Box) and space.dtype == np.uint8:
        is_image = sum(side >= IMAGE_SIDE for side in shape) == 2
        largest = max(1, int(space.high.max()))
        return Part(path, "image" if is_image else "bytes", shape, size=largest, space=space)
    if isinstance(space, spaces.Box):
        whole = np.issubdtype(space.dtype, np.integer)
        return Part(path, "numbers", shape, whole=whole, space=space)
    drop = f" The wrapper FilterObservation can drop {place_of(path)}." if len(path) == 1 else ""
    raise JobError(
        f"a policy can't observe {space}. Wrap the environment so that it gives Box or Discrete "
        f"observations, or a Dict of them.{drop}",
        "rl.env",
    )
