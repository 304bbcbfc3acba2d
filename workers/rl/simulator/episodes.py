"""Stepping one environment, and restoring it after a fault by repeating its recorded actions."""

from __future__ import annotations

import math
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.errors import OrchError, RunFailed
from orchestrator.formats.arrays import Array
from workers.data.order import Stream
from workers.failures import user_traceback
from workers.rl import acting, advice, masks
from workers.rl.actions import Actions
from workers.rl.environments import Environments
from workers.rl.messages import EpisodeEnd
from workers.rl.rollouts import Position, Rollout, slot_type
from workers.rl.simulator.watchdog import Watchdog
from workers.rl.spaces import Frame

MAX_ACTION_LOG = 1 << 20  # bytes. The action log is sent with every rollout.
UNREPEATABLE = (
    "the environment doesn't repeat an episode from its seed and its actions. Have it draw from "
    "self.np_random, and keep nothing from one episode to the next."
)
TOO_LONG = (
    "an episode was too long to restore after a fault or a pause, so a new one began. Add a "
    "TimeLimit to rl.wrappers."
)
_OLD_GYM_HINT = " Is it written for the old gym? See Gymnasium's migration guide."


def seed_of(seed: int, stream: Stream, first: int, second: int) -> int:
    return int(np.random.SeedSequence([seed, stream, first, second]).generate_state(1)[0] >> 1)


class EnvRunner:
    """Steps one environment, keeps its latest frames, and checks what it returns.

    Every error names the environment, its step and its seed.
    """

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
        result = self._call(self._env.step, action)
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
            raise RunFailed(
                f"{self} returned a reward of {_describe_not_finite(reward)}, for action {action}."
            )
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
        try:
            return method(*arguments)
        except OrchError:
            raise
        except (Exception, SystemExit) as error:
            message = f"{self} raised, in its simulator:\n{user_traceback(error)}"
            if self.age and (ignored_mask := self._environments.warnings.get(advice.MASK)):
                message = f"{message.rstrip()}\nNote that {ignored_mask}"
            raise RunFailed(message) from None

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


class RolloutRunner:
    """Runs one training environment through episode after episode, and records rollouts."""

    def __init__(
        self, env: int, environments: Environments, watchdog: Watchdog, memory_size: int = 0
    ) -> None:
        self.env = env
        self.runner = EnvRunner(environments, watchdog)
        self.runner.memory = np.zeros(memory_size, np.float32)
        self._environments = environments
        self._actions = environments.actions
        self._slot_type = slot_type(
            environments.observations, environments.actions, bool(environments.masks), memory_size
        )
        self._has_extras = bool(environments.masks or memory_size)
        self._no_action = self._actions.blank(1)[0]
        self._time = 0
        self._episode = -1
        self._action_log = bytearray()  # this episode's actions so far
        self._slots: list[tuple[Any, ...]] = []
        self._returns: list[float] = []

    def start(self, position: Position) -> str | None:
        """Begin a rollout at `position`.

        If the episode can't be restored, a new one begins, and the reason is returned.
        """
        fresh = position.episode < 0
        problem = None
        if not fresh and position != self._position():
            problem = self._restore(position)
        self._time = position.time
        self._episode = position.episode
        self._returns = []
        if fresh or problem:
            self._begin_episode(position.episode + 1)
        else:
            self.runner.memory = np.frombuffer(position.memory, np.float32)
        ages = range(self.runner.age - len(self.runner.frames) + 1, self.runner.age + 1)
        self._slots = [
            self._frame_slot(max(0, age), frame)
            for age, frame in zip(ages, self.runner.frames, strict=True)
        ]
        if fresh or problem:
            self._slots.append(self._frame_slot(0, self.runner.frames[-1]))
        return problem

    def step(self, action: Array, env_action: Any, log_prob: float) -> None:
        """Take and record a step. `env_action` is `action` as the environment takes it."""
        runner = self.runner
        self._time += 1
        if len(self._action_log) <= MAX_ACTION_LOG:
            self._action_log += action.tobytes()
        reward, terminal, done = runner.step(env_action)
        slot = (runner.age, action, log_prob, reward, terminal, *runner.frames[-1])
        self._slots.append((*slot, *self._extras()) if self._has_extras else slot)
        if done:
            self._returns.append(runner.episode_return)
            self._begin_episode(self._episode + 1)
            self._slots.append(self._frame_slot(0, runner.frames[-1]))

    def rollout(self, round_: int) -> Rollout:
        slots = np.array(self._slots, self._slot_type)
        self._slots = []
        end = replace(self._position(), memory=self.runner.memory.tobytes())
        return Rollout(self.env, round_, slots, end, np.array(self._returns))

    def _frame_slot(self, age: int, frame: Frame) -> tuple[Any, ...]:
        """A slot that holds only a frame: an episode's first, or history before a rollout."""
        return age, self._no_action, 0, 0, False, *frame, *self._extras()

    def _extras(self) -> list[Array]:
        """The mask and the memory with which the policy takes its next step, if there are any."""
        runner = self.runner
        extras = [] if runner.mask is None else [runner.mask]
        return [*extras, runner.memory] if len(runner.memory) else extras

    def _begin_episode(self, episode: int) -> None:
        self._episode = episode
        self._action_log = bytearray()
        seed = seed_of(self._environments.seed, Stream.EPISODES, self.env, episode)
        self.runner.begin(f"environment {self.env}", seed)

    def _position(self) -> Position:
        checksum = 0
        for array in self.runner.frames[-1] if self.runner.frames else ():
            checksum = zlib.crc32(array.tobytes(), checksum)
        action_log = bytes(self._action_log) if len(self._action_log) <= MAX_ACTION_LOG else b""
        return Position(self._time, self._episode, self.runner.age, checksum, action_log)

    def _restore(self, position: Position) -> str | None:
        """Repeat the episode's actions up to `position`. Returns the reason if that fails."""
        if position.age and not position.action_log:
            return TOO_LONG
        self._begin_episode(position.episode)
        actions = np.frombuffer(position.action_log, self._actions.dtype)
        actions = actions.reshape(-1, *self._actions.shape)
        env_actions = self._actions.for_environment(actions)
        ended = any(self.runner.step(action)[2] for action in env_actions)
        self._time = position.time
        self._action_log = bytearray(position.action_log)
        return UNREPEATABLE if ended or self._position() != position else None


