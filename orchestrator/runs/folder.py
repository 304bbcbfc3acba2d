"""The run folder. It holds all of a run's state, and is the only way to reach its driver."""

from __future__ import annotations

import json
import os
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import IO, TYPE_CHECKING, Any, Literal

from orchestrator.errors import JobError, OrchError
from orchestrator.protocols import RUN_FORMAT, Files
from orchestrator.references import IN_RUN, child
from orchestrator.runs import events
from orchestrator.runs.checkpoints import Checkpoints
from orchestrator.runs.history import History
from orchestrator.storage.lease import Lease, open_lease
from orchestrator.storage.store import DiskStore, Store, open_store, path_of

if TYPE_CHECKING:
    from orchestrator.bundle.code import Code
    from orchestrator.bundle.shipment import Shipment
    from orchestrator.spec.job import Spec

FORMAT = RUN_FORMAT
RUNS = "runs"  # the default parent folder of runs
SCAN = "data/stream.zip"
MODEL = "model.keras"
ASKED_SPEC = "control/job.yaml"  # a changed job, which replaces job.yaml once it is accepted
STEP = "control/step"  # the workers' current step: fresher than the events, and deleted at the end
GIVEN = "sweep.yaml"  # only in a sweep: its job without defaults, from which trials are made
SUBMISSION = "submission"  # the id of the Ray job that last ran this run, if any did
STUB = "remote.json"  # marks a local folder that stands for a run on a cluster
REPLAYED_SAVES = "replayed_saves"  # only in a replay's run.json: where the run itself has saved
FIT = re.compile(r"(?P<script>.+)/fit-(?P<number>\d+)/?(?P<options>(\?.*)?)")  # a fit's location
TRACEBACKS = "failure.log"  # among the logs
_RESERVE = ".reserve"  # spare bytes, deleted to make room for recording a failure on a full disk

Stop = Literal["paused", "cancelled"]


@dataclass(frozen=True)
class UserRequests:
    """What the user has asked of a live run."""

    stop: Stop | None = None
    workers: int | None = None
    now: bool = False  # stop without waiting for the step to end, or for a checkpoint


def is_about_a_run(about: Any) -> bool:
    """Return whether the content of a `run.json` has the fields needed to list the run."""
    fields = {"format": int, "id": str, "created": int | float}
    return isinstance(about, dict) and all(isinstance(about.get(k), t) for k, t in fields.items())


def new_id(name: str) -> str:
    words = re.findall(r"\w+", name)[:8]
    return "-".join([*words, secrets.token_hex(2)])[-80:]


def check_free(folder: RunFolder) -> None:
    """Refuse a folder that holds anything but a run of this machine."""
    names = set(folder.store.names())
    if STUB in names:
        raise JobError(f"{folder.location} refers to a run on a cluster. Choose another folder.")
    if (os.path.isfile(folder.location) or names - {"lease"}) and not folder.exists():
        raise JobError(f"{folder.location} holds files that are not a run. Choose another folder.")


