"""Dead links, faults in an evaluation, starts that fail and SIGTERM; with fake roles."""

from itertools import combinations

import pytest

from orchestrator.errors import JobError
from tests.simulated.test_driver import RL, assert_undisturbed, steps_of
from tests.support.simulation import SHARDS, World

RARELY = {"eval": {"every": 999}, "checkpoint": {"every": 999}}


def faults_of(world):
    return [event["index"] for event in world.events("fault")]


def workers_of(world):
    return [actor for actor in world.placed if getattr(actor, "assignment", None)]


# Dead links


@pytest.mark.parametrize("link", [(0, 1), (0, 7), (2, 5), (6, 7)])
@pytest.mark.parametrize("resets", [False, True])
def test_a_link_that_stays_cut_costs_one_of_its_two_workers(link, resets):
    world = World(cluster={"workers": 8}, train={"steps": 60}).reach(2)
    world.cut(*link)
    world.links_reset, start = resets, world.now
    world.until(lambda: world.events("fault"))
    assert world.now - start < 23  # one heartbeat timeout to suspect it, and one to probe
    assert_undisturbed(world.finish(), 60)
    (fault,) = world.events("fault")
    assert fault["index"] in link and "can't reach" in fault["reason"]
    assert [event["workers"] for event in world.events("regroup")] == [8, 7]
    assert not world.events("rollback")


@pytest.mark.parametrize("resets", [False, True])
def test_a_cut_link_is_found_under_nccl_though_the_whole_group_is_replaced(resets):
    cluster = {"workers": 3, "gpus_per_worker": 1, "collectives": "nccl"}
    world = World(cluster=cluster, train={"steps": 60}).reach(7)
    world.cut(0, 1)
    world.links_reset = resets
    assert_undisturbed(world.finish(), 60)
    assert world.events("regroup")[-1]["members"] in ([0, 2], [1, 2])


def test_a_worker_that_reaches_nobody_is_the_only_one_dropped():
    world = World(cluster={"workers": 5}).reach(2)
    for other in range(1, 5):
        world.cut(0, other)
    assert_undisturbed(world.finish())
    assert faults_of(world) == [0]


def test_a_split_keeps_the_larger_side():
    world = World(cluster={"workers": 5}).reach(2)
    for one, other in combinations(range(5), 2):
        if one < 2 <= other:
            world.cut(one, other)
    assert_undisturbed(world.finish())
    assert sorted(faults_of(world)) == [0, 1]


def test_a_link_that_is_dead_from_the_start_never_costs_the_only_state():
    world = World(cluster={"workers": {"min": 2, "max": 3}})
    world.cut(0, 1)
    assert_undisturbed(world.finish())
    assert faults_of(world) == [1]


def test_a_worker_that_was_left_out_joins_once_its_link_is_back():
    world = World(train={"steps": 300}).reach(2)
    world.cut(0, 1)
    world.reach(100).dead_links.clear()
    assert_undisturbed(world.finish(), 300)
    assert [event["workers"] for event in world.events("regroup")] == [2, 1, 2]
    assert faults_of(world) == [1]


def test_too_few_workers_that_reach_each_other_save_and_give_up_naming_the_link():
    world = World(cluster={"workers": {"min": 2, "max": 2}, "start_timeout": 100}, **RARELY)
    world.reach(7).cut(0, 1)
    history = world.finish()
    assert "only 1 of 2 workers could train together" in history.reason
    assert "its node node1 can't reach node0" in history.reason
    assert world.folder.checkpoints.steps() == [history.step] and history.step >= 6


def test_the_wait_is_bounded_when_one_worker_has_left_the_last_collective():
    world = World(cluster={"workers": 3})
    world.until(lambda: [worker.step for worker in world.placed] == [4, 4, 4]).cut(0, 1)
    world.until(lambda: world.placed[2].doing is None)
    assert [worker.doing for worker in world.placed] == ["run", "run", None]
    world.until(lambda: world.events("fault"), seconds=25)
    assert_undisturbed(world.finish())
    assert faults_of(world) == [1]


