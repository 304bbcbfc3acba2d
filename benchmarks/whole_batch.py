"""What the whole batch costs, and what it gains. Name parts to run only those."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import psutil
from contest import STEPS, job

import orchestrator as orch

EXAMPLES = Path(__file__).parents[1] / "examples"
ROUNDS = 3
CONTRASTIVE_STEPS = 96


def step_costs(job: orch.Job, steps: int) -> tuple[float, float]:
    """Over the second half of a run: a step's milliseconds, and those of a worker's processor."""
    with tempfile.TemporaryDirectory() as folder:
        run = orch.submit(job, folder)
        marks: list[tuple[int, float, float]] = []
        for event in chain.from_iterable(run.follow()):
            # The last steps are left out, since the workers may be gone when they are read.
            if event["event"] == "step" and steps // 2 <= event["step"] <= steps * 7 // 8:
                workers = [a["pid"] for a in run.status()["actors"] if a["role"] == "worker"]
                seconds = max(sum(psutil.Process(pid).cpu_times()[:2]) for pid in workers)
                marks.append((event["step"], event["time"], seconds))
        run.wait()
    taken, wall, processor = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    return 1000 * wall / taken, 1000 * processor / taken


def compare(title: str, make: Callable[[int, bool], orch.Job], steps: int) -> None:
    """The two settings take turns, since the machine's speed drifts."""
    processor = {}
    for workers in 1, 2:
        rounds = [
            [step_costs(make(workers, whole), steps) for whole in (False, True)]
            for _ in range(ROUNDS)
        ]
        ratios = [whole[0] / own[0] for own, whole in rounds]
        own, whole = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
        processor[workers] = statistics.median(each[1][1] for each in rounds)
        print(
            f"{title} on {workers}: {own:.1f} ms with a shard's own rows, {whole:.1f} with the "
            f"whole batch: {statistics.median(ratios):.2f}x "
            f"({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )
    print(
        f"  each of 2 workers computes {processor[2] / processor[1]:.0%} of what 1 does", flush=True
    )


def resnet() -> None:
    def make(workers: int, whole: bool) -> orch.Job:
        return job("resnet", workers, shards=2, steps=2 * STEPS["resnet"], whole_batch=whole)

    compare("the ResNet", make, 2 * STEPS["resnet"])


def contrastive() -> None:
    def make(workers: int, whole: bool) -> orch.Job:
        length = {"train.epochs": None, "train.steps": CONTRASTIVE_STEPS, "train.log_every": 12}
        return _simclr(whole, length | {"cluster.workers": workers})

    compare("SimCLR", make, CONTRASTIVE_STEPS)


def accuracy() -> None:
    for whole, negatives in (True, "the whole batch's"), (False, "a shard's own"):
        print(f"SimCLR with {negatives} negatives:", flush=True)
        _train_and_score(_simclr(whole, {}), EXAMPLES / "simclr/probe.py")


def recall() -> None:
    _train_and_score(orch.Job.from_yaml(EXAMPLES / "retrieval"), EXAMPLES / "retrieval/recall.py")


def _simclr(whole: bool, settings: dict[str, Any]) -> orch.Job:
    return orch.Job.from_yaml(EXAMPLES / "simclr", settings | {"train.whole_batch": whole})


def _train_and_score(job: orch.Job, script: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        orch.submit(job, folder).wait()
        subprocess.run([sys.executable, "-B", script, folder], check=True)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (resnet, contrastive, accuracy, recall)}
    for name in sys.argv[1:] or parts:
        parts[name]()
