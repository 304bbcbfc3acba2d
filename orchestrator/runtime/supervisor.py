"""The process that holds a run's lease, restarts its driver, and leaves nothing behind."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from orchestrator.errors import OrchError, RunFailed
from orchestrator.runs import events
from orchestrator.runs.folder import ASKED_SPEC, RunFolder
from orchestrator.runs.history import ENDED
from orchestrator.runtime import embedded, fork_server, processes
from orchestrator.storage.object_store import Appender, ObjectStore
from orchestrator.storage.store import DiskStore
from orchestrator.tracking.tracker import tracked

MAX_RESTARTS = 5  # in a row, with no new checkpoint between them
ORPHAN_GRACE = 60  # seconds for a run to pause, once the program that started it is killed
_WATCH = 0.2  # seconds between looks at the driver's process


class Supervisor:
    def __init__(
        self, folder: RunFolder, address: str | None, scratch: Path, preloads: bool = False
    ) -> None:
        """With `preloads`, each driver gets a fork server for its workers."""
        self._preloads = preloads
        self._folder = folder
        self._address = address
        self._logs = Path(
            folder.location if isinstance(folder.store, DiskStore) else scratch, "logs"
        )
        self._logs.mkdir(exist_ok=True)
        self._shipped: dict[str, _LogShipper] = {}
        self._deadline = math.inf

    @cached_property
    def _frozen_bound(self) -> float:
        """Read only when it is needed: the spec's imports would hold up the driver's start."""
        return self._folder.spec(ASKED_SPEC).cluster.heartbeat_timeout

    def orphaned(self) -> None:
        """The program that started the run has ended, so pause the run."""
        self._deadline = time.monotonic() + ORPHAN_GRACE
        self._folder.pause()

    def run(self) -> None:
        folder = self._folder
        restarts = 0
        again = False
        while folder.lease.renew():
            saved = folder.checkpoints.newest_step()
            reason = self._attempt(again)
            if not folder.lease.renew():
                return  # another process has taken the run over, and its folder is no longer ours
            self._ship_logs()
            events.repair(folder.store)
            if folder.history().state in ENDED:
                break
            if stop := folder.wanted().stop:
                folder.record("rollback", step=folder.checkpoints.newest_step())
                folder.end(stop, reason="it was stopped at once, so its last checkpoint stands")
                break
            step = max(folder.history().step, folder.step())
            folder.record("fault", role="driver", index=0, reason=reason, step=step)
            if folder.checkpoints.newest_step() != saved:
                restarts = 0
            restarts += 1
            again = True
            if restarts > MAX_RESTARTS:
                log = processes.last_lines(self._logs / "driver.log")
                folder.fail(
                    RunFailed(f"the driver died {restarts} times in a row. Its log:\n{log}")
                )
                break
            folder.record("state", state="recovering", reason="restarting the driver")
        if folder.lease.renew():
            folder.store.seal()

    def _attempt(self, again: bool) -> str:
        """Run a driver to its end, and return why it ended."""
        self._folder.record("attempt", number=self._folder.history().attempts + 1)
        lease, descriptors = self._folder.lease.share_with_child()
        store_thread = ThreadPoolExecutor(1, "store")
        over = threading.Event()
        with processes.scratch() as scratch, (self._logs / "driver.log").open("ab") as log:
            request: dict[str, Any] = {
                "location": self._folder.location, "address": self._address, "again": again,
                "lease": lease, "scratch": scratch, "logs": str(self._logs),
            }  # fmt: skip
            try:
                # The fork server comes first, since its imports take longer than all else.
                prefix = fork_server.start(Path(scratch), log) if self._preloads else []
                request["worker_prefix"] = prefix
                with processes.spawn("runtime.attempt", request, log, descriptors) as driver:
                    try:
                        return self._watch(driver, store_thread.submit(self._keep_up, over))
                    finally:
                        driver.kill()
            finally:
                over.set()
                processes.end_descendants()
                store_thread.shutdown()

    def _watch(self, driver: subprocess.Popen[bytes], upkeep: Future[None]) -> str:
        """This never waits on the store, so a driver is stopped before its lease can be taken."""
        process = psutil.Process(driver.pid)
        running_at = time.monotonic()
        while True:
            with suppress(subprocess.TimeoutExpired):
                status = driver.wait(_WATCH)
                if status == embedded.RAY_DIED:
                    return "its Ray died"
                how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                return f"its process died ({how})"
            if process.status() != psutil.STATUS_STOPPED:
                running_at = time.monotonic()
            elif time.monotonic() - running_at > self._frozen_bound:
                return f"it was frozen for {self._frozen_bound:g} s"
            if self._folder.lease.has_lapsed():
                return "it was stopped, as the store did not renew the run's lease"
            if time.monotonic() > self._deadline:
                return "it was stopped"
            if upkeep.done():
                upkeep.result()
                return "it was stopped"

    def _keep_up(self, over: threading.Event) -> None:
        """Keep the lease and the logs up to date. This returns early if the driver must stop."""
        while not over.wait(max(_WATCH, 2 * self._folder.store.pace)):
            with suppress(OrchError):  # a failing store is the driver's to report
                if not self._folder.lease.renew() or self._folder.must_stop_now():
                    return
                self._ship_logs()

    def _ship_logs(self) -> None:
        if not isinstance(store := self._folder.store, ObjectStore):
            return
        local = DiskStore(str(self._logs))
        for name in local.names():
            self._shipped.setdefault(name, _LogShipper(local, store, name)).ship()


class _LogShipper:
    """Copies the lines that a log on this machine gains to the run's folder."""

    def __init__(self, local: DiskStore, store: ObjectStore, name: str) -> None:
        self._tail = events.Tail(local, name)
        self._appender = Appender(store, f"logs/{name}")
        self._lines: list[str] = []  # kept until the store has taken them

    def ship(self) -> None:
        self._send()
        self._lines = self._tail.lines()
        self._send()

    def _send(self) -> None:
        if self._lines:
            self._appender.append("\n".join([*self._lines, ""]).encode())
            self._lines = []


def main(request: dict[str, Any]) -> None:
    folder = RunFolder(request["location"])
    folder.lease.inherit(request["lease"])
    processes.adopt_orphans()
    try:
        with processes.scratch() as scratch:
            supervisor = Supervisor(folder, request["address"], Path(scratch), request["preloads"])
            signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=folder.pause).start())
            if not request["detach"]:
                processes.when_orphaned(supervisor.orphaned)
            with tracked(folder, request["tracking"]):
                supervisor.run()
    except OrchError as error:
        if folder.lease.renew():
            folder.fail(error)
    finally:
        folder.lease.release()


if __name__ == "__main__":
    main(processes.request())
    os._exit(0)  # the lease is free, and whoever waited for it expects this process to be gone
