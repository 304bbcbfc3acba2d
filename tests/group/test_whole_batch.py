"""Steps that need the whole batch, on real Horovod workers."""

import pytest

from orchestrator.errors import GroupBroken
from tests.support.commands import eventually
from tests.support.coupled import CASES, STEPS
from tests.support.whole_batch import job_of

pytestmark = pytest.mark.slow


def train(pool, initial, workers):
    pool.seat(pool.actors[:workers]).all("load", initial)
    pool.run(STEPS)
    return pool.save()


@pytest.mark.parametrize(
    ("name", "shards", "sections"),
    [
        ("norm_on_images", 7, {}),
        ("norm_with_a_mask", 4, {}),
        ("norm", 4, {"train": {"xla": True}}),
        ("tversky_in_float16", 4, {}),
        ("two_towers", 7, {"ps": {"shards": 2}}),
        ("clipping_sparse_gradients", 7, {}),
        ("gan_with_a_gradient_penalty", 4, {}),
    ],
)
def test_the_bits_are_the_same_on_1_2_and_3_workers(pool, name, shards, sections):
    """In the short batches, the last of three workers has no rows."""
    job, outcomes = job_of(name, shards, **sections), []
    pool.start(job, 3)
    assert CASES[name].says in pool.task_info.notes[0]
    initial = pool.save()
    for workers in 3, 2, 1:
        if "ps" in sections:  # the servers' tables must start anew too
            pool.start(job, workers)
        outcomes.append(train(pool, initial, workers))
    assert initial != outcomes[0] == outcomes[1] == outcomes[2]


def test_a_peer_that_never_comes_to_a_collective_costs_only_that_step(pool):
    pool.start(job_of("simclr", 7), 3)
    initial = pool.save()
    undisturbed = train(pool, initial, 3)

    pool.all("load", initial)
    pool.run(5)
    survivors = pool.actors[:2]
    stranded = [each.call("run", STEPS, pool.ticket()) for each in survivors]
    eventually(lambda: survivors[0].call("poll", 0).result(10).in_collective > 0)
    for each in survivors:
        each.call("abort", pool.generation)
    for call in stranded:
        with pytest.raises(GroupBroken):
            call.result(60)
    pool.seat(survivors)
    assert [report.step for report in pool.all("poll", 0)] == [5, 5]
    pool.run(STEPS)
    assert pool.save() == undisturbed
