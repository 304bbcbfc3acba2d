"""Between hosts, gradients leave during the backward pass. Threads stand in for the hosts."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from queue import SimpleQueue

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import orchestrator as orch
from orchestrator.protocols import Setup
from tests.unit.workers.comm.test_sum import Threads
from workers.comm import all_reduce, shared_memory
from workers.comm.communicator import GroupCommunicator
from workers.programs import overlap
from workers.state import shared_digest
from workers.worker import Worker

IDS = np.random.default_rng(0).integers(9, size=(26, 3))  # the last batch has an empty shard
STEPS = 6


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(shared_memory, "_find_outbox", lambda *_: None)
    for module in all_reduce, overlap:
        monkeypatch.setattr(module, "SMALLEST_BUCKET_BYTES", 600)


class Own(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def build(hparams):
    first = [keras.Input((3,)), layers.Embedding(9, 4), layers.Flatten(), layers.Dropout(0.1)]
    hidden = [layers.Dense(20, "tanh") for _ in range(3)]
    model = (Own if hparams["own"] else keras.Sequential)([*first, *hidden, layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def rows():
    return {"x": IDS, "y": np.arange(len(IDS), dtype="float32")}


def workers_of(count, is_own=False):
    job = orch.Job(
        model=build,
        hparams={"own": is_own},
        data={"train": rows, "label": "y", "shuffle": False},
        train={"batch_size": 12, "steps": STEPS, "shards": 3, "xla": False},
    )
    workers = [Worker() for _ in range(count)]
    for worker in workers:
        worker.prepare(Setup(job.spec, job.validate(), "overlap", cores=1))
        worker.close()
    return workers


def train(workers):
    lines = {pair: SimpleQueue() for pair in permutations(range(len(workers)), 2)}
    tracing = threading.Lock()  # Keras traces on one thread at a time

    def work(rank):
        worker = workers[rank]
        if len(workers) > 1:
            group = Threads(rank, len(workers), lines)
            exchange = group.send_recv

            def send_recv(*arguments):
                tracing.release()
                try:
                    return exchange(*arguments)
                finally:
                    tracing.acquire()

            group.send_recv = send_recv
            worker._communicator = GroupCommunicator(3, group)
        with tracing:
            worker.run(STEPS, 1)
        return shared_digest(worker._state.get())

    with ThreadPoolExecutor(len(workers)) as threads:
        return set(threads.map(work, range(len(workers))))


@pytest.fixture
def arrivals(monkeypatch):
    """For each call of a graph, the indices of its parts as they came."""
    found, add = {}, overlap._Results.add

    def noted(results, index, part):
        found.setdefault(results, []).append(index)
        add(results, index, part)

    monkeypatch.setattr(overlap._Results, "add", noted)
    return found


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.slow
def test_the_last_layer_leaves_first_and_no_bit_changes(arrivals, is_own):
    alone, *pair = workers_of(3, is_own)
    expected = train([alone])
    assert not arrivals
    assert train(pair) == expected
    streamed = [order for results, order in arrivals.items() if hasattr(results, "call")]
    assert len(streamed) == 4 * 3 + 2  # every shard that has rows
    for order in streamed:
        kernels = [index for index in order if index in range(len(order))[-8::2]]
        assert kernels == sorted(kernels, reverse=True)


def test_a_copy_that_has_other_bits_is_not_used(arrivals, monkeypatch):
    receive = overlap._Copy._receive
    monkeypatch.setattr(overlap._Copy, "_receive", lambda c, t, i, part: receive(c, t, i, part * 2))
    alone, *pair = workers_of(3)
    assert train(pair) == train([alone])
    assert arrivals and not any(hasattr(results, "call") for results in arrivals)


def test_an_error_in_the_graph_reaches_the_reader():
    results = overlap._Results()
    with ThreadPoolExecutor(1) as thread:
        results.call = thread.submit(tf.gather, [1.0], 7)
        results.call.add_done_callback(results.on_end)
        with pytest.raises(tf.errors.InvalidArgumentError):
            results.read([0, 4, 8], slice(6, 8))
