"""The folder of a run on a remote cluster, and its stub: a local file that records where it is."""

from __future__ import annotations

import json
import re
import threading
from functools import cached_property
from typing import IO

from orchestrator.errors import JobError
from orchestrator.references import child, is_uri
from orchestrator.remote import wire
from orchestrator.remote.cluster import Cluster, cluster_at
from orchestrator.remote.download import download
from orchestrator.runs.events import Tail
from orchestrator.runs.folder import STUB, SUBMISSION, RunFolder, is_about_a_run
from orchestrator.runs.history import ENDED, History
from orchestrator.storage.buckets.bucket import Content, as_file
from orchestrator.storage.lease import Lease
from orchestrator.storage.store import DiskStore, open_store

FORMAT = 1
_OVERLAP = 4096  # bytes of a cached file that must match, before new lines are appended to it


class RemoteFolder(RunFolder):
    def __init__(self, cluster: Cluster, there: str, location: str) -> None:
        """`there` is where the run is stored: a URI, or a path within orch's folder on the head.

        `location` is the run's name on this machine, which is what commands take.
        """
        super().__init__(open_store(there) if is_uri(there) else HeadStore(cluster, there))
        self.cluster = cluster
        self.there = there
        self.location = location
        self.shipment = None  # on the client, the job's original paths are valid

    @classmethod
    def of_stub(cls, location: str, cluster: str | None = None) -> RemoteFolder | None:
        """Open the run whose stub is in `location`, or return None if there is no stub.

        `cluster` overrides the cluster in the stub, whose address may have changed.
        """
        store = DiskStore(location)
        if (text := store.read(STUB)) is None:
            return None
        try:
            stub = json.loads(text)
            if stub["format"] > FORMAT:
                raise JobError(f"{location} was written by a newer orch. Upgrade to read it.")
            folder = cls(cluster_at(cluster or stub["cluster"]), stub["there"], store.location)
            if not is_about_a_run(stub["about"]):
                raise ValueError
            folder.about = stub["about"]
        except (ValueError, KeyError, TypeError):
            raise JobError(f"{location} is not a run: its {STUB} is damaged.") from None
        return folder

    def write_stub(self) -> None:
        stub = {"format": FORMAT, "cluster": self.cluster.name, "there": self.there,
                "about": self.about}  # fmt: skip
        DiskStore(self.location).write(STUB, json.dumps(stub, indent=1).encode())

    @property
    def remote(self) -> dict[str, str]:
        there = self.there.partition("?")[0] if is_uri(self.there) else f"~/orch/{self.there}"
        return {"cluster": self.cluster.name, "location": there}

    @cached_property
    def lease(self) -> Lease:
        return super().lease if is_uri(self.there) else JobLease(self)  # type: ignore[return-value]

    def trial(self, number: int) -> RemoteFolder:
        name = f"trials/{number}"
        return RemoteFolder(self.cluster, child(self.there, name), child(self.location, name))

    def fit(self, number: int) -> RemoteFolder:
        name = f"fit-{number}"
        return RemoteFolder(self.cluster, child(self.there, name), child(self.location, name))


class JobLease:
    """Stands in for a lease on the head. A client can't see that lock, but can see its Ray job."""

    def __init__(self, folder: RemoteFolder) -> None:
        self._cluster = folder.cluster
        self._run = re.sub(r"(?<!^runs)/(trials/|fit-)\d+$", "", folder.there)
        self._tail = Tail(folder.store) if self._run != folder.there else None
        self._history = History()

    def is_held(self) -> bool:
        if self._tail:  # a trial or a fit shares a Ray job, so only its events tell if it ended
            self._tail.replay(self._history.add)
        submission = self._cluster.read(f"{self._run}/{SUBMISSION}")
        is_live = submission is not None and self._cluster.is_running(submission.decode())
        return is_live and self._history.state not in ENDED


class HeadStore:
    """A folder on the head's disk. A read is one HTTP request, but a write needs a Ray job."""

    pace = 0.5

    def __init__(self, cluster: Cluster, path: str) -> None:
        self.location = f"{cluster.name}: {path}"
        self._path = path
        self._unopened_cluster = cluster
        self._is_open = False
        self._cached: dict[str, bytearray] = {}  # the contents of append-only files, by name
        self._lock = threading.Lock()

    def read(self, name: str, offset: int = 0) -> bytes | None:
        data = self._cluster.read(f"{self._path}/{name}")
        return None if data is None else data[offset:]

    def download(self, name: str, file: IO[bytes]) -> bool:
        """Bring a partial copy to its end. Returns False if there is no such file."""
        return download(self._cluster, f"{self._path}/{name}", file)

    def read_appended(self, name: str, offset: int = 0) -> bytes:
        with self._lock:
            return bytes(self._refreshed(name)[offset:])

    def size(self, name: str) -> int:
        with self._lock:
            return len(self._refreshed(name))

    def names(self, folder: str = "") -> list[str]:
        return sorted(name.rstrip("/") for name in self._cluster.entries(f"{self._path}/{folder}"))

    def files(self, folder: str) -> list[str]:
        found = self._cluster.entries(f"{self._path}/{folder}", "**/*")
        return [f"{folder}/{name}" for name in found if not name.endswith("/")]

    def write(self, name: str, data: Content, durable: bool = True) -> None:
        self._change("write", name, as_file(data).read())

    def append(self, name: str, data: bytes) -> None:
        self._change("append", name, data)

    def delete(self, name: str) -> None:
        raise JobError(f"only the head may delete from {self.location}.")

    def seal(self) -> None:
        """Do nothing: on a disk, an appended file is always one plain file."""

    @property
    def _cluster(self) -> Cluster:
        if not self._is_open:
            self._unopened_cluster.open()
            self._is_open = True
        return self._unopened_cluster

    def _change(self, how: str, name: str, data: bytes) -> None:
        self._cluster.call("change", {wire.INPUT: data}, location=self._path, how=how, name=name)

    def _refreshed(self, name: str) -> bytearray:
        """Bring the cached copy of an append-only file up to date, and return it.

        Ray serves either a whole file or its last lines. So ask for more and more lines, until
        they contain the end of the cached copy exactly once. Failing that, read the whole file.
        """
        cached = self._cached.setdefault(name, bytearray())
        path = f"{self._path}/{name}"
        if len(cached) > _OVERLAP:
            overlap = bytes(cached[-_OVERLAP:])
            for new_lines in 16, 256, 4096, 65_536:
                tail = self._cluster.read(path, last_lines=overlap.count(b"\n") + new_lines) or b""
                start = tail.find(overlap)
                if start >= 0 and start == tail.rfind(overlap):
                    cached += tail[start + len(overlap) :]
                    return cached
        cached[:] = self._cluster.read(path) or b""
        return cached


def runs_on(cluster: Cluster) -> list[RemoteFolder]:
    """List the runs on the disk of a cluster's head. Each one's `location` is its id."""
    cluster.open()
    names = [name.rstrip("/") for name in cluster.entries(wire.RUNS)]
    return [RemoteFolder(cluster, f"{wire.RUNS}/{name}", name) for name in names]
