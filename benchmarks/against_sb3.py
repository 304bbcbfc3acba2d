"""Count orch's environment steps a second against Stable-Baselines3's, on the same cores.

Both get the same networks and hyperparameters: Stable-Baselines3's defaults, but for the number of
environments and the length of a round. They take turns in fresh processes, and neither evaluates.
The peer runs on one thread and on all, and its better figure counts. It needs PyTorch, so it has a
Python of its own: `uv venv peer && uv pip install -p peer stable-baselines3==2.9.2`.
"""

import json
import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click

import orchestrator as orch


@dataclass(frozen=True)
class Match:
    env: str
    envs: int
    span: tuple[int, int]  # the environment steps that are timed
    batch_size: int
    ours: dict
    theirs: dict


MATCHES = {
    "ppo": Match(
        "CartPole-v1", 8, (16_384, 49_152), 64,
        {"hidden": [64, 64], "rollout_steps": 2048, "epochs": 10, "lr": 3e-4, "lr_end": 1},
        {"n_steps": 2048, "n_epochs": 10},
    ),
    "dqn": Match(
        "CartPole-v1", 8, (2_000, 22_000), 32,
        {"hidden": [64, 64], "rollout_steps": 25, "updates_per_step": 0.25, "lr": 1e-4,
         "lr_end": 1, "n_step": 1, "double": False, "dueling": False, "warm_up": 200,
         "target_every": 2500, "replay_size": 1_000_000},
        {"train_freq": 25, "gradient_steps": 50, "learning_starts": 200},
    ),
    **{
        f"td3-{hidden[0]}": Match(
            "Pendulum-v1", 4, (200, 1_200), 256,
            {"hidden": hidden, "rollout_steps": 25, "updates_per_step": 1, "warm_up": 100,
             "max_grad_norm": 0, "action_noise": 0.1, "noise_correlation": 0},
            {"train_freq": 25, "gradient_steps": 100, "learning_starts": 100,
             "policy_kwargs": {"net_arch": hidden}},
        )
        for hidden in ([256, 256], [400, 300])  # orch's default, and the peer's
    },
}  # fmt: skip


def peer(python: str, name: str, threads: int) -> tuple[float, float]:
    """Steps a second, and the seconds of start-up."""
    match = MATCHES[name]
    settings = match.theirs | {"batch_size": match.batch_size}
    given = json.dumps([name[:3], match.env, match.envs, match.span, threads, settings])
    script = Path(__file__).with_name("sb3_peer.py")
    return tuple(json.loads(subprocess.check_output([python, script, given])))


def submit(name: str) -> tuple[float, float]:
    match = MATCHES[name]
    first, last = match.span
    job = orch.Job(
        rl={"algorithm": name[:3], "env": match.env, "envs": match.envs, "steps": last}
        | {"normalize_observations": False, "normalize_rewards": False},
        hparams=match.ours,
        train={"batch_size": match.batch_size},
        eval={"every": last},
        checkpoint={"every": last},
    )
    with tempfile.TemporaryDirectory() as folder:
        began = time.time()
        events = orch.submit(job, folder).wait().run.events()
    times = {e["metrics"]["env_steps"]: e["time"] for e in events if e["event"] == "step"}
    running = next(event["time"] for event in events if event.get("state") == "running")
    first = min(steps for steps in times if steps >= first)
    return (last - first) / (times[last] - times[first]), running - began


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(MATCHES)))
@click.option("--peer", "python", required=True, help="The Python that has Stable-Baselines3.")
@click.option("--rounds", default=3, show_default=True)
def main(names: tuple[str, ...], python: str, rounds: int) -> None:
    print("| algorithm | SB3, steps/s | orch, steps/s | ratio | start-up, s: SB3, orch |")
    print("| --- " * 5 + "|")
    threads = {1, len(os.sched_getaffinity(0))}
    for name in names or MATCHES:
        turns = [
            (*max(peer(python, name, n) for n in threads), *submit(name)) for _ in range(rounds)
        ]
        ratios = sorted(turn[2] / turn[0] for turn in turns)
        theirs, their_start, ours, our_start = map(statistics.median, zip(*turns, strict=True))
        ratio = f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"  # noqa: RUF001
        starts = f"{their_start:.0f}, {our_start:.0f}"
        print(f"| {name} | {theirs:,.0f} | {ours:,.0f} | {ratio} | {starts} |", flush=True)


if __name__ == "__main__":
    main()