def repeats_itself(environments: Environments, watchdog: Watchdog, steps: int = 30) -> bool:
    """Whether a seed and actions give the same episode in a new environment and a used one."""

    def episode(runner: EnvRunner, seed: int, beside: EnvRunner | None = None) -> list[Any]:
        runner.begin("a new environment", seed)
        seen: list[Any] = []
        for env_action in _random_actions(runner, environments.actions, steps):
            if beside:
                # Resetting a second environment exposes a shared generator, such as NumPy's.
                beside.begin("a new environment", 2)
            seen.append([array.tobytes() for array in runner.frames[-1]])
            reward, terminal, done = runner.step(env_action)
            seen.append((reward, terminal, done))
            if done:
                break
            beside = None
        return seen

    used, new = EnvRunner(environments, watchdog), EnvRunner(environments, watchdog)
    episode(used, 1)
    same = episode(new, 0) == episode(used, 0, beside=new)
    used.close()
    new.close()
    return same


def look_for_codes(environments: Environments, watchdog: Watchdog, steps: int = 30) -> None:
    """Warn if bytes that will be scaled like pixels look like codes, such as a grid's tiles."""
    if not advice.always_divided(environments.observations):
        return
    with closing(EnvRunner(environments, watchdog)) as runner:
        runner.begin("a new environment", 0)
        frames = [runner.frames[-1]]
        for env_action in _random_actions(runner, environments.actions, steps):
            _, _, done = runner.step(env_action)
            frames.append(runner.frames[-1])
            if done:
                break
    environments.warnings.update(advice.about_codes(environments.observations, frames))


def _random_actions(runner: EnvRunner, actions: Actions, steps: int) -> Iterator[Any]:
    """Random actions that are legal as the runner then stands. Every call draws the same."""
    for outputs in np.random.default_rng(0).uniform(-1, 1, (steps, 1, actions.size)):
        if runner.mask is not None:
            outputs = acting.masked(outputs, runner.mask[None])
        yield actions.for_environment(acting.greedy(outputs, actions).astype(actions.dtype))[0]


def _is_number(value: Any) -> bool:
    if not isinstance(value, int | float | np.generic | np.ndarray):
        return False
    array = np.asarray(value)
    return array.size == 1 and array.dtype.kind in "biuf" and bool(np.isfinite(array).all())


def _describe_not_finite(number: float) -> str:
    return "NaN" if math.isnan(number) else "infinity"
