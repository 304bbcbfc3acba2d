"""The path of `cluster.collectives: nccl`, on CPU tensors: Horovod's own collectives, and XLA."""

import keras
import numpy as np
import pytest
from keras import layers

from tests.group.test_arithmetic import job_of

pytestmark = pytest.mark.slow

STEPS = 6


def on_device(job):
    """Unchecked, since a job that is checked must have GPUs."""
    job.spec = job.spec.replace("cluster", collectives="nccl")
    return job


@pytest.mark.parametrize("whole_batch", [False, True])
def test_any_number_of_workers_gets_the_bits_of_one(pool, whole_batch):
    """The third step has an empty shard."""

    def build():
        middle = layers.Embedding(30, 4), layers.BatchNormalization(), layers.Dropout(0.3)
        model = keras.Sequential([keras.Input((8,), dtype="int32"), *middle, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    data = {"features": "ids", "label": "tags", "eval": None}
    job = job_of(build, hparams={"rows": 44}, shards=5, **data)
    job.spec = job.spec.replace("train", whole_batch=whole_batch)
    pool.start(on_device(job), 3)
    assert pool.task_info.platform["collectives"] == "nccl"
    assert "shards" in pool.task_info.platform["XLA for"] and not pool.task_info.caveats
    initial, outcomes = pool.save(), []
    for workers in 3, 2, 1:
        pool.seat(pool.actors[:workers]).all("load", initial)
        pool.run(STEPS)
        outcomes.append(pool.save())
    assert outcomes[0] == outcomes[1] == outcomes[2] != initial
    assert all(np.isfinite(array).all() for array in pool.state().values())

    pool.seat(pool.actors[:3])
    pool.group[1].call("interrupt", ticket := pool.ticket()).result(60)
    assert [report.step for report in pool.all("run", 99, ticket)] == [STEPS + 1] * 3
