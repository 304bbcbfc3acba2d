"""Own steps, objectives and callbacks, on real Horovod workers."""

from pathlib import Path

import pytest

import orchestrator as orch
from orchestrator.protocols import Feedback
from tests.group.test_on_device import on_device
from tests.support import learners

pytestmark = pytest.mark.slow

FILE = Path(learners.__file__)
JOBS = {
    "gan": ("gan", {"features": "x", "label": None}, {}),
    "objective": ("line", {}, {"objective": f"{FILE}:Median"}),
    "callbacks": ("line", {}, {"callbacks": f"{FILE}:callbacks"}),
}


@pytest.mark.parametrize(
    "name, path", [*((name, "gloo") for name in JOBS), ("gan", "nccl"), ("objective", "nccl")]
)
def test_any_workers_reach_the_same_bits(pool, name, path):
    build, data, train = JOBS[name]
    job = orch.Job(
        model=f"{FILE}:{build}",
        hparams={"noise": "keras"},
        data={"train": f"{FILE}:rows", "label": "y"} | data,
        train={"epochs": 3, "batch_size": 10, "shards": 3} | train,
    )
    job = on_device(job) if path == "nccl" else job

    def epoch(number):
        report = pool.run(4 * number)
        pool.all("end_epoch", Feedback(None, finished=number == 3))
        return report.usage

    pool.start(job, 1)
    list(map(epoch, [1, 2, 3]))
    wanted = pool.save()

    pool.start(job, 3)
    assert epoch(1).seconds["exchange"] > 0
    pool.run(6)
    pool.seat(pool.actors[1:3]).run(8)
    # One survivor has ended the epoch, and the other has not.
    pool.seat(pool.actors[2:3]).all("end_epoch", Feedback(None, finished=False))
    pool.seat(pool.actors[:3]).all("end_epoch", Feedback(None, finished=False))
    epoch(3)
    assert pool.save() == wanted
