"""Making a job's environment, and refusing one that its algorithm can't learn."""

from __future__ import annotations

import importlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit

from orchestrator.bundle.code import Code, Load
from orchestrator.errors import JobError, OrchError, RunFailed, nearest
from orchestrator.protocols import RUN_FORMAT
from orchestrator.references import is_function
from orchestrator.spec.algorithms import ALGORITHMS
from orchestrator.spec.job import Spec
from orchestrator.spec.keys import Rl
from workers.failures import user_traceback
from workers.rl import advice, masks
from workers.rl.actions import Actions
from workers.rl.frames import FrameReader
from workers.rl.spaces import Observations

Env = gym.Env[Any, Any]
_INSTALL_ATARI = 'Atari games need an extra: `pip install ".[atari]"`.'


class Environments:
    """Makes a job's environments. It makes one at once, to read and check the spaces."""

    def __init__(self, spec: Spec, load: Load, run_format: int = RUN_FORMAT) -> None:
        assert spec.rl
        self.rl: Rl = spec.rl
        self.seed = spec.seed
        self._load = load
        self.warnings: dict[str, str] = {}  # by topic; environment runners add to it
        with closing(self.make()) as env:
            _check_env(env)
            self.observations = Observations(env.observation_space, self.rl.history, run_format)
            self.actions = Actions(env.action_space, run_format)
            self.masks = self._find_masks(env) if self.rl.action_masks else None
            limits = [x._max_episode_steps for x in _wrapper_chain(env) if isinstance(x, TimeLimit)]
            self.time_limit: int | None = min(limits, default=None)
        self.reader = FrameReader(self.observations, self.warnings)
        self.warnings.update(advice.about_actions(self.actions))
        self.warnings.update(advice.about_precision(self.observations))
        if self.actions.kind not in ALGORITHMS[self.rl.algorithm].ACTIONS:
            kind = self.actions.kind
            *others, last = (name for name, each in ALGORITHMS.items() if kind in each.ACTIONS)
            raise JobError(
                f"{self.rl.algorithm} can't choose {kind} actions, and this "
                f"environment's are {self.actions.space}. Use {', '.join(others)} or {last}.",
                "rl.algorithm",
            )

    def make(self, render: bool = False) -> Env:
        """Make an environment with its wrappers. With `render`, it can return RGB frames."""
        mode = {}
        if render:
            mode = {"render_mode": "rgb_array"}
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        if is_function(self.rl.env):
            function = self._load(self.rl.env)
            takes_mode = "render_mode" in inspect.signature(function).parameters
            env = _call_factory(
                function, [], self.rl.env_kwargs | (mode if takes_mode else {}), "rl.env"
            )
            if (
                render
                and not env.render_mode
                and "rgb_array" in env.metadata.get("render_modes", [])
            ):
                env.unwrapped.render_mode = "rgb_array"
        else:
            env = _make_registered(self.rl.env, self.rl.env_kwargs | mode)
        for index, wrapper in enumerate(self.rl.wrappers):
            ((name, arguments),) = wrapper.items()
            key = f"rl.wrappers.{index}"
            env = _call_factory(self._wrapper(name, key), [env], arguments, key)
        return env

    def _find_masks(self, env: Env) -> masks.MaskReader | None:
        """Find the environment's action mask. Runs of format 1 began without, and stay so."""
        if self.actions.choices and self.actions.run_format > 1:
            if masks.is_in_observation(self.observations):
                return masks.MaskReader(masks.IN_OBSERVATION, self.observations, self.actions)
            info = _first_info(env)  # the reset may also set an attribute
            if masks.has_method(env):
                return masks.MaskReader(masks.FROM_METHOD, self.observations, self.actions)
            if masks.is_in_info(info):
                return masks.MaskReader(masks.IN_INFO, self.observations, self.actions)
        for part in self.observations.parts:
            for key in advice.MASK_KEYS.intersection(part.path):
                self.warn_of_mask(masks.IN_OBSERVATION, key)
        if env.has_wrapper_attr(masks.METHOD):
            self.warn_of_mask(masks.FROM_METHOD, masks.KEY)
        return None

    def warn_of_mask(self, source: str, key: str) -> None:
        if advice.MASK not in self.warnings:
            self.warnings[advice.MASK] = advice.ignored_mask(source, key, self.actions)

    def _wrapper(self, name: str, key: str) -> Callable[..., Any]:
        if is_function(name):
            return self._load(name)
        if name not in gym.wrappers.__all__:
            raise JobError(
                f"Gymnasium has no wrapper {name!r}. {nearest(name, gym.wrappers.__all__)} "
                "Name your own as FILE:FUNCTION.",
                key,
            )
        wrapper: Callable[..., Any] = getattr(gym.wrappers, name)
        return wrapper


