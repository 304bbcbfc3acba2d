"""Slow workers: their shards move, they are named, and a spare takes their place."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.driver.balance import Balance
from tests.support.simulation import World, weights_at
from workers.comm.tree import held_by_rank


def world_of(steps=10**6, shards=16, **cluster):
    train = {"steps": steps, "shards": shards, "log_every": 100}
    data, checkpoint = {"train": "t.csv"}, {"every": 1000}
    world = World(train=train, data=data, checkpoint=checkpoint, cluster={"workers": 4} | cluster)
    return world.reach(5)


def wait(world, seconds):
    end = world.now + seconds
    world.until(lambda: world.now >= end, seconds + 1)


def moves(world):
    return [event["shards"] for event in world.events("rebalance")]


def test_the_best_counts_worked_by_hand():
    assert Balance(16, 1).best([1, 1, 3, 1]) == [5, 5, 1, 5]
    assert Balance(20, 1).best([3, 1, 1, 1]) == [2, 6, 6, 6]
    assert Balance(4, 1).best([3, 1, 1, 1]) == [1, 1, 1, 1]
    # With a core for each of its shards, a slow worker gains nothing by giving some up.
    assert Balance(32, 8).best([3, 1, 1, 1]) == [8, 8, 8, 8]


@given(st.lists(st.floats(0.2, 9), min_size=1, max_size=3), st.integers(0, 7), st.integers(1, 3))
def test_no_other_counts_are_quicker(slowness, extra, side_by_side):
    def splits(total, parts):
        if parts == 1:
            return [[total]]
        return [[n, *rest] for n in range(1, total) for rest in splits(total - n, parts - 1)]

    balance, workers = Balance(len(slowness) + extra, side_by_side), len(slowness)
    best, others = balance.best(slowness), splits(balance.shards, workers)
    assert best in others
    assert balance.time_of(best, slowness) == min(balance.time_of(c, slowness) for c in others)
    assert balance.even(workers) == list(map(len, held_by_rank(balance.shards, workers)))


def test_shards_leave_a_slow_worker_once_and_come_back_once():
    world = world_of(steps=600)
    slow = world.placed[2]
    slow.slowness = 3
    wait(world, 100)
    assert moves(world) == [[5, 5, 1, 5]]
    assert world.history.stragglers == {2: {"index": 2, "node": "node2", "slowness": 3.0}}

    slow.slowness = 1
    wait(world, 30)
    assert moves(world)[1:] == [[4, 4, 4, 4]] and not world.history.stragglers
    assert world.finish().weights_sha256 == str(weights_at(600))
    assert len(world.events("regroup")) == 1


def test_noise_and_hiccups_move_nothing():
    world = world_of()

    def jitter(moment, worker):
        is_hiccup = worker.index == 1 and worker.step % 40 == 0
        worker.slowness = 9 if is_hiccup else world.random.uniform(0.8, 1.25)

    world.hook = jitter
    wait(world, 400)
    assert not moves(world) and not world.events("straggler")


def test_a_worker_that_keeps_changing_speed_is_followed_less_and_less():
    world = world_of()
    for turn in range(60):
        world.placed[0].slowness = 1 if turn % 2 else 3
        wait(world, 15)
    assert 2 <= len(moves(world)) <= 12


def test_the_counts_outlast_a_regroup():
    world = world_of()
    world.placed[0].slowness = 3
    world.until(lambda: moves(world))
    world.placed[3].kill()
    wait(world, 8)
    assert moves(world)[0] == moves(world)[-1] == [1, 5, 5, 5]
    assert all(shards[0] <= 2 for shards in moves(world))


@pytest.mark.parametrize("spares", [0, 1])
def test_a_worker_that_stays_slow_is_swapped_only_for_a_spare(spares):
    world = world_of(steps=300, shards=4, spares=spares)
    world.driver.group[1].actor.slowness = 2
    wait(world, 25)
    assert list(world.history.stragglers) == [1] and not world.events("retire")
    wait(world, 40)
    left = [(event["index"], event["reason"]) for event in world.events("retire")]
    assert left == [(1, "it stayed 2.0 times as slow")] * spares
    assert world.relocated == [("worker", 1)] * spares
    assert world.finish().weights_sha256 == str(weights_at(300))
    assert {event["workers"] for event in world.events("regroup")} == {4}
    assert not world.events("fault") and not world.events("rollback")
