"""The ordered sum, with threads in place of Horovod so that many sizes can be tried."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from workers.collective.exchange import GroupExchange, LocalExchange, Partial
from workers.collective.tree import share, subtrees, tree_sum


class Threads:
    def __init__(self, rank, board, barrier):
        self.rank, self.size, self.board, self.barrier = rank, len(board), board, barrier

    def swap(self, value):
        self.board[self.rank] = value
        self.barrier.wait(10)
        values = list(self.board)
        self.barrier.wait(10)
        return values

    def alltoall(self, array, splits):
        pieces = np.split(array, np.cumsum(splits)[:-1])
        return np.concatenate([theirs[self.rank] for theirs in self.swap(pieces)])

    def allgather(self, array):
        return np.concatenate(self.swap(array))

    def broadcast(self, array, root):
        return self.swap(array)[root]


def on_each(shards, workers, act):
    board, barrier = [None] * workers, threading.Barrier(workers)
    exchanges = [GroupExchange(shards, Threads(rank, board, barrier)) for rank in range(workers)]
    with ThreadPoolExecutor(workers) as threads:
        return list(threads.map(act, range(workers), exchanges))


def test_the_brackets_worked_by_hand():
    values = np.array([1e8, 1, -1e8, 1, 1], np.float32)
    assert (
        tree_sum(range(5), iter(values)) == 0
    )  # (1e8 + 1) + (-1e8 + (1 + 1)), where 1e8 + 2 == 1e8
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
    alone = LocalExchange(shards).reduce(partials)
    np.testing.assert_allclose(alone.dense, dense.sum(0), atol=1e-5 * np.abs(dense).max() + 1e-43)

    def reduce(rank, exchange):
        return exchange.reduce([partials[shard] for shard in exchange.held], rank == asked)

    for total in on_each(shards, workers, reduce):
        assert total.dense.tobytes() == alone.dense.tobytes()
        assert [a.tolist() for a in total.sparse] == [a.tolist() for a in alone.sparse]
        assert total.interrupted == (asked >= 0)


def test_state_is_spread_in_pieces(monkeypatch):
    monkeypatch.setattr(GroupExchange, "_PIECE", 4)
    spread = on_each(3, 3, lambda rank, e: e.spread(b"ten bytes." if rank == 1 else None, 1))
    assert spread == [b"ten bytes."] * 3
