"""Recording one environment's rollouts, and restoring it after a fault by repeating its actions."""

from __future__ import annotations

import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from workers.data.order import Stream
from workers.rl.environments import Environments
from workers.rl.rollouts import Position, Rollout, slot_type
from workers.rl.simulator.episodes import EnvRunner, seed_of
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
