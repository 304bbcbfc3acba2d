"""Action masks: finding where an environment offers one, and reading and checking it.

A mask has a flag for each option of each choice (see `actions.py`), which is true if it is legal.
"""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.errors import RunFailed
from orchestrator.formats.arrays import Array
from workers.rl.actions import Actions
from workers.rl.spaces import Frame, Observations

KEY = "action_mask"  # in a Dict observation, or in `info`
METHOD = "action_masks"

# The sources of a mask, as messages name them.
IN_OBSERVATION = "its observation"
IN_INFO = "info"
FROM_METHOD = "action_masks()"


def parts_with_mask(observations: Observations) -> list[int]:
    """The indices of the parts that hold the mask. It has several if it is a Tuple."""
    return [index for index, part in enumerate(observations.parts) if KEY in part.path]


def has_method(env: Any) -> bool:
    return bool(env.has_wrapper_attr(METHOD) and callable(env.get_wrapper_attr(METHOD)))


def is_in_info(info: Any) -> bool:
    return isinstance(info, Mapping) and info.get(KEY) is not None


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
        return [frame[index] for index in parts_with_mask(self.observations)]

    def _convert(self, given: Any, who: object) -> Array:
        choices = self.actions.choices
        try:
            flags = _flattened(given)
        except (TypeError, ValueError):
            flags = np.zeros(0)
        mask: Array = flags == 1
        if len(flags) != choices.options or np.count_nonzero(flags) > np.count_nonzero(mask):
            layout = "one for each action"
            if not self.actions.discrete:
                layout = "one for each option of each choice in turn, where a bit has two options"
            raise RunFailed(
                f"{who} gave {reprlib.repr(given)} as the action mask in {self.source}. For "
                f"{self.actions.space!s:.200} it must be {choices.options} flags, {layout}: 1 if "
                "it is legal, and 0 if not. If this is no such mask, set rl.action_masks to false."
            )
        return mask

    def _with_an_option_each(self, mask: Array) -> Array:
        """A choice that has no legal option takes its first, as in Gymnasium's `sample`."""
        starts = self.actions.choices.starts
        if len(starts) > 1 or self.actions.numbers:
            mask[starts] |= ~np.logical_or.reduceat(mask, starts)
        return mask


def _flattened(given: Any) -> Array:
    """The numbers of an array; or of nested tuples of arrays, which Gymnasium's `sample` takes."""
    if isinstance(given, tuple | list) and not all(map(np.isscalar, given)):
        return np.concatenate([_flattened(each) for each in given])
    return np.asarray(given, np.float32).reshape(-1)
