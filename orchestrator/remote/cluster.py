"""A client's view of a remote cluster: it acts through short Ray jobs, and reads Ray's logs.

Each Ray job runs `orchestrator.gateway` on the head. The gateway links orch's folder on the head
into Ray's log folder, so that Ray's log API serves its files, and writes its answers there.
"""

from __future__ import annotations

import functools
import glob
import io
import json
import secrets
import tarfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from orchestrator.bundle import shipment
from orchestrator.errors import JobError, OrchError, RunFailed
from orchestrator.remote import wire
from orchestrator.remote.link import Link, Sink

_POLL_INTERVAL = 0.2  # seconds
_START_TIMEOUT = 300  # seconds for Ray to start a job
_READ_TIMEOUT = 24 * 3600  # seconds
_MISSING = b"A file is not found"
_LIVE = ("PENDING", "RUNNING")


class Cluster:
    def __init__(self, name: str) -> None:
        self.name = name
        self._link = Link(name)
        self._head: str | None = None

    # Reading. Paths are relative to orch's folder on the head.

    def read(self, path: str, last_lines: int = -1) -> bytes | None:
        if (data := self._get(path, last_lines)) != b"":
            return data
        return self._get(path, last_lines) if self._is_listed(path) else None

    def stream(self, path: str, write: Sink) -> bool:
        """Give `write` a file's bytes as they come. Returns False if there is no such file."""
        has_bytes = False

        def pass_on(data: bytes) -> None:
            nonlocal has_bytes
            has_bytes = True
            write(data)

        if self._get(path, -1, pass_on) is None:
            return False
        return has_bytes or (self._is_listed(path) and self._get(path, -1, write) is not None)

    def entries(self, path: str, pattern: str = "*") -> list[str]:
        """List a folder. The names of subfolders end in a slash."""
        folder = f"{wire.LINK}/{path}".rstrip("/")
        answer = self._link.accepted(*self._logs("", glob=f"{glob.escape(folder)}/{pattern}"))
        kinds = json.loads(answer)["data"]["result"].values()
        return sorted(name[len(folder) + 1 :] for names in kinds for name in names)

    def is_running(self, submission: str) -> bool:
        return bool(self._job(submission).get("status") in _LIVE)

    def open(self) -> None:
        """Link orch's folder into Ray's logs, if it isn't. A restart of Ray drops the link."""
        if self.read(wire.MARK) is None:
            self.call("greet")

    def _is_listed(self, path: str) -> bool:
        """Now and then, Ray answers for a missing file as for an empty one. This tells which."""
        folder, _, name = path.rpartition("/")
        return bool(self.entries(folder, glob.escape(name)))

    def _get(self, path: str, lines: int, sink: Sink | None = None) -> bytes | None:
        name = f"{wire.LINK}/{path}"
        status, data = self._logs("/file", sink, filename=name, lines=lines, timeout=_READ_TIMEOUT)
        return None if status == 500 and _MISSING in data else self._link.accepted(status, data)

    def _logs(self, route: str, sink: Sink | None = None, **query: Any) -> tuple[int, bytes]:
        """Call Ray's log API on the head.

        The head's node id changes when Ray restarts, so after an error, look it up again and retry.
        """
        target = f"/api/v0/logs{route}"
        known = self._head
        status, data = self._link.request(
            "GET", target, sink=sink, node_id=known or self._find_head(), **query
        )
        if known and status != 200 and _MISSING not in data:
            self._head = None
            self.open()
            return self._link.request("GET", target, sink=sink, node_id=self._head, **query)
        return status, data

    def _find_head(self) -> str:
        self._link.ray_version()
        wanted = {"filter_keys": "is_head_node", "filter_predicates": "=", "filter_values": "True"}
        nodes = self._link.json("GET", "/api/v0/nodes", **wanted)["data"]["result"]["result"]
        if not (alive := [node["node_id"] for node in nodes if node["state"] == "ALIVE"]):
            raise OrchError(f"the head of {self.name} is not up yet. Try again in a moment.")
        self._head = str(alive[0])
        return self._head

    # Running jobs

    def check_ray(self) -> None:
        """Compare Ray's versions, before anything is uploaded. The gateway compares the others."""
        from importlib.metadata import version

        theirs = self._link.ray_version()
        ours = version("ray")
        if theirs != ours:
            raise JobError(wire.mismatch("Ray", ours, theirs))

    def call(self, method: str, files: Mapping[str, bytes] = {}, /, **arguments: Any) -> Any:
        """Call a gateway method, and return its answer.

        The Ray job keeps running after it has answered, and also if this process is interrupted.
        """
        return self._submit(method, files, arguments).answer()

    def submit(self, method: str, /, **arguments: Any) -> Call:
        """Call a gateway method, and don't wait for its answer."""
        return self._submit(method, {}, arguments)

    @contextmanager
    def start_call(
        self, method: str, files: Mapping[str, bytes] = {}, /, **arguments: Any
    ) -> Iterator[Call]:
        """Call a gateway method, and stop its Ray job if the block ends in an error or Ctrl-C."""
        call = self._submit(method, files, arguments)
        try:
            yield call
        except BaseException:
            with suppress(OrchError):
                self._link.json("POST", f"/api/jobs/{call.id}/stop")
            raise

    def upload(self, package: str, data: bytes) -> None:
        self._link.accepted(*self._link.request("PUT", f"/api/packages/gcs/{package}", data))

    def _submit(self, method: str, files: Mapping[str, bytes], arguments: dict[str, Any]) -> Call:
        id_ = f"orch-{method}-{secrets.token_hex(6)}"
        request = {"format": wire.FORMAT, "method": method, "arguments": arguments}
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for name, data in {wire.REQUEST: json.dumps(request).encode(), **files}.items():
                shipment.add(tar, name, data)
        self._link.ray_version()
        starts = range(0, archive.tell(), wire.PIECE)
        for number, start in enumerate(starts):
            piece = bytes(archive.getbuffer()[start : start + wire.PIECE])
            self.upload(wire.piece(id_, number), piece)
        job = {
            "submission_id": id_,
            "entrypoint": f"exec python -P -m orchestrator.gateway {id_} {len(starts)}",
            "metadata": {"run": str(arguments.get("id_") or arguments.get("location") or "")},
            # A run that is stopped needs time to write its checkpoint.
            "runtime_env": {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "60"}},
        }
        self._link.json("POST", "/api/jobs/", job)
        return Call(self, id_)

    def _job(self, submission: str) -> dict[str, Any]:
        return dict(self._link.json("GET", f"/api/jobs/{submission}") or {})

    def error_if_dead(self, submission: str, waited: float) -> OrchError | None:
        """Return the error to raise if a Ray job will never answer, or None if it still may."""
        job = self._job(submission)
        if job.get("status") == "PENDING" and waited > _START_TIMEOUT:
            return OrchError(f"Ray has not started a job in {_START_TIMEOUT} s: {job['message']}")
        if job.get("status") in _LIVE:
            return None
        log = (self._link.json("GET", f"/api/jobs/{submission}/logs") or {}).get("logs", "")
        if "No module named 'orchestrator" in log or "python: not found" in log:
            return JobError(
                f"orch is not installed on the head of {self.name}. Install it on every node, "
                "for the `python` that starts Ray."
            )
        lines = "".join(
            f"\n  {line}" for line in (log or job.get("message", "")).splitlines()[-15:]
        )
        return RunFailed(f"the Ray job {submission} ended with no answer. Its log:{lines}")


