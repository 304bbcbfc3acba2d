"""An action space as a policy sees it: some choices between options, and then some numbers.

A Discrete is one choice, a MultiDiscrete or a MultiBinary is several, and a Box is numbers. A Tuple
or a Dict has those of its items. A policy's output is a score for each option of each choice, and
then the numbers. A stored action is the chosen options, counted from 0, and then the numbers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from gymnasium import spaces

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.protocols import RUN_FORMAT
from orchestrator.spec import algorithms
from workers.rl.nesting import Space, leaves, nested

NO_BOUND = 1e30  # environments often declare the largest float to mean infinity
NO_INTEGER_BOUND = 2**31 - 1  # Gymnasium uses the largest integer for the same
LARGEST_INTEGER = 2**53  # float64 holds every integer up to this


class Choices:
    """Independent choices, whose options' scores lie one after another."""

    def __init__(self, counts: Sequence[int]) -> None:
        self.counts = np.array(counts, int)  # the options of each choice
        self.options = int(self.counts.sum())
        self.starts = np.cumsum(self.counts) - self.counts
        self.are_alike = len(set(counts)) <= 1
        places = np.arange(max(counts, default=0))
        # [choices, most options]: where each score lies. Padding points just past the last one.
        self.grid = np.where(
            places < self.counts[:, None], self.starts[:, None] + places, self.options
        )

    def __len__(self) -> int:
        return len(self.counts)

    def table(self, outputs: Array) -> Array:
        """The scores as [rows, choices, most options], padded with minus infinity."""
        scores = outputs[:, : self.options]
        if self.are_alike:
            return scores.reshape(len(scores), *self.grid.shape)
        padding = np.full((len(scores), 1), -np.inf, scores.dtype)
        return np.concatenate([scores, padding], 1)[:, self.grid]

    def best(self, outputs: Array) -> Array:
        """Each choice's option with the highest score, as [rows, choices]."""
        return np.asarray(self.table(outputs).argmax(2))


@dataclass(frozen=True)
class Scale:
    """How a policy's numbers become the environment's: `centre + radius * number`, clipped.

    So -1 and 1 stand for the bounds of a number that has both.
    """

    low: Array
    high: Array
    centre: Array
    radius: Array
    bounded: Array  # whether a number has both bounds
    whole: Array  # whether it is an integer

    @classmethod
    def of(cls, space: spaces.Box, run_format: int) -> Scale:
        is_whole = np.issubdtype(space.dtype, np.integer)
        low = space.low.reshape(-1).astype(float)
        high = space.high.reshape(-1).astype(float)
        no_bound = NO_INTEGER_BOUND if is_whole else NO_BOUND
        bounded = (low > -no_bound) & (high < no_bound)
        if is_whole:
            bounded &= space.bounded_below.reshape(-1) & space.bounded_above.reshape(-1)
            low = np.maximum(low, -LARGEST_INTEGER)
            high = np.minimum(high, LARGEST_INTEGER)
            if np.any(low > high):
                message = f"the actions in {space} lie beyond 2 ** 53. Shift them nearer to 0."
                raise JobError(message, "rl.env")

        # With a bound missing, the policy starts from the legal value that is nearest to 0. Far
        # from 0, a step of 1 would be lost in rounding to the space's type.
        start = np.clip(0, low, high) if run_format > 1 else np.zeros(len(low))
        resolution = 0 if is_whole else np.finfo(space.dtype.name).eps * np.abs(start)
        step = np.maximum(1, 8 * resolution)
        finite_low = np.where(bounded, low, 0)
        finite_high = np.where(bounded, high, 0)
        margin = 0.5 if is_whole else 0  # so that the end values are as likely as the others
        centre = np.where(bounded, (finite_high + finite_low) / 2, start)
        radius = np.where(bounded, (finite_high - finite_low) / 2 + margin, step)
        return cls(low, high, centre, radius, bounded, np.full(len(low), is_whole))

    def apply(self, numbers: Array) -> Array:
        scaled = np.minimum(np.maximum(self.centre + self.radius * numbers, self.low), self.high)
        return np.asarray(np.rint(scaled) if self.whole.any() else scaled)


