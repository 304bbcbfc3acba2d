"""Draining a Ray node: nothing new is placed on it, and its Ray ends once all its work has left."""

from __future__ import annotations

import time

import psutil

from orchestrator.errors import JobError, OrchError
from orchestrator.runtime import ray_private

_POLL_INTERVAL = 0.1  # seconds


class RayNode:
    def __init__(self, gcs_address: str, node_id: str) -> None:
        self._gcs_address = gcs_address
        self._node_id = node_id

    def is_draining(self) -> bool:
        """Only a process that has joined the cluster may ask."""
        return self._node_id in ray_private.draining_nodes()

    def drain(self, reason: str, seconds: float) -> None:
        """`seconds` is how long the node has left. Ray passes that on, and enforces nothing."""
        import ray

        try:
            refusal = ray_private.GcsClient(self._gcs_address).drain(self._node_id, reason, seconds)
        except ray.exceptions.AuthenticationError:
            refusal = "it needs the cluster's token. Set RAY_AUTH_MODE=token, as for `ray start`"
        except ray.exceptions.RayError as error:
            refusal = " ".join(str(error).split())
        if refusal is not None:
            raise OrchError(f"Ray at {self._gcs_address} did not drain this node: {refusal:.300}")


def drain_this_machine(seconds: float) -> None:
    """Drain this machine's worker nodes, and wait until they have ended."""
    deadline = time.monotonic() + seconds
    raylets = [raylet for raylet in ray_private.local_raylets() if not raylet.is_head]
    if not raylets:
        raise JobError(
            "no worker node of a Ray cluster runs on this machine. Run `orch drain` on the worker "
            "that is going away. A head can't be drained: pause its runs instead."
        )
    for raylet in raylets:
        RayNode(raylet.gcs_address, raylet.node_id).drain("orch drain", seconds)
    while any(_is_running(raylet.process) for raylet in raylets):
        if time.monotonic() > deadline:
            raise OrchError(
                f"this node still has work after {seconds:g} s. It goes on draining; `ray list "
                "actors` shows what is left."
            )
        time.sleep(_POLL_INTERVAL)


def _is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
