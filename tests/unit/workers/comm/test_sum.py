"""The ordered sum, with threads in place of Horovod so that many sizes can be tried."""

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise, permutations
from queue import SimpleQueue
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workers import state
from workers.comm import all_reduce, shared_memory
from workers.comm.communicator import GroupCommunicator, LocalCommunicator, Partial
from workers.comm.shared_memory import SharedMemoryTransport
from workers.comm.streamed import Streamed
from workers.comm.tree import share, subtrees, tree_sum


class Threads:
    def __init__(self, rank, size, lines):
        self.rank, self.size, self.lines = rank, size, lines
        self.transport = SharedMemoryTransport(rank, size, self.wire)
        self.hosts = self.transport.hosts

    def wire(self, sends, receives):
        for peer, array in sends:
            assert array.flags.c_contiguous
            self.lines[self.rank, peer].put(array.tobytes())
        for peer, array in receives:
            data = self.lines[peer, self.rank].get(timeout=10)
            array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)

    def send_recv(self, sends, receives, is_prompt=False):
        return self.transport.send_recv(sends, receives)

    def broadcast(self, array, root):
        if self.rank == root:
            self.wire([(peer, array) for peer in range(self.size) if peer != root], [])
        else:
            array = array.copy()
            self.wire([], [(root, array)])
        return array


def on_each(shards, workers, act, counts=()):
    lines = {pair: SimpleQueue() for pair in permutations(range(workers), 2)}

    def work(rank):
        return act(rank, GroupCommunicator(shards, Threads(rank, workers, lines), counts=counts))

    with ThreadPoolExecutor(workers) as threads:
        return list(threads.map(work, range(workers)))


def test_the_brackets_worked_by_hand():
    values = np.array([1e8, 1, -1e8, 1, 1], np.float32)
    # (1e8 + 1) + (-1e8 + (1 + 1)), where 1e8 + 2 == 1e8
    assert tree_sum(range(5), iter(values)) == 0
    assert subtrees(range(1, 5), range(5)) == [range(1, 2), range(2, 5)]


@given(st.integers(0, 500), st.integers(1, 40))
def test_shares_cover_everything_once_and_evenly(total, parts):
    shares = [share(total, part, parts) for part in range(parts)]
    assert [each for run in shares for each in run] == list(range(total))
    assert len(shares[-1]) == max(map(len, shares)) <= min(map(len, shares)) + 1


@given(st.integers(2, 20), st.integers(1, 30), st.data())
def test_any_number_of_workers_gets_the_bits_of_one(shards, length, data):
    workers = data.draw(st.integers(2, min(shards, 7)))
    asked = data.draw(st.integers(-1, workers - 1))
    random = np.random.default_rng(shards * length)
    dense = random.normal(size=(shards, length)) * 10.0 ** random.integers(-42, 9, (shards, length))
    partials = [
        Partial(row.astype(np.float32), [np.full(i % 3, i), random.random((i % 3, 2))])
        for i, row in enumerate(dense)
    ]
    alone = LocalCommunicator(shards).reduce(partials)
    np.testing.assert_allclose(alone.dense, dense.sum(0), atol=1e-5 * np.abs(dense).max() + 1e-43)

    def reduce(rank, communicator):
        return communicator.reduce([partials[shard] for shard in communicator.held], rank == asked)

    # Messages go through shared memory, through the wire, or some through each.
    found, near = shared_memory._find_outbox, data.draw(st.sampled_from([0, 0.7, 1]))

    def find(*given):
        return found(*given) if random.random() < near else None

    bucket = data.draw(st.sampled_from([4, 28, 1000]))
    with (
        mock.patch.object(shared_memory, "_find_outbox", find),
        mock.patch.object(all_reduce, "_BUCKET_BYTES", bucket),
    ):
        totals = on_each(shards, workers, reduce)
    for total in totals:
        assert total.dense.tobytes() == alone.dense.tobytes()
        assert [a.tolist() for a in total.sparse] == [a.tolist() for a in alone.sparse]
        assert total.interrupted == (asked >= 0)


@given(st.integers(2, 20), st.integers(1, 9), st.data())
def test_a_small_sum_has_the_bits_of_one_worker_in_a_group_of_any_size(shards, length, data):
    workers = data.draw(st.integers(2, min(shards, 10)))
    random = np.random.default_rng(shards * length)
    parts = random.normal(size=(shards, length)) * 10.0 ** random.integers(-9, 9, (shards, length))
    alone = LocalCommunicator(shards).sum_small(parts)
    assert alone.tobytes() == LocalCommunicator(shards).reduce(map(Partial, parts)).dense.tobytes()
    totals = on_each(shards, workers, lambda _, group: group.sum_small(parts[group.held]))
    assert {total.tobytes() for total in totals} == {alone.tobytes()}