def test_connections_that_carry_nothing_on_live_links_are_made_anew():
    world = World().reach(2)
    world.stuck_generations.add(1)
    start = world.now
    world.until(lambda: len(world.events("regroup")) == 2)
    assert 60 <= world.now - start <= 65
    assert_undisturbed(world.finish())
    assert not world.events("fault")


def test_connections_that_never_carry_anything_end_the_run():
    world = World()
    world.stuck_generations.update(range(99))
    assert "no data moved between the workers for 60 s" in world.finish().reason


def test_an_exchange_that_is_slow_but_moves_data_is_waited_for():
    world = World().reach(2)
    world.stuck_generations.add(1)
    for _ in range(20):  # for 300 s, worker 1 receives a little every 15 s
        world.until(lambda start=world.now: world.now >= start + 15)
        world.placed[1].waiting_since = world.now
    world.stuck_generations.clear()
    assert_undisturbed(world.finish())
    assert len(world.events("regroup")) == 1 and not world.events("fault")


# Faults in an evaluation


@pytest.mark.parametrize("sidecar", [False, True])
def test_a_long_evaluation_goes_on_through_many_deaths_without_starting_over(sidecar):
    settings = {"eval": {"every": 10, "sidecar": sidecar}, "checkpoint": {"every": 10}}
    world = World(cluster={"workers": 3}, **settings)
    world.batches, deaths = 100, 9
    for death in range(1, deaths + 1):
        world.until(lambda death=death: world.scored_batches >= 80 * death)
        scoring = [worker for worker in world.placed if worker.doing == "evaluate"]
        scoring[death % len(scoring)].kill()
    world.until(lambda: world.events("eval"))
    assert world.scored_batches <= SHARDS * 100 + 6 * deaths  # two heartbeats of each worker
    assert_undisturbed(world.finish())
    assert len(world.events("fault")) == deaths and not world.events("rollback")


def test_three_workers_may_die_in_one_slow_batch_of_an_evaluation():
    world = World(cluster={"workers": 4})
    world.until(lambda: any(worker.doing == "evaluate" for worker in world.placed)).hung = True
    for index in range(3):
        next(worker for worker in world.placed if worker.index == index).kill()
        world.hung = False
        world.until(lambda index=index: len(world.events("regroup")) > index + 1)
        world.until(lambda: any(worker.doing == "evaluate" for worker in world.placed)).hung = True
    assert not world.events("eval")
    world.hung = False
    assert_undisturbed(world.finish())


def test_a_batch_that_kills_whoever_scores_it_ends_the_run():
    world = World(cluster={"workers": 3})
    world.batches = 10
    world.hook = lambda moment, worker: moment == ("score", 2, 6) and worker.kill()
    assert "tries to evaluate at step 5" in world.finish().reason


# Starts that fail


def failing_until(world, seconds):
    end = world.now + seconds

    def hook(moment, worker):
        if moment == "prepare" and world.now < end:
            raise JobError("can't read s3://data/train.csv: 503")

    return hook


@pytest.mark.parametrize("workers", [1, 2])
def test_a_replacement_that_meets_a_passing_error_is_tried_again(workers):
    world = World(cluster={"workers": workers}, train={"steps": 200}).reach(7)
    world.hook = failing_until(world, 30)
    world.placed[0].kill()
    assert_undisturbed(world.finish(), 200)
    reasons = [event["reason"] for event in world.events("fault")]
    assert reasons[1:] == ["it could not get ready: can't read s3://data/train.csv: 503"] * 2
    assert world.history.workers == workers


def test_a_passing_error_after_the_drivers_restart_is_tried_again():
    world = World().reach(7)
    world.hook = failing_until(world, 30)
    world.start(again=True)
    assert_undisturbed(world.finish())


def test_a_passing_error_of_the_first_evaluator_is_tried_again():
    world = World(eval={"every": 10, "sidecar": True})
    world.room = 2
    world.reach(2).hook = failing_until(world, 30)
    world.room = 3
    assert_undisturbed(world.finish())
    assert [event["role"] for event in world.events("fault")] == ["evaluator"] * 2


