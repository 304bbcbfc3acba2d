"""Starting runs: new ones, and those that go on from a checkpoint."""

from __future__ import annotations

import atexit
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.api import sameness
from orchestrator.api.job import Job
from orchestrator.api.run import RUNS, Location, Run, get_run
from orchestrator.core.code import Code
from orchestrator.core.errors import JobError
from orchestrator.core.folder import ASKED_SPEC, RunFolder
from orchestrator.core.history import ENDED
from orchestrator.core.jobfile import Overrides
from orchestrator.core.references import child
from orchestrator.core.spec import Spec
from orchestrator.driver.plan import with_arithmetic
from orchestrator.runtime import processes

_WINDING_DOWN = 15  # seconds for the processes of a run that has ended to go


def submit(
    job: Job, output: Location | None = None, *, address: str | None = None, detach: bool = False
) -> Run:
    """Start a run, and return at once. The same job, sent to the same `output`, is resumed.

    Unless `detach` is set, the run pauses when this program ends.
    """
    code, address = job.validate(), find_cluster(address)
    id_ = "-".join([*re.findall(r"\w+", job.spec.name)[:8], secrets.token_hex(2)])[-80:]
    folder = RunFolder(os.fspath(output or child(job.spec.cluster.storage or RUNS, id_)))
    taken = os.path.isfile(folder.location) or set(folder.store.names()) - {"lease"}
    if taken and not folder.exists():
        raise JobError(f"{folder.location} holds files that are not a run. Choose another folder.")
    with _leased(folder):
        if folder.exists() and not _never_began(folder):
            spec = sameness.resubmitted(folder, job, code)
        else:
            spec = with_arithmetic(job.spec, embedded=not address)
            create(folder, id_, job, spec, code)
        return _start(folder, spec, address, detach)


def resume(
    run: Run | Location,
    overrides: Overrides = (),
    *,
    address: str | None = None,
    detach: bool = False,
) -> Run:
    """Go on from the last checkpoint. `overrides` may change `cluster.*`, and extend the run."""
    folder = (run if isinstance(run, Run) else get_run(run)).folder
    address = find_cluster(address)
    with _leased(folder):
        return _start(folder, sameness.resumed(folder, overrides), address, detach)


def create(folder: RunFolder, id_: str, job: Job, spec: Spec, code: Code) -> None:
    """Lay out a new run. Any files there belong to one that never took a step."""
    for name in set(folder.store.names()) & folder.CONTENTS:
        folder.store.delete(name)
    folder.create(id_, spec, code, job.places)
    for name, data in job.tables().items():
        folder.store.write(name, data)


def find_cluster(address: str | None) -> str | None:
    """The address that is given, or of a Ray that is connected, or in RAY_ADDRESS."""
    ray = sys.modules.get("ray")
    if not address and ray and ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    address = address or os.environ.get("RAY_ADDRESS")
    if not address or address in ("local", "auto"):
        return address if address == "auto" else None
    if not (found := re.fullmatch(r"\[?([^/]+?)\]?:(\d{1,5})", address)):
        raise JobError(
            f"can't use the address {address!r}. This version joins a cluster from one of its "
            "nodes: give HOST:PORT, as `ray start` prints it, or auto."
        )
    try:  # Ray itself would keep trying for minutes
        socket.create_connection((found[1], int(found[2])), timeout=5).close()
    except (OSError, OverflowError) as error:
        raise JobError(f"no Ray cluster answers at {address}: {error}.") from None
    return address


def _never_began(folder: RunFolder) -> bool:
    """A job that failed before its first checkpoint may be mended, and sent again."""
    return folder.history().state == "failed" and not folder.store.names("checkpoints")


@contextmanager
def _leased(folder: RunFolder) -> Iterator[None]:
    deadline = time.monotonic() + _WINDING_DOWN
    while not folder.lease.acquire():
        if folder.history().state not in ENDED or time.monotonic() > deadline:
            raise JobError(
                f"the run in {folder.location} is still live. Wait for it with `orch wait`, or "
                "stop it with `orch pause`."
            )
        time.sleep(folder.store.pace)
    try:
        yield
    finally:
        folder.lease.release()


def _start(folder: RunFolder, spec: Spec, address: str | None, detach: bool) -> Run:
    run, history = Run(folder), folder.history()
    stored = folder.spec()
    if history.state == "succeeded" and (spec.train, spec.rl) == (stored.train, stored.rl):
        return run  # nothing is left to do
    folder.begin()
    folder.write_spec(spec, ASKED_SPEC)
    lease, descriptors = folder.lease.bequeath()
    request = {"location": folder.location, "address": address, "lease": lease, "detach": detach}
    with folder.open_log("supervisor.log") as log:
        supervisor = processes.spawn("supervisor", request, log, descriptors)
    folder.lease.hand_over(supervisor.pid)
    threading.Thread(target=_reap, args=(supervisor,), daemon=True).start()
    if not detach:
        atexit.register(_pause_at_exit, folder, supervisor, os.getpid())
    return run


def _reap(supervisor: subprocess.Popen[bytes]) -> None:
    supervisor.wait()
    if supervisor.stdin:
        supervisor.stdin.close()


def _pause_at_exit(folder: RunFolder, supervisor: subprocess.Popen[bytes], parent: int) -> None:
    """The lifeline would pause it too, but this way the checkpoint is there when we are gone."""
    if os.getpid() == parent and supervisor.returncode is None:
        folder.pause()
        supervisor.wait()
