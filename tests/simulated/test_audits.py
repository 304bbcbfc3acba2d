"""What the driver does when an audit fails."""

import re

import pytest

from orchestrator.protocols import TaskInfo
from tests.support.simulation import FakeWorker, World, weights_at

STEPS = 60


def world_of(workers=3, seed=0, keep=3, **sections):
    return World(
        seed,
        train={"steps": STEPS, "log_every": 2},
        data={"train": "t.csv"},
        checkpoint={"every": 20, "keep": keep},
        cluster={"workers": workers, "audit": 0.1},
        **sections,
    )


def workers_of(world):
    return [actor for actor in world.placed if isinstance(actor, FakeWorker)]


def corrupt_faults(world):
    return [event["index"] for event in world.events("fault") if "corrupt" in event["reason"]]


@pytest.mark.parametrize("sections", [{}, {"ps": {"shards": 2}}])
@pytest.mark.parametrize("step", [0, 3, 19, 22, 58])
def test_the_corrupt_worker_is_dropped_and_the_run_ends_on_the_right_weights(step, sections):
    world = world_of(**sections).until(lambda: True)
    world.until(lambda: len(workers_of(world)) == 3).reach(step)
    workers_of(world)[1].is_corrupt = True
    assert world.finish().weights_sha256 == str(weights_at(STEPS))
    assert corrupt_faults(world) == [1]


@pytest.mark.parametrize("bad", [0, 1])
def test_of_two_workers_a_replacement_decides(bad):
    world = world_of(workers=2).reach(23)
    workers_of(world)[bad].is_corrupt = True
    assert world.finish().weights_sha256 == str(weights_at(STEPS))
    assert corrupt_faults(world) == [bad]
    assert {event["step"] for event in world.events("rollback")} == {20}
    cleared = int(
        re.search(r"up to (\d+) too: `orch verify`", world.events("warning")[0]["message"])[1]
    )
    assert cleared <= 23


def test_after_a_nan_the_steps_are_taken_again_and_each_is_audited():
    world = world_of().reach(23)
    world.corruption_diverges = workers_of(world)[2].is_corrupt = True
    assert world.finish().weights_sha256 == str(weights_at(STEPS))
    assert "each is audited" in world.events("warning")[0]["message"]
    assert corrupt_faults(world) == [2]


def test_a_checkpoint_that_no_audit_has_cleared_is_discarded_and_displaces_none():
    world = world_of(workers=2, keep=1).reach(22)
    bad, other = workers_of(world)
    bad.is_corrupt = True
    world.reach(24).room = 1
    other.kill()
    world.until(lambda: len(world.folder.checkpoints.steps()) == 2)  # it saves as it waits
    world.room = 2
    assert world.finish().weights_sha256 == str(weights_at(STEPS))
    assert {event["step"] for event in world.events("restore")} == {20}


def test_a_node_whose_replacement_is_corrupt_too_is_left_out():
    world = world_of()

    def spoil_node(moment, worker):
        worker.is_corrupt = worker.node == "node1" and worker.step > 4

    world.hook = spoil_node
    assert world.finish().weights_sha256 == str(weights_at(STEPS))
    assert corrupt_faults(world) == [1, 1]
    assert world.events("regroup")[-1]["members"] == [0, 2, 3]


def test_a_run_whose_audits_keep_failing_ends_with_only_sound_checkpoints():
    world = world_of(workers=2)

    def spoil_all(moment, worker):
        worker.is_corrupt = worker.step > 21

    world.hook = spoil_all
    history = world.finish()
    assert history.state == "failed" and "or the step is not deterministic" in history.reason
    assert world.folder.checkpoints.steps() == [20]


def test_no_worker_is_blamed_in_a_run_that_is_not_reproducible():
    world = world_of()
    world.task_info = lambda worker: TaskInfo(5, 50, platform={"cpu": f"kind {worker.index // 2}"})
    world.reach(3)
    workers_of(world)[2].is_corrupt = True
    history = world.finish()
    assert history.refused and "not reproducible: it began on cpu kind" in history.reason
    assert not world.events("fault")
