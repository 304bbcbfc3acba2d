"""Every private name of Ray that orch uses. A lint rule keeps them out of all other modules.

None is read with a default, so a version of Ray that has renamed one fails loudly.
Ray is imported on first use, because it reads its environment variables when it is imported.
"""

from __future__ import annotations

import inspect
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen, list2cmdline
from typing import Any

import psutil

_GCS_TIMEOUT = 10  # seconds

# The methods that start the autoscaler, the dashboard and the log forwarder. Each is a Python
# process that takes time to start, and that a run doesn't need.
_UNNEEDED_STARTERS = ("start_monitor", "start_api_server", "start_log_monitor")

# Nor does a run need the agents for metrics and for runtime environments. The raylet insists on a
# command for each, so it gets one that only waits for the raylet to end.
_IDLE_COMMAND = 'sh -c "exec tail --pid=$PPID -f /dev/null"'
_FLAGS_FOR_NO_AGENTS = [
    f"--dashboard_agent_command={_IDLE_COMMAND}",
    f"--runtime_env_agent_command={_IDLE_COMMAND}",
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
    "--runtime_env_agent_port=1",
]


# A Ray that this process starts


def init_minimal(cpus: int, worker_prefix: Sequence[str] = ()) -> None:
    """Start Ray on loopback, without the processes that a run doesn't need.

    `ray.init` has no arguments for leaving processes out, so this replaces what it calls.
    `worker_prefix` goes between `python` and the script of Ray's worker processes.
    """
    import ray
    from ray._private import node, services

    start_process = services.start_ray_process
    script = str(Path(node.__file__).with_name("workers") / "default_worker.py")
    plain, prefixed = list2cmdline([script]), list2cmdline([*worker_prefix, script])

    def start_without_agents(command: list[str], kind: str, *args: Any, **kwargs: Any) -> Any:
        if kind == "raylet":
            (flag,) = (each for each in command if plain in each)
            command = [each for each in command if each != flag]
            command += [flag.replace(plain, prefixed), *_FLAGS_FOR_NO_AGENTS]
        return start_process(command, kind, *args, **kwargs)

    def replace(owner: Any, name: str, function: Callable[..., Any]) -> None:
        undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, function)

    with ExitStack() as undo:
        replace(services, "start_ray_process", start_without_agents)
        for name in _UNNEEDED_STARTERS:
            replace(node.Node, name, lambda *_, **__: None)
        ray.init(
            "local",
            num_cpus=cpus,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.WARNING,
            _node_ip_address="127.0.0.1",
            _system_config={"enable_metrics_collection": False},
        )


def core_processes() -> dict[str, Popen[bytes]]:
    """The raylet and the GCS server that `init_minimal` started, by name."""
    from ray._private import worker

    processes = {}
    for kind in "raylet", "gcs_server":
        (started,) = worker._global_node.all_processes[kind]
        processes[kind] = started.process
    return processes


# A running cluster


@dataclass(frozen=True)
class LaunchFailure:
    node_type: str
    time: float
    reason: str


@dataclass(frozen=True)
class AutoscalerState:
    """What the version 2 autoscaler last reported. With any other, all of it is empty."""

    requested: set[str]  # the types of the nodes that it has asked its cloud for
    booting: set[str]  # the types of those that exist, but have not joined yet
    failures: list[LaunchFailure]  # the oldest first
    last_joined: dict[str, float]  # by type, when its newest live node joined
    infeasible: list[dict[str, float]]  # bundles of placement groups, for which it can add no node


@dataclass(frozen=True)
class Raylet:
    process: psutil.Process
    node_id: str
    gcs_address: str
    is_head: bool


class GcsClient:
    """A connection to the cluster's Global Control Service, which needs no `ray.init`."""

    def __init__(self, address: str) -> None:
        import ray

        self._client = ray._raylet.GcsClient(address=address)

    def head_session_folder(self) -> str:
        nodes = self._client.get_all_node_info().values()
        head = next(node for node in nodes if node.is_head_node and node.state == node.ALIVE)
        return str(head.session_dir)

    def get(self, key: bytes) -> bytes | None:
        value: bytes | None = self._client.internal_kv_get(key)
        return value

    def delete(self, key: bytes) -> None:
        self._client.internal_kv_del(key, False)  # False: the key is not a prefix

    def drain(self, node_id: str, message: str, seconds: float) -> str | None:
        """Start to drain a node that has that long left. Returns the reason if Ray refuses."""
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        deadline_ms = int((time.time() + seconds) * 1000)
        is_accepted, refusal = self._client.drain_node(
            node_id, DRAIN_NODE_REASON_PREEMPTION, message, deadline_ms, timeout=_GCS_TIMEOUT
        )
        return None if is_accepted else str(refusal)

    def autoscaler_state(self) -> AutoscalerState:
        from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

        reply = GetClusterStatusReply.FromString(self._client.get_cluster_status(_GCS_TIMEOUT))
        return _parse_autoscaler_state(
            reply.autoscaling_state, self._client.get_all_node_info(_GCS_TIMEOUT).values()
        )


