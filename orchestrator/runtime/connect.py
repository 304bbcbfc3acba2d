"""Starting a private Ray on this machine, or joining one that is already there."""

from __future__ import annotations

import logging
import os
import secrets
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.core.errors import JobError

if TYPE_CHECKING:
    from orchestrator.runtime.cluster import RayCluster

_ALWAYS = {
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run`, Ray would upload the working folder
}


def isolation(scratch: Path) -> dict[str, str]:
    """The environment in which Ray keeps to loopback, and to itself. Set it before the import."""
    # Unless it finds this file in HOME, Ray asks the clouds' metadata addresses where it is.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    return _ALWAYS | {
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
        "RAY_TMPDIR": str(scratch),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: bind 127.0.0.1 alone
        "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",
    }


def join(address: str) -> None:
    """Become a driver of the cluster of which this machine is a node."""
    os.environ.update(_ALWAYS)
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise JobError(f"can't join the Ray cluster at {address}: {error}") from None


@contextmanager
def connect(name: str, address: str | None, scratch: Path, logs: Path) -> Iterator[RayCluster]:
    """With no address, an embedded Ray. The caller ends that, with its own other descendants."""
    settings = _ALWAYS if address else isolation(scratch)
    own = {"HOME": os.environ.get("HOME", os.path.expanduser("~"))}
    os.environ.update(settings)
    import ray

    from orchestrator.runtime.cluster import RayCluster

    if address:
        join(address)
    else:
        # Actors here share the cores and reserve next to none, so Ray needs to know of only one.
        ray.init("local", num_cpus=1, include_dashboard=False, log_to_driver=False,
                 logging_level=logging.WARNING, _node_ip_address="127.0.0.1")  # fmt: skip
        os.environ.update(own)
    cluster = RayCluster(name, not address, logs, environment={} if address else own)
    try:
        yield cluster
    finally:
        cluster.close()
