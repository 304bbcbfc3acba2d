"""Time orch's RL against SBX's and Stable-Baselines3's, on the same cores.

All three get the same networks and hyperparameters: Stable-Baselines3's defaults, but for the
number of environments and the length of a round. They take turns, in fresh processes. The peers
need JAX and PyTorch, so they have a Python of their own:

    uv venv peer && uv pip install -p peer sbx-rl==0.28.0 stable-baselines3==2.9.2
"""

import json
import math
import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import click

import orchestrator as orch

SBX, SB3 = "sbx", "stable_baselines3"
EPISODES = 10  # in each evaluation of a race


@dataclass(frozen=True)
class Match:
    env: str
    envs: int
    span: tuple[int, int]  # the environment steps that are timed
    batch_size: int
    hidden: list[int]
    ours: dict
    theirs: dict
    goal: float  # for a race: the mean return to reach
    every: int  # the steps between its evaluations
    most: int  # the steps after which it is given up


ROUNDS = {"rollout_steps": 25, "updates_per_step": 1, "warm_up": 100, "max_grad_norm": 0}
THEIR_ROUNDS = {"train_freq": 25, "gradient_steps": 100, "learning_starts": 100}
MATCHES = {
    "ppo": Match(
        "CartPole-v1", 8, (16_384, 81_920), 64, [64, 64],
        {"rollout_steps": 2048, "epochs": 10, "lr": 3e-4, "lr_end": 1},
        {"n_steps": 2048, "n_epochs": 10, "learning_rate": 3e-4},
        goal=475, every=16_384, most=327_680,
    ),
    "dqn": Match(
        "CartPole-v1", 8, (4_000, 204_000), 32, [64, 64],
        {"rollout_steps": 25, "updates_per_step": 0.25, "lr": 1e-3, "lr_end": 1, "n_step": 1,
         "double": False, "dueling": False, "warm_up": 200, "target_every": 250,
         "replay_size": 1_000_000, "epsilon_steps": 20_000},
        {"train_freq": 25, "gradient_steps": 50, "learning_starts": 200, "learning_rate": 1e-3,
         "target_update_interval": 1000, "exploration_fraction": 0.1},
        goal=195, every=5_000, most=200_000,
    ),
    "td3": Match(
        "Pendulum-v1", 4, (400, 3_400), 256, [256, 256],
        ROUNDS | {"lr": 1e-3, "action_noise": 0.1, "noise_correlation": 0},
        THEIR_ROUNDS | {"learning_rate": 1e-3},
        goal=-250, every=1_000, most=15_000,
    ),
    "sac": Match(
        "Pendulum-v1", 4, (400, 3_400), 256, [256, 256],
        ROUNDS | {"lr": 3e-4, "initial_temperature": 1, "policy_delay": 1},
        THEIR_ROUNDS | {"learning_rate": 3e-4},
        goal=-250, every=1_000, most=15_000,
    ),
}  # fmt: skip


def peer(python: str, library: str, name: str, threads: int, seed: int, **task) -> float | None:
    match = MATCHES[name]
    settings = {"batch_size": match.batch_size, "policy_kwargs": {"net_arch": match.hidden}}
    given = {"library": library, "algorithm": name, "env": match.env, "envs": match.envs}
    given |= {"threads": threads, "seed": seed, "settings": match.theirs | settings, **task}
    script = Path(__file__).with_name("rl_peer.py")
    return json.loads(subprocess.check_output([python, script, json.dumps(given)]))


def submit(name: str, seed: int, steps: int, every: int, goal: float | None = None) -> list[dict]:
    match = MATCHES[name]
    rl = {"algorithm": name, "env": match.env, "envs": match.envs, "steps": steps}
    rl |= {"normalize_observations": False, "normalize_rewards": False, "stop_at_return": goal}
    job = orch.Job(
        rl=rl,
        seed=seed,
        hparams=match.ours | {"hidden": match.hidden},
        train={"batch_size": match.batch_size},
        eval={"every": every, "episodes": EPISODES},
        checkpoint={"every": steps},
    )
    with tempfile.TemporaryDirectory() as folder:
        return orch.submit(job, folder).wait().run.events()


