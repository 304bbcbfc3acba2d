"""A lease on an object store: a file that its holder keeps fresh."""

from __future__ import annotations

import json
import os
import time
import uuid
from pathlib import Path
from typing import Any

from orchestrator.core.store import Store

STALE = 60  # seconds; far more than the clocks of two machines should differ
_RENEWAL = 5
_SETTLING = 1  # with no conditional put, the later of two writers wins, and the other sees that
_NAME = "lease"


class TimedLease:
    """On the holder's own machine, its process tells at once whether the lease is stale."""

    def __init__(self, store: Store) -> None:
        self._store, self._token = store, uuid.uuid4().hex
        self._renewed, self._bequeathed = 0.0, False

    def is_held(self) -> bool:
        if not (lease := self._read()):
            return False
        if lease["machine"] == _machine():
            return bool(_born(lease["pid"]) == lease["born"])
        return bool(time.time() - lease["time"] < STALE)

    def acquire(self) -> bool:
        if self.is_held():
            return False
        self._write(os.getpid())
        time.sleep(_SETTLING)
        return self._is_ours()

    def bequeath(self) -> tuple[str, list[int]]:
        return self._token, []

    def hand_over(self, pid: int) -> None:
        self._write(pid)
        self._bequeathed = True

    def inherit(self, token: str) -> None:
        self._token = token

    def renew(self) -> bool:
        if time.monotonic() - self._renewed > _RENEWAL:
            if not self._is_ours():
                return False
            self._write(os.getpid())
        return True

    def release(self) -> None:
        if not self._bequeathed and self._is_ours():
            self._store.delete(_NAME)
        self._bequeathed = False

    def _is_ours(self) -> bool:
        return self._read().get("token") == self._token

    def _read(self) -> dict[str, Any]:
        return dict(json.loads(self._store.read(_NAME) or b"{}"))

    def _write(self, pid: int) -> None:
        holder = {"machine": _machine(), "pid": pid, "born": _born(pid)}
        lease = {"token": self._token, "time": time.time(), **holder}
        self._store.write(_NAME, json.dumps(lease).encode())
        self._renewed = time.monotonic()


def _machine() -> str:
    """The same for processes that see each other's ids."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


def _born(pid: int) -> str | None:
    """When a living process started, in ticks since boot. It tells a reused id from the first."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == "Z" else fields[18]
