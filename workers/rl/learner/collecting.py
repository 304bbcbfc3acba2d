"""Collecting a round's rollouts from the simulators, in sync with learning or ahead of it."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from orchestrator.formats.arrays import Array
from workers.comm.communicator import Communicator
from workers.comm.tree import share
from workers.rl.acting import Uniform
from workers.rl.agents import Agent
from workers.rl.learner.simulators import PendingRequests, Simulators
from workers.rl.messages import RolloutRequest, RolloutResult
from workers.rl.rollouts import Rollout, pack_rollouts, unpack_rollouts

_POLL_SECONDS = 0.1  # between checks that the group has not been aborted


class Collector:
    def __init__(self, agent: Agent, simulators: Simulators) -> None:
        self._rl = agent.blueprint.rl
        self._simulators = simulators
        self._slot_type = agent.slot_type
        self._memory_size = agent.memory_size
        self._pending: PendingRequests | None = None
        self._async: _AsyncCollector | None = None

    def begin(
        self, request: RolloutRequest, weights: Array, communicator: Communicator
    ) -> Callable[[], list[Rollout]]:
        """Set the simulators going, and return a function that waits for their rollouts.

        It gives as many as there are environments, and the same ones to every learner. In sync mode
        there is one from each environment. `request` holds the positions of all of them.
        """
        simulators = self._simulators
        own_envs = share(self._rl.envs, communicator.rank, communicator.size)
        if not self._pending or self._pending.service.over:
            self._pending = simulators.new_requests(communicator.rank, "rollouts")
            self._async = None
        assignment = simulators.assign_envs(own_envs, self._rl.envs)
        if self._rl.mode == "async" and not isinstance(request.exploration, Uniform):
            self._async = self._async or _AsyncCollector(
                self._pending, assignment, request, weights
            )
            wait = partial(self._async.take, len(own_envs), request, weights)
        else:
            for index, envs in assignment.items():
                self._pending.start(index, _restrict_to(request, envs), weights)
            wait = partial(_results_of, self._pending)
        return lambda: self._gather(wait(), communicator)

    def _gather(self, results: list[RolloutResult], communicator: Communicator) -> list[Rollout]:
        simulators = self._simulators
        for caveat in {caveat for result in results for caveat in result.caveats}:
            simulators.services.caveat(caveat)
        for result in results:
            simulators.services.warn(result.warnings)

        rollouts = [rollout for result in results for rollout in result.rollouts]
        rollouts.sort(key=lambda rollout: rollout.env)  # which keeps each one's in order of time
        if communicator.size > 1:
            gathered = communicator.all_gather(pack_rollouts(rollouts))
            rollouts = [
                each
                for arrays in gathered
                for each in unpack_rollouts(arrays, self._slot_type, self._memory_size)
            ]
        return list(map(_clip_rewards, rollouts)) if self._rl.clip_rewards else rollouts


class _AsyncCollector:
    """A thread that sends each simulator a new request as soon as it is free.

    So a slow simulator delays no other. The thread stays at most a round ahead of the learner, and
    ends with its group.
    """

    def __init__(
        self,
        pending: PendingRequests,
        assignment: dict[int, list[int]],
        request: RolloutRequest,
        weights: Array,
    ) -> None:
        self._pending = pending
        self._assignment = assignment
        self._newest = (request, weights)
        self._positions = dict(request.positions)
        self._capacity = sum(len(envs) for envs in assignment.values())
        self._done: queue.SimpleQueue[RolloutResult | BaseException] = queue.SimpleQueue()
        self._has_room: Future[None] = Future()  # completes when a result is taken
        threading.Thread(target=self._run, name="rollouts", daemon=True).start()

    def take(self, count: int, request: RolloutRequest, weights: Array) -> list[RolloutResult]:
        self._newest = (request, weights)
        taken: list[RolloutResult] = []
        while len(taken) < count:
            self._pending.service.check()
            with suppress(queue.Empty, InvalidStateError):
                result = self._done.get(timeout=_POLL_SECONDS)
                if isinstance(result, BaseException):
                    raise result
                taken.append(result)
                self._has_room.set_result(None)
        return taken

    def _run(self) -> None:
        try:
            while not self._pending.service.over:
                self._poll()
        except BaseException as error:
            self._done.put(error)

    def _poll(self) -> None:
        self._has_room = Future()
        if self._done.qsize() < self._capacity:
            request, weights = self._newest
            request = replace(request, positions=self._positions)
            for index in self._assignment.keys() - self._pending.calls.keys():
                self._pending.start(index, _restrict_to(request, self._assignment[index]), weights)
        for result in _split_by_rollout(self._pending.serve(self._has_room).values()):
            self._positions[result.rollouts[0].env] = result.rollouts[0].end
            self._done.put(result)


def _results_of(pending: PendingRequests) -> list[RolloutResult]:
    """One from each simulator, with all of its rollouts."""
    return list(pending.finish().values())


def _restrict_to(request: RolloutRequest, envs: Sequence[int]) -> RolloutRequest:
    return replace(request, positions={env: request.positions[env] for env in envs})


def _split_by_rollout(results: Iterable[RolloutResult]) -> list[RolloutResult]:
    return [replace(each, rollouts=[rollout]) for each in results for rollout in each.rollouts]


def _clip_rewards(rollout: Rollout) -> Rollout:
    slots = rollout.slots.copy()
    slots["reward"] = np.clip(slots["reward"], -1, 1)
    return replace(rollout, slots=slots)
