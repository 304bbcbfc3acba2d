"""K-FAC with its defaults, against Adam at its best learning rate: steps and seconds to one loss.

Every run decays its rate by a cosine. Adam gets a fixed number of steps at each of several rates,
and its best held-out loss is the target. K-FAC gets ever more steps, until it reaches that.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import orchestrator as orch

EXAMPLES = Path(__file__).parents[1] / "examples"
TASKS = {  # Adam's steps, and its rates
    "autoencoder": (2400, [1e-3, 2e-3, 4e-3]),
    "fashion_mnist": (1400, [3e-3, 6e-3, 1.2e-2]),
}
SHARES = [1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1]  # of Adam's steps, for K-FAC


@dataclass(frozen=True)
class Result:
    loss: float
    steps: int
    seconds: float  # of training, without the start and the evaluation


def train(example: str, optimizer: dict[str, object], steps: int) -> Result:
    settings = {
        "train.optimizer": optimizer,
        "train.schedule": {"warmup": 20, "decay": "cosine"},
        "train.epochs": None,
        "train.steps": steps,
        "train.shards": 2,
        "eval.every": steps,
        "checkpoint.every": steps,
        "cluster.workers": 1,
    }
    with tempfile.TemporaryDirectory() as folder:
        run = orch.submit(orch.Job.from_yaml(EXAMPLES / example, settings), folder)
        loss = run.wait().metrics["eval"]["loss"]
        events = list(run.events())
    logged = [index for index, event in enumerate(events) if event["event"] == "step"]
    seconds = events[logged[-1]]["time"] - events[logged[0] - 1]["time"]
    print(f"  {optimizer}: {loss:.4f} after {steps:,} steps, {seconds:.1f} s", flush=True)
    return Result(loss, steps, seconds)


def main() -> None:
    for example, (steps, rates) in TASKS.items():
        print(example)
        tried = [train(example, {"name": "adam", "learning_rate": rate}, steps) for rate in rates]
        adam = min(tried, key=lambda result: result.loss)
        for share in SHARES:
            kfac = train(example, {"name": "kfac"}, round(share * steps))
            if kfac.loss <= adam.loss:
                print(
                    f"  to {adam.loss:.4f}, K-FAC takes {kfac.steps / adam.steps:.2f}x Adam's "
                    f"steps, and {kfac.seconds / adam.seconds:.2f}x its seconds"
                )
                break
        else:
            print(f"  K-FAC doesn't reach {adam.loss:.4f} in as many steps as Adam")


if __name__ == "__main__":
    main()
