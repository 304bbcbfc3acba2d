"""Roles as Ray actors, in placement groups."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from orchestrator import machine
from orchestrator.channel import Endpoint
from orchestrator.errors import ActorLost, OrchError
from orchestrator.protocols import LANES, RoleSpec
from orchestrator.runtime import launcher, resources
from orchestrator.runtime.autoscaler import Autoscaler
from orchestrator.runtime.deferred import DeferredActor
from orchestrator.runtime.direct import DirectActor
from orchestrator.runtime.host import ActorHost
from orchestrator.runtime.placement import Placement, Slot
from orchestrator.runtime.places import PlacementGroup, RayScheduler
from orchestrator.runtime.printing import Console
from orchestrator.runtime.ray_private import GcsClient
from orchestrator.runtime.rendezvous import Rendezvous
from orchestrator.runtime.transport import to_send

_NOMINAL_CPU = 0.0001  # on the embedded Ray, actors share the cores and reserve next to none
_LOOK_INTERVAL = 1.0  # seconds between two looks at the nodes, or at the autoscaler


class RayActor:
    """The driver's handle on an actor."""

    def __init__(
        self,
        handle: Any,
        process_info: Future[Any],
        endpoint: Future[Endpoint] | None,
        console: Console,
    ) -> None:
        """A copy that is sent to another actor calls the `endpoint`, and so bypasses Ray."""
        self._handle = handle
        self._endpoint = endpoint
        self._calls = {
            lane: handle.answer.options(concurrency_group=lane) for lane in set(LANES.values())
        }
        self._process_info = process_info
        self._console = console

    def __reduce__(self) -> tuple[Any, ...]:
        assert self._endpoint, "only a service is sent to another actor"
        return DirectActor, (self._endpoint.result(),)  # a ready actor has answered that call

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        call: Future[Any] = Future()

        def on_answer(answer: Future[Any]) -> None:
            failure = answer.exception()
            if isinstance(failure, ray.exceptions.RayError):
                failure = _as_our_error(failure)
            outcome, printed = (failure, []) if failure else answer.result()
            self._console.add(printed)
            if isinstance(outcome, BaseException):  # `ActorHost.call` returns expected errors
                call.set_exception(outcome)
            else:
                call.set_result(outcome)

        entry = self._calls[LANES[method]] if method in LANES else self._handle.answer
        entry.remote(method, *map(to_send, arguments)).future().add_done_callback(on_answer)
        return call

    def kill(self) -> None:
        """`ray.kill` only asks the process to exit, so a frozen one also needs a SIGKILL."""
        ray.kill(self._handle)
        if self._process_info.done() and not self._process_info.exception():
            node, pid, created = self._process_info.result()
            if node == ray.get_runtime_context().get_node_id():
                _kill(pid, created)
            else:
                there = NodeAffinitySchedulingStrategy(node, soft=False)
                ray.remote(num_cpus=0, scheduling_strategy=there)(_kill).remote(pid, created)


