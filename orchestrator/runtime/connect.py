"""Starting a private Ray on this machine, or joining one that is already there."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.errors import JobError
from orchestrator.runtime import embedded

if TYPE_CHECKING:
    from orchestrator.runtime.cluster import RayCluster


def join(address: str) -> None:
    """Become a driver of the cluster of which this machine is a node."""
    os.environ.update(embedded.ALWAYS | {"RAY_COLOR_PREFIX": "0", "RAY_DEDUP_LOGS": "0"})
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise JobError(f"can't join the Ray cluster at {address}: {error}") from None


@contextmanager
def connect(
    name: str,
    address: str | None,
    scratch: Path,
    logs: Path,
    actors: int = 1,
    worker_prefix: Sequence[str] = (),
) -> Iterator[RayCluster]:
    """Join the Ray at that address, or with None start an embedded one for that many actors.

    `worker_prefix` is what `fork_server.start` returns. The caller ends an embedded Ray by ending
    all of its own descendants.
    """
    # The embedded Ray is isolated in a home folder of its own. Its actors get the user's back.
    user_home = {} if address else {"HOME": os.environ.get("HOME", os.path.expanduser("~"))}
    if address:
        join(address)
    else:
        os.environ.update(embedded.isolation(scratch))
        embedded.start(actors, worker_prefix)
        os.environ.update(user_home)
    from orchestrator.runtime.cluster import RayCluster

    cluster = RayCluster(name, not address, logs, environment=user_home)
    try:
        yield cluster
    finally:
        cluster.close()
