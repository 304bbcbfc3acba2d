"""Evaluating, predicting, decoding and exporting through faults, with fake actors."""

import copy
from dataclasses import replace
from itertools import count

import pytest

from orchestrator.errors import ActorLost, RunFailed
from orchestrator.protocols import ExportTarget, Search, TaskInfo
from tests.simulated.test_driver import RL
from tests.support.simulation import SHARDS, FakeService, World, advance, weights_at

PIECE = 32  # rows, with a batch size of 1
ROWS = 60 * PIECE - 7
PS = {"ps": {"shards": 2}}
PREDICTED = [advance(weights_at(20), row) for row in range(ROWS)]


def trained(seed=0, **sections):
    if "rl" not in sections:
        sections["train"] = {"steps": 20, "batch_size": 1}
    world = World(seed, **{"cluster": {"workers": 1}} | sections)
    assert world.finish().state == "succeeded", world.history.reason
    world.task_info = lambda worker: TaskInfo(rows=ROWS)
    return world


def predicted(inference):
    return [value for outputs in inference.predict() for value in outputs["prediction"]]


def once_at(world, moment, strike):
    """Returns a list that is empty once the strike has happened."""
    pending = [strike]

    def hook(now, worker):
        if now == moment and pending:
            pending.pop()(worker)

    world.hook = hook
    return pending


def kill(actor):
    actor.kill()


def freeze(actor):
    actor.frozen = True


def terminate(actor):
    actor.leaving = "it was told to terminate"


def die(actor):
    """A kill from within a call, which then can't return."""
    actor.kill()
    raise ActorLost("its process died")


def a_service(world):
    return next(actor for actor in world.placed if isinstance(actor, FakeService))


@pytest.mark.parametrize("workers", [1, 3])
def test_a_prediction_runs_each_piece_once_and_writes_nothing_to_the_run(workers):
    world = trained()
    before = copy.deepcopy(world.folder.store.files)
    assert predicted(world.inference("predict", workers)) == PREDICTED
    assert world.pieces == 60
    assert world.folder.store.files == before


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("strike", [kill, freeze, terminate])
def test_a_prediction_redoes_only_the_pieces_of_a_lost_worker(workers, strike):
    world = trained()
    before = copy.deepcopy(world.folder.store.files)
    pending = once_at(world, ("predict", 20 * PIECE), strike)
    inference = world.inference("predict", workers)
    assert predicted(inference) == PREDICTED
    assert not pending and world.pieces <= 62
    assert len(inference.driver.group) == workers
    assert world.folder.store.files == before


@pytest.mark.parametrize("strike", [kill, freeze, terminate])
def test_a_prediction_survives_a_lost_parameter_server(strike):
    world = trained(**PS)
    pending = once_at(world, ("predict", 20 * PIECE), lambda _: strike(a_service(world)))
    assert predicted(world.inference("predict", 2)) == PREDICTED
    assert not pending and world.pieces <= 64


@pytest.mark.parametrize("job", [{}, PS], ids=["plain", "parameter servers"])
def test_a_prediction_survives_random_faults(job):
    for seed in range(40):
        world = trained(seed, cluster={"workers": 1, "max_tries": 6}, **job)

        def hook(moment, worker, world=world):
            if world.random.random() < 0.04:
                strike = world.random.choice([kill, kill, freeze, terminate])
                strike(world.random.choice(world.placed))

        world.hook = hook
        assert predicted(world.inference("predict", 1 + seed % 4)) == PREDICTED


@pytest.mark.parametrize("workers", [1, 3])
def test_deaths_on_the_same_rows_fail_and_name_the_rows(workers):
    world = trained()
    world.hook = lambda moment, worker: moment == ("predict", 20 * PIECE) and die(worker)
    message = r"gave up after 3 tries to predict rows 641 to 672: worker \d was lost: its process"
    with pytest.raises(RunFailed, match=message):
        predicted(world.inference("predict", workers))


def test_deaths_on_different_rows_never_add_up():
    world = trained()
    fatal = {("predict", piece * PIECE) for piece in range(0, 60, 5)}

    def hook(moment, worker):
        if moment in fatal:
            fatal.remove(moment)
            die(worker)

    world.hook = hook
    assert predicted(world.inference("predict", 2)) == PREDICTED
    assert not fatal


