"""The process that holds a run's lease, restarts its driver, and leaves nothing behind."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from orchestrator.core import events
from orchestrator.core.errors import OrchError, RunFailed
from orchestrator.core.folder import ASKED_SPEC, RunFolder
from orchestrator.core.history import ENDED
from orchestrator.core.store import DiskStore
from orchestrator.runtime import processes

MAX_RESTARTS = 5  # in a row, with no new checkpoint between them
ORPHAN_GRACE = 60  # seconds for a run to pause, once the program that started it is killed


class Supervisor:
    def __init__(self, folder: RunFolder, address: str | None, scratch: Path) -> None:
        self._folder, self._address = folder, address
        self._on_disk = isinstance(folder.store, DiskStore)
        self._logs = Path(folder.location if self._on_disk else scratch, "logs")
        self._logs.mkdir(exist_ok=True)
        self._shipped: dict[str, events.Tail] = {}
        self._deadline = math.inf

    @cached_property
    def _frozen_bound(self) -> float:
        """Read only when it is needed: the spec's imports would hold up the driver's start."""
        return self._folder.spec(ASKED_SPEC).cluster.heartbeat_timeout

    def orphaned(self) -> None:
        self._deadline = time.monotonic() + ORPHAN_GRACE
        self._folder.pause()

    def run(self) -> None:
        folder, restarts, again = self._folder, 0, False
        while True:
            saved = folder.checkpoints.steps()
            how = self._attempt(again)
            if not folder.lease.renew():
                return  # another has taken the run over, and its folder is no longer ours
            events.mend(folder.store)
            if folder.history().state in ENDED:
                break
            if stop := folder.wanted().stop:
                folder.record("rollback", step=max(folder.checkpoints.steps(), default=0))
                folder.end(stop, reason="it was stopped at once, so its last checkpoint stands")
                break
            folder.record("fault", role="driver", index=0, reason=how)
            restarts, again = restarts + 1 if folder.checkpoints.steps() == saved else 1, True
            if restarts > MAX_RESTARTS:
                log = processes.last_lines(self._logs / "driver.log")
                folder.fail(
                    RunFailed(f"the driver died {restarts} times in a row. Its log:\n{log}")
                )
                break
            folder.record("state", state="recovering", reason="restarting the driver")
        folder.store.seal()

    def _attempt(self, again: bool) -> str:
        """Run a driver to its end, and say how that came."""
        self._folder.record("attempt", number=self._folder.history().attempts + 1)
        lease, descriptors = self._folder.lease.bequeath()
        with processes.scratch() as scratch, (self._logs / "driver.log").open("ab") as log:
            request = {"location": self._folder.location, "address": self._address, "again": again,
                       "lease": lease, "scratch": scratch, "logs": str(self._logs)}  # fmt: skip
            try:
                with processes.spawn("runtime.attempt", request, log, descriptors) as driver:
                    try:
                        return self._watch(driver)
                    finally:
                        driver.kill()
            finally:
                processes.end_descendants()
                self._ship_logs()

    def _watch(self, driver: subprocess.Popen[bytes]) -> str:
        process, running_at = psutil.Process(driver.pid), time.monotonic()
        while True:
            with suppress(subprocess.TimeoutExpired):
                status = driver.wait(max(0.2, self._folder.store.pace))
                how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                return f"its process died ({how})"
            if process.status() != psutil.STATUS_STOPPED:
                running_at = time.monotonic()
            elif time.monotonic() - running_at > self._frozen_bound:
                return f"it was frozen for {self._frozen_bound:g} s"
            with suppress(OrchError):  # a failing store is the driver's to report
                now = self._folder.wanted().now or time.monotonic() > self._deadline
                if now or not self._folder.lease.renew():
                    return "it was stopped"
                self._ship_logs()

    def _ship_logs(self) -> None:
        if self._on_disk:
            return
        local = DiskStore(str(self._logs))
        for name in local.names():
            if lines := self._shipped.setdefault(name, events.Tail(local, name)).lines():
                self._folder.store.append(f"logs/{name}", "\n".join([*lines, ""]).encode())


def main(request: dict[str, Any]) -> None:
    folder = RunFolder(request["location"])
    folder.lease.inherit(request["lease"])
    processes.adopt_orphans()
    try:
        with processes.scratch() as scratch:
            supervisor = Supervisor(folder, request["address"], Path(scratch))
            signal.signal(signal.SIGTERM, lambda *_: folder.pause())
            if not request["detach"]:
                processes.when_orphaned(supervisor.orphaned)
            supervisor.run()
    except OrchError as error:
        folder.fail(error)
    finally:
        folder.lease.release()


if __name__ == "__main__":
    main(processes.request())
    os._exit(0)  # the lease is free, so whoever waited for that expects us gone
