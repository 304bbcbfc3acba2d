"""Turning what an environment returns into a frame, and checking it against the declared space.

An observation that would reach the policy changed is refused. One that breaks its space but reaches
the policy as it is gets a warning. This runs at every step, so a valid observation costs only a few
array operations, and messages are built only once something is wrong.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping
from operator import le
from typing import Any

import numpy as np
from gymnasium import spaces

from orchestrator.errors import RunFailed
from orchestrator.formats.arrays import Array
from workers.rl.nesting import Path, children, place_of
from workers.rl.spaces import Frame, Observations, Part

_LARGEST = np.finfo(np.float32).max
_FEW = 16  # Python compares this many numbers in less time than NumPy takes to start


class Bounds:
    """Finite bounds, so that one comparison also finds NaN and infinity."""

    def __init__(self, low: Array, high: Array) -> None:
        self.low = low
        self.high = high
        self._lists = (low.ravel().tolist(), high.ravel().tolist()) if low.size <= _FEW else None

    def contain(self, array: Array) -> bool:
        if self._lists:
            low, high = self._lists
            values = array.ravel().tolist()
            return all(map(le, low, values)) and all(map(le, values, high))
        return bool(np.count_nonzero((self.low <= array) & (array <= self.high)) == array.size)


class FrameReader:
    """Converts and checks observations.

    In every method, `who` names the environment and its step. It is formatted only for a message.
    """

    def __init__(self, observations: Observations, warnings: dict[str, str]) -> None:
        self._observations = observations
        self._warnings = warnings
        self._containers = list(_containers(observations.declared, ()))
        self._first_texts: dict[Path, Any] = dict.fromkeys(observations.texts)
        self._parts = [(part, _bounds(part)) for part in observations.parts]
        first = observations.parts[0]
        is_plain = not self._containers and not first.whole
        self._plain_form = (np.dtype(first.dtype), first.shape) if is_plain else None

    def read(self, observation: Any, who: object) -> Frame:
        """Return a copy, as an environment may write its next observation into the same array."""
        if self._is_valid_as_it_is(observation):
            return (observation.copy(),)
        values: dict[Path, Any] = {(): observation}
        for path, keys in self._containers:
            self._unpack(values, path, keys, who)
        for path in self._first_texts:
            self._check_text(values[path], path, who)
        arrays = []
        for part, bounds in self._parts:
            array = self._convert(values[part.path], part, who)
            if bounds and not bounds.contain(array):
                self._on_out_of_bounds(array, bounds, part, who)
            arrays.append(array)
        return tuple(arrays)

    def _is_valid_as_it_is(self, observation: Any) -> bool:
        """The commonest case, in the fewest operations: one array, of the type that is stored."""
        _, bounds = self._parts[0]
        return (
            type(observation) is np.ndarray
            and (observation.dtype, observation.shape) == self._plain_form
            and (not bounds or bounds.contain(observation))
        )

    def _unpack(self, values: dict[Path, Any], path: Path, keys: list[Any], who: object) -> None:
        """Add the items of the Dict or Tuple at `path` to `values`."""
        container = values[path]
        for key in keys:
            try:
                values[*path, key] = container[key]
            except (TypeError, LookupError):
                raise RunFailed(
                    f"{who} returned no {place_of((*path, key))}, which its observation_space "
                    f"declares. Its {place_of(path)} is {reprlib.repr(container)}."
                ) from None
        if isinstance(container, Mapping | tuple | list) and len(container) > len(keys):
            given = container if isinstance(container, Mapping) else range(len(container))
            extra = next(key for key in given if key not in keys)
            self._warnings.setdefault(
                f"extra items in {place_of(path)}",
                f"{who} returned {place_of((*path, extra))}, which its observation_space lacks, so "
                "the policy doesn't see it. Add it to the space, or leave it out.",
            )

    def _check_text(self, text: Any, path: Path, who: object) -> None:
        """The policy is not given text. That loses nothing as long as it never changes."""
        first = self._first_texts[path]
        if first is None:
            self._first_texts[path] = text
        elif text != first:
            self._warnings.setdefault(
                f"the text in {place_of(path)}",
                f"{who} returned {text!r:.60} as its {place_of(path)}, which was {first!r:.60} "
                "before. The policy doesn't see text, so it can't tell them apart. Add a wrapper "
                "that encodes it as numbers.",
            )

    def _convert(self, value: Any, part: Part, who: object) -> Array:
        try:
            given = np.asarray(value)
            if given.dtype.kind not in "biuf":
                given = given.astype(float)
        except (TypeError, ValueError, OverflowError):
            raise RunFailed(
                f"{who} returned {reprlib.repr(value)} as its {place_of(part.path)}, which is not "
                f"in {part.space!s:.200}. Return an array of numbers."
            ) from None
        if given.shape != part.shape:
            self._on_other_shape(value, given.shape, part, who)
            given = given.reshape(part.shape)
        array = given.astype(part.dtype)
        if part.whole:
            self._check_integers(given, array, part, who)
        elif part.kind != "numbers" and given.dtype != array.dtype:
            self._check_unchanged(given, array, part, who)
        return array

    def _on_other_shape(self, value: Any, shape: tuple[int, ...], part: Part, who: object) -> None:
        axes = [size for size in shape if size != 1]
        declared_axes = [size for size in part.shape if size != 1]
        if axes == declared_axes:
            return
        topic = f"the shape of {part.name}"
        given = f"shape {shape}" if shape else reprlib.repr(value)
        problem = (
            f"{who} returned {given} as its {place_of(part.path)}, but its observation_space "
            f"declares shape {part.shape}."
        )
        if math.prod(shape) != math.prod(part.shape):
            raise RunFailed(f"{problem} Make the two agree.")
        if len(axes) == 1 or len(declared_axes) == 1:
            advice = "It is reshaped in row-major order. Make the two agree."
            self._warnings.setdefault(topic, f"{problem} {advice}")
        else:
            advice = (
                "Reshaping it would scramble its values. Transpose it, or declare the shape that "
                "it has: an image may have its channels first or last."
            )
            self._refuse(topic, f"{problem} {advice}")

    def _check_unchanged(self, given: Array, array: Array, part: Part, who: object) -> None:
        """Bytes and classes are stored as integers, which would truncate or wrap other values."""
        changed = array != given
        if not np.count_nonzero(changed):
            return
        if isinstance(part.space, spaces.Box):
            advice = (
                f"As uint8 it would become {array[changed][0]}. Return whole numbers from 0 to "
                "255, or declare a Box of float32."
            )
        else:
            advice = "Return whole numbers within that space, or declare a Box of float32."
        problem = f"{who} returned {_describe_first(given, changed, part)}, which is not in"
        self._refuse(f"the type of {part.name}", f"{problem} {part.space!s:.200}. {advice}")

    def _check_integers(self, given: Array, array: Array, part: Part, who: object) -> None:
        """A Box of integers is stored as float32, which holds them exactly up to 2 ** 24."""
        if given.dtype.kind == "f":
            wrong = np.floor(given) < given
            advice = f"is not in {part.space.dtype}. It is used as it is. Declare a Box of float32."
        else:
            wrong = array != given
            advice = "float32 can't hold, so the policy sees it rounded. Use smaller numbers."
        if np.count_nonzero(wrong):
            message = f"{who} returned {_describe_first(given, wrong, part)}, which {advice}"
            self._warnings.setdefault(f"the type of {part.name}", message)

    def _on_out_of_bounds(self, array: Array, bounds: Bounds, part: Part, who: object) -> None:
        if not np.isfinite(array).all():
            what = "NaN" if np.isnan(array).any() else "infinity"
            raise RunFailed(f"{who} returned {what} in its {place_of(part.path)}: {array}.")
        topic = f"the bounds of {part.name}"
        is_box = isinstance(part.space, spaces.Box)
        if is_box and topic in self._warnings:
            return
        low, high = bounds.low, bounds.high
        outside = (array < low) | (array > high)
        problem = f"{who} returned {_describe_first(array, outside, part)}"
        if isinstance(part.space, spaces.Box):
            self._warnings[topic] = (
                f"{problem}, outside its Box's bounds of {part.space.low[outside][0]!s} to "
                f"{part.space.high[outside][0]!s}. It is used as it is. Widen the bounds, or clip "
                "the observation."
            )
            return
        message = (
            f"{problem}, which is not in {part.space!s:.200}. Return a value from "
            f"{low[outside][0]} to {high[outside][0]}, or widen the space."
        )
        if part.kind == "classes" and (array.min() < low.min() or array.max() > high.max()):
            raise RunFailed(message)  # it has no place in the one-hot encoding, in any format
        self._refuse(topic, message)

    def _refuse(self, topic: str, message: str) -> None:
        """Fail, or only warn in a run of format 1.

        Such a run has already trained on these observations, and must resume to the same weights.
        """
        if self._observations.run_format > 1:
            raise RunFailed(message)
        note = "An older orch started this run and accepted this, so the run goes on as it began."
        self._warnings.setdefault(topic, f"{message} {note}")


def _containers(space: spaces.Space[Any], path: Path) -> Iterator[tuple[Path, list[Any]]]:
    """The path and the keys of each Dict and Tuple, the outer ones first."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, list(children(space))
        for key, child in children(space).items():
            yield from _containers(child, (*path, key))


def _bounds(part: Part) -> Bounds | None:
    """The part's bounds in its stored dtype, or None if that dtype holds no value outside them."""
    space = part.space
    if isinstance(space, spaces.Box):
        low, high = np.clip(np.array([space.low, space.high], float), -_LARGEST, _LARGEST)
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(part.shape), np.ones(part.shape)
    else:
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        low, high = space.start, space.start + (counts - 1)
    if part.dtype == "uint8" and np.all(low == 0) and np.all(high == 255):
        return None
    return Bounds(np.array(low, part.dtype), np.array(high, part.dtype))


def _describe_first(array: Array, wrong: Array, part: Part) -> str:
    """The first wrong value and its place, such as `0.9 at observation['screen'][0, 3]`."""
    index = np.argwhere(wrong)[0].tolist()
    return f"{array[*index]!s} at {place_of(part.path)}{index or ''}"