def on_hosts(shards, counts, rows, asked=-1):
    """Each worker's total, and the bytes between hosts that have those counts of workers."""
    hosts = [range(*ends) for ends in pairwise([0, *accumulate(counts)])]
    workers, crossed = sum(counts), []
    lines = {pair: SimpleQueue() for pair in permutations(range(workers), 2)}

    def work(rank):
        group = Threads(rank, workers, lines)
        group.hosts, exchange = hosts, group.send_recv
        home = next(host for host in hosts if rank in host)

        def send_recv(sends, receives, is_prompt=False):
            leaving = (array for peer, array in sends if peer not in home)
            crossed.extend(array.nbytes for array in leaving if array.dtype != np.uint8)  # no flags
            return exchange(sends, receives)

        group.send_recv = send_recv
        communicator = GroupCommunicator(shards, group)
        return communicator.reduce([Partial(rows[i]) for i in communicator.held], rank == asked)

    with ThreadPoolExecutor(workers) as threads:
        return list(threads.map(work, range(workers))), sum(crossed)


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.integers(0, 9), st.data())
def test_hosts_with_any_numbers_of_workers_get_the_bits_of_one(counts, spare_shards, data):
    shards = sum(counts) + spare_shards
    asked = data.draw(st.integers(-1, sum(counts) - 1))
    shape = shards, data.draw(st.integers(1, 50))
    random = np.random.default_rng(shape)
    rows = (random.normal(size=shape) * 10.0 ** random.integers(-42, 9, shape)).astype(np.float32)
    alone = LocalCommunicator(shards).reduce(map(Partial, rows))
    for total in on_hosts(shards, counts, rows, asked)[0]:
        assert total.dense.tobytes() == alone.dense.tobytes()
        assert total.interrupted == (asked >= 0)


@pytest.mark.parametrize(("hosts", "each", "buffers"), [(2, 8, 2), (4, 2, 6), (3, 2, 16 / 3)])
def test_hosts_send_what_one_worker_on_each_would(hosts, each, buffers):
    """Worked by hand: 2 x (hosts - 1) buffers, if each host's shards are one subtree.

    Of six shards, the pairs (0, 1) and (2, 3) are two subtrees each, and (4, 5) is one. So the
    reduce-scatter sends 5 x 2/3 buffers, and the all-gather 2.
    """
    rows = np.ones((hosts * each, 480), np.float32)
    _, crossed = on_hosts(len(rows), [each] * hosts, rows)
    assert crossed == on_hosts(len(rows), [1] * hosts, rows)[1]
    assert crossed == round(buffers * rows[0].nbytes)


def test_workers_that_share_memory_are_one_host():
    def hosts(rank, communicator):
        return communicator._group.hosts

    assert on_each(3, 3, hosts) == [[range(3)]] * 3
    with mock.patch.object(shared_memory, "_find_outbox", return_value=None):
        assert on_each(3, 3, hosts) == [[range(1), range(1, 2), range(2, 3)]] * 3


def test_peers_that_run_ahead_overwrite_nothing_that_is_still_read():
    def act(rank, communicator):
        assert len(communicator._group.transport) == 2
        lengths = [1 + 997 * turn % 5000 for turn in range(200)]
        totals = [communicator.reduce([Partial(np.full(n, n * (rank + 1)))]).dense for n in lengths]
        return all((total == 6 * len(total)).all() for total in totals)

    assert on_each(3, 3, act) == [True] * 3


@pytest.mark.parametrize("data", [b"ten bytes.", b""])
def test_every_worker_gets_what_is_broadcast(data):
    received = on_each(3, 3, lambda rank, c: c.broadcast(data if rank == 1 else None, 1))
    assert received == [data] * 3


@pytest.mark.parametrize("length", [0, 3, 40])
def test_a_state_is_broadcast_in_blocks_to_those_that_are_behind(monkeypatch, length):
    monkeypatch.setattr(state, "SMALL_BYTES", 8)  # the file may end on a block's edge or within it

    def act(rank, communicator):
        own = {"a": np.arange(length, dtype=np.uint8) + rank}
        holder = SimpleNamespace(get=lambda: own, set=own.update)
        state.TrainState.broadcast(holder, communicator, leader=1, is_behind=rank == 2)
        return own["a"].tolist()

    assert on_each(3, 3, act) == [[*range(first, first + length)] for first in (0, 1, 1)]


@pytest.mark.parametrize(("streaming", "buckets"), [(None, 2), (0, 10), (3, 10)])
def test_all_workers_use_small_buckets_only_if_one_of_them_streams(monkeypatch, streaming, buckets):
    monkeypatch.setattr(all_reduce, "SMALLEST_BUCKET_BYTES", 40)
    sum_bucket, calls = all_reduce.OrderedAllReduce._sum_bucket, []
    monkeypatch.setattr(
        all_reduce.OrderedAllReduce, "_sum_bucket", lambda *a: calls.append(1) or sum_bucket(*a)
    )
    rows = list(np.random.default_rng(0).normal(size=(4, 100)).astype(np.float32))
    wanted = tree_sum(range(4), iter([row.copy() for row in rows]))
    if streaming is not None:
        rows[streaming] = Streamed(100, wanted.dtype, rows[streaming].__getitem__)
    totals, _ = on_hosts(4, [2, 1, 1], rows)
    assert {total.dense.tobytes() for total in totals} == {wanted.tobytes()}
    assert len(calls) == 4 * buckets


@given(st.lists(st.integers(1, 6), min_size=2, max_size=5), st.integers(0, 99))
def test_any_counts_of_shards_give_the_same_sum(counts, seed):
    random, shards = np.random.default_rng(seed), sum(counts)
    parts = (random.normal(size=(shards, 9)) * 10.0 ** random.integers(9, size=(shards, 9))).astype(
        "f"
    )
    alone = LocalCommunicator(shards).reduce(map(Partial, parts)).dense

    def act(rank, group):
        assert len(group.held) == counts[rank]
        ours = parts[group.held]
        return group.reduce(map(Partial, ours)).dense.tobytes(), group.sum_small(ours).tobytes()

    assert set(on_each(shards, len(counts), act, counts)) == {(alone.tobytes(),) * 2}
