"""A cluster of fake workers, in simulated time, on which faults can be scripted or drawn.

A fake's weights are a hash of every step that went into them, so a step that is lost, or applied
twice, shows at the end. So does a batch of an evaluation, and an epoch's call to the callbacks.
Worker N and its replacements are on the node `nodeN`.
"""

import hashlib
import json
import random
import zlib
from concurrent.futures import Executor, Future
from dataclasses import replace

from orchestrator.bundle.code import Code
from orchestrator.driver.inference import Inference
from orchestrator.driver.loading import lasting_reader
from orchestrator.driver.plan import plan
from orchestrator.driver.training import Training
from orchestrator.errors import ActorLost, GroupBroken
from orchestrator.protocols import (
    LANES,
    Decoded,
    Dispute,
    ExportTarget,
    Logged,
    PartialScore,
    Report,
    Saved,
    Score,
    Setup,
    ShardTime,
    TaskInfo,
)
from orchestrator.runs.folder import RunFolder
from orchestrator.spec.job import Spec
from orchestrator.storage.buckets.bucket import as_file
from workers.comm.tree import held_by_rank, share

TICK = 0.25
SHARDS = 8  # of an evaluation


def weights_at(step):
    weights = 0
    for each in range(step):
        weights = advance(weights, each)
    return weights


def advance(weights, step):
    return zlib.crc32(b"%d" % step, weights)


def pieces_of(state):
    """In a world that `is_large`, these travel beside the state."""
    return [b"frozen weights", b"trained " + state, b"slots " + state]


class MemoryStore:
    location, pace = "memory", 0

    def __init__(self):
        self.files = {}

    def read(self, name, offset=0):
        return bytes(self.files[name][offset:]) if name in self.files else None

    def write(self, name, data, durable=True):
        self.files[name] = bytearray(as_file(data).read())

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
        self.world, self.index, self.node = world, index, f"node{index}"
        self.alive, self.frozen, self.placed, self.leaving = True, False, False, ""
        self.step, self.logged, self.copy = 0, [], None
        self.threads = {"main": [], "control": [], "transfer": [], "probe": []}

    @property
    def doing(self):
        return self.threads["main"][0][2] if self.threads["main"] else None

    def call(self, method, *arguments):
        future = Future()
        lane = LANES.get(method, "main")
        self.threads[lane].append((future, getattr(self, method)(*arguments), method))
        return future

    def kill(self):
        self.alive = False

    def tick(self):
        for calls in self.threads.values():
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
        return Report(
            self.index, self.step, "", list(self.logged), 0, self.node, leaving=self.leaving
        )

    def poll(self, cursor):
        self.logged = [entry for entry in self.logged if entry.step > cursor]
        yield from ()
        return self.report()

    def stacks(self):
        yield from ()
        return f"the stack of {self.index}\n"


