"""Playing a few random steps before training, to find what is wrong with an environment."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from workers.rl import acting, advice
from workers.rl.actions import Actions
from workers.rl.environments import Environments
from workers.rl.simulator.episodes import EnvRunner
from workers.rl.simulator.watchdog import Watchdog

_STEPS = 30  # of a probe's episode, at most


def repeats_itself(environments: Environments, watchdog: Watchdog) -> bool:
    """Whether a seed and actions give the same episode in a new environment and a used one."""

    def episode(runner: EnvRunner, seed: int, beside: EnvRunner | None = None) -> list[Any]:
        runner.begin("a new environment", seed)
        seen: list[Any] = []
        for env_action in _random_actions(runner, environments.actions):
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

    used = EnvRunner(environments, watchdog)
    new = EnvRunner(environments, watchdog)
    episode(used, 1)
    is_same = episode(new, 0) == episode(used, 0, beside=new)
    used.close()
    new.close()
    return is_same


def look_for_codes(environments: Environments, watchdog: Watchdog) -> None:
    """Warn if bytes that will be scaled like pixels look like codes, such as a grid's tiles."""
    if not advice.always_divided(environments.observations):
        return
    with closing(EnvRunner(environments, watchdog)) as runner:
        runner.begin("a new environment", 0)
        frames = [runner.frames[-1]]
        for env_action in _random_actions(runner, environments.actions):
            _, _, done = runner.step(env_action)
            frames.append(runner.frames[-1])
            if done:
                break
    environments.warnings.update(advice.about_codes(environments.observations, frames))


def _random_actions(runner: EnvRunner, actions: Actions) -> Iterator[Any]:
    """Random actions that are legal as the runner then stands. Every call draws the same."""
    for outputs in np.random.default_rng(0).uniform(-1, 1, (_STEPS, 1, actions.size)):
        if runner.mask is not None:
            outputs = acting.masked(outputs, runner.mask[None])
        yield actions.for_environment(acting.greedy(outputs, actions).astype(actions.dtype))[0]
