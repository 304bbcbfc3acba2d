"""A private Ray on this machine: on loopback, behind a token, and with only what a run needs."""

from __future__ import annotations

import os
import secrets
import site
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import Popen

from orchestrator.runtime import ray_private

RAY_DIED = 75  # the exit status of a driver whose embedded Ray has died

# These variables are set for any Ray, embedded or not.
ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run`, Ray would upload the working folder
}


def isolation(scratch: Path) -> dict[str, str]:
    """Variables that keep Ray on loopback, apart from any other. Set them before importing Ray."""
    # Unless it finds this file in HOME, Ray asks the clouds' metadata addresses where it is.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    return ALWAYS | {
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
        "RAY_TMPDIR": str(scratch),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds only 127.0.0.1
        "RAY_AUTH_MODE": "token",  # other users of this machine can reach loopback too
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",
        # Free each piece of a checkpoint at once, so that the next one reuses its shared memory.
        "RAY_free_objects_period_milliseconds": "0",
    }


def start(actors: int, worker_prefix: Sequence[str]) -> None:
    """Start Ray with one CPU for each actor, because it starts a process for each CPU in advance.

    The actors reserve almost none of these CPUs, and share the machine's real cores.
    """
    # If this process is itself a Ray job, the variable holds another cluster's settings.
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    ray_private.init_minimal(actors, worker_prefix)


def when_dead(act: Callable[[], object]) -> None:
    """Call `act`, on another thread, once the raylet or the GCS has died. Nothing restarts them."""

    def watch(process: Popen[bytes]) -> None:
        process.wait()
        act()

    for name, process in ray_private.core_processes().items():
        threading.Thread(target=watch, args=(process,), name=name, daemon=True).start()
