"""The simulator: an actor that steps environments, and does not import TensorFlow.

It holds no state that the run depends on. Each request gives the positions of its environments, so
any simulator can take over any of them. A request is carried out by a coroutine, which yields an
`ActionRequest` whenever it needs the policy's outputs. The simulator computes those itself if it
has a small policy's layers. Otherwise it returns the `ActionRequest` to the learner, which calls
`answer`.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from orchestrator.errors import GroupBroken, JobError
from orchestrator.formats.arrays import Array
from orchestrator.protocols import Setup, TaskInfo
from workers.actor import BaseRole
from workers.data.order import Stream, generator
from workers.failures import reports_errors
from workers.rl import acting
from workers.rl.environments import Environments
from workers.rl.messages import (
    ActionRequest,
    EpisodeRequest,
    Outcome,
    Request,
    RolloutRequest,
    RolloutResult,
)
from workers.rl.simulator.episodes import EnvRunner
from workers.rl.simulator.probes import look_for_codes, repeats_itself
from workers.rl.simulator.rollout_runner import UNREPEATABLE, RolloutRunner
from workers.rl.simulator.video import VideoRecorder
from workers.rl.simulator.watchdog import Watchdog
from workers.rl.spaces import Frame

# One policy's layers, or layers for each unit, or None if the learner runs the policy.
Policy = acting.Layers | dict[int, acting.Layers] | None
Coroutine = Generator[ActionRequest, Array, Any]
Caller = tuple[int, str]  # a learner's rank, and the purpose of its requests


class Simulator(BaseRole):
    @reports_errors
    def prepare(self, setup: Setup) -> TaskInfo:
        load = self._enter(setup)
        spec = setup.spec
        assert spec.rl
        self._cleanup.enter_context(threadpool_limits(1))  # the bits depend on BLAS's threads
        self._watchdog = Watchdog(spec.rl.env_timeout)
        self._cleanup.callback(self._watchdog.close)
        self._rollout_runners: dict[int, RolloutRunner] = {}
        self._requested: set[int] = set()  # the environments requested in this generation
        self._idle_runners: list[EnvRunner] = []
        self._coroutines: dict[Caller, Coroutine] = {}
        self._policies: dict[Caller, Policy] = {}
        self._generation = 0

        self._watchdog.beat("a new environment")
        self._environments = self._watchdog.run(lambda: Environments(spec, load, setup.run_format))
        is_exact = True
        if setup.purpose == "train":
            is_exact = self._watchdog.run(
                partial(repeats_itself, self._environments, self._watchdog)
            )
            self._watchdog.run(partial(look_for_codes, self._environments, self._watchdog))
        # An environment that hangs while it holds the GIL stops the watchdog too.
        self.stuck_after = 0.9 * spec.cluster.heartbeat_timeout
        return TaskInfo(caveats=[] if is_exact else [UNREPEATABLE])

    @reports_errors
    def start(self, generation: int, caller: Caller, request: Request, *policy: Policy) -> Any:
        """Start a request. Returns its result, or an `ActionRequest` for the learner to answer.

        If `policy` is left out, this caller's previous policy is used.
        """

        def begin() -> Any:
            self._check_generation(generation)
            if policy:
                self._policies[caller] = policy[0]
            if isinstance(request, RolloutRequest):
                self._coroutines[caller] = self._collect_rollouts(request)
            else:
                self._coroutines[caller] = self._run_episodes(request)
            return self._resume(caller, None)

        return self._watchdog.run(begin)

    @reports_errors
    def answer(self, generation: int, caller: Caller, outputs: Array) -> Any:
        """Resume with the policy's outputs. Returns the result, or the next `ActionRequest`."""

        def resume() -> Any:
            self._check_generation(generation)
            return self._resume(caller, outputs)

        return self._watchdog.run(resume)

    def _check_generation(self, generation: int) -> None:
        """Refuse a late call from an old group, which would step the new group's environments."""
        if generation < self._generation:
            raise GroupBroken("the group has changed")
        if generation > self._generation:
            self._generation = generation
            self._coroutines = {}
            self._policies = {}
            self._requested = set()

    def _resume(self, caller: Caller, outputs: Any) -> Any:
        coroutine = self._coroutines[caller]
        policy = self._policies[caller]
        try:
            action_request = coroutine.send(outputs)
            while policy is not None:
                action_request = coroutine.send(_policy_outputs(policy, action_request))
        except StopIteration as end:
            del self._coroutines[caller]
            return end.value
        return action_request

    def _collect_rollouts(self, request: RolloutRequest) -> Coroutine:
        actions = self._environments.actions
        exploration = request.exploration
        seed = self._setup.spec.seed
        for env in request.positions.keys() - self._rollout_runners.keys():
            self._rollout_runners[env] = RolloutRunner(
                env, self._environments, self._watchdog, request.memory_size
            )
        self._close_moved(request.positions)
        rollout_runners = [self._rollout_runners[env] for env in request.positions]
        envs = np.array(list(request.positions))
        problems = [
            rollout_runner.start(request.positions[rollout_runner.env])
            for rollout_runner in rollout_runners
        ]
        generators = [
            generator(seed, Stream.ACTIONS, env, position.time)
            for env, position in request.positions.items()
        ]
        noises = [exploration.noise(random, request.steps, actions) for random in generators]
        runners = [rollout_runner.runner for rollout_runner in rollout_runners]

        for noise in np.stack(noises, axis=1):
            masks = self._masks_of(runners)
            if isinstance(exploration, acting.Uniform):  # which needs no policy
                outputs = np.zeros((len(envs), actions.size))
            else:
                outputs = yield from self._ask_policy(envs, runners, request)
            chosen, log_probs = exploration.act(acting.masked(outputs, masks), noise, envs)
            chosen = chosen.astype(actions.dtype).reshape(len(envs), *actions.shape)
            if masks is not None:
                self._check_legal(chosen, masks, exploration)
            row_log_probs = itertools.repeat(0.0) if log_probs is None else log_probs.tolist()
            moves = zip(
                rollout_runners,
                chosen,
                actions.for_environment(chosen),
                row_log_probs,
                strict=False,
            )
            for rollout_runner, action, env_action, log_prob in moves:
                rollout_runner.step(action, env_action, log_prob)
        rollouts = [rollout_runner.rollout(request.round) for rollout_runner in rollout_runners]
        caveats = [problem for problem in problems if problem]
        return RolloutResult(rollouts, caveats, dict(self._environments.warnings))

    def _close_moved(self, requested: Iterable[int]) -> None:
        """Close the environments that have moved to another simulator.

        Once an environment is requested a second time, a whole round has passed. Any environment
        that this generation has not requested by then has moved.
        """
        if self._requested.intersection(requested):
            for env in self._rollout_runners.keys() - self._requested.union(requested):
                self._rollout_runners.pop(env).runner.close()
        self._requested.update(requested)

    def _run_episodes(self, request: EpisodeRequest) -> Coroutine:
        """Run each unit's episode to its end, so that short episodes are not over-represented."""
        actions = self._environments.actions
        video = VideoRecorder()
        units = list(request.seeds)
        runners = {unit: self._take_runner(render=unit == request.filmed) for unit in units}
        outcomes = {unit: Outcome() for unit in units}
        seen: dict[int, list[Frame]] = {unit: [] for unit in units}
        kind = "candidate" if request.again else "evaluation episode"
        for unit, runner in runners.items():
            runner.memory = np.zeros(request.memory_size, np.float32)
            runner.begin(f"{kind} {unit}", request.seeds[unit])

        running = dict(runners)
        for _ in range(request.steps):
            if request.filmed in running:
                video.add(running[request.filmed].render())
            playing = list(running.values())
            outputs = yield from self._ask_policy(np.array(list(running)), playing, request)
            outputs = acting.masked(outputs, self._masks_of(playing))
            chosen = actions.for_environment(request.greedy(outputs, actions))
            for (unit, runner), action in zip([*running.items()], chosen, strict=True):
                if request.watch:
                    seen[unit].append(runner.frames[-1])
                _, _, done = runner.step(action)
                if done:
                    outcomes[unit].episodes.append(runner.summary())
                    if request.again:
                        runner.begin(runner.name, runner.seed + 1)
                    else:
                        del running[unit]
            if not running:
                break

        for unit, runner in runners.items():
            outcomes[unit].episodes = outcomes[unit].episodes or [runner.summary()]
            outcomes[unit].frames = [np.array(part) for part in zip(*seen[unit], strict=True)]
            outcomes[unit].warnings = dict(self._environments.warnings)
            if unit == request.filmed:
                outcomes[unit].video = video.gif()
                runner.close()
            else:
                self._idle_runners.append(runner)
        return outcomes

    def _take_runner(self, render: bool) -> EnvRunner:
        """An idle runner, or a new one. An environment that renders is always made anew."""
        if self._idle_runners and not render:
            return self._idle_runners.pop()
        return EnvRunner(self._environments, self._watchdog, render)

    def _ask_policy(
        self, units: Array, runners: Sequence[EnvRunner], request: Request
    ) -> Generator[ActionRequest, Array, Array]:
        """Return the policy's outputs, before any mask. Each runner keeps its memory."""
        observations = self._environments.observations
        stacks = [
            np.array([[frame[part] for frame in runner.frames] for runner in runners])
            for part in range(len(observations.parts))
        ]
        encoded = observations.encode(stacks, request.normalizer)
        if request.memory_size:
            encoded.append(np.stack([runner.memory for runner in runners]))
        outputs = yield ActionRequest(units, encoded)
        if request.memory_size:
            outputs, memories = np.split(outputs, [-request.memory_size], axis=1)
            for runner, memory in zip(runners, memories, strict=True):
                runner.memory = memory
        return outputs

    def _check_legal(self, chosen: Array, masks: Array, exploration: acting.Exploration) -> None:
        """A user's agent may explore in a way that knows nothing of masks."""
        choices = self._environments.actions.choices
        options = choices.starts + chosen.reshape(len(chosen), -1)[:, : len(choices)].astype(int)
        if not np.take_along_axis(masks, options, axis=1).all():
            raise JobError(
                f"the agent's exploration, {type(exploration).__name__}, chose an action that the "
                "environment's mask forbids. Have it skip scores of minus infinity, as "
                "acting.EpsilonGreedyChoices does; or set rl.action_masks to false.",
                "rl.agent",
            )

    def _masks_of(self, runners: Sequence[EnvRunner]) -> Array | None:
        return np.array([runner.mask for runner in runners]) if self._environments.masks else None


def _policy_outputs(
    policy: acting.Layers | dict[int, acting.Layers], action_request: ActionRequest
) -> Array:
    """Run the policy in the simulator."""
    if isinstance(policy, list):
        return acting.forward(policy, action_request.encoded)
    rows = [
        acting.forward(policy[unit], [array[row : row + 1] for array in action_request.encoded])
        for row, unit in enumerate(action_request.units.tolist())
    ]
    return np.concatenate(rows)
