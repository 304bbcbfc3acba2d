"""A cluster of fake workers, in simulated time, on which faults can be scripted or drawn.

A fake's weights are a hash of every step that went into them, so a step that is lost, or applied
twice, shows at the end.
"""

import hashlib
import json
import random
import zlib
from concurrent.futures import Executor, Future

from orchestrator.core.code import Code
from orchestrator.core.errors import ActorLost, GroupBroken
from orchestrator.core.folder import RunFolder
from orchestrator.core.roles import Facts, Logged, Report, Saved, Score, Setup
from orchestrator.core.spec import Spec
from orchestrator.driver.driver import Driver
from orchestrator.driver.plan import plan

TICK = 0.25


def weights_at(step):
    weights = 0
    for each in range(step):
        weights = advance(weights, each)
    return weights


def advance(weights, step):
    return zlib.crc32(b"%d" % step, weights)


class MemoryStore:
    location, pace = "memory", 0

    def __init__(self):
        self.files = {}

    def read(self, name, offset=0):
        return bytes(self.files[name][offset:]) if name in self.files else None

    def write(self, name, data, durable=True):
        self.files[name] = bytearray(data)

    def append(self, name, data):
        self.files.setdefault(name, bytearray()).extend(data)

    def read_appended(self, name, offset=0):
        return self.read(name, offset) or b""

    def size(self, name):
        return len(self.files.get(name, b""))

    def names(self, folder=""):
        prefix = f"{folder}/" if folder else ""
        return sorted({n[len(prefix) :].split("/")[0] for n in self.files if n.startswith(prefix)})

    def delete(self, name):
        self.files = {n: d for n, d in self.files.items() if not f"{n}/".startswith(f"{name}/")}


class SlowWriter(Executor):
    def __init__(self):
        self.queue = []

    def submit(self, function, *arguments):
        self.queue.append((future := Future(), function, arguments))
        return future

    def work(self):
        future, function, arguments = self.queue.pop(0)
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)


class FakeActor:
    """Each method that takes time is a generator, which the world steps."""

    def __init__(self, world, index):
        self.world, self.index = world, index
        self.alive, self.frozen, self.placed = True, False, False
        self.step, self.logged, self.copy = 0, [], None
        self.lanes = {"main": [], "control": [], "transfer": []}

    @property
    def doing(self):
        return self.lanes["main"][0][2] if self.lanes["main"] else None

    def call(self, method, *arguments):
        future = Future()
        lane = {"poll": "control", "interrupt": "control", "abort": "control",
                "stacks": "control", "collect": "transfer"}.get(method, "main")  # fmt: skip
        self.lanes[lane].append((future, getattr(self, method)(*arguments), method))
        return future

    def kill(self):
        self.alive = False

    def tick(self):
        for calls in self.lanes.values():
            while calls and (not self.alive or (self.placed and not self.frozen)):
                future, steps, _ = calls[0]
                try:
                    if not self.alive:
                        raise ActorLost("its process died")
                    next(steps)
                    break
                except StopIteration as end:
                    future.set_result(end.value)
                except Exception as error:
                    future.set_exception(error)
                calls.pop(0)

    def delay(self, most=2):
        yield from range(self.world.random.randint(1, most))

    def report(self):
        return Report(self.index, self.step, "", list(self.logged), self.world.cut)

    def poll(self, cursor):
        self.logged = [entry for entry in self.logged if entry.step > cursor]
        yield from ()
        return self.report()

    def stacks(self):
        yield from ()
        return f"the stack of {self.index}\n"


class FakeService(FakeActor):
    """A simulator; or a replay shard, which must be given every step once, and in order."""

    def prepare(self, setup):
        yield from self.delay(3)
        self.steps = None
        return Facts()

    def advance(self, step):
        assert self.steps is not None and len(self.steps) in (step, step + 1), (self.steps, step)
        self.steps = [*self.steps[:step], step]

    def clear(self):
        yield from self.delay()
        self.steps = []

    def take(self, unit, segment):
        yield from self.delay()
        assert unit == self.index
        self.steps += json.loads(segment)[1]

    def save(self):
        yield from self.delay()
        self.copy = list(self.steps)

    def collect(self, with_files):
        pieces = (
            json.dumps([self.index, part]).encode() for part in (self.copy[:5], self.copy[5:])
        )
        files = {hashlib.sha256(piece).hexdigest(): piece for piece in pieces}
        yield from self.delay(3)
        return Saved("", files, [(self.index, checksum) for checksum in files])


