"""What a Ray job asks of the head that it runs on, without becoming a driver."""

from __future__ import annotations

import os
from pathlib import Path

import ray


class Head:
    def __init__(self) -> None:
        self.address = os.environ["RAY_ADDRESS"]  # which Ray sets for each job
        self._gcs = ray._raylet.GcsClient(address=self.address)

    def logs(self) -> Path:
        """The folder whose files Ray's API serves."""
        nodes = self._gcs.get_all_node_info().values()
        head = next(node for node in nodes if node.is_head_node and node.state == node.ALIVE)
        return Path(head.session_dir, "logs")

    def take(self, package: str) -> bytes | None:
        """What a client has uploaded under that name. Ray then forgets it."""
        key = f"gcs://{package}".encode()
        data: bytes | None = self._gcs.internal_kv_get(key)
        if data is not None:
            self._gcs.internal_kv_del(key, False)
        return data
