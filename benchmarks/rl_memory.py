"""Watch the speed and the memory of an RL run: `examples/atari`, or a long one on CartPole."""

import tempfile
import time
from pathlib import Path

import click
import numpy as np
import psutil

import orchestrator as orch

ATARI = Path(__file__).parents[1] / "examples/atari"
FRAME_SKIP = 4


def watched(job: orch.Job) -> tuple[list[dict], dict[str, np.ndarray]]:
    """The run's events; and for each role, rows of its environment steps and its own bytes."""
    rows: dict[str, list[tuple[int, int]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        run = orch.submit(job, folder)
        while (status := run.status())["state"] in ("pending", "preparing", "running"):
            steps = status["metrics"].get("train", {}).get("env_steps", 0)
            for actor in status["actors"] if 0 < steps < job.spec.rl.steps else []:
                memory = psutil.Process(actor["pid"]).memory_info()
                name = f"{actor['role']} {actor['index']}"
                rows.setdefault(name, []).append((steps, memory.rss - memory.shared))
            time.sleep(2)
        return run.wait().run.events(), {name: np.array(each) for name, each in rows.items()}


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--steps", default=24_000, show_default=True)
def atari(steps: int) -> None:
    """Frames a second, and the bytes that a stored frame adds to the replay shard."""
    changes = {"rl.steps": steps, "hparams.warm_up": 2000, "eval.episodes": 1}
    once = dict.fromkeys(["eval.every", "checkpoint.every"], steps)
    events, memory = watched(orch.Job.from_yaml(ATARI, changes | once))
    first, *_, last = (event for event in events if event["event"] == "step")
    rate = (steps - first["metrics"]["env_steps"]) / (last["time"] - first["time"])
    slope, _ = np.polyfit(*memory["replay 0"][len(memory["replay 0"]) // 4 :].T, 1)
    print(
        f"{rate:.0f} steps a second, or {FRAME_SKIP * rate:.0f} frames; {slope:,.0f} bytes a frame"
    )


@main.command()
@click.option("--steps", default=1_000_000, show_default=True)
def flat(steps: int) -> None:
    """Each process's memory, in each fifth of an Ape-X run that goes round its replay ten times."""
    job = orch.Job(
        rl={"algorithm": "dqn", "env": "CartPole-v1", "mode": "async", "steps": steps},
        hparams={"replay_size": steps // 10},
        cluster={"simulators": 2},
    )
    for name, rows in watched(job)[1].items():
        fifths = (np.median(part[:, 1]) / 1e6 for part in np.array_split(rows, 5))
        print(f"{name:12}", *(f"{megabytes:6.0f}" for megabytes in fifths), "MB")


if __name__ == "__main__":
    main()