class FakeWorker(FakeActor):
    def __init__(self, world, index):
        super().__init__(world, index)
        self.weights = self.aborted = self.interrupted = 0
        self.seat, self.slow = None, False

    def served(self, role):
        """Wait for each actor of that role, and return them."""
        for index, actor in (actors := self.seat.services.get(role, {})).items():
            while actor.frozen or not actor.alive:
                if self.aborted >= self.seat.generation:
                    raise GroupBroken("the group was aborted", self.step)
                if not actor.alive:
                    raise GroupBroken("its process died", self.step, (role, index))
                yield
        assert actors or not self.world.spec.rl
        return actors.values()

    def collective(self, value):
        """It ends at another time on each peer, so a fault can leave one a step behind."""
        seat, self.round = self.seat, self.round + 1
        given = self.world.rounds.setdefault((seat.generation, self.round), {})
        given[seat.rank] = value
        yield from self.delay()
        while True:
            dead_peer = any(not peer.alive for peer in self.world.groups[seat.generation])
            noticed = dead_peer and self.world.random.random() < self.world.noticing
            is_told = self.aborted >= seat.generation and not self.world.spec.cluster.has_nccl
            if seat.size > 1 and (is_told or noticed):
                raise GroupBroken("a peer was lost", self.step)
            if len(given) == seat.size:
                return [given[rank] for rank in range(seat.size)]
            yield

    def prepare(self, setup):
        self.spec = setup.spec
        yield from self.delay(6)
        self.world.hook("prepare", self)
        return self.world.facts(self)

    def load(self, files):
        yield from self.delay()
        self.step, self.weights = json.loads(files["state"]) if files else (0, 0)
        return self.step

    def assign(self, seat):
        self.seat, self.round = seat, 0
        self.world.hook("assign", self)
        self.world.groups.setdefault(seat.generation, []).append(self)
        states = yield from self.collective(
            (self.step, self.weights) if seat.has_state else (-1, 0)
        )
        self.step, self.weights = max(states)
        assert self.step >= 0, "the group was seated with no state"
        return self.step

    def run(self, until, ticket, cuts):
        while self.step < until:
            self.world.hook("step", self)
            while self.world.hung:
                yield
            if self.world.spec.rl:
                yield from self.served("simulator")
                yield from self.collective("rollouts")
                for shard in (yield from self.served("replay")):
                    shard.advance(self.step)
            peers = yield from self.collective((self.step, ticket <= self.interrupted))
            assert {step for step, _ in peers} == {self.step}
            self.world.applied.append(self.step)
            self.world.cuts.add((self.step, cuts))
            self.weights, self.step = advance(self.weights, self.step), self.step + 1
            if self.step % self.spec.train.log_every == 0:
                self.logged.append(Logged(self.step, self.world.now, {"loss": self.weights}))
            if any(flag for _, flag in peers):
                break
        return self.report()

    def evaluate(self, ticket):
        yield
        while self.world.hung or self.slow:
            yield
        flags = []
        if self.seat:  # an evaluator has none
            yield from self.served("simulator")
            flags = yield from self.collective(ticket <= self.interrupted)
        return (
            None if any(flags) else Score(10, {"loss": self.world.score(self.step, self.weights)})
        )

    def save(self):
        yield from self.delay()
        self.copy = json.dumps([self.step, self.weights])

    def collect(self, with_files):
        copy = self.copy
        self.world.hook("collect", self)
        yield from self.delay(3)
        return Saved(copy, {"state": copy.encode()} if with_files else {})

    def export(self, saved_model):
        yield from self.delay()
        return Saved(str(self.weights), {"model.keras": b"model"})

    def interrupt(self, ticket):
        self.interrupted = ticket
        yield from ()

    def abort(self, generation):
        self.aborted = generation
        yield from ()


class World:
    """The cluster, the clock and the supervisor."""

    def __init__(self, seed=0, room=99, **sections):
        settings = {"model": "m.py:f", "data": {"train": "t.csv", "eval": "e.csv"}}
        settings |= {"train": {"steps": 20, "log_every": 2}, "cluster": {"workers": 2}} | sections
        if "rl" in sections:
            settings = {"train": {"log_every": 2}} | sections
        self.spec, self.random, self.room = Spec.parse(settings), random.Random(seed), room
        self.folder = RunFolder(MemoryStore())
        self.folder.create("fake", self.spec, Code("/", "/", {}, []), {})
        self.now, self.hung, self.workers, self.applied = 0.0, False, [], []
        self.cuts = set()  # each step that was taken, with how often the rate had been lowered
        self.cut = 0  # seconds that every worker says it has waited for its peers
        self.noticing = 0.5  # the chance, at each tick, that a collective finds a dead peer
        self.hook = lambda moment, worker: None
        self.score = lambda step, weights: weights % 1000
        self.facts = lambda worker: Facts(steps_per_epoch=5, rows=50, metrics=["loss"])
        self.start()

    def start(self, again=False):
        for worker in self.workers:
            worker.kill()
        if not again:
            self.folder.begin()
        self.folder.record("attempt")
        self.rounds, self.groups, self.writer = {}, {}, SlowWriter()
        cluster = self.spec.cluster
        roles = plan(self.spec, cluster.fewest if again else cluster.at_start)
        setup = Setup(self.spec, Code("/", "/", {}, []), "attempt", 1)
        self.driver = Driver(
            self.folder, self, roles, setup, lambda: self.now, self.writer, self.export
        )

    def export(self, step):
        state = self.folder.checkpoints.at(step).files["state"]
        return {"weights_sha256": str(json.loads(state)[1])}

    def launch(self, role, index):
        self.workers.append(
            (FakeService if role.name in ("simulator", "replay") else FakeWorker)(self, index)
        )
        return self.workers[-1]

    def release(self, role, index):
        pass

    def rendezvous(self):
        return "nowhere", 0

    def shortage(self, role):
        return f"there is room for {self.room}"

    def wait(self, calls, seconds):
        self.now += TICK
        for worker in self.workers:
            if worker.alive and not worker.placed:
                worker.placed = len(self.placed) < self.room
            worker.tick()
        self.workers = [w for w in self.workers if w.alive or any(w.lanes.values())]
        if self.writer.queue and self.random.random() < 0.6:
            self.writer.work()

    @property
    def placed(self):
        return [worker for worker in self.workers if worker.alive and worker.placed]

    @property
    def history(self):
        return self.folder.history()

    def events(self, kind):
        lines = self.folder.store.read("events.jsonl").splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def tick(self):
        self.driver.tick()
        self.wait([], TICK)

    def until(self, condition, seconds=3000):
        deadline = self.now + seconds
        while not condition():
            assert self.now < deadline, f"still {self.history.state}: {self.history.reason}"
            assert not self.driver.ended, f"{self.history.state}: {self.history.reason}"
            self.tick()
        return self

    def reach(self, step):
        return self.until(lambda: any(worker.step >= step for worker in self.placed))

    def finish(self):
        return self.until(lambda: self.driver.ended).history