def test_an_error_before_any_worker_was_ready_fails_the_run_at_once():
    world = World()
    world.hook = failing_until(world, 30)
    assert world.finish().reason == "can't read s3://data/train.csv: 503"
    assert world.now < 5 and not world.events("fault")


# SIGTERM


@pytest.mark.parametrize("doing", ["assign", "run", "evaluate", "save", "export_in_pieces"])
@pytest.mark.parametrize(("workers", "told"), [(1, 1), (3, 1), (3, 3)])
def test_workers_that_are_told_to_terminate_leave_and_no_step_is_lost(doing, workers, told):
    world = World(cluster={"workers": workers}, eval={"every": 9}, checkpoint={"every": 12})
    world.batches = 3
    world.reach(0 if doing == "assign" else 3)
    world.until(lambda: any(worker.doing == doing for worker in world.placed))
    leavers = world.placed[:told]
    for worker in leavers:
        worker.leaving = "it was told to terminate"
    world.until(lambda: world.driver.ended or not any(w.alive for w in leavers), seconds=8)
    assert_undisturbed(world.finish())
    assert not world.events("rollback") and not world.events("fault")
    assert len(world.applied) <= 20 * workers


def test_the_last_worker_saves_the_step_that_it_finishes():
    world = World(cluster={"workers": 1}, train={"steps": 99}, **RARELY).reach(40)
    (worker,) = world.placed
    worker.leaving = "it was told to terminate"
    world.until(lambda: not worker.alive)
    assert world.folder.checkpoints.steps() == [worker.step] and 40 <= worker.step <= 44
    assert world.events("retire")[0]["reason"] == "it was told to terminate"
    assert_undisturbed(world.finish(), 99)
    assert world.applied == list(range(99))


def test_a_worker_with_an_heir_leaves_without_a_checkpoint():
    world = World(train={"steps": 99}, **RARELY).reach(40)
    world.placed[0].leaving = "it was told to terminate"
    assert_undisturbed(world.finish(), 99)
    assert steps_of(world, "checkpoint") == [99]


@pytest.mark.parametrize("job", [{"ps": {"shards": 2}}, {"rl": RL}])
def test_a_server_that_is_told_to_terminate_is_saved_first(job):
    world = World(eval={"every": 99}, checkpoint={"every": 99, "best": "loss"}, **job).reach(8)
    next(
        actor for actor in world.placed if getattr(actor, "steps", None)
    ).leaving = "it was told to terminate"
    assert_undisturbed(world.finish(), 14 if "rl" in job else 20)
    assert steps_of(world, "restore")[0] >= 8 and not world.events("rollback")


def test_under_nccl_a_worker_leaves_without_the_others():
    cluster = {"workers": 3, "gpus_per_worker": 1, "collectives": "nccl"}
    world = World(cluster=cluster, **RARELY).reach(8)
    workers_of(world)[1].leaving = "it was told to terminate"
    assert_undisturbed(world.finish())
    assert not world.events("restore") and not world.events("rollback")


def test_a_replacements_place_is_asked_for_while_the_leaver_still_finishes_its_step():
    world = World().reach(3)
    world.hung = True
    world.placed[1].leaving = "AWS is taking its spot machine back"
    world.until(lambda: world.relocated == [("worker", 1)], seconds=1)
    assert not world.events("retire")
    world.hung = False
    assert_undisturbed(world.finish())
    assert [e["reason"] for e in world.events("retire")] == ["AWS is taking its spot machine back"]


def test_the_place_of_a_worker_that_dies_as_the_run_shrinks_is_given_back():
    world = World(train={"steps": 200}, cluster={"workers": 4}).reach(3)
    world.folder.ask("workers", 2)
    world.placed[0].kill()
    world.reach(30)
    assert world.places == {("worker", member.index) for member in world.driver.group}
    assert len(world.places) == 2
