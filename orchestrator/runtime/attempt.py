"""The driver's process: one attempt at a run. If it exits with an error, it is started again."""

from __future__ import annotations

import os
import shutil
import signal
import traceback
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.core.errors import OrchError
from orchestrator.core.folder import ASKED_SPEC, RunFolder
from orchestrator.driver.driver import Driver
from orchestrator.driver.plan import plan, setup_of
from orchestrator.runtime import processes
from orchestrator.runtime.connect import connect


def attempt(folder: RunFolder, address: str | None, scratch: Path, logs: Path, again: bool) -> None:
    spec = folder.spec(ASKED_SPEC)
    roles = plan(spec, spec.cluster.fewest if again else spec.cluster.at_start)
    actors = sum(role.count or role.at_start for role in roles)
    try:
        setup = setup_of(folder, spec, embedded=not address)
        with connect(folder.about["id"], address, scratch, logs, actors) as cluster:
            signal.signal(signal.SIGTERM, lambda *_: folder.pause())  # Ray has set its own
            if not again:
                cluster.check_room(roles)
            folder.write_spec(spec)
            driver = Driver(folder, cluster, roles, setup, exporter=partial(_export, folder))
            driver.recorder.record(
                "actor", role="driver", index=0, pid=os.getpid(), node=cluster.node
            )
            if address:
                from orchestrator.runtime import gauges

                gauges.publish(folder.about["id"], driver.recorder)
            driver.run()
    except OrchError as error:
        folder.fail(error)


def _export(folder: RunFolder, step: int) -> dict[str, Any]:
    from orchestrator.runtime.errand import export_apart  # with Arrow, which few drivers need

    return export_apart(folder, step)


def main(request: dict[str, Any]) -> None:
    folder, scratch = RunFolder(request["location"]), Path(request["scratch"])

    def leave(status: int) -> None:
        processes.end_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(status)  # Ray's own shutdown would wait for processes that are gone

    folder.lease.inherit(request["lease"])
    processes.adopt_orphans()
    # With no supervisor nobody renews the lease, so another driver may start at any moment.
    processes.when_orphaned(lambda: leave(1))
    try:
        attempt(folder, request["address"], scratch, Path(request["logs"]), request["again"])
    except Exception:
        traceback.print_exc()
        leave(1)
    leave(0)


if __name__ == "__main__":
    main(processes.request())
