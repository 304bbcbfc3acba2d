"""What a straggler, a notice, a kill, an audit and an interim checkpoint cost a run.

With too few cores for four workers, `stragglers`, `notices` and `kills` emulate a shard's compute
with a sleep in its backward pass. The others use real compute. Every figure is a ratio to stretches
of the same run, or to runs that alternate with it.
"""

import bisect
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
from contest import BATCH_SIZES, MODELS

sys.path.insert(0, str(Path(__file__).parents[1]))

import orchestrator as orch
from tests.support import faulty
from tests.support.commands import events_of, eventually

NEVER = 10**9
SHARD_SECONDS = 0.025
BIG_TABLE = Path(__file__).with_name("big_table.py")


def emulated(
    folder: str, seconds: float = SHARD_SECONDS, steps: int = NEVER, **cluster: Any
) -> orch.Job:
    """An elastic job of four workers, whose shards orch chooses: 16."""
    train = {"steps": steps, "batch_size": 512, "log_every": 1}
    cluster = {"workers": {"min": 3, "max": 4}} | cluster
    sections = {"cluster": cluster, "checkpoint": {"every": NEVER}}
    return orch.Job(**faulty.settings(folder, train, {"seconds": seconds}, **sections))


@contextmanager
def running(job: orch.Job, folder: str) -> Iterator[orch.Run]:
    run = orch.submit(job, tempfile.mkdtemp(dir=folder))
    try:
        settle(run)
        yield run
    finally:
        run.cancel(now=True)
        run.wait()


def settle(run: orch.Run) -> None:
    """Wait until the whole group trains, and any spare has had the time to get ready."""
    cluster = run.folder.spec().cluster
    eventually(lambda: run.status()["workers"] == cluster.most and run.status()["step"] > 20, 300)
    time.sleep(8 * cluster.spares)


def member_pid(run: orch.Run, position: int) -> int:
    index = events_of(run, "regroup")[-1]["members"][position]
    actors = run.status()["actors"]
    return next(a["pid"] for a in actors if (a["role"], a["index"]) == ("worker", index))


def rate_over(run: orch.Run, seconds: float) -> float:
    """Steps a second, from now on."""
    start = time.time()
    time.sleep(seconds + 0.5)
    logs = events_of(run, "step")
    times = [event["time"] for event in logs]
    first, last = (logs[bisect.bisect(times, when) - 1] for when in (start, start + seconds))
    return float((last["step"] - first["step"]) / (last["time"] - first["time"]))


def stragglers(folder: str) -> None:
    with running(emulated(folder), folder) as run:
        usual = rate_over(run, 10)
        flag = faulty.make(folder, "slow", member_pid(run, 2))
        began = time.time()
        waiting = rate_over(run, 1.5)
        move = eventually(lambda: events_of(run, "rebalance"))[0]
        moved = rate_over(run, 20)
        flag.unlink()
        eventually(lambda: events_of(run, "rebalance")[1:])
        mended = rate_over(run, 5)
        moves = [event["shards"] for event in events_of(run, "rebalance")]
    print(
        f"one of four at a third: {waiting / usual:.0%} of the throughput for "
        f"{move['time'] - began:.1f} s, then {moved / usual:.1%}; mended, {mended / usual:.0%}. "
        f"Moves: {moves}"
    )


def notices(folder: str) -> None:
    with running(emulated(folder, spares=1), folder) as run:
        step_seconds, pauses = 1 / rate_over(run, 3), []
        for turn in range(5):
            began = time.time()
            os.kill(member_pid(run, turn % 4), signal.SIGTERM)
            time.sleep(10)
            times = [e["time"] for e in events_of(run, "step") if e["time"] > began - 1]
            pauses.append(max(b - a for a, b in pairwise(times)) - step_seconds)
        steps = [event["step"] for event in events_of(run, "step")]
        lost = len(events_of(run, "rollback")) + len(events_of(run, "fault"))
    assert steps == list(range(1, len(steps) + 1))
    each = ", ".join(f"{seconds:.2f}" for seconds in pauses)
    print(f"a notice: pauses of {each} s; faults or rollbacks: {lost}")


