"""What a kill a minute, and a checkpoint every 30 s, cost a run on 2 workers.

Both are measured against the same run's own undisturbed stretches, which they alternate with.
"""

import bisect
import os
import signal
import statistics
import tempfile
import time

import click
from contest import BATCH_SIZES, MODELS

import orchestrator as orch

NEVER = 10**9
LOG_EVERY = 5


def start(folder: str, model: str, interval: float) -> orch.Run:
    job = orch.Job(
        model=f"{MODELS}:build",
        hparams={"model": model},
        data={"train": f"{MODELS}:rows", "label": "y"},
        train={"batch_size": BATCH_SIZES[model], "steps": NEVER, "log_every": LOG_EVERY},
        checkpoint={"every": NEVER, "interval": interval},
        cluster={"workers": 2},
    )
    run = orch.submit(job, folder)
    while (status := run.status())["step"] < 50:
        if status["state"] == "failed":
            run.wait()
        time.sleep(1)
    return run


def stop(run: orch.Run) -> list[float]:
    """When each logged step ended."""
    run.cancel()
    run.wait()
    return [event["time"] for event in run.events() if event["event"] == "step"]


def kills(folder: str, rounds: int) -> None:
    """On the ResNet: the MLP is no slower on one worker, so it would not miss the other."""
    run, marks = start(folder, "resnet", NEVER), []
    for minute in range(2 * rounds):
        workers = [actor for actor in run.status()["actors"] if actor["role"] == "worker"]
        marks.append(time.time())
        if minute % 2:
            os.kill(workers[minute // 2 % 2]["pid"], signal.SIGKILL)
        time.sleep(60)
    times = stop(run)
    counts = [bisect.bisect(times, mark + 60) - bisect.bisect(times, mark) for mark in marks]
    each = ", ".join(f"{b / a:.0%}" for a, b in zip(counts[::2], counts[1::2], strict=True))
    print(f"one kill a minute: {sum(counts[1::2]) / sum(counts[::2]):.0%} of the steps ({each})")


def checkpoints(folder: str) -> None:
    """The 75 steps from a checkpoint on, which outlast its writing, against the 75 before it."""
    run, span = start(folder, "mlp", interval=5), 75 // LOG_EVERY
    time.sleep(90)
    times = stop(run)
    saved = [e["step"] // LOG_EVERY - 1 for e in run.events() if e["event"] == "checkpoint"]
    costs = [
        times[i + span] - 2 * times[i] + times[i - span]
        for i in saved
        if span <= i < len(times) - span
    ]
    mean, error = statistics.mean(costs), statistics.stdev(costs) / len(costs) ** 0.5
    print(f"a checkpoint: {1000 * mean:.0f} ± {1000 * error:.0f} ms, or {mean / 30:.2%} of 30 s")


@click.command(help=__doc__)
@click.option("--rounds", default=2, show_default=True, help="Pairs of minutes, one with a kill.")
def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        kills(f"{folder}/kills", rounds)
        checkpoints(f"{folder}/checkpoints")


if __name__ == "__main__":
    main()
