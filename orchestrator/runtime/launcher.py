"""What Ray's cluster launcher knows: where a cluster's head is, and which nodes it may start."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from orchestrator.errors import JobError
from orchestrator.runtime import ray_private
from orchestrator.runtime.resources import Nodes

# A resource of unknown size counts as huge, so that a run waits for the node instead of failing.
_UNKNOWN = dict.fromkeys(["CPU", "GPU", "memory"], 2.0**50)

_KUBERAY = "RAY_USAGE_STATS_KUBERAY_IN_USE"  # KubeRay's operator sets this in each of its pods

# Ray also lists each live node as a node type of its own, under a name like this.
_LIVE_NODE_TYPE = re.compile("node_[0-9a-f]{56}")


def cloud_head(config: dict[str, Any], file: str) -> tuple[str, dict[str, Any]]:
    """The head's address, and the file's `auth` section with the key that `ray up` made."""
    try:
        with redirect_stdout(sys.stderr):
            address = ray_private.head_node_ip(file)
            return address, ray_private.bootstrapped_config(config)["auth"]
    except Exception as error:  # each cloud's library has errors of its own
        cause = " ".join(str(error).split()) or type(error).__name__
        raise JobError(f"can't find the head of {file}: {cause:.300} Has `ray up` run?") from None


def nodes_to_come(alive: list[dict[str, Any]]) -> Nodes:
    """The resources and the greatest count of each type of node that may still join.

    The counts include nodes that are already alive. That overstates the room, so when in doubt a
    run waits instead of being refused.
    """
    if node_types := _autoscaler_v1(len(alive)):
        return node_types
    if _KUBERAY in os.environ:  # only Kubernetes knows its worker groups, and it may add to them
        return [(_UNKNOWN, math.inf)]
    return [
        (resources, math.inf if max_count < 0 else max_count)
        for name, resources, max_count in ray_private.autoscaler_node_types()
        if max_count and not _LIVE_NODE_TYPE.fullmatch(name)
    ]


def _autoscaler_v1(alive: int) -> Nodes:
    """The older autoscaler reports no node types, so read what `ray up` left on the head."""
    file = Path(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    try:
        config = json.loads(file.read_text())
        provider = config["provider"]
        node_types = config["available_node_types"]
    except (OSError, ValueError, KeyError):
        return []
    if provider["type"] == "local":  # a machine's resources are unknown until it has joined
        absent = 1 + len(provider.get("worker_ips", [])) - alive
        return [(_UNKNOWN, absent)] if absent > 0 else []
    return [
        ({"memory": _UNKNOWN["memory"]} | node_type["resources"], node_type["max_workers"])
        for node_type in node_types.values()
        if node_type.get("max_workers")
    ]
