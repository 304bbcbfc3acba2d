"""Seeded schedules of every fault that the simulation knows, for every kind of job."""

import json

import pytest

from orchestrator.errors import JobError
from orchestrator.runs.events import Tail
from tests.simulated.test_driver import RL
from tests.support.simulation import World, pieces_of, weights_at

TRAIN = {"steps": 14, "log_every": 2}
JOBS = {
    "supervised": {"train": TRAIN},
    "audited": {"train": TRAIN},
    "rl": {"rl": RL},
    "parameter servers": {"train": TRAIN, "ps": {"shards": 2}},
    "callbacks": {"train": TRAIN | {"callbacks": "m.py:callbacks"}},
}
FAULTS = [
    "kill",
    "kill",
    "kill",
    "freeze",
    "scale",
    "room",
    "driver",
    "pause",
    "terminate",
    "cut a link",
    "cut a link",
    "mend the links",
    "stuck connection",
    "bad start",
]
SEEDS = {"supervised": 1000, "audited": 200, "rl": 400, "parameter servers": 300, "callbacks": 300}
QUICK = 40  # of each kind's seeds


def disturb(world, random):
    victims = random.sample(world.placed, min(len(world.placed), random.choice([1, 1, 1, 2, 9])))
    match random.choice(FAULTS):
        case "kill":
            for victim in victims:
                victim.kill()
        case "freeze":
            for victim in victims:
                victim.frozen = victim.doing != "prepare"
        case "terminate":
            for victim in victims:
                victim.leaving = "it was told to terminate"
        case "scale":
            world.folder.ask("workers", random.randint(2 if world.spec.cluster.audit else 1, 4))
        case "room":
            world.room = random.randint(0, 5)
        case "driver":
            world.start(again=True)
        case "pause":
            world.folder.pause()
        case "cut a link":
            world.cut(*random.sample(range(4), 2))
            world.links_reset = random.random() < 0.3
        case "mend the links":
            world.dead_links.clear()
        case "stuck connection":
            world.stuck_generations |= {g for g, peers in world.groups.items() if peers[1:]}
        case "bad start":
            world.hook = failing_once(world)


def failing_once(world):
    def hook(moment, worker):
        # Only a job that has been seen to work is tried again.
        if moment == "prepare" and any(peer.step for peer in world.placed):
            world.hook = lambda moment, worker: None
            raise JobError("the store is down")

    return hook


def is_partitioned(world):
    """So few workers reach each other that the run can only wait."""
    return "is left out" in (world.training.recorder.history.reason or "")


def run_through_faults(kind, seed):
    """Returns the world at its end, and the number of faults."""
    cluster = {"workers": {"min": 1 + seed % 2, "max": 2 + seed % 3}, "spares": seed % 5 // 4}
    cluster |= {"max_tries": 99, "heartbeat_timeout": 2}
    if kind == "rl":
        cluster |= {"simulators": 2, "replay_shards": 2}
    if kind == "audited":
        cluster |= {"audit": 0.25}
    saving = {"keep": 1, "best": "loss", "every": 5}
    if kind in ("rl", "parameter servers") and seed % 2:
        saving["interim"] = 1
    world = World(seed, cluster=cluster, eval={"every": 4}, checkpoint=saving, **JOBS[kind])
    world.batches = seed % 4
    world.is_large = seed % 7 < 3
    left = faults = world.random.randint(1, 8)
    while not (world.driver.ended and world.history.state != "paused"):
        assert world.now < 2000, f"seed {seed} never ends"
        if world.driver.ended:
            world.start()
        elif left and world.random.random() < 0.06:
            disturb(world, world.random)
            left -= 1
        world.room = world.room if left else 12
        if is_partitioned(world):
            world.dead_links.clear()
        world.tick()
    return world, faults - left


def tiers(kind):
    yield pytest.param(kind, range(QUICK), id=f"{kind}, the first seeds")
    rest = range(QUICK, SEEDS[kind])
    yield pytest.param(kind, rest, id=f"{kind}, the rest", marks=pytest.mark.slow)


@pytest.mark.parametrize(("kind", "seeds"), [each for kind in JOBS for each in tiers(kind)])
def test_no_schedule_of_faults_loses_a_step_or_applies_one_twice(kind, seeds):
    scored = (4, 5, 8, 10, 12, 14) if kind == "callbacks" else (4, 8, 12, 14)
    scores = {step: weights_at(step) % 1000 for step in scored}
    losses = {step: weights_at(step) for step in range(2, 15, 2)}
    faults = 0
    for seed in seeds:
        world, count = run_through_faults(kind, seed)
        faults += count
        history, checkpoints = world.history, world.folder.checkpoints
        assert history.weights_sha256 == str(weights_at(14)), f"seed {seed}: {history.reason}"
        assert surviving(world, "step") == losses, seed
        assert surviving(world, "eval") == scores, seed
        assert set(checkpoints.steps()) == {min(scores, key=scores.get), 14}, seed
        last = checkpoints.at(14)
        pieces = pieces_of(last.files["state"]) if world.is_large else []
        assert list(map(checkpoints.segment, last.pieces)) == pieces, seed
        epochs = json.loads(last.files["state"])[2:]
        assert epochs == ([5, 10, 14] if kind == "callbacks" else []), seed
        served = [json.loads(checkpoints.segment(checksum))[1] for _, checksum in last.segments]
        servers = 2 if kind in ("rl", "parameter servers") else 0
        assert served == [[*range(5)], [*range(5, 14)]] * servers, seed
    assert faults > 1.5 * len(seeds)


def surviving(world, kind):
    """The loss at each step, from the events that no rollback supersedes."""
    found = {}
    for event in Tail(world.folder.store).events():
        if event["event"] == "rollback":
            found = {step: loss for step, loss in found.items() if step <= event["step"]}
        elif event["event"] == kind:
            assert kind == "eval" or event["step"] not in found
            found[event["step"]] = event["metrics"]["loss"]
    return found
