"""What a heartbeat, a regroup and a sum cost, in CPU time; and a model of them to 512 workers.

Real groups of up to 32 processes meet on this machine. The rendezvous also serves up to 512
stand-ins, which make a worker's request but no connections to each other.
"""

import multiprocessing
import os
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from multiprocessing.synchronize import Barrier
from pathlib import Path

import click
import numpy as np
from scale import cpu_share

sys.path.insert(0, str(Path(__file__).parents[1]))
from orchestrator.driver.pool import heartbeat_period
from orchestrator.protocols import RankAssignment
from orchestrator.runtime.rendezvous import Rendezvous
from tests.support.pool import pool_of
from workers.comm import shared_memory
from workers.comm.communicator import GroupCommunicator, Partial
from workers.comm.group import Group
from workers.comm.mesh import Mesh
from workers.comm.tree import subtrees_by_rank

HOST = "127.0.0.1"
REAL_SIZES, MODEL_SIZES = (8, 16, 32), (8, 32, 128, 512)
REPEATS, STEPS, BEATS = 3, 30, 500
# In a regroup, these come one after another, once for each peer: the list of addresses is passed
# on, a worker connects, and Horovod makes two all-gathers round a ring.
ROUND_TRIPS_PER_PEER = 4
FORK = multiprocessing.get_context("fork")  # so that TensorFlow is imported once


def member(
    group: Group,
    rank: int,
    size: int,
    server: tuple[str, int],
    together: Barrier,
    results: multiprocessing.Queue,
) -> None:
    shared_memory._find_outbox = lambda *_: None  # as if each peer were on another host
    group.join(RankAssignment(1, rank, size, server, HOST, True))
    together.wait()
    start = time.process_time()
    group.join(RankAssignment(2, rank, size, server, HOST, True))  # it also leaves the first group
    regrouping = time.process_time() - start
    communicator = GroupCommunicator(size, group)
    together.wait()
    start = time.process_time()
    for _ in range(STEPS):
        communicator.reduce([Partial(np.ones(16 * size, np.float32))])
    results.put((regrouping, (time.process_time() - start) / STEPS))
    time.sleep(600)  # until all have finished


def real_group(group: Group, size: int) -> tuple[float, float]:
    """A worker's CPU time for each peer: to regroup, and to sum with one partial sum each."""
    together, results = FORK.Barrier(size), FORK.Queue()
    with closing(Rendezvous(HOST)) as server:
        members = [
            FORK.Process(target=member, args=(group, rank, size, server.address, together, results))
            for rank in range(size)
        ]
        try:
            for each in members:
                each.start()
            regrouping, summing = np.mean([results.get(timeout=300) for _ in members], axis=0)
        finally:
            for each in members:
                each.kill()
    return regrouping / (size - 1), summing / (size - 1)


def stand_ins(size: int, server: tuple[str, int]) -> None:
    """One thread for each worker. All make their request at once, with a worker's own code."""
    together = threading.Barrier(size, timeout=60)

    def announce(rank: int) -> str:
        with Mesh(RankAssignment(1, rank, size, server, HOST, True), lambda: None) as mesh:
            together.wait()
            return mesh.announce(f"{rank}:{HOST}:{40000 + rank}")

    with ThreadPoolExecutor(size) as threads:
        answers = set(threads.map(announce, range(size)))
    assert len(answers) == size, "two workers were told of the same one"


def rendezvous(size: int) -> float:
    """The server's CPU time for one group. It is the only other busy thread of this process."""
    with closing(Rendezvous(HOST)) as server:
        clients = FORK.Process(target=stand_ins, args=(size, server.address))
        start = time.process_time() - time.thread_time()
        clients.start()
        clients.join()
        assert clients.exitcode == 0, "the stand-ins failed"
        return time.process_time() - time.thread_time() - start


def heartbeat() -> float:
    """The driver's CPU time for one `poll` through Ray."""
    with pool_of(2) as pool:
        for beats in 20, BEATS:
            start = time.process_time()
            for _ in range(beats // 20):
                for call in [actor.call("poll", 0) for actor in pool.actors * 10]:
                    call.result(120)
        return (time.process_time() - start) / BEATS


def sum_cells(shards: int, workers: int, transfer: float, summing: float) -> str:
    """A step's sum, at the worker that has the most partial sums, since all wait for that one.

    `transfer` is the time for one copy of the gradients to cross a link. Each peer gets a flag, its
    slice of each partial sum, and a slice of the total. `summing` was measured with three messages.
    """
    partial_sums = max(map(len, subtrees_by_rank(shards, workers)))
    moving = (partial_sums + 1) * (workers - 1) / workers * transfer
    talking = (partial_sums + 2) / 3 * (workers - 1) * summing
    return f"{partial_sums} | {moving * 1e3:.0f} ms | {talking * 1e3:.1f} ms"


@click.command()
@click.option("--megabytes", default=100.0, help="Of gradients.")
@click.option("--gigabits", default=25.0, help="A second, that each worker's link carries.")
@click.option("--round-trip", default=0.2, help="Milliseconds, between two workers.")
@click.option("--shards-per-worker", default=4, help="Before a worker is lost.")
def main(megabytes: float, gigabits: float, round_trip: float, shards_per_worker: int) -> None:
    serving = {}
    for size in MODEL_SIZES:
        serving[size] = statistics.median(rendezvous(size) for _ in range(REPEATS))
        print(f"{size} stand-ins: {serving[size] * 1e3:.1f} ms of the rendezvous", flush=True)
    os.environ["HOROVOD_LOG_LEVEL"] = "fatal"  # or each worker logs an error as it leaves a group
    (group := Group()).load(print)
    for size in REAL_SIZES:  # the model uses the costs of the last
        found = zip(*(real_group(group, size) for _ in range(REPEATS)), strict=True)
        regrouping, summing = map(statistics.median, found)
        print(
            f"{size} workers: for each peer, {regrouping * 1e6:.0f} µs to regroup "
            f"and {summing * 1e6:.0f} µs to sum",
            flush=True,
        )
    beat, watching = heartbeat(), cpu_share(512) / 512
    print(f"{beat * 1e6:.0f} µs a heartbeat; {watching * 1e6:.0f} µs/s of the driver a worker\n")

    print("| workers | regroup | of the driver's core |")
    print("| --- " * 3 + "|")
    for size in MODEL_SIZES:
        per_peer = regrouping + ROUND_TRIPS_PER_PEER * round_trip / 1e3
        regroup = serving[size] + (size - 1) * per_peer
        driver = size * (watching + beat / heartbeat_period(size, timeout=10))
        print(f"| {size} | {regroup:.2f} s | {driver:.0%} |")

    print("\n| shards | workers | partial sums | bytes | messages |")
    print("| --- " * 5 + "|")
    transfer = megabytes * 8 / (gigabits * 1e3)
    for size in MODEL_SIZES:
        shards = size * shards_per_worker
        for workers in size, size - 1:
            print(f"| {shards} | {workers} | {sum_cells(shards, workers, transfer, summing)} |")


if __name__ == "__main__":
    main()
