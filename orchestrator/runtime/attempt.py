"""The driver's process: one attempt at a run. If it exits with an error, it is started again."""

from __future__ import annotations

import os
import shutil
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from orchestrator.core.errors import OrchError
from orchestrator.core.folder import RunFolder
from orchestrator.driver.driver import Driver
from orchestrator.driver.plan import plan, setup_of
from orchestrator.runtime import processes
from orchestrator.runtime.connect import connect


def attempt(folder: RunFolder, address: str | None, scratch: Path, logs: Path, again: bool) -> None:
    spec = folder.spec()
    (role,) = plan(spec, spec.cluster.fewest if again else spec.cluster.at_start)
    setup = setup_of(folder, spec, embedded=not address)
    try:
        with connect(address, scratch, logs) as cluster:
            signal.signal(signal.SIGTERM, lambda *_: folder.pause())  # Ray has set its own
            if not again:
                cluster.check_room(role)
            driver = Driver(folder, cluster, role, setup)
            driver.recorder.record(
                "actor", role="driver", index=0, pid=os.getpid(), node=cluster.node
            )
            driver.run()
    except OrchError as error:
        folder.fail(error)


def main(request: dict[str, Any]) -> int:
    folder, scratch = RunFolder(request["location"]), Path(request["scratch"])
    folder.lease.inherit(request["lease"])
    processes.adopt_orphans()
    processes.when_orphaned(folder.pause)
    try:
        attempt(folder, request["address"], scratch, Path(request["logs"]), request["again"])
    except Exception:
        traceback.print_exc()
        return 1
    finally:  # the supervisor does this too, unless it was killed
        processes.end_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
    return 0


if __name__ == "__main__":
    status = main(processes.request())
    sys.stderr.flush()
    os._exit(status)  # Ray's own shutdown would wait for processes that are gone
