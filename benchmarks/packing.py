"""Tokens a second with `train.pack`, over those without. Each step has the same examples."""

import random
import statistics
import string
import tempfile
from pathlib import Path

import orchestrator as orch

PRONOUNCE = Path(__file__).parents[1] / "examples/pronounce"
TRAIN = {"steps": 100, "log_every": 4, "batch_tokens": 2048, "shards": 2}
WIDE = {"width": 512, "filter_width": 2048, "heads": 8, "layers": 1}


def unrelated_lengths() -> dict[str, list[str]]:
    """As with questions and answers, the length of one side doesn't tell the other's."""
    draws = random.Random(0)

    def side() -> list[str]:
        lengths = (draws.randint(1, 30) for _ in range(30_000))
        return ["".join(draws.choices(string.ascii_lowercase, k=length)) for length in lengths]

    return {"source": side(), "target": side()}


def job_of(task: str, pack: bool) -> orch.Job:
    if task == "pronounce":
        settings = {f"train.{key}": value for key, value in (TRAIN | {"pack": pack}).items()}
        return orch.Job.from_yaml(
            PRONOUNCE, settings | {"train.schedule.warmup": 10, "eval.max_rows": 100}
        )
    problem = {"name": "p", "train": unrelated_lengths(), "source": "source", "target": "target"}
    hparams, steps = ({}, 100) if task == "narrow" else (WIDE, 24)
    train = TRAIN | {"pack": pack, "steps": steps}
    return orch.Job(model="transformer", hparams=hparams, problems=[problem], train=train)


def measure(job: orch.Job) -> tuple[float, float]:
    """The seconds of all but the first steps, and the share of padding."""
    with tempfile.TemporaryDirectory() as folder:
        (run := orch.submit(job, folder)).wait()
        steps = [event for event in run.events() if event["event"] == "step"]
    padding = statistics.mean(event["metrics"]["padding"] for event in steps)
    return steps[-1]["time"] - steps[0]["time"], padding


def main() -> None:
    for task in "pronounce", "narrow", "wide":
        gains = []
        for _ in range(3):  # the two take turns, for the machine's speed drifts
            (plain, before), (packed, after) = (measure(job_of(task, p)) for p in (False, True))
            gains.append(plain / packed)
        print(
            f"{task}: {statistics.median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f}); "
            f"padding falls from {before:.0%} to {after:.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