def _parse_autoscaler_state(state: Any, nodes: Iterable[Any]) -> AutoscalerState:
    alive = sorted((n for n in nodes if n.state == n.ALIVE), key=lambda n: n.start_time_ms)
    failures = [
        LaunchFailure(each.ray_node_type_name, each.failed_ts, each.reason)
        for each in state.failed_instance_requests
    ]
    return AutoscalerState(
        requested={each.ray_node_type_name for each in state.pending_instance_requests},
        booting={each.ray_node_type_name for each in state.pending_instances},
        failures=sorted(failures, key=lambda failure: failure.time),
        last_joined={node.node_type_name: node.start_time_ms / 1000 for node in alive},
        infeasible=[
            dict(request.resources_bundle)
            for group in state.infeasible_gang_resource_requests
            for request in group.requests
        ],
    )


def draining_nodes() -> set[str]:
    from ray._private import state

    return set(state.state.get_draining_nodes())


def placement_group_near(bundle: dict[str, float], node_id: str | None) -> Any:
    """A placement group of one bundle, on that node if it has the room, and else on any."""
    import ray

    return ray.util.placement_group([bundle], "STRICT_PACK", _soft_target_node_id=node_id)


def local_raylets() -> list[Raylet]:
    """The Ray nodes on this machine, found by the command lines of their processes."""
    raylets = []
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "raylet" and process.info["cmdline"]:  # a zombie has none
            flags = dict(word.partition("=")[::2] for word in process.info["cmdline"])
            is_head = "--head" in flags
            raylets.append(Raylet(process, flags["--node_id"], flags["--gcs-address"], is_head))
    return raylets


def autoscaler_node_types() -> list[tuple[str, dict[str, float], int]]:
    """The name, resources and greatest count of each node type of the version 2 autoscaler.

    A negative count means that there is no limit.
    """
    from ray._private import state

    config = state.state.get_cluster_config()
    if not config:
        return []
    return [(kind.name, dict(kind.resources), kind.max_count) for kind in config.node_group_configs]


# The cluster launcher


def head_node_ip(config_file: str) -> str:
    from ray.autoscaler._private import commands

    return str(commands.get_head_node_ip(config_file))


def bootstrapped_config(config: dict[str, Any]) -> dict[str, Any]:
    """A cluster's settings, with what `ray up` adds to them, such as the ssh key that it made."""
    from ray.autoscaler._private import commands

    completed: dict[str, Any] = commands._bootstrap_config(config)
    return completed


# For `orch doctor`


def exercise() -> None:
    """Use every name above, and raise if one is missing. This starts Ray in the calling process."""
    import ray
    from ray.autoscaler._private import commands
    from ray.core.generated.autoscaler_pb2 import AutoscalingState, ClusterConfig

    # These two would call a cloud, so only their signatures are checked.
    inspect.signature(commands.get_head_node_ip).bind("cluster.yaml")
    inspect.signature(commands._bootstrap_config).bind({})

    # A Ray with no autoscaler has no node types, so their fields are checked here.
    ClusterConfig().node_group_configs.add(name="cpu", resources={"CPU": 1}, max_count=-1)
    state = AutoscalingState()
    state.pending_instance_requests.add()
    state.pending_instances.add()
    state.failed_instance_requests.add()
    state.infeasible_gang_resource_requests.add().requests.add()
    _parse_autoscaler_state(state, [])

    init_minimal(cpus=0)
    try:
        core_processes()
        autoscaler_node_types()
        client = GcsClient(ray.get_runtime_context().gcs_address)
        client.head_session_folder()
        client.get(b"orch-doctor")
        client.delete(b"orch-doctor")
        client.autoscaler_state()
        draining_nodes()
        node_id = ray.get_runtime_context().get_node_id()
        placement_group_near({"CPU": 1}, node_id)
        (raylet,) = (each for each in local_raylets() if each.node_id == node_id)
        assert raylet.is_head, "the head's raylet has no flag --head"
        client.drain(ray.NodeID.from_random().hex(), "orch doctor", 0)  # no node has that id
    finally:
        ray.shutdown()
