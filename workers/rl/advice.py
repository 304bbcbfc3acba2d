"""Warnings about an environment that runs, but that an agent may silently fail to learn."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from workers.rl.actions import Actions
from workers.rl.nesting import place_of
from workers.rl.spaces import LARGEST_CODE, Frame, Observations, Part

MASK = "action mask"  # the warning's topic
MASK_KEYS = frozenset({"action_mask", "action_masks", "legal_actions"})  # in a Dict or in `info`
FEW_VALUES = 100  # warn if float32 has fewer values than this between an observation's bounds
WIDE = 1e5  # an action radius this large suggests that the bounds only mean "no bound"
_NEW_RUN = "An older orch started this run, so it keeps the old behaviour. Start a new run."


def ignored_mask(source: str, key: str, actions: Actions) -> str:
    """The warning about something that looks like an action mask, but is not applied."""
    if actions.run_format == 1:
        reason = _NEW_RUN
    elif not actions.choices:
        reason = "A mask only applies to discrete actions."
    elif key != "action_mask":
        reason = f"It is named {key!r}. Name it 'action_mask', with a 1 for each legal action."
    else:
        reason = "It is missing just after `reset`. Have it there too."
    return (
        f"the environment offers an action mask in {source}, but it is not applied, so the policy "
        f"may choose illegal actions. {reason}"
    )


def about_actions(actions: Actions) -> Iterator[tuple[str, str]]:
    """Yield a topic and a warning for each problem with the action space."""
    if np.any(actions.bounded & (actions.radius >= WIDE)):
        message = (
            f"the actions in {actions.space!s:.200} span a very wide range, and the policy "
            "explores all of it, in steps too coarse to find a small value. If the bounds only "
            "stand for 'no bound', declare the useful range; or inf, except for sac, td3 and ddpg."
        )
        yield "wide actions", message
    if np.any((actions.centre < actions.low) | (actions.centre > actions.high)):
        message = (
            f"the policy explores around 0, which is outside {actions.space!s:.200}, so its "
            f"actions may stay stuck at the bound. {_NEW_RUN}"
        )
        yield "stuck actions", message


def about_precision(observations: Observations) -> Iterator[tuple[str, str]]:
    """Yield a topic and a warning for each float64 part whose range float32 can't resolve.

    Integers that get rounded are found by `FrameReader`, as they arrive.
    """
    for part in observations.parts:
        if part.kind != "numbers" or part.space.dtype != np.float64:
            continue
        low, high = part.space.low, part.space.high
        with np.errstate(over="ignore", invalid="ignore"):  # a bound may be infinite
            step = np.maximum(np.abs(low), np.abs(high)) * np.finfo(np.float32).eps
            is_narrow = (low < high) & (high - low < FEW_VALUES * step)
        if is_narrow.any():
            message = (
                f"{place_of(part.path)} is kept as float32, which can hardly tell apart the values "
                f"from {low[is_narrow][0]} to {high[is_narrow][0]}. Shift them nearer to 0."
            )
            yield f"the precision of {part.name}", message


def always_divided(observations: Observations) -> list[Part]:
    """The parts that are divided by a nominal bound, such as 255, whatever they hold."""
    return [
        part
        for part in observations.parts
        if part.may_hold_codes and (part.kind == "image" or observations.run_format == 1)
    ]


def about_codes(observations: Observations, frames: list[Frame]) -> Iterator[tuple[str, str]]:
    """Yield a topic and a warning for each part that seems to hold codes, judging by `frames`."""
    for part in always_divided(observations):
        index = observations.parts.index(part)
        largest = max(frame[index].max() for frame in frames)
        if not 0 < largest <= LARGEST_CODE:
            continue
        problem = (
            f"{place_of(part.path)} shows no value above {largest} in a first episode, but is "
            f"divided by {part.size}, so the policy can hardly tell its values apart."
        )
        advice = (
            "It has the size of an image. If it holds codes, add `DtypeObservation: {dtype: "
            "float32}` to rl.wrappers; or within a Dict or a Tuple, declare its Box as float32."
        )
        yield f"codes in {part.name}", f"{problem} {advice if part.kind == 'image' else _NEW_RUN}"


def codes_for_network(part: Part) -> dict[str, str]:
    message = (
        f"{place_of(part.path)} is a Box of uint8 that holds only small codes, so rl.network is "
        "given them as they are, and not from 0 to 1. To confirm that, declare the Box as int32; "
        "or for 0 to 1, declare its true upper bound."
    )
    return {f"codes in {part.name}": message}