class RunFolder:
    CONTENTS = frozenset(
        {"job.yaml", events.EVENTS, MODEL, "code", "data", "summary", "logs", "tensorboard"}
        | {GIVEN, "trials", "shipped.json", "shipped.tar"}
    )

    def __init__(self, where: str | Store) -> None:
        self.store = open_store(where) if isinstance(where, str) else where
        self.location = self.store.location
        self.checkpoints = Checkpoints(self.store)

    @property
    def remote(self) -> dict[str, str] | None:
        """For a run on a cluster, its `cluster` and its `location` there. Otherwise None."""
        return None

    @cached_property
    def lease(self) -> Lease:
        return open_lease(self.store)

    def exists(self) -> bool:
        return self.store.read("run.json") is not None

    def create(
        self, id_: str, spec: Spec, code: Code, places: dict[str, str], chosen: Sequence[str] = ()
    ) -> None:
        """Write the files of a new run.

        `places` maps job keys to the file and line that set them. `chosen` lists the job keys whose
        values orch chose.
        """
        for name, text in code.files.items():
            self.store.write(f"code/{name}", text)
        self.write_spec(spec)
        origin = {"folder": code.folder, "root": code.root, "search": code.search}
        about = {
            "format": FORMAT,
            "id": id_,
            "created": time.time(),
            "code": origin,
            "files": list(code.files),
            "places": places,
            "chosen": list(chosen),
        }
        if spec.script:  # so that listing runs needs no look at their jobs
            about |= {"fit": spec.script.fit} if spec.script.fit else {"script": ""}
        self._write_about(about)

    def amend(self, **fields: Any) -> None:
        """Add fields to `run.json`. The caller must hold the lease."""
        self._write_about(self.about | fields)

    def _write_about(self, about: dict[str, Any]) -> None:
        self.store.write("run.json", json.dumps(about, indent=1).encode())
        self.about = about

    @cached_property
    def about(self) -> dict[str, Any]:
        """The content of `run.json`."""
        try:
            about: dict[str, Any] = json.loads(self.read("run.json"))
            if about["format"] > FORMAT:
                raise JobError(f"{self.location} was written by a newer orch. Upgrade to read it.")
            if is_about_a_run(about):
                return about
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise JobError(f"{self.location} is not a run: its run.json is damaged, or not orch's.")

    @property
    def format(self) -> int:
        """The format that the run began with, which it keeps when it resumes."""
        return int(self.about["format"])

    # The job

    def write_spec(self, spec: Spec, name: str = "job.yaml") -> None:
        from orchestrator.spec import jobfile

        self.store.write(name, jobfile.dump(spec.values()).encode())

    def spec(self, name: str = "job.yaml") -> Spec:
        from orchestrator.spec.job import Spec

        settings = self.settings(name)
        try:
            return Spec.parse(settings)
        except JobError as error:
            raise error.located({"": path_of(self.store, name)}) from None

    def settings(self, name: str = "job.yaml") -> dict[str, Any]:
        """Return a stored job's values, without validating them."""
        from ruamel.yaml import YAMLError

        from orchestrator.spec import jobfile

        data = self.read(name)
        try:
            return jobfile.load(data.decode())
        except (YAMLError, TypeError, ValueError):
            raise JobError(f"{path_of(self.store, name)} is damaged: it is not a job.") from None

    def code(self) -> Code:
        from orchestrator.bundle.code import Code

        files = {name: self.read(f"code/{name}") for name in self.about["files"]}
        return Code(files=files, **self.about["code"])

    @cached_property
    def shipment(self) -> Shipment | None:
        from orchestrator.bundle.shipment import Shipment

        return Shipment.read(self.store)

    @cached_property
    def base(self) -> str:
        """The prefix of the job's paths on this machine: empty, unless its files were shipped."""
        return self.shipment.unpacked_folder(self.store) if self.shipment else ""

    def locate(self, source: str) -> str:
        """Return where to read a data source, which may be in this folder or in its shipment."""
        if self.shipment and source in self.shipment.sources:
            return self.base + source
        inside = source.startswith(f"{IN_RUN}data/")
        return child(self.location, source.removeprefix(IN_RUN)) if inside else source

    def scan(self) -> bytes | None:
        """The scan of the run's streams. One from before the run's plan is not binding."""
        return self.read(SCAN) if self.history().plan else None

    def summary(self) -> Files:
        return {name: self.read(f"summary/{name}") for name in self.store.names("summary")}

    # Sweeps

    @property
    def is_sweep(self) -> bool:
        return self.store.read(GIVEN) is not None

    def trial(self, number: int) -> RunFolder:
        return RunFolder(child(self.location, f"trials/{number}"))

    # Scripts

    @property
    def is_script(self) -> bool:
        return "script" in self.about

    @property
    def is_fit(self) -> bool:
        return "fit" in self.about

    def fit(self, number: int) -> RunFolder:
        return RunFolder(child(self.location, f"fit-{number}"))

    def fits(self) -> list[RunFolder]:
        """The runs of a script's fits, in order."""
        names = self.store.names() if self.is_script else []
        numbers = sorted(int(name[4:]) for name in names if re.fullmatch(r"fit-\d+", name))
        return [folder for folder in map(self.fit, numbers) if folder.exists()]

    # Events and logs

    def history(self) -> History:
        history = History()
        events.Tail(self.store).replay(history.add)
        return history

    def record(self, kind: str, **fields: Any) -> None:
        events.write(self.store, [events.event(kind, **fields)])

    def begin(self) -> None:
        """Prepare the folder for a start or a resume. The caller must hold the lease."""
        events.repair(self.store)
        self.store.delete("control")
        if isinstance(self.store, DiskStore):
            self.store.write(_RESERVE, bytes(64 * 1024), durable=False)
        self.record("state", state="pending", submitted=True)

    def end(self, state: str, **fields: Any) -> None:
        self.store.delete(_RESERVE)
        self.store.delete(STEP)
        self.record("state", state=state, **fields)

    def fail(self, error: OrchError) -> None:
        refused = isinstance(error, JobError)
        reason = error.located(self.about["places"]) if isinstance(error, JobError) else error
        if not refused:
            self.log_failure(str(reason))
        self.end("failed", reason=str(reason), refused=refused)

    def log_failure(self, text: str) -> None:
        """An actor's own log may be on a node that is gone, so the traceback is kept here."""
        with suppress(OrchError):  # the disk may be full, which the run's last event will say
            self.store.append(f"logs/{TRACEBACKS}", f"{text}\n".encode(errors="replace"))

    def open_log(self, name: str) -> IO[bytes]:
        """Open a file for a process's output. In an object store, the output is discarded."""
        if not isinstance(self.store, DiskStore):
            return open(os.devnull, "ab")
        os.makedirs(f"{self.location}/logs", exist_ok=True)
        return open(f"{self.location}/logs/{name}", "ab")

    def step(self) -> int:
        return int(self.store.read(STEP) or 0)

    # Requests to the driver

    def ask(self, what: Literal["stop", "workers", "now"], value: Stop | int) -> None:
        """Leave a request for the driver, which polls `wanted`."""
        self.store.write(f"control/{what}", json.dumps(value).encode(), durable=False)

    def pause(self) -> None:
        """Ask for a pause, unless the run is being stopped already."""
        if not self.wanted().stop:
            self.ask("stop", "paused")

    def wanted(self) -> UserRequests:
        asked = {"stop", "workers", "now"}.intersection(self.store.names("control"))
        return UserRequests(**{what: json.loads(self.read(f"control/{what}")) for what in asked})

    def must_stop_now(self) -> bool:
        return self.store.read("control/now") is not None

    def read(self, name: str) -> bytes:
        data = self.store.read(name)
        if data is None:
            raise JobError(f"{self.location}/{name} is missing, so this run can't be read.")
        return data
