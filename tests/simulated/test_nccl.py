"""Under NCCL a fault is met in place. A worker that heeds no abort is replaced."""

import re

import pytest

from orchestrator.errors import GroupBroken
from tests.simulated.test_driver import assert_undisturbed, steps_of
from tests.support.simulation import World


def world_of(seed=0, steps=20, heeds_abort=False, **cluster):
    cluster = {"workers": 3, "gpus_per_worker": 1, "collectives": "nccl"} | cluster
    world = World(seed, cluster=cluster, train={"steps": steps, "log_every": 2})
    world.noticing = 0.5 * (seed % 2)
    world.heeds_abort = heeds_abort
    return world


@pytest.mark.parametrize("doing", ["assign", "run", "evaluate", "save", "export_in_pieces"])
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("heeds_abort", [False, True])
def test_a_fault_is_survived_whatever_the_victim_was_doing(doing, victim, frozen, heeds_abort):
    world = world_of(victim, heeds_abort=heeds_abort).reach(0 if doing == "assign" else 7)
    world.until(lambda: any(worker.doing == doing for worker in world.placed))
    survivors = world.placed
    lost = survivors.pop(victim)
    lost.frozen, lost.alive = frozen, frozen
    assert_undisturbed(world.finish())
    if doing != "export_in_pieces":  # which may end before the fault shows
        assert world.history.recoveries == len(world.events("fault")) == 1
    if heeds_abort:
        assert all(worker.alive for worker in survivors) and not world.events("rollback")
    elif doing == "run" and not world.noticing:
        assert not any(worker.alive for worker in survivors)
        assert steps_of(world, "restore") == steps_of(world, "rollback") == [5]
        assert "ignored an abort" in world.events("retire")[0]["reason"]


def test_after_a_failed_collective_only_those_that_stay_stuck_are_replaced():
    def fail(moment, worker):
        if (moment, worker.step) == ("step", 8) and not failed:
            failed.append(worker)
            raise GroupBroken("ncclSend failed", worker.step)

    world, failed = world_of().reach(1), []
    world.hook, workers = fail, world.placed
    assert_undisturbed(world.finish())
    assert [worker for worker in workers if worker.alive] == failed
    assert not world.events("restore")


def test_a_spare_outlives_the_group_and_so_does_the_group_a_spare():
    world = world_of(steps=60, workers=2, spares=2).reach(12)
    idle = [worker for worker in world.placed if not worker.assignment]
    idle.pop().kill()
    world.until(lambda: world.events("fault")).reach(32)
    assert not world.events("rollback")
    next(worker for worker in world.placed if worker.assignment).kill()
    assert_undisturbed(world.finish(), 60)
    assert idle[0].step == 60


def test_a_resize_keeps_the_state():
    world = world_of(steps=60, spares=1).reach(7)
    world.folder.ask("workers", 2)
    assert_undisturbed(world.finish(), 60)
    assert world.events("regroup")[-1]["workers"] == 2
    assert not world.events("rollback") and not world.events("fault")


def test_a_death_that_repeats_still_ends_the_run():
    world = world_of()
    world.hook = lambda moment, w: (moment, w.step) == ("step", 12) and w.kill()
    assert re.search("3 tries at step 1[34]: worker . was lost", world.finish().reason)


@pytest.mark.parametrize("seed", range(8))
def test_random_faults_leave_the_weights_of_an_undisturbed_run(seed):
    world = world_of(seed, 40, seed % 4 > 1, max_tries=99, spares=seed % 3)
    while not world.driver.ended:
        assert world.now < 3000
        if world.placed and world.random.random() < 0.02:
            victim, frozen = world.random.choice(world.placed), world.random.random() < 0.3
            victim.frozen, victim.alive = frozen, frozen
        if world.random.random() < 0.01:
            world.folder.ask("workers", world.random.randint(1, 4))
        world.tick()
    assert_undisturbed(world.history, 40)