def check(spec: Spec, code: Code) -> None:
    with code.imported() as load, warnings.catch_warnings(action="ignore"):
        try:
            Environments(spec, load)
        except JobError:
            raise
        except Exception as error:  # no user code has run, so the settings must be at fault
            raise JobError(
                f"the environment can't be made: {type(error).__name__}: {error}", "rl.env"
            ) from None


def call_environment(
    who: object, method: Callable[..., Any], *arguments: Any, place: str = ""
) -> Any:
    """If the environment's code raises, fail the run. `who` is formatted only for that message."""
    try:
        return method(*arguments)
    except OrchError:
        raise
    except (Exception, SystemExit) as error:
        raise RunFailed(f"{who} raised{place}:\n{user_traceback(error)}") from None


def _wrapper_chain(env: Env) -> Iterator[Env]:
    yield env
    if isinstance(env, gym.Wrapper):
        yield from _wrapper_chain(env.env)


def _first_info(env: Env) -> Any:
    """The `info` of a reset. Whatever else is wrong with the result, a simulator will say."""
    result = call_environment(
        "a new environment, at the reset (seed 0),", partial(env.reset, seed=0)
    )
    return result[-1] if isinstance(result, tuple) and result else None


def _check_env(env: Env) -> None:
    if not all(hasattr(env, space) for space in ("observation_space", "action_space")):
        raise JobError("set self.observation_space and self.action_space in __init__.", "rl.env")
    if not inspect.signature(env.unwrapped.reset).parameters:
        raise JobError("its reset must take `seed` and `options`, as in Gymnasium.", "rl.env")
    for kind, key in (NormalizeObservation, "observations"), (NormalizeReward, "rewards"):
        if any(isinstance(each, kind) for each in _wrapper_chain(env)):
            raise JobError(
                f"{kind.__name__} keeps statistics that no checkpoint, evaluation or export "
                f"would have. Drop that wrapper, and set rl.normalize_{key}.",
                "rl.env",
            )


def _call_factory(
    function: Callable[..., Any], given: list[Env], named: dict[str, Any], key: str
) -> Env:
    try:
        inspect.signature(function).bind(*given, **named)
    except TypeError as error:
        raise JobError(
            f"{function.__name__} can't be called with these arguments: {error}.", key
        ) from None
    try:
        env = function(*given, **named)
    except Exception as error:
        if not getattr(function, "__module__", "").startswith("gymnasium."):
            raise  # with the user's own traceback
        raise JobError(f"{function.__name__} failed: {error}", key) from None
    if not isinstance(env, gym.Env):
        hint = " For several, set rl.envs." if isinstance(env, gym.vector.VectorEnv) else ""
        raise JobError(f"it must return one gymnasium.Env, but it returned {env!r:.60}.{hint}", key)
    return env


def _make_registered(reference: str, arguments: dict[str, Any]) -> Env:
    module, _, name = reference.rpartition(":")
    if module:
        importlib.import_module(module)
    elif name not in gym.registry and (name.startswith("ALE/") or "NoFrameskip" in name):
        try:
            atari = importlib.import_module("ale_py")  # which registers its games
        except ImportError:
            raise JobError(_INSTALL_ATARI, "rl.env") from None
        atari.ALEInterface.setLoggerMode(atari.LoggerMode.Error)
    elif name not in gym.registry and name.startswith(("MiniGrid-", "BabyAI-")):
        try:
            importlib.import_module("minigrid")  # which registers its tasks
        except ImportError:
            raise JobError("this task needs `pip install minigrid`.", "rl.env") from None
    if name not in gym.registry:
        raise JobError(
            f"Gymnasium has no environment {name!r}. {nearest(name, sorted(gym.registry))} For "
            "your own, write FILE:FUNCTION; or MODULE:ID, if importing that module registers it.",
            "rl.env",
        )
    try:
        return gym.make(name, **arguments)
    except gym.error.DependencyNotInstalled as error:
        raise JobError(str(error), "rl.env") from None
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        raise JobError(f"{str(error).partition(' was raised')[0]}.", "rl.env_kwargs") from None