class Call:
    """A running gateway job. It answers once when it starts, and then once for each question."""

    def __init__(self, cluster: Cluster, id_: str) -> None:
        self._cluster = cluster
        self.id = id_
        self._questions_sent = 0

    def answer(self) -> Any:
        """Wait for the answer to the latest question, or to the call itself."""
        start = time.monotonic()
        path = wire.answer(self.id, self._questions_sent)
        while (data := self._cluster.read(path)) is None:
            error = self._cluster.error_if_dead(self.id, time.monotonic() - start)
            if error and self._cluster.read(path) is None:  # it may have answered as it ended
                raise error
            time.sleep(_POLL_INTERVAL)
        return wire.opened(data)

    def tell(self, question: Any) -> None:
        """If this fails, it may be called again with the same question."""
        number = self._questions_sent + 1
        self._cluster.upload(wire.question(self.id, number), json.dumps(question).encode())
        self._questions_sent = number

    def output(self) -> bytes:
        """Return a tar archive of the files that the job wrote."""
        if (data := self._cluster.read(f"{wire.CALLS}/{self.id}/{wire.OUTPUT}")) is None:
            raise RunFailed(f"the output of the Ray job {self.id} is gone. Try again.")
        return data


@functools.cache
def cluster_at(name: str) -> Cluster:
    """Return the one `Cluster` of that name, so that all its runs share a tunnel."""
    return Cluster(name)