def test_the_others_do_not_run_far_ahead_of_a_slow_worker():
    world = trained()
    once_at(world, ("predict", 0), lambda worker: setattr(worker, "slow", True))
    inference, wait, deadline = world.inference("predict", 2), world.wait, world.now + 200

    def wait_and_speed_up(calls, seconds):
        if world.now == deadline:
            assert 0 < world.pieces <= 16
            for worker in world.placed:
                worker.slow = False
        wait(calls, seconds)

    world.wait = wait_and_speed_up
    assert predicted(inference) == PREDICTED


def test_a_replacement_that_reads_other_rows_fails_the_prediction():
    world = trained()

    def change_the_input(worker):
        world.task_info = lambda worker: TaskInfo(rows=ROWS + 1)
        worker.kill()

    once_at(world, ("predict", PIECE), change_the_input)
    with pytest.raises(RunFailed, match="the input has changed"):
        predicted(world.inference("predict", 1))


def test_a_cluster_with_no_room_fails_after_the_start_timeout():
    world = trained(cluster={"workers": 1, "start_timeout": 30})
    world.room = 1
    with pytest.raises(RunFailed, match=r"only 1 of 2 workers .* there is room for 1\. Ask for"):
        predicted(world.inference("predict", 2))


@pytest.mark.parametrize("workers", [1, 3])
def test_an_evaluation_goes_on_from_its_partial_scores(workers):
    world = trained()
    world.batches = 40
    pending = once_at(world, ("score", SHARDS - 1, 30), kill)
    score = world.inference("evaluate", workers).evaluate()
    assert score.metrics == {"loss": weights_at(20) % 1000}
    assert not pending and world.scored_batches <= SHARDS * 40 + 6


def test_an_evaluation_that_saves_a_video_plays_its_first_episode_again():
    world = trained()
    world.batches, first_batches = 10, count()
    once_at(world, ("score", 3, 0), kill)
    strike = world.hook

    def hook(moment, worker):
        if moment == ("score", 0, 0):
            next(first_batches)
        strike(moment, worker)

    world.hook = hook
    inference = world.inference("evaluate", 1)
    inference._setup = replace(inference._setup, video=True)
    inference.evaluate()
    assert next(first_batches) == 2


def test_an_evaluation_survives_a_lost_simulator():
    world = trained(rl=RL, checkpoint={"best": "loss"}, cluster={"workers": 1, "simulators": 2})
    world.batches = 5
    pending = once_at(world, ("score", 0, 2), lambda _: a_service(world).kill())
    score = world.inference("evaluate", 2).evaluate()
    assert not pending and score.metrics == {"loss": weights_at(world.history.step) % 1000}


def test_deaths_on_the_same_batch_fail_an_evaluation():
    world = trained()
    world.batches = 5
    world.hook = lambda moment, worker: moment == ("score", 2, 3) and die(worker)
    with pytest.raises(RunFailed, match=r"gave up after \d tries to evaluate at step 20"):
        world.inference("evaluate", 2).evaluate()


def test_a_decoder_survives_a_death_in_a_request_and_one_while_it_is_idle():
    world = trained(cluster={"workers": 1, "start_timeout": 30})
    lines = {number: f"line {number:03}" for number in range(900)}
    expected = {number: f"{line} {weights_at(20)}" for number, line in lines.items()}
    inference = world.inference("decode", 2)
    inference.load()

    def decoded():
        return {n: each.beams[0][0] for n, each in inference.decode(lines, Search()).items()}

    pending = once_at(world, ("decode", 256), kill)
    assert decoded() == expected and not pending
    for worker in world.placed:
        worker.kill()
    world.now += 3600
    assert decoded() == expected


def test_an_export_gives_a_replacement_the_tables_again():
    world = trained(**PS)
    pending = once_at(world, "export", die)
    assert world.inference("export", 1).export(ExportTarget()).digest == str(weights_at(20))
    (worker,) = world.placed
    assert not pending and worker.segments == 4
