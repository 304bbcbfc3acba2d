"""The driver's process: one attempt at a run. If it exits with an error, it is started again."""

from __future__ import annotations

import os
import shutil
import signal
import threading
import traceback
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.driver.plan import plan, setup_of
from orchestrator.driver.resharding import NeedsFewerShards, reshard
from orchestrator.driver.script_fit import ScriptFit
from orchestrator.driver.script_link import ScriptLink
from orchestrator.driver.training import Training
from orchestrator.errors import OrchError
from orchestrator.protocols import RoleSpec, Setup
from orchestrator.runs.folder import ASKED_SPEC, RunFolder
from orchestrator.runtime import embedded, processes
from orchestrator.runtime.connect import connect
from orchestrator.runtime.inference_client import export_checkpoint
from orchestrator.spec.job import Spec

if TYPE_CHECKING:  # it imports Ray, whose settings must be made first
    from orchestrator.runtime.cluster import RayCluster

_leaving = threading.Lock()


def attempt(
    folder: RunFolder,
    address: str | None,
    scratch: Path,
    logs: Path,
    again: bool,
    worker_prefix: list[str],
) -> None:
    """`again` says that an earlier driver of this start has died."""
    spec = folder.spec(ASKED_SPEC)
    roles = plan(spec, spec.cluster.fewest if again else spec.cluster.at_start)
    actors = sum(role.count or role.at_start for role in roles)
    try:
        setup = setup_of(folder, spec, embedded=not address)
        with connect(folder.about["id"], address, scratch, logs, actors, worker_prefix) as cluster:
            signal.signal(signal.SIGTERM, lambda *_: folder.pause())  # replaces Ray's handler
            if not address:
                embedded.when_dead(partial(_leave, scratch, embedded.RAY_DIED))
            if not again:
                cluster.check_room(roles)
                _warn_of_unused_gpus(folder, spec, cluster)
            # A new learning rate is left out until a worker has accepted it.
            accepted = spec.train.rate_changes and folder.spec().train.rate_changes
            folder.write_spec(spec.replace("train", rate_changes=accepted))
            folder.record("actor", role="driver", index=0, pid=os.getpid(), node=cluster.node)
            try:
                _drive(folder, cluster, roles, setup, address)
            except NeedsFewerShards as need:
                cluster.close()  # a process's threads are fixed, so the workers start again
                spec = reshard(folder, spec, need.task_info, embedded=not address)
                setup = setup_of(folder, spec, embedded=not address)
                _drive(folder, cluster, plan(spec, spec.cluster.at_start), setup, address)
    except OrchError as error:
        folder.fail(error)


def _warn_of_unused_gpus(folder: RunFolder, spec: Spec, cluster: RayCluster) -> None:
    """`model.fit` would have taken a GPU without being asked."""
    is_new = not folder.history().plan
    if is_new and not spec.cluster.gpus_per_worker and cluster.free_gpus():
        message = (
            "a GPU is free, but this run trains on CPUs. To use it, set cluster.gpus_per_worker "
            "to 1."
        )
        folder.record("warning", message=message)


def _drive(
    folder: RunFolder, cluster: RayCluster, roles: list[RoleSpec], setup: Setup, address: str | None
) -> None:
    training: Training | ScriptFit
    if setup.spec.script:
        training = ScriptFit(folder, cluster, roles, setup, ScriptLink(cluster.node))
    else:
        exporter = partial(export_checkpoint, folder)
        training = Training(folder, cluster, roles, setup, exporter=exporter)
    if not address:
        training.driver.run()
        return
    from orchestrator.runtime import gauges

    with gauges.published(folder.about["id"], training.recorder):
        training.driver.run()


def _leave(scratch: Path, status: int) -> None:
    with _leaving:  # ending the descendants kills Ray, which must not change the exit status
        processes.end_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(status)  # Ray's own shutdown would wait for processes that are gone


def main(request: dict[str, Any]) -> None:
    folder = RunFolder(request["location"])
    scratch = Path(request["scratch"])
    folder.lease.inherit(request["lease"])
    processes.adopt_orphans()
    # With no supervisor nobody renews the lease, so another driver may start at any moment.
    processes.when_orphaned(partial(_leave, scratch, 1))
    try:
        logs, prefix = Path(request["logs"]), request["worker_prefix"]
        attempt(folder, request["address"], scratch, logs, request["again"], prefix)
    except Exception:
        traceback.print_exc()
        _leave(scratch, 1)
    _leave(scratch, 0)


if __name__ == "__main__":
    main(processes.request())
