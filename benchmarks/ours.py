"""orch's side of `compare.py`."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from contest import BATCH_SIZES, STEPS, job, step_time

import orchestrator as orch
from orchestrator.protocols import RankAssignment, Setup

ORCH = Path(sys.executable).with_name("orch")
MEGABYTES = (1, 10, 100)


def train(name: str, workers: int) -> float:
    """Milliseconds a step, with default settings."""
    with tempfile.TemporaryDirectory() as folder:
        events = orch.submit(job(name, workers), folder).wait().run.events()
    return step_time(name, {e["step"]: e["time"] for e in events if e["event"] == "step"})


def unjoined(rank: int, ports: list[int], name: str) -> float:
    """One of two workers, with its half of each batch and no exchange, no Ray and no driver."""
    from workers.comm.group import Group
    from workers.worker import Worker

    half = job(name, 1, batch_size=BATCH_SIZES[name] // 2, shards=1, threads=1)
    worker, group = Worker(), Group()
    worker.prepare(Setup(half.spec, half.validate(), str(ports), cores=1))
    from workers.programs.looping import Looping  # only now that TensorFlow is set up

    with mock.patch.object(Looping, "decide"):  # a worker that has peers takes single steps
        worker.run(STEPS[name] // 2, 1)
    group.join(_assignment(1, rank, ports))  # so that the two start together
    group.join(RankAssignment(2, 0, 1, ("", 0), "", True))
    start = time.time()
    with mock.patch.object(Looping, "decide"):
        worker.run(STEPS[name], 2)
    return step_time(name, {STEPS[name] // 2: start, STEPS[name]: time.time()})


def sums(rank: int, ports: list[int]) -> dict[str, list[float]]:
    """Milliseconds to sum two workers' buffers of each size, in each way."""
    import tensorflow as tf

    from workers.comm import shared_memory
    from workers.comm.communicator import GroupCommunicator, Partial
    from workers.comm.group import Group

    buffers = [tf.ones(size * 10**6 // 4) for size in MEGABYTES]
    group, found = Group(), {}

    def timed(act: Callable[[Any], Any]) -> list[float]:
        def once(buffer: Any) -> float:
            start = time.perf_counter()
            total = act(buffer)
            seconds = time.perf_counter() - start
            assert np.asarray(total[-1]) == 2
            return 1000 * seconds

        return [statistics.median(once(buffer) for _ in range(15)) for buffer in buffers]

    group.join(_assignment(1, rank, ports))
    communicator = GroupCommunicator(2, group)
    found["one host"] = timed(lambda buffer: communicator.reduce([Partial(buffer)]).dense)
    with mock.patch.object(shared_memory, "_find_outbox", return_value=None):
        group.join(_assignment(2, rank, ports))
    communicator = GroupCommunicator(2, group)
    found["sockets"] = timed(lambda buffer: communicator.reduce([Partial(buffer)]).dense)
    import horovod.tensorflow as hvd

    tries = []
    for generation, cycle in enumerate(("0.2", "1", "3"), 3):
        os.environ["HOROVOD_CYCLE_TIME"] = cycle
        group.join(_assignment(generation, rank, ports))
        tries.append(timed(lambda buffer: hvd.allreduce(buffer, op=hvd.Sum)))
    return found | {"all-reduce": list(map(min, *tries))}


def first_step(name: str) -> float:
    """Seconds from `orch submit` on 2 workers."""
    for package in "orchestrator", "workers":  # as an installer does
        compileall.compile_dir(Path(orch.__file__).parents[1] / package, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.yaml").write_text(json.dumps(job(name, 2, steps=1).given))
        start = time.time()
        subprocess.run(
            [ORCH, "submit", folder, "-o", f"{folder}/run"], check=True, capture_output=True
        )
        events = orch.get_run(f"{folder}/run").events()
    return next(event["time"] for event in events if event["event"] == "step") - start


def horovod_build() -> float:
    """Seconds, with an empty cache. They include fetching its source and its build tools."""
    from workers.comm import build

    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, ORCH_CACHE=cache):
        start = time.time()
        build.ensure(lambda note: None)
        return time.time() - start


def commands() -> dict[str, float]:
    """Seconds for each, in a folder with one finished run."""
    with tempfile.TemporaryDirectory() as folder:
        orch.submit(job("mlp", 1), f"{folder}/runs/one").wait()

        def once(command: str) -> float:
            start = time.perf_counter()
            subprocess.run([ORCH, *command.split()], cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - start

        timed = ("--help", "status one", "list")
        return {each.split()[0]: statistics.median(once(each) for _ in range(5)) for each in timed}


def _assignment(generation: int, rank: int, ports: list[int]) -> RankAssignment:
    return RankAssignment(
        generation, rank, 2, ("127.0.0.1", ports[generation - 1]), "127.0.0.1", True
    )