class FakeService(FakeActor):
    """A simulator; or a replay or parameter server, which must get every step once, in order."""

    def prepare(self, setup):
        yield from self.delay(3)
        self.steps = None
        return TaskInfo()

    def advance(self, step):
        assert self.steps is not None and len(self.steps) in (step, step + 1), (self.steps, step)
        self.steps = [*self.steps[:step], step]

    def settle(self, step):
        """A parameter server drops the step that is staged, and can undo the one before."""
        assert 0 <= len(self.steps) - step <= 2, (self.steps, step)
        del self.steps[step:]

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

    save_changes = save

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
        self.assignment, self.slow = None, False
        self.epochs = []  # the steps at which its callbacks have ended one
        self.waiting_since = None  # in a collective, with no data coming
        self.evaluation, self.scored = 0, {}
        self.incoming, self.outgoing = [], {}  # the pieces of large files
        self.segments = 0  # that it was given for an export
        self.slowness, self.shard_time = 1.0, ShardTime()  # its steps only report to be slower
        self.is_corrupt = False

    def report(self):
        waited = 0 if self.waiting_since is None else self.world.now - self.waiting_since
        more = {"evaluation": self.evaluation, "scored": dict(self.scored)}
        return replace(super().report(), in_collective=waited, shard_time=self.shard_time, **more)

    def reaches(self, node):
        return frozenset({self.node, node}) not in self.world.dead_links

    def listen(self, node):
        assert node == self.node
        yield
        return 1000 + self.index

    def unreachable(self, ports, seconds):
        deadline = self.world.now + seconds
        while (left := [n for n in ports if not self.reaches(n)]) and self.world.now < deadline:
            ports = left
            yield
        return left

    def served(self, role):
        """Wait for each actor of that role, and return them."""
        for index, actor in (actors := self.assignment.services.get(role, {})).items():
            while actor.frozen or not actor.alive:
                if self.aborted >= self.assignment.generation:
                    raise GroupBroken("the group was aborted", self.step)
                if not actor.alive:
                    raise GroupBroken("its process died", self.step, (role, index))
                yield
        assert actors or not self.world.spec.rl
        return actors.values()

    def collective(self, value):
        """It ends at another time on each peer, so a fault can leave one a step behind."""
        assignment, self.round = self.assignment, self.round + 1
        given = self.world.rounds.setdefault((assignment.generation, self.round), {})
        given[assignment.rank] = self, value
        heard, self.waiting_since = {}, self.world.now
        try:
            yield from self.delay()
            while True:
                self.check_group()
                if assignment.generation not in self.world.stuck_generations:
                    heard |= {r: v for r, (peer, v) in given.items() if self.reaches(peer.node)}
                if len(heard) == assignment.size:
                    return [heard[rank] for rank in range(assignment.size)]
                yield
        finally:
            self.waiting_since = None

    def check_group(self):
        assignment, world = self.assignment, self.world
        peers = world.groups[assignment.generation]
        is_reset = world.links_reset and not all(self.reaches(peer.node) for peer in peers)
        dead_peer = is_reset or any(not peer.alive for peer in peers)
        noticed = dead_peer and world.random.random() < world.noticing
        is_told = self.aborted >= assignment.generation and world.heeds_abort
        if assignment.size > 1 and (is_told or noticed):
            raise GroupBroken("a peer was lost", self.step)

    def scan(self, setup):
        yield from self.delay(20)
        self.world.hook("scan", self)
        self.world.scans += 1
        return b"scan %d" % self.world.scans

    def prepare(self, setup):
        self.spec, self.purpose, self.given_scan = setup.spec, setup.purpose, setup.scan
        yield from self.delay(6)
        self.world.hook("prepare", self)
        return self.world.task_info(self)

    def load(self, files):
        if files and self.world.is_large:
            assert self.incoming == pieces_of(files["state"])
        yield from self.delay()
        self.step, self.weights, *self.epochs = json.loads(files["state"]) if files else (0, 0)
        return self.step

    def assign(self, assignment):
        self.assignment, self.round = assignment, 0
        self.world.hook("assign", self)
        self.world.groups.setdefault(assignment.generation, []).append(self)
        ours = (self.step, len(self.epochs), self.weights, list(self.epochs))
        states = yield from self.collective(ours if assignment.has_state else (-1, 0, 0, []))
        self.step, _, self.weights, self.epochs = max(states)
        assert self.step >= 0, "the group was formed with no state"
        if self.spec.ps:
            for server in (yield from self.served("ps")):
                server.settle(self.step)
            yield from self.collective("settled")
        return self.step

    def run(self, until, ticket, cuts, sharing):
        audited, is_stopping = 0, False
        while self.step < until:
            self.world.hook("step", self)
            while self.world.hung:
                yield
            if self.world.spec.rl:
                yield from self.served("simulator")
                yield from self.collective("rollouts")
                for shard in (yield from self.served("replay")):
                    shard.advance(self.step)
            for server in (yield from self.served("ps")) if self.spec.ps else []:
                server.advance(self.step)
            seconds = self.seconds_on_shards(sharing)
            ours = self.step, ticket <= self.interrupted, seconds, self.is_corrupt
            steps, stops, times, are_corrupt = zip(*(yield from self.collective(ours)), strict=True)
            assert set(steps) == {self.step}
            if self.is_audited(sharing, until, is_stopping):
                if bad := tuple(rank for rank, is_bad in enumerate(are_corrupt) if is_bad):
                    verdict = (bad, ()) if len(steps) > 2 else ((), (0, 1))
                    dispute = Dispute(self.step + 1, *verdict)
                    return replace(self.report(), audited=audited, dispute=dispute)
                audited = self.step + 1
            elif any(are_corrupt) and self.world.corruption_diverges:
                return replace(self.report(), audited=audited, has_diverged=True)
            self.weights ^= any(are_corrupt)
            before = self.shard_time
            self.shard_time = ShardTime(
                before.turns + 1, before.on_shards + seconds, before.in_all + max(times)
            )
            self.world.applied.append(self.step)
            self.world.cuts.add((self.step, cuts))
            self.weights, self.step = advance(self.weights, self.step), self.step + 1
            if self.step % self.spec.train.log_every == 0:
                self.logged.append(Logged(self.step, self.world.now, {"loss": self.weights}))
            is_stopping = any(stops)
            if is_stopping and (audited == self.step or not sharing.audit or len(steps) == 1):
                break
        return replace(self.report(), audited=audited)

    def seconds_on_shards(self, sharing):
        shards, assignment = self.spec.train.shards or 64, self.assignment
        held = held_by_rank(shards, assignment.size, sharing.counts)[assignment.rank]
        return self.slowness * len(held) if self.spec.train.shards else 1.0

    def is_audited(self, sharing, until, is_stopping):
        if not sharing.audit or self.assignment.size == 1:
            return False
        return is_stopping or self.step + 1 == until or self.step % round(1 / sharing.audit) == 0

    def end_epoch(self, feedback):
        """The callbacks run on the first worker, whose state the others then take."""
        if self.step not in self.epochs:
            self.world.hook("end_epoch", self)
            if self.assignment.rank == 0:
                yield from self.delay(3)
                self.epochs = [*self.epochs, self.step]
            self.epochs = (yield from self.collective(self.epochs))[0]
        return self.report()

    def evaluate(self, ticket, scored):
        self.evaluation, self.scored = ticket, {}
        yield
        while self.world.hung or self.slow:
            yield
        rank, size = (
            (self.assignment.rank, self.assignment.size) if self.assignment else (0, 1)
        )  # or an evaluator
        for shard in share(SHARDS, rank, size):
            yield from self.score_shard(shard, scored.get(shard, PartialScore(0, b"")), ticket)
        peers = [(False, self.scored)]
        if self.assignment:
            yield from self.served("simulator")
            peers = yield from self.collective((ticket <= self.interrupted, self.scored))
        if any(is_interrupted for is_interrupted, _ in peers):
            return None
        sums = [score.sums for _, own in peers for score in own.values()]
        assert sums == [b"".join(map(self.scores_of, range(self.world.batches)))] * SHARDS
        return Score(10, {"loss": self.world.score(self.step, self.weights)})

    def score_shard(self, shard, score, ticket):
        self.scored[shard] = score
        while score.batches < self.world.batches and ticket > self.interrupted:
            self.world.hook(("score", shard, score.batches), self)
            yield
            if self.assignment and self.aborted >= self.assignment.generation:
                self.check_group()
            self.world.scored_batches += 1
            score = PartialScore(score.batches + 1, score.sums + self.scores_of(score.batches))
            self.scored[shard] = score

    def scores_of(self, batch):
        return b"%d:%d," % (self.weights, batch)

    def save(self):
        yield from self.delay()
        self.copy = json.dumps([self.step, self.weights, *self.epochs])

    def collect(self, with_files):
        copy = self.copy
        self.world.hook("collect", self)
        yield from self.delay(3)
        if not with_files:
            return Saved(copy, {})
        pieces = self.listed(*pieces_of(copy.encode())) if self.world.is_large else []
        return Saved(copy, {"state": copy.encode()}, pieces=pieces)

    def listed(self, *pieces):
        self.outgoing = {hashlib.sha256(piece).hexdigest(): piece for piece in pieces}
        return list(self.outgoing)

    def piece(self, checksum):
        self.world.hook(("piece", self.outgoing[checksum]), self)
        yield from self.delay()
        return self.outgoing[checksum]

    def take_piece(self, index, piece):
        yield from self.delay()
        self.incoming = [*self.incoming[:index], piece]

    def predict(self, start, stop):
        yield from self.infer(("predict", start))
        return {"prediction": [advance(self.weights, row) for row in range(start, stop)]}

    def decode(self, lines, search):
        yield from self.infer(("decode", min(lines)))
        return [Decoded([(f"{line} {self.weights}", 0.0)]) for line in lines.values()]

    def infer(self, moment):
        assert self.assignment.size == 1, "these workers have no Horovod"
        self.world.hook(moment, self)
        yield from self.delay(3)
        while self.slow:
            yield
        for server in (yield from self.served("ps")) if self.spec.ps else []:
            assert server.steps == list(range(self.step))
        self.world.pieces += 1

    def take(self, unit, segment):
        assert self.purpose == "export"
        yield
        self.segments += 1

    def export(self, target):
        self.world.hook("export", self)
        yield from self.delay()
        return Saved(str(self.weights), {"model.keras": b"model"})

    def export_in_pieces(self):
        model = yield from self.export(ExportTarget())
        return Saved(model.digest, {}, pieces=self.listed(b"mo", b"del"))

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
        self.dead_links = set()  # each is the set of its two nodes
        self.links_reset = False  # a dead link refuses connections, and is not just silent
        self.stuck_generations = set()  # whose connections carry nothing, though new ones would
        self.batches, self.scored_batches = 0, 0  # in a shard of an evaluation; and scored in all
        self.scans = 0
        self.corruption_diverges = False  # a corrupt step that is not audited gives a NaN
        self.places = set()  # that the cluster keeps
        self.relocated = []  # the actors whose replacements' places were asked for
        self.pieces = 0  # of a prediction or a decoding, that ran to their end
        self.is_large = False  # the workers' state is stored in pieces
        self.heeds_abort = True
        self.noticing = 0.5  # the chance, at each tick, that a collective finds a dead peer
        self.hook = lambda moment, worker: None
        self.score = lambda step, weights: weights % 1000
        self.task_info = lambda worker: TaskInfo(steps_per_epoch=5, rows=50, metrics=["loss"])
        self.start()

    def start(self, again=False):
        for worker in self.workers:
            worker.kill()
        if not again:
            self.folder.begin()
        else:
            self.folder.record("state", state="recovering")
        self.folder.record("attempt")
        self.rounds, self.groups, self.writer = {}, {}, SlowWriter()
        self.stuck_generations.clear()
        cluster = self.spec.cluster
        roles = plan(self.spec, cluster.fewest if again else cluster.at_start)
        scan = self.folder.scan() if self.spec.data.stream else None
        setup = Setup(self.spec, Code("/", "/", {}, []), "attempt", 1, scan=scan)
        self.training = Training(
            self.folder, self, roles, setup, lambda: self.now, self.writer, self.export
        )
        self.driver = self.training.driver

    def inference(self, purpose, workers):
        """On the run's last checkpoint, with new actors."""
        for worker in self.workers:
            worker.kill()
        self.rounds, self.groups = {}, {}
        spec = self.spec.replace("cluster", workers=workers)
        setup = Setup(spec, Code("/", "/", {}, []), "attempt", 1, purpose=purpose)
        store = self.folder.checkpoints
        checkpoint = store.at(max(store.steps()))
        roles = plan(spec, workers, purpose)
        return Inference(
            self, roles, setup, checkpoint, lasting_reader(checkpoint, store), lambda: self.now
        )

    def export(self, step):
        state = self.folder.checkpoints.at(step).files["state"]
        return {"weights_sha256": str(json.loads(state)[1])}

    def launch(self, role, index):
        self.places.add((role.name, index))
        self.workers.append(
            (FakeService if role.name in ("simulator", "replay", "ps") else FakeWorker)(self, index)
        )
        return self.workers[-1]

    def cut(self, one, other):
        """Cut the link between those workers' nodes."""
        self.dead_links.add(frozenset({f"node{one}", f"node{other}"}))

    def release(self, role, index):
        self.places.remove((role.name, index))

    def relocate(self, role, index):
        self.relocated.append((role.name, index))

    def rendezvous(self):
        return "nowhere", 0

    def take_printed(self):
        return []

    def shortage(self, role):
        return f"there is room for {self.room}"

    def wait(self, calls, seconds):
        self.now += TICK
        assert self.now < 1e5, "the driver waits for ever"
        for worker in self.workers:
            if worker.alive and not worker.placed:
                worker.placed = len(self.placed) < self.room
            worker.tick()
        self.workers = [w for w in self.workers if w.alive or any(w.threads.values())]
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
