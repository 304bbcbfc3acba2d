"""The run of one `fit`, as the script's process sees it. `runs/fits.py` describes each method.

The run has an ordinary supervisor and driver, which keep its workers alive. The script writes the
checkpoints, since only it knows the state of its callbacks and of its input.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np

from orchestrator import machine
from orchestrator.api import launch
from orchestrator.api.leasing import leased_within
from orchestrator.api.run import Run
from orchestrator.bundle.code import Code
from orchestrator.channel import Channel
from orchestrator.driver.admission import parameter_table
from orchestrator.protocols import Metrics, Parameter
from orchestrator.runs import events
from orchestrator.runs.checkpoints import Checkpoint
from orchestrator.runs.folder import RunFolder, Stop
from orchestrator.runs.history import ENDED
from orchestrator.runtime.supervisor import MAX_RESTARTS, ORPHAN_GRACE
from orchestrator.scripts.console import say
from orchestrator.scripts.driver_link import DriverLink
from orchestrator.spec.job import Spec
from orchestrator.text import short

# The default, for up to this many workers. So their number doesn't change the weights.
DEFAULT_SHARDS = 4
# The driver's events that the user is told of.
_RELAYED = ("fault", "retire", "stall", "regroup", "straggler", "rebalance")

# By its folder, the identity of each fit in the blocks that this process has completed.
completed: dict[str, str] = {}


class Stopped(SystemExit):
    """Leaves the script, when its run is paused or cancelled."""

    def __init__(self, state: Stop) -> None:
        super().__init__(3)
        self.state = state


class LiveFit:
    def __init__(
        self, parent: RunFolder, number: int, spec: Spec, address: str | None, code: str
    ) -> None:
        self.number = number
        self.folder = parent.fit(number)
        self.spec = spec
        self.code = code
        self.is_new = True
        self.step = 0
        self.logged = 0
        self.is_training = False
        self.weights_sha256 = ""  # once it has succeeded
        self._parent = parent
        self._address = address
        self.identity = ""
        self._has_folder = False
        self._link = DriverLink(self)
        self._starts = 0
        self._has_exited = False  # the supervisor
        self._stop: Stop | None = None
        self._tail = events.Tail(self.folder.store)
        self._said: set[str] = set()
        self._plan: dict[str, Any] = {}
        self._writer = ThreadPoolExecutor(1, "orch-checkpoint")
        self._writing: Future[None] | None = None
        self._saved_at = time.monotonic()

    @property
    def shards(self) -> int:
        return self.spec.train.shards or 1

    # Starting

    def open(self, identity: str) -> Checkpoint | None:
        # A notebook's cell that runs again, on its trained model or on other data, is a new fit.
        while completed.get(self.folder.location, identity) != identity:
            self.number += 1
            self.folder = self._parent.fit(self.number)
        self.identity = identity
        if not self.folder.exists():
            return None
        with leased_within(self.folder, ORPHAN_GRACE):
            checkpoint, damaged = self.folder.checkpoints.recover()
        for damage in damaged:
            self.warn(f"{damage}. It is skipped.")
        if checkpoint:
            self.is_new = False
            self.step = self.logged = checkpoint.step
            self._has_folder = True
            stored = self.folder.spec().train
            self.spec = self.spec.replace(
                "train",
                xla=stored.xla,
                deterministic=stored.deterministic,
                whole_batch=stored.whole_batch,
            )
            self._fix_arithmetic(stored.shards or 1, stored.threads or 1)
        return checkpoint

    def shards_for(self, most_shards: int) -> int:
        wanted = self.spec.train.shards or max(DEFAULT_SHARDS, self.spec.cluster.most)
        return min(most_shards, wanted)

    def create(self, most_shards: int) -> None:
        train, cluster = self.spec.train, self.spec.cluster
        shards = self.shards_for(most_shards)
        cores = int(cluster.cpus_per_worker or 1) if self._address else machine.cores()
        threads = 1 if cluster.gpus_per_worker else max(1, cores // shards)
        self._fix_arithmetic(shards, train.threads or threads)
        for name in self.folder.store.names():  # of a fit that never reached a checkpoint
            self.folder.store.delete(name)
        id_ = f"{self._parent.about['id']}-fit-{self.number}"
        self.folder.create(id_, self.spec, Code("/", "/", {}, []), {})
        self._has_folder = True

    def start(self, serve: Callable[[Channel], None]) -> None:
        if self._starts:
            return
        self._link.serve_workers = serve
        workers = self.spec.cluster.most
        self.say(
            f"{f'going on from step {self.step:,}' if self.step else 'training'} on {workers} "
            f"worker{'s' * (workers > 1)}, with each batch in {self.shards} "
            f"shard{'s' * (self.shards > 1)}. Its run is {short(self.folder.location)}"
        )
        self._tail = events.Tail(self.folder.store)
        self._tail.lines()
        self._start_supervisor()

    def _fix_arithmetic(self, shards: int, threads: int) -> None:
        spec = self.spec.replace("train", shards=shards, threads=threads)
        if spec.cluster.most > shards:
            spec = spec.replace("cluster", workers=shards)
        self.spec = spec.replace("script", fit=self.number)

    def _start_supervisor(self) -> None:
        with leased_within(self.folder, ORPHAN_GRACE):
            launch.start_supervisor(self.folder, self.spec, self._address, self._link.listen())
        self._has_exited = False
        self._starts += 1

    # Running

    @property
    def wants_stop(self) -> bool:
        return self._stop is not None

    @property
    def is_checkpoint_due(self) -> bool:
        settings = self.spec.checkpoint
        is_late = time.monotonic() - self._saved_at >= settings.interval
        return is_late or bool(settings.every and self.step % settings.every == 0)

    def watch(self, stop: Stop | None, now: bool) -> None:
        """The session's thread calls this several times a second, with the script's requests."""
        starts = self._starts
        if starts and now:
            self.folder.ask("stop", stop or "paused")
            self.folder.ask("now", True)
        stop = stop or (self.folder.wanted().stop if starts else None)
        if stop and not self._stop:
            self._stop = stop
            self.say("stopping at a checkpoint")
        if not starts:
            return
        for event in self._tail.events():
            is_start = event["event"] == "regroup" and "regroup" not in self._said
            is_waiting = event.get("state") in ("pending", "recovering") and event.get("reason")
            if is_start:
                self._said.add("regroup")
            elif event["event"] in ("warning", "irreproducible"):  # the driver has some of its own
                self.say(events.describe(event) or "")
            elif (event["event"] in _RELAYED or is_waiting) and (line := events.describe(event)):
                say(f"fit {self.number}: {line}")
        self._has_exited = not self.folder.lease.is_held() and starts == self._starts

    def check(self) -> None:
        if self._stop and self.folder.history().state == "pending":
            self.stop()  # no worker has a place yet, so no step is lost
        if not self._has_exited or self.folder.lease.is_held():
            return
        state = self.folder.history().state
        if state not in ENDED and self._starts <= MAX_RESTARTS:
            self.record(
                "fault", role="supervisor", index=0, reason="its process died", step=self.step
            )
            self._start_supervisor()
            return
        result = Run(self.folder).wait()  # this raises if the run has failed
        raise Stopped("cancelled" if result.state == "cancelled" else "paused")

    def save(self, encode: Callable[[], Checkpoint]) -> None:
        def write() -> None:
            checkpoint = encode()
            self.folder.checkpoints.write(checkpoint)
            self.folder.checkpoints.prune(self.spec.checkpoint.keep, [])
            self.record("checkpoint", step=checkpoint.step, best=None)

        self._finish_writing()
        self._saved_at = time.monotonic()
        self._writing = self._writer.submit(write)

    def _finish_writing(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    # Reporting

    def say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(f"fit {self.number}: {message}")

    def note(self, message: str) -> None:
        self._report("note", message=message)

    def warn(self, message: str) -> None:
        self._report("warning", message=message)

    def caveat(self, reason: str) -> None:
        self._report("irreproducible", reason=reason)

    def _report(self, kind: str, **fields: str) -> None:
        line = events.describe({"event": kind, **fields}) or ""
        if line not in self._said:
            self.record(kind, **fields)
            self.say(line)

    def record(self, kind: str, **fields: Any) -> None:
        self._link.post(events.event(kind, **fields))

    def plan(self, **fields: Any) -> None:
        plan = self._plan | fields | {"shards": self.shards}
        if plan != self._plan:
            self._plan = plan
            self.record("plan", **plan)

    def record_parameters(self, parameters: list[Parameter]) -> None:
        table, totals = parameter_table(parameters)
        self.folder.store.write("logs/parameters.log", f"{table}\n".encode())
        self.record("parameters", **totals)

    def record_step(self, metrics: Metrics) -> None:
        self.logged = self.step
        self.record("step", step=self.step, metrics=_plain(metrics))

    def record_eval(self, metrics: Metrics) -> None:
        self.record("eval", step=self.step, metrics=_plain(metrics))

    # Ending

    def stop(self) -> NoReturn:
        self._finish_writing()
        raise Stopped(self._stop or "paused")

    def succeed(self, weights_sha256: str) -> None:
        self._finish_writing()
        self.weights_sha256 = weights_sha256
        self.record("export", step=self.step, weights_sha256=weights_sha256)
        self.end("succeeded")

    def end(self, state: str, exit_status: int = 0, **fields: Any) -> None:
        """Have the driver end the run, or if there is none, end it from here."""
        self._writer.shutdown()
        ending = {"state": state, **fields}
        try:
            if self._starts:
                self._link.end(ending)
                while self.folder.lease.is_held():
                    time.sleep(self.folder.store.pace)
            if self._has_folder:
                self._end_without_driver(ending)
        finally:
            self._has_folder = False
            self._starts = 0
            self._link.close()

    def _end_without_driver(self, ending: dict[str, Any]) -> None:
        recorded = self.folder.history().state
        has_come_further = ending["state"] == "succeeded" and recorded != "succeeded"
        if recorded in ENDED and not has_come_further:
            return
        with leased_within(self.folder, ORPHAN_GRACE):
            events.repair(self.folder.store)
            events.write(self.folder.store, self._link.take_events())
            self.folder.end(**ending, step=max(self.folder.checkpoints.steps(), default=0))
            self.folder.store.seal()


def _plain(metrics: Metrics) -> Metrics:
    """Keras's logs may hold tensors. Events hold numbers, and lists of them."""
    arrays = {name: np.asarray(value) for name, value in metrics.items()}
    return {
        name: each.astype(float).tolist()
        for name, each in arrays.items()
        if each.dtype.kind in "biufV"
    }
