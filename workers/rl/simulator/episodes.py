"""Stepping one environment through an episode, and checking what it returns."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from orchestrator.errors import RunFailed
from orchestrator.formats.arrays import Array
from workers.data.order import Stream
from workers.rl import advice, masks
from workers.rl.environments import Environments, call_environment
from workers.rl.messages import EpisodeEnd
from workers.rl.simulator.watchdog import Watchdog
from workers.rl.spaces import Frame

_OLD_GYM_HINT = " Is it written for the old gym? See Gymnasium's migration guide."


def seed_of(seed: int, stream: Stream, first: int, second: int) -> int:
    return int(np.random.SeedSequence([seed, stream, first, second]).generate_state(1)[0] >> 1)


class EnvRunner:
    """It keeps the latest frames. Every error names the environment, its step and its seed."""

    def __init__(
        self, environments: Environments, watchdog: Watchdog, render: bool = False
    ) -> None:
        self.name = "a new environment"
        self.seed = -1  # until the first episode begins
        self.age = 0  # the steps taken in this episode
        self.episode_return = 0.0
        self._watchdog = watchdog
        self._environments = environments
        self._observations = environments.observations
        self._reader = environments.reader
        self._masks = environments.masks
        self._warns_of_masks = environments.rl.action_masks and not environments.masks
        self._info: Any = None  # the latest
        self.mask: Array | None = None  # the legal options now, if the environment says
        self.memory = np.zeros(0, np.float32)  # a recurrent policy's
        self.frames: deque[Frame] = deque(maxlen=self._observations.history)
        self._env = self._call(environments.make, render)

    def __str__(self) -> str:
        if self.seed < 0:
            return self.name
        when = f"step {self.age}" if self.age else "the reset"
        return f"{self.name}, at {when} (seed {self.seed}),"

    def begin(self, name: str, seed: int) -> None:
        self.memory = np.zeros_like(self.memory)
        self.name = name
        self.seed = seed
        self.age = 0
        self.episode_return = 0.0
        result = self._call(lambda: self._env.reset(seed=seed))
        if not isinstance(result, tuple) or len(result) != 2:
            raise RunFailed(
                f"{self} must return (observation, info), not {result!r:.60}.{_OLD_GYM_HINT}"
            )
        observation, info = result
        self.frames.extend([self._reader.read(observation, self)] * self._observations.history)
        self._take_info(info, is_last=False)

    def step(self, action: Any) -> tuple[float, bool, bool]:
        """Returns the reward, whether the episode terminated, and whether it ended at all."""
        self.age += 1
        result = self._step_env(action)
        try:
            observation, reward, terminated, truncated, info = result
        except (TypeError, ValueError):
            wanted = "(observation, reward, terminated, truncated, info)"
            raise RunFailed(
                f"{self} must return {wanted}, not {result!r:.100}.{_OLD_GYM_HINT}"
            ) from None
        try:
            reward = reward if type(reward) is float else float(np.asarray(reward).item())
        except (TypeError, ValueError):
            raise RunFailed(f"{self} returned a reward of {reward!r:.60}, not a number.") from None
        if not math.isfinite(reward):
            what = "NaN" if math.isnan(reward) else "infinity"
            raise RunFailed(f"{self} returned a reward of {what}, for action {action}.")
        self.frames.append(self._reader.read(observation, self))
        done = bool(terminated or truncated)
        self._take_info(info, is_last=done)
        self.episode_return += reward
        return reward, bool(terminated), done

    def summary(self) -> EpisodeEnd:
        """The episode as it stands. Of its latest `info`, only single finite numbers count."""
        items = self._info.items() if isinstance(self._info, Mapping) else ()
        numbers = {
            str(key): float(np.asarray(value).item()) for key, value in items if _is_number(value)
        }
        return EpisodeEnd(self.episode_return, self.age, numbers)

    def render(self) -> Any:
        return self._call(self._env.render) if self._env.render_mode == "rgb_array" else None

    def close(self) -> None:
        self._call(self._env.close)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._watchdog.beat(self)
        return call_environment(self, method, *arguments, place=", in its simulator")

    def _step_env(self, action: Any) -> Any:
        """If the step fails while a mask is ignored, the action may have been illegal."""
        try:
            return self._call(self._env.step, action)
        except RunFailed as error:
            if ignored_mask := self._environments.warnings.get(advice.MASK):
                raise RunFailed(f"{error}\nNote that {ignored_mask}") from None
            raise

    def _take_info(self, info: Any, is_last: bool) -> None:
        self._info = info
        if reader := self._masks:
            if reader.source == masks.FROM_METHOD:
                given = self._call(masks.from_method, self._env)
            else:
                given = reader.given_in(self.frames[-1], info)
            self.mask = reader.read_last(given, self) if is_last else reader.read(given, self)
        elif info and self._warns_of_masks and isinstance(info, Mapping):
            for key in advice.MASK_KEYS.intersection(info):
                self._environments.warn_of_mask(masks.IN_INFO, key)


def _is_number(value: Any) -> bool:
    if not isinstance(value, int | float | np.generic | np.ndarray):
        return False
    array = np.asarray(value)
    return array.size == 1 and array.dtype.kind in "biuf" and bool(np.isfinite(array).all())