class RayCluster:
    def __init__(self, name: str, embedded: bool, logs: Path, environment: dict[str, str]) -> None:
        """`name` is the prefix of the names of the actors, in Ray's own dashboard."""
        self._name = name
        self._embedded = embedded
        self._logs = logs
        self._environment = environment
        self._launched = Counter[Slot]()
        self._file_server = None if embedded else _file_server(name)
        self._host = ray.remote(concurrency_groups=dict.fromkeys(LANES.values(), 1))(ActorHost)
        self._placement = Placement(RayScheduler(), self._bundle, is_shared=not embedded)
        self._actors: dict[Slot, DeferredActor] = {}
        self._first_answers: dict[Slot, Future[Any]] = {}  # done once that actor has started
        self._next_look = 0.0
        self._shortages: dict[str, tuple[float, str]] = {}  # by role: the expiry, and the text
        self._rendezvous: Rendezvous | None = None
        self._console = Console()
        self.node: str = ray.util.get_node_ip_address()

    def check_room(self, roles: list[RoleSpec]) -> None:
        """Refuse a job that could never start."""
        nodes = [(node["Resources"], 1.0) for node in ray.nodes() if node["Alive"]]
        if self._embedded:
            for role in roles:
                alone = {"CPU": resources.bundle(role)["CPU"]}
                resources.check_room(alone, 1, [({"CPU": machine.cores()}, 1)], role.name)
        else:
            nodes += launcher.nodes_to_come([node for node in ray.nodes() if node["Alive"]])
        for role in roles:
            resources.check_room(self._bundle(role), role.at_start, nodes, role.name)
        resources.check_together({role: self._bundle(role) for role in roles}, nodes)

    def free_gpus(self) -> float:
        return float(ray.available_resources().get("GPU", 0))

    def launch(self, role: RoleSpec, index: int) -> DeferredActor:
        actor = DeferredActor()

        def start(place: PlacementGroup) -> None:
            if not actor.is_killed:
                actor.become(self._create(role, index, place))

        self._actors[role.name, index] = actor
        self._placement.request(role, index, start)
        return actor

    def release(self, role: RoleSpec, index: int) -> None:
        self._placement.release((role.name, index))

    def relocate(self, role: RoleSpec, index: int) -> None:
        self._placement.relocate(role, index)

    def rendezvous(self) -> tuple[str, int]:
        if self._rendezvous:
            self._rendezvous.close()
        self._rendezvous = Rendezvous(self.node)
        return self._rendezvous.address

    def shortage(self, role: RoleSpec) -> str:
        """The driver asks on every tick, so an answer is kept for a while."""
        expiry, text = self._shortages.get(role.name, (0.0, ""))
        if time.monotonic() >= expiry:
            text = self._describe_shortage(role)
            self._shortages[role.name] = time.monotonic() + _LOOK_INTERVAL, text
        return text

    def take_printed(self) -> list[str]:
        return self._console.take()

    def wait(self, calls: Iterable[Future[Any]], seconds: float) -> None:
        """This is also when the actors that wait for their places are looked after."""
        self._placement.advance()
        if time.monotonic() >= self._next_look:
            self._end_stranded_actors()
            self._next_look = time.monotonic() + _LOOK_INTERVAL
        never = Future[Any]()  # with no futures at all, `wait` would return at once
        futures.wait([*calls, never], seconds, futures.FIRST_COMPLETED)

    def close(self) -> None:
        """End every actor, and give its resources back. More may be launched afterwards."""
        while self._actors:
            self._actors.popitem()[1].kill()
        self._placement.close()
        if self._rendezvous:
            self._rendezvous.close()

    def _create(self, role: RoleSpec, index: int, place: PlacementGroup) -> RayActor:
        # A replacement gets a new name, because Ray may not have freed the old one yet.
        before = self._launched[role.name, index]
        self._launched[role.name, index] += 1
        watches_node = not self._embedded
        handle = self._host.options(
            name=f"{self._name}/{role.name}-{index}" + (f".{before}" if before else ""),
            num_cpus=self._bundle(role)["CPU"],
            num_gpus=role.gpus,
            memory=role.memory or None,
            scheduling_strategy=PlacementGroupSchedulingStrategy(place.handle, 0),
        ).remote(role, index, self._logs, self._environment, self._file_server, watches_node)
        endpoint = handle.serve_directly.remote().future() if role.is_called_directly else None
        process_info = handle.process_info.remote().future()
        self._first_answers[role.name, index] = process_info
        return RayActor(handle, process_info, endpoint, self._console)

    def _end_stranded_actors(self) -> None:
        """Ray starts no actor on a draining node, so one whose place is there would wait for ever.

        The driver launches it again, and it then gets another place.
        """
        starting = [slot for slot, answer in self._first_answers.items() if not answer.done()]
        for slot in self._placement.on_draining_nodes(starting):
            self._actors[slot].kill()

    def _describe_shortage(self, role: RoleSpec) -> str:
        each = self._bundle(role)
        total = ray.cluster_resources()
        has = resources.describe({name: total.get(name, 0) for name in each})
        text = f"each needs {resources.describe(each)}, and the cluster has {has} for all its jobs"
        news = "" if self._embedded else self._autoscaler.news(each)
        return f"{text}; {news}" if news else text

    @cached_property
    def _autoscaler(self) -> Autoscaler:
        return Autoscaler(GcsClient(ray.get_runtime_context().gcs_address))

    def _bundle(self, role: RoleSpec) -> dict[str, float]:
        return resources.bundle(role) | ({"CPU": _NOMINAL_CPU} if self._embedded else {})


def _file_server(name: str) -> tuple[str, Any]:
    from orchestrator.runtime.file_server import FileServer

    here = ray.get_runtime_context().get_node_id()
    return here, ray.remote(FileServer).options(
        name=f"{name}/file-server", num_cpus=0, max_restarts=-1, max_task_retries=3,
        scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False),
    ).remote()  # fmt: skip


def _as_our_error(error: Any) -> Any:
    if isinstance(error, ray.exceptions.RayTaskError):
        return error  # a bug in orch, from which there is no recovery
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error):
        return ActorLost("its node ran out of memory")
    if "error raised in its creation task" in str(error):
        return OrchError(f"a worker could not start. Is orch installed on every node?\n{error}")
    return ActorLost("its node was lost" if "node has died" in str(error) else "its process died")


def _kill(pid: int, created: float) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if abs(process.create_time() - created) < 2:  # otherwise the pid has been reused
            process.kill()