@dataclass(frozen=True)
class Leaf:
    """An item of the action space that nests no other."""

    space: Any
    columns: slice  # of a stored action
    scale: Scale | None = None  # only for a Box

    @property
    def first_options(self) -> Array:
        """For choices: the value that the environment gives to each one's first option."""
        return np.reshape(getattr(self.space, "start", 0), -1)

    def for_environment(self, actions: Array) -> list[Any]:
        own = actions[:, self.columns]
        values = self.scale.apply(own) if self.scale else own.astype(int) + self.first_options
        if isinstance(self.space, spaces.Discrete):
            return list(values[:, 0].tolist())
        return [row.reshape(self.space.shape) for row in values.astype(self.space.dtype)]


class Actions:
    """An action space, and the conversion of a policy's actions to the environment's."""

    # The fields of `Scale`, for all the numbers together.
    low: Array
    high: Array
    centre: Array
    radius: Array
    bounded: Array
    whole: Array

    def __init__(self, space: Space, run_format: int = RUN_FORMAT) -> None:
        self.space = space
        self.run_format = run_format
        self.discrete = isinstance(space, spaces.Discrete)
        items = [item for _, item in leaves(space)]
        self.choices = Choices([count for item in items for count in _option_counts(item)])
        self.leaves = _laid_out(items, len(self.choices), run_format)
        scales = [leaf.scale for leaf in self.leaves if leaf.scale]
        for name in (field.name for field in fields(Scale)):
            arrays = [getattr(scale, name) for scale in scales]
            setattr(self, name, np.concatenate([np.zeros(0, bool), *arrays]))
        self.numbers = len(self.centre)
        self.size = self.choices.options + self.numbers  # of a policy's output
        if not self.size:
            raise JobError(f"the action_space, {space}, is empty.", "rl.env")
        self.dtype = "float32" if self.numbers else "int32"
        self.shape: tuple[int, ...] = () if self.discrete else (len(self.choices) + self.numbers,)

    @property
    def kind(self) -> str:
        if self.choices:
            return algorithms.MIXED if self.numbers else algorithms.DISCRETE
        return algorithms.BOUNDED if self.bounded.all() else algorithms.UNBOUNDED

    def for_environment(self, actions: Array) -> list[Any]:
        if isinstance(self.space, spaces.Discrete):  # the commonest, in the fewest operations
            return list((actions + self.space.start).tolist())
        actions = actions.reshape(len(actions), len(self.choices) + self.numbers)
        by_leaf = [leaf.for_environment(actions) for leaf in self.leaves]
        if self.leaves[0].space is self.space:
            return by_leaf[0]
        return [nested(self.space, row, dict, tuple) for row in zip(*by_leaf, strict=True)]

    def blank(self, rows: int) -> Array:
        return np.zeros((rows, *self.shape), self.dtype)


def option_count(space: Space) -> int:
    """The options of all the choices in an action space, or in an item of one."""
    return sum(count for _, item in leaves(space) for count in _option_counts(item))


def _option_counts(space: Space) -> list[int]:
    """The number of options in each of the space's choices. A Box has no choices."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(space.nvec.reshape(-1).tolist())
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.number):
        return []
    raise JobError(
        f"no algorithm can act in {space}. Wrap the environment so that its actions are Discrete, "
        "MultiDiscrete, MultiBinary, a Box of numbers, or a Tuple or Dict of those.",
        "rl.env",
    )


def _laid_out(items: list[Any], choices: int, run_format: int) -> list[Leaf]:
    """Give each item its columns in a stored action, where all choices come before all numbers."""
    laid_out = []
    next_choice = 0
    next_number = choices
    for item in items:
        width = math.prod(item.shape)
        if isinstance(item, spaces.Box):
            columns = slice(next_number, next_number + width)
            laid_out.append(Leaf(item, columns, Scale.of(item, run_format)))
            next_number += width
        else:
            laid_out.append(Leaf(item, slice(next_choice, next_choice + width)))
            next_choice += width
    return laid_out
