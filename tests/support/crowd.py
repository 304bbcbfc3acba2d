"""A thousand fake workers under the real driver's own loop, in simulated time.

Each call costs the fake the same whatever the size, so what grows is the driver's. The answers to
one decision come one by one, as they do from real workers.
"""

import heapq
import random
from concurrent.futures import Executor, Future
from itertools import count

from orchestrator.bundle.code import Code
from orchestrator.driver.plan import plan
from orchestrator.driver.training import Training
from orchestrator.errors import ActorLost, GroupBroken
from orchestrator.protocols import Logged, Report, Saved, Score, Setup, TaskInfo
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.job import Spec
from tests.support.simulation import MemoryStore

STEP, WARM_UP, SPREAD = 0.1, 2.0, 0.05  # seconds; SPREAD is between the first answer and the last


class AtOnce(Executor):
    def submit(self, function, *arguments):
        (future := Future()).set_result(function(*arguments))
        return future


class Extra:
    def __init__(self, crowd):
        self.crowd, self.alive = crowd, True

    def call(self, method, *arguments):
        crowd, call = self.crowd, Future()
        crowd.calls += 1
        if method == "run":
            crowd.running[self], crowd.until, crowd.ticket = call, *arguments[:2]
            return call
        if method == "assign":
            crowd.size = arguments[0].size
        elif method == "interrupt":
            crowd.interrupted = arguments[0]
        elif method == "abort":
            self.stop(GroupBroken("a peer was lost", crowd.step))
        self.answer(call, self.result(method), WARM_UP if method == "prepare" else 0)
        return call

    def result(self, method):
        step = self.crowd.step
        match method:
            case "prepare":
                return TaskInfo(steps_per_epoch=self.crowd.epoch, rows=1, metrics=["loss"])
            case "poll":
                return Report(0, step, "", [Logged(step, 0, {"loss": 1.0})])
            case "evaluate":
                return Score(1, {"loss": 1.0})
            case "collect" | "export_in_pieces":
                return Saved("", {"state": b""})
        return step

    def answer(self, call, outcome, delay=0):
        def settle():
            given = outcome if self.alive else ActorLost("its process died")
            (call.set_exception if isinstance(given, Exception) else call.set_result)(given)

        self.crowd.after(delay + SPREAD * self.crowd.random.random(), settle)

    def stop(self, outcome):
        if call := self.crowd.running.pop(self, None):
            self.answer(call, outcome)

    def kill(self):
        self.alive = False
        self.stop(None)


class Crowd:
    """The cluster and the clock, for a run of two epochs. One worker dies in the first."""

    def __init__(self, workers, epoch=50):
        settings = {"model": "m.py:f", "data": {"train": "t.csv", "eval": "e.csv"}}
        spec = Spec.parse(settings | {"train": {"epochs": 2}, "cluster": {"workers": workers}})
        self.folder, code = RunFolder(MemoryStore()), Code("/", "/", {}, [])
        self.folder.create("crowd", spec, code, {})
        self.folder.begin()
        self.now, self.epoch, self.random = 0.0, epoch, random.Random(0)
        self.step = self.size = self.until = self.ticket = self.interrupted = self.calls = 0
        self.running, self._agenda, self._order = {}, [], count()
        setup = Setup(spec, code, "attempt", 1)
        self.driver = Training(
            self.folder, self, plan(spec, workers), setup, lambda: self.now, AtOnce()
        ).driver
        self.after(STEP, self._take_step)

    def after(self, seconds, act):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), act))

    def _take_step(self):
        self.after(STEP, self._take_step)
        if self.running and len(self.running) == self.size:
            self.step += 1
            if self.step == self.until or self.interrupted == self.ticket:
                for worker in list(self.running):
                    worker.stop(worker.result("poll"))
            elif self.step == self.epoch // 4:
                next(iter(self.running)).kill()

    def launch(self, role, index):
        return Extra(self)

    def release(self, role, index):
        pass

    def rendezvous(self):
        return "nowhere", 0

    def take_printed(self):
        return []

    def shortage(self, role):
        return "there is room"

    def wait(self, calls, seconds):
        ended, deadline = [], self.now + seconds
        for call in calls:
            call.add_done_callback(ended.append)
        while not ended and self._agenda[0][0] <= deadline:
            self.now, _, act = heapq.heappop(self._agenda)
            act()
        self.now = self.now if ended else deadline
