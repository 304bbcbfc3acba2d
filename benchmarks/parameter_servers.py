"""Measure runs whose table is on two parameter servers. Batches have 256 rows of 10 ids."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np
import psutil

import orchestrator as orch
from orchestrator.protocols import Setup

MODEL = Path(__file__).with_name("big_table.py")
BATCH, FOR_EVER = 256, 10**9


def job_of(
    table: int,
    workers: int = 1,
    every: int = FOR_EVER,
    mode: str = "sync",
    interim: float | None = None,
) -> orch.Job:
    return orch.Job(
        model=f"{MODEL}:build",
        hparams={"table": table},
        data={"train": f"{MODEL}:rows", "label": "y"},
        train={"batch_size": BATCH, "steps": FOR_EVER, "log_every": 10},
        checkpoint={"every": every, "keep": 1, "interim": interim},
        cluster={"workers": workers},
        ps={"shards": 2, "mode": mode},
    )


@contextmanager
def training(job: orch.Job) -> Iterator[orch.Run]:
    with tempfile.TemporaryDirectory() as folder:
        run = orch.submit(job, folder)
        try:
            while (status := run.status())["step"] < 50:
                assert status["state"] != "failed", status["reason"]
                time.sleep(0.5)
            yield run
        finally:
            run.cancel(now=True)
            run.wait()


def pace(run: orch.Run, seconds: float, slowed: psutil.Process | None = None) -> float:
    """Milliseconds a step. A `slowed` process is stopped for 20 ms in every 25."""
    start = time.time()
    while time.time() < start + seconds:
        if slowed:
            slowed.suspend()
            time.sleep(0.02)
            slowed.resume()
        time.sleep(0.005 if slowed else 0.5)
    first, *_, last = (e for e in run.events() if e["event"] == "step" and e["time"] > start)
    return 1000 * (last["time"] - first["time"]) / (last["step"] - first["step"])


def step(table: int, interim: float | None = None) -> float:
    """Milliseconds, with Adam and one worker."""
    with training(job_of(table, interim=interim)) as run:
        return pace(run, 8)


def fit(table: int) -> float:
    import big_table
    import keras

    model, rows, times = big_table.build({"table": table}), big_table.rows({"table": table}), []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: times.append(time.time())
    )
    model.fit(rows["ids"], rows["y"], BATCH, steps_per_epoch=25, verbose=0, callbacks=[clock])
    return 1000 * (times[-1] - times[4]) / 20


def peak(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def ratios(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--rounds", default=3, show_default=True)
def growth(rounds: int) -> None:
    """A step at 20M rows, over one at 2M, while no checkpoint is being written."""
    turns = [step(20_000_000, FOR_EVER) / step(2_000_000, FOR_EVER) for _ in range(rounds)]
    print("20M over 2M:", ratios(turns))


@main.command()
def memory() -> None:
    """Each process's peak, with 20M rows, Adam and two workers, through a checkpoint."""
    with training(job_of(20_000_000, workers=2, every=500)) as run:
        start = next(e["time"] for e in _until(run, "step") if e["step"] >= 500)
        took = next(_until(run, "checkpoint"))["time"] - start
        for actor in run.status()["actors"]:
            print(f"{actor['role']} {actor['index']}: {peak(actor['pid']):,.0f} MB")
    print(f"the checkpoint took {took:.0f} s")


@main.command()
@click.option("--rounds", default=3, show_default=True)
def straggler(rounds: int) -> None:
    """Examples a second in both modes, with one of two workers at a fifth of its speed."""
    rates = defaultdict(list)
    for mode in ["sync", "async"] * rounds:
        job = job_of(2_000_000, workers=2, mode=mode)
        with training(job) as run:
            pid = next(a["pid"] for a in run.status()["actors"] if a["role"] == "worker")
            rates[mode].append(
                [1000 * BATCH / pace(run, 10, p) for p in (None, psutil.Process(pid))]
            )
    for mode, found in rates.items():
        print(mode, "undisturbed {:,.0f}, slowed {:,.0f}".format(*np.median(found, 0)))
    print(
        "slowed, async over sync:",
        ratios([a[1] / s[1] for s, a in zip(*rates.values(), strict=True)]),
    )


@main.command()
@click.option("--steps", default=100_000, show_default=True)
def flat(steps: int) -> None:
    """A shard's memory after each fifth of many steps, with 2M rows, Adam and ten checkpoints.

    It is called in this process, with random gradients.
    """
    from workers.ps.catalog import Catalog, Initializer, Table
    from workers.ps.optimizers import UpdateRule
    from workers.ps.server import ParameterServer

    adam = UpdateRule("adam", {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7})
    catalog = Catalog((Table("table", 2_000_000, 32, Initializer("uniform", 0, 0.05), adam),))
    job, shard, random = job_of(2_000_000), ParameterServer(), np.random.default_rng(0)
    shard.prepare(Setup(job.spec.replace("ps", shards=1), job.validate(), "", 1, folder="/nowhere"))
    shard.join(1, 0, catalog, 0, {})
    for step in range(1, steps + 1):
        ids = np.unique(random.integers(2_000_000, size=BATCH))
        shard.stage(1, {0: {0: (ids, random.standard_normal((len(ids), 32), np.float32))}})
        shard.pull(1, [ids], step, np.array([[1e-3, step, 1]]))
        if step % (steps // 10) == 100:
            shard.save()
        while step % (steps // 10) == 200 and shard.collect(True).more:
            pass
        if step % (steps // 5) == 0:
            print(f"step {step:,}: {psutil.Process().memory_info().rss / 1e6:,.0f} MB")


def _until(run: orch.Run, kind: str) -> Iterator[dict]:
    """The run's events of that kind, again and again."""
    while (status := run.status())["state"] != "failed":
        yield from (event for event in run.events() if event["event"] == kind)
        time.sleep(1)
    raise SystemExit(status["reason"])


if __name__ == "__main__":
    main()
