"""The ordered sum in TensorFlow's operations, with threads in place of Horovod."""

from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf

from tests.unit.workers.comm.test_sum import on_each
from workers.comm.communicator import GroupCommunicator, LocalCommunicator, Partial
from workers.comm.on_device import DeviceCommunicator, add_on_device


class Horovod:
    def __init__(self, host):
        self.host = host

    def calling(self, is_prompt=False):
        return nullcontext(self)

    def allgather(self, rows):
        return tf.constant(self.host.all_gather_rows(rows.numpy()))

    def alltoall(self, rows, splits):
        parts = np.split(rows.numpy(), np.cumsum(splits)[:-1])
        peers = self.host.all_gather({str(rank): part for rank, part in enumerate(parts)})
        return tf.concat([peer[str(self.host.rank)] for peer in peers], 0), None


@pytest.mark.parametrize(("shards", "workers"), [(2, 2), (7, 3), (8, 4), (11, 5), (13, 7)])
@pytest.mark.parametrize("length", [1, 103])
def test_any_number_of_workers_gets_the_bits_of_one(shards, workers, length):
    random = np.random.default_rng(shards)
    dense = random.normal(size=(shards, length)) * 10.0 ** np.linspace(8, -42, length)
    partials = [
        Partial(tf.constant(row, tf.float32), [np.full(i % 3, i)]) for i, row in enumerate(dense)
    ]
    alone = DeviceCommunicator(shards, LocalCommunicator(shards), None)
    on_host = LocalCommunicator(shards)
    expected = alone.reduce(partials)
    # The same tree as on the host. They differ only in the numbers that TensorFlow flushes to zero.
    np.testing.assert_allclose(expected.dense, on_host.reduce(partials).dense, 0, 1e-33)

    def reduce(rank, host):
        held = [partials[shard] for shard in host.held]
        return DeviceCommunicator(shards, host, Horovod(host)).reduce(held, rank == length)

    for total in on_each(shards, workers, reduce):
        assert total.dense.numpy().tobytes() == expected.dense.numpy().tobytes()
        assert total.sparse[0].numpy().tolist() == expected.sparse[0].numpy().tolist()
        assert total.interrupted == (length == 1)

    def reduce_over_gloo(rank, host):
        group = GroupCommunicator(shards, host._group, add_on_device)
        return group.reduce([partials[shard] for shard in host.held])

    for total in on_each(shards, workers, reduce_over_gloo):
        assert total.dense.tobytes() == expected.dense.numpy().tobytes()