def kills(folder: str) -> None:
    with running(emulated(folder, spares=1), folder) as run:
        usual, struck = [rate_over(run, 20)], []
        for minute in range(2):
            before = events_of(run, "step")[-1]
            os.kill(member_pid(run, minute), signal.SIGKILL)
            time.sleep(60)
            after = events_of(run, "step")[-1]
            struck.append((after["step"] - before["step"]) / (after["time"] - before["time"]))
        usual.append(rate_over(run, 20))
    each = ", ".join(f"{rate / statistics.mean(usual):.1%}" for rate in struck)
    print(f"a kill a minute, with a spare: {each} of the throughput")


def corruption(folder: str) -> None:
    run = orch.submit(emulated(folder, 0.002, 600, audit=0.01), f"{folder}/struck")
    eventually(lambda: run.status()["workers"] == 4 and run.status()["step"] > 120, 300)
    began = run.status()["step"]
    faulty.make(folder, "corrupt", member_pid(run, 1))
    weights = run.wait().weights_sha256
    alone = emulated(folder, 0, 600)
    alone.spec = alone.spec.replace("cluster", workers=1).replace("train", shards=16)
    is_same = orch.submit(alone, f"{folder}/alone").wait().weights_sha256 == weights
    reasons = [event["reason"] for event in events_of(run, "fault")]
    print(f"one bit flipped from about step {began}: {reasons}; the same weights: {is_same}")


def audits(folder: str) -> None:
    """Each audited step is compared with the median of the others, in one run."""
    for model in "mlp", "resnet":
        job = orch.Job(
            model=f"{MODELS}:build",
            hparams={"model": model},
            data={"train": f"{MODELS}:rows", "label": "y"},
            train={"batch_size": BATCH_SIZES[model], "steps": 810, "log_every": 1},
            checkpoint={"every": NEVER},
            cluster={"workers": 2, "audit": 0.01},
        )
        run = orch.submit(job, f"{folder}/{model}")
        run.wait()
        seconds = {b["step"]: b["time"] - a["time"] for a, b in pairwise(events_of(run, "step"))}
        audited = statistics.mean(seconds[step] for step in range(100, 801, 100))
        usual = statistics.median(seconds.values())
        print(f"{model}: an audited step takes {audited / usual:.2f} steps, so audit: 0.01 costs "
              f"{(audited / usual - 1) / 100:.1%}")  # fmt: skip


def interim(folder: str) -> None:
    """A table of 4M rows of 32, with Adam's slots: 1.5 GB."""
    job = orch.Job(
        model=f"{BIG_TABLE}:build",
        hparams={"table": 4_000_000},
        data={"train": f"{BIG_TABLE}:rows", "label": "y"},
        train={"batch_size": 256, "steps": NEVER, "log_every": 5},
        checkpoint={"every": NEVER},
        ps={"shards": 1},
    )
    with running(job, folder) as run:
        checkpoints, sizes, steps = run.folder.checkpoints.interim, {}, []
        while len(steps) < 6:
            if new := [step for step in checkpoints.steps() if step not in steps]:
                steps += new
                files = Path(run.output, "checkpoints/segments").iterdir()
                sizes[new[-1]] = sum(file.stat().st_size for file in files)
            time.sleep(0.5)
        time.sleep(6)
        logs = events_of(run, "step")
        server = next(a["pid"] for a in run.status()["actors"] if a["role"] == "ps")
        os.kill(server, signal.SIGKILL)
        restored = eventually(lambda: events_of(run, "restore"), 300)[0]["step"]
    spans = [(a["step"], b["time"] - a["time"]) for a, b in pairwise(logs)]
    spans = [(step, seconds) for step, seconds in spans if steps[1] - 5 <= step < steps[-1] - 5]
    usual = statistics.median(seconds for _, seconds in spans)
    cost = statistics.mean(seconds for _, seconds in spans) / usual - 1
    first, *later = sizes.values()
    added = statistics.median(b - a for a, b in pairwise([first, *later]))
    print(
        f"interim checkpoints: {added / 1e6:.0f} MB each, after the first of {first / 1e6:.0f} MB. "
        f"Steps take at most {cost:.1%} longer. The lost server cost {logs[-1]['step'] - restored} "
        f"steps, or {(logs[-1]['step'] - restored) / 5 * usual:.1f} s"
    )


PARTS = {part.__name__: part for part in (stragglers, notices, kills, corruption, audits, interim)}


@click.command(help=__doc__)
@click.argument("parts", type=click.Choice(list(PARTS)), nargs=-1)
def main(parts: list[str]) -> None:
    for name in parts or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](folder)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