def our_speed(name: str) -> float:
    first, last = MATCHES[name].span
    events = submit(name, 0, last, every=last)
    times = {e["metrics"]["env_steps"]: e["time"] for e in events if e["event"] == "step"}
    first = min(steps for steps in times if steps >= first)
    return (last - first) / (times[last] - times[first])


def our_steps_to_goal(name: str, seed: int) -> int | None:
    match = MATCHES[name]
    events = submit(name, seed, match.most, match.every, match.goal)
    last = [event["metrics"] for event in events if event["event"] == "eval"][-1]
    return last["env_steps"] if last["return_mean"] >= match.goal else None


@click.group(help=__doc__)
def main() -> None:
    pass


NAMES = click.argument("names", nargs=-1, type=click.Choice(list(MATCHES)))
PEER = click.option("--peer", "python", required=True, help="The Python that has the peers.")


@main.command()
@NAMES
@PEER
@click.option("--rounds", default=3, show_default=True)
def steps(names: tuple[str, ...], python: str, rounds: int) -> None:
    """Environment steps a second, once each has compiled its steps. Nothing is evaluated."""
    print("| algorithm | SB3 | SBX | orch | orch over the faster |\n" + "| --- " * 5 + "|")
    cores = len(os.sched_getaffinity(0))
    for name in names or MATCHES:
        first, last = MATCHES[name].span
        short = (first, first + (last - first) // 8)  # since Stable-Baselines3 is slow
        turns = [
            (
                max(peer(python, SB3, name, threads, 0, span=short) for threads in {1, cores}),
                peer(python, SBX, name, 1, 0, span=(first, last)),
                our_speed(name),
            )
            for _ in range(rounds)
        ]
        ratios = sorted(ours / max(theirs) for *theirs, ours in turns)
        speeds = " | ".join(f"{statistics.median(each):,.0f}" for each in zip(*turns, strict=True))
        ratio = f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"  # noqa: RUF001
        print(f"| {name} | {speeds} | {ratio} |", flush=True)


@main.command()
@NAMES
@PEER
@click.option("--seed", "seeds", multiple=True, default=[0, 1, 2], show_default=True)
def goal(names: tuple[str, ...], python: str, seeds: tuple[int, ...]) -> None:
    """Seconds from a process's start to its end, at the first evaluation to reach a goal."""
    print("| algorithm | return to reach | SB3 | SBX | orch |\n" + "| --- " * 5 + "|")
    cores = len(os.sched_getaffinity(0))
    for name in names or MATCHES:
        match = MATCHES[name]
        race = {"goal": match.goal, "every": match.every, "most": match.most, "episodes": EPISODES}
        threads = cores if match.batch_size > 64 else 1  # whichever is faster for PyTorch
        turns = [
            (
                timed(peer, python, SB3, name, threads, seed, race=race),
                timed(peer, python, SBX, name, 1, seed, race=race),
                timed(our_steps_to_goal, name, seed),
            )
            for seed in seeds
        ]
        cells = " | ".join(summary(each) for each in zip(*turns, strict=True))
        print(f"| {name} | {match.goal} | {cells} |", flush=True)


def timed(contestant, *arguments, **named) -> tuple[float, float]:
    """The seconds and the steps to the goal. Both are infinite if it was not reached."""
    began = time.time()
    steps = contestant(*arguments, **named)
    return (time.time() - began, steps) if steps else (math.inf, math.inf)


def summary(results: tuple[tuple[float, float], ...]) -> str:
    seconds, steps = map(statistics.median, zip(*results, strict=True))
    return f"{seconds:.0f} s, {steps:,.0f} steps" if math.isfinite(seconds) else "not reached"


if __name__ == "__main__":
    main()
