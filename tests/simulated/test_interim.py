"""Interim checkpoints bound what the loss of a parameter server or a replay server costs."""

import pytest

from tests.simulated.test_driver import RL
from tests.support.simulation import FakeService, World, weights_at

STEPS = 200
JOBS = {
    "ps": {"train": {"steps": STEPS, "log_every": 2}, "ps": {"shards": 2}},
    "replay": {"rl": RL | {"steps": STEPS}},
}


def world_of(kind):
    world = World(
        checkpoint={"every": 100, "keep": 2, "best": "loss"}, eval={"every": STEPS}, **JOBS[kind]
    )
    world.score = lambda step, weights: -step
    return world


def kill_a_server(world):
    next(a for a in world.placed if isinstance(a, FakeService) and a.steps).kill()


@pytest.mark.parametrize("kind", JOBS)
def test_a_lost_server_costs_the_steps_of_some_seconds(kind):
    world = world_of(kind).reach(90)
    assert not world.folder.checkpoints.steps() and not world.events("checkpoint")
    assert len(world.folder.checkpoints.interim.steps()) == 1
    kill_a_server(world)
    world.until(lambda: world.events("restore"))
    assert world.events("restore")[0]["step"] >= 65
    assert world.finish().weights_sha256 == str(weights_at(STEPS))
    assert world.folder.store.names("checkpoints") == ["segments", "step-100", "step-200"]
    assert len(world.folder.store.names("checkpoints/segments")) <= 6


def test_a_damaged_interim_checkpoint_gives_way_to_the_ordinary_one():
    world = world_of("ps").reach(150)
    world.until(lambda: not world.training._saver.busy)
    (step,) = world.folder.checkpoints.interim.steps()
    world.folder.store.write(f"checkpoints/interim-{step}/state", b"cut")
    kill_a_server(world)
    assert world.finish().weights_sha256 == str(weights_at(STEPS))
    assert [event["step"] for event in world.events("restore")] == [100]
    assert f"interim-{step} is damaged" in world.events("warning")[0]["message"]


def test_a_pause_right_after_a_restore_leaves_an_ordinary_checkpoint():
    world = world_of("ps").reach(50)
    kill_a_server(world)
    world.until(lambda: world.events("restore") and world.driver.has_state)
    world.folder.pause()
    history = world.finish()
    assert world.folder.checkpoints.steps() == [history.step] and history.step > 20
    assert not world.folder.checkpoints.interim.steps()
