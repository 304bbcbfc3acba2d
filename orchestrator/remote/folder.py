"""The folder of a run on a remote cluster, and its stub: a local file that records where it is."""

from __future__ import annotations

import json
import re
from functools import cached_property

from orchestrator.errors import JobError
from orchestrator.references import child, is_uri
from orchestrator.remote import wire
from orchestrator.remote.cluster import Cluster, cluster_at
from orchestrator.remote.head_store import HeadStore
from orchestrator.runs.events import Tail
from orchestrator.runs.folder import STUB, SUBMISSION, RunFolder, is_about_a_run
from orchestrator.runs.history import ENDED, History
from orchestrator.storage.lease import Lease
from orchestrator.storage.store import DiskStore, open_store

FORMAT = 1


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


def runs_on(cluster: Cluster) -> list[RemoteFolder]:
    """List the runs on the disk of a cluster's head. Each one's `location` is its id."""
    cluster.open()
    names = [name.rstrip("/") for name in cluster.entries(wire.RUNS)]
    return [RemoteFolder(cluster, f"{wire.RUNS}/{name}", name) for name in names]
