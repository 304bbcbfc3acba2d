"""Every private name of Ray that orch uses. A lint rule keeps them out of all other modules.

None is read with a default, so a version of Ray that has renamed one fails loudly.
Ray is imported on first use, because it reads its environment variables when it is imported.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from subprocess import Popen, list2cmdline
from typing import Any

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
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    # These two would call a cloud, so only their signatures are checked.
    inspect.signature(commands.get_head_node_ip).bind("cluster.yaml")
    inspect.signature(commands._bootstrap_config).bind({})

    # A Ray with no autoscaler has no node types, so their fields are checked here.
    ClusterConfig().node_group_configs.add(name="cpu", resources={"CPU": 1}, max_count=-1)

    init_minimal(cpus=0)
    try:
        core_processes()
        autoscaler_node_types()
        client = GcsClient(ray.get_runtime_context().gcs_address)
        client.head_session_folder()
        client.get(b"orch-doctor")
        client.delete(b"orch-doctor")
    finally:
        ray.shutdown()
