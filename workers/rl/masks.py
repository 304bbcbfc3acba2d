"""Action masks: finding where an environment offers one, and reading and checking it.

A mask has a flag for each option of each choice (see `actions.py`), which is true if it is legal.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from orchestrator.errors import JobError, RunFailed
from orchestrator.formats.arrays import Array
from workers.rl.actions import Actions, option_count
from workers.rl.nesting import Space, children
from workers.rl.spaces import Frame, Observations

KEY = "action_mask"  # in a Dict observation, or in `info`
METHOD = "action_masks"  # an attribute or a property of that name serves too

# The sources of a mask, as messages name them.
IN_OBSERVATION = "its observation"
IN_INFO = "info"
FROM_METHOD = "action_masks()"


def is_in_observation(observations: Observations) -> bool:
    return any(KEY in part.path for part in observations.parts)


def has_method(env: Any) -> bool:
    return bool(env.has_wrapper_attr(METHOD) and env.get_wrapper_attr(METHOD) is not None)


def from_method(env: Any) -> Any:
    found = env.get_wrapper_attr(METHOD)
    return found() if callable(found) else found


def is_in_info(info: Any) -> bool:
    return isinstance(info, Mapping) and info.get(KEY) is not None


@dataclass(frozen=True)
class _Form:
    """The form of a mask for an action space, or for an item of one. It is worked out only once."""

    space: Space
    options: int
    items: dict[Any, _Form]  # of a Dict or a Tuple, by key: those that have options

    @classmethod
    def of(cls, space: Space) -> _Form:
        inner = children(space) if isinstance(space, spaces.Dict | spaces.Tuple) else {}
        items = {key: cls.of(item) for key, item in inner.items() if option_count(item)}
        return cls(space, option_count(space), items)

    @property
    def advice(self) -> str:
        layout = "one for each action"
        if not isinstance(self.space, spaces.Discrete):
            layout = "one for each option of each choice in turn, where a bit has two options"
        return (
            f"For {self.space!s:.200} it must be {self.options} flags, {layout}: 1 if it is legal, "
            "and 0 if not. If this is no such mask, set rl.action_masks to false."
        )


@dataclass(frozen=True)
class MaskReader:
    """In every method, `who` names the environment and its step, and is only for a message."""

    source: str
    observations: Observations
    actions: Actions

    def read(self, given: Any, who: object) -> Array:
        """The mask of a step from which the policy must act."""
        if given is None:
            raise RunFailed(
                f"{who} gave no action mask in {self.source}, though it did after its first reset. "
                "Give one at every step, with all ones where every action is legal."
            )
        mask = self._convert(given, who)
        if not mask.any() and not self.actions.numbers:
            raise RunFailed(
                f"{who} gave an action mask in {self.source} with no legal action. End the episode "
                "there, or allow an action that does nothing."
            )
        return self._with_an_option_each(mask)

    def read_last(self, given: Any, who: object) -> Array:
        """The mask that ends an episode. No action follows, so it may be missing or empty."""
        mask = None if given is None else self._convert(given, who)
        if mask is None or not mask.any():
            return np.ones(self.actions.choices.options, bool)
        return self._with_an_option_each(mask)

    def given_in(self, frame: Frame, info: Any) -> Any:
        """The mask as the environment has returned it, if its source is not the method."""
        if self.source == IN_INFO:
            return info[KEY] if is_in_info(info) else None
        return np.concatenate([frame[index].reshape(-1) for index in self.observed_parts])

    @cached_property
    def observed_parts(self) -> list[int]:
        """The indices of the observation's parts that hold the mask, in the actions' order."""
        parts = self.observations.parts
        path = next(part.path for part in parts if KEY in part.path)
        indices = self.observations.nested([np.array([index]) for index in range(len(parts))])
        for key in path[: path.index(KEY) + 1]:
            indices = indices[key]
        try:
            pieces = list(_pieces(indices, self._form))
        except ValueError as error:
            raise JobError(f"the action mask in {self.source} {error}", "rl.env") from None
        ordered = []
        for piece, form in pieces:
            own = _flattened(piece).astype(int).tolist()
            size = sum(math.prod(parts[index].shape) for index in own)
            if size != form.options:
                message = f"the action mask in {self.source} has {size} numbers. {form.advice}"
                raise JobError(message, "rl.env")
            ordered += own
        return ordered

    @cached_property
    def _form(self) -> _Form:
        return _Form.of(self.actions.space)

    def _convert(self, given: Any, who: object) -> Array:
        try:
            pieces = list(_pieces(given, self._form))
        except ValueError as error:
            raise RunFailed(f"{who} gave an action mask in {self.source} that {error}") from None
        return np.concatenate([self._flags(piece, form, who) for piece, form in pieces])

    def _flags(self, given: Any, form: _Form, who: object) -> Array:
        if given is None:  # for one item of the actions, as in Gymnasium's `sample`
            return np.ones(form.options, bool)
        try:
            flags = _flattened(given)
        except (TypeError, ValueError):
            flags = np.zeros(0)
        mask: Array = flags == 1
        if len(flags) != form.options or np.count_nonzero(flags) > np.count_nonzero(mask):
            raise RunFailed(
                f"{who} gave {reprlib.repr(given)} as the action mask in {self.source}. "
                + form.advice
            )
        return mask

    def _with_an_option_each(self, mask: Array) -> Array:
        """A choice that has no legal option takes its first, as in Gymnasium's `sample`."""
        starts = self.actions.choices.starts
        if len(starts) > 1 or self.actions.numbers:
            mask[starts] |= ~np.logical_or.reduceat(mask, starts)
        return mask


def _pieces(given: Any, form: _Form) -> Iterator[tuple[Any, _Form]]:
    """Pair the pieces of a mask with the parts of the action space that they are for.

    A dict's items go by their keys, since its order need not be the space's.
    """
    space = form.space
    if isinstance(given, Mapping):
        if not isinstance(space, spaces.Dict):
            raise ValueError(f"is a dict, but the actions are {space!s:.200}. {form.advice}")
        if not set(form.items) <= set(given) <= set(space):
            raise ValueError(
                f"has the keys {list(given)}, but the actions need {list(form.items)}."
            )
    elif not (isinstance(space, spaces.Tuple) and _is_nested(given) and len(given) == len(space)):
        yield given, form
        return
    for key, item in form.items.items():
        yield from _pieces(given[key], item)


def _is_nested(given: Any) -> bool:
    return isinstance(given, tuple | list) and not all(map(np.isscalar, given))


def _flattened(given: Any) -> Array:
    """The numbers of an array; or of nested tuples of arrays, which Gymnasium's `sample` takes."""
    if _is_nested(given):
        return np.concatenate([_flattened(each) for each in given])
    return np.asarray(given, np.float32).reshape(-1)
