"""Count the environment steps that each algorithm takes to solve a task, with default settings.

A task is solved at the first evaluation (of 20, with 20 episodes each) to reach its goal. NAMES are
groups or algorithms; by default, all. The `familiar` tasks were looked at while the defaults were
chosen, with seeds 0 to 2. The `unseen` ones were not, and need `uv run --group physics`.
"""

import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import click

import orchestrator as orch
from orchestrator.api.dry_run import run_inline

WRAPPERS = Path(__file__).with_name("rl_tasks.py")


@dataclass(frozen=True)
class Task:
    algorithm: str
    env: str
    budget: int
    wrapper: str = ""  # in rl_tasks.py
    rl: dict = field(default_factory=dict)

    def __str__(self) -> str:
        algorithm = " ".join([*self.rl, self.algorithm])
        env = f"{self.env} {self.wrapper.replace('_', ' ')}".strip()
        return f"{algorithm} | {env} | {GOALS[self.env]} | {self.budget:,}"


GOALS = {
    "CartPole-v1": 475,
    "Pendulum-v1": -200,
    "Acrobot-v1": -100,
    "MountainCar-v0": -120,
    "MountainCarContinuous-v0": 90,
    "LunarLanderContinuous-v3": 200,
    "MiniGrid-Empty-Random-5x5-v0": 0.9,
    "MiniGrid-Empty-Random-6x6-v0": 0.9,
    "MiniGrid-DoorKey-5x5-v0": 0.9,
}
BUDGETS = {
    "ppo": {"CartPole-v1": 100_000, "Acrobot-v1": 100_000, "Pendulum-v1": 300_000,
            "MountainCarContinuous-v0": 100_000},
    "a3c": {"CartPole-v1": 500_000, "Acrobot-v1": 500_000, "Pendulum-v1": 500_000},
    "dqn": {"CartPole-v1": 100_000, "Acrobot-v1": 100_000, "MountainCar-v0": 200_000},
    "td3": {"Pendulum-v1": 20_000, "MountainCarContinuous-v0": 20_000},
    "ddpg": {"Pendulum-v1": 20_000, "MountainCarContinuous-v0": 20_000},
    "cem": {"CartPole-v1": 500_000, "Acrobot-v1": 500_000, "MountainCarContinuous-v0": 500_000},
}  # fmt: skip
GROUPS = {
    "familiar": [
        Task(algorithm, env, budget)
        for algorithm, budgets in BUDGETS.items()
        for env, budget in budgets.items()
    ],
    "unseen": [
        Task("sac", "LunarLanderContinuous-v3", 200_000),
        Task("trpo", "LunarLanderContinuous-v3", 500_000),
        Task("ppo", "CartPole-v1", 200_000, "without_velocities", {"recurrent": True}),
        Task("ppo", "CartPole-v1", 200_000, "without_velocities"),
        Task("ppo", "MiniGrid-Empty-Random-5x5-v0", 100_000),
    ],
    "pixels": [
        Task("ppo", "MiniGrid-Empty-Random-6x6-v0", 60_000, "pixels"),
        Task("ppo", "MiniGrid-DoorKey-5x5-v0", 100_000, "pixels"),
    ],
}


def solved(task: Task, seed: int) -> str:
    """In this process, to spare Ray's start-up. In sync mode that changes no weight."""
    goal = GOALS[task.env]
    rl = {"algorithm": task.algorithm, "env": task.env, "steps": task.budget, **task.rl}
    rl["wrappers"] = [f"{WRAPPERS}:{task.wrapper}"] if task.wrapper else []
    began = time.time()
    with tempfile.TemporaryDirectory() as folder:
        run = run_inline(orch.Job(rl=rl | {"stop_at_return": goal}, seed=seed), folder)
        events = run.wait().run.events()
    scores = [event["metrics"] for event in events if event["event"] == "eval"]
    returns = [round(score["return_mean"], 2) for score in scores]
    click.echo(f"{task}, seed {seed}, {time.time() - began:.0f} s: {returns}", err=True)
    is_solved = scores[-1]["return_mean"] >= goal
    return f"{scores[-1]['env_steps']:,}" if is_solved else f"no ({max(returns):.4g})"


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *BUDGETS, "sac", "trpo"]))
@click.option("--seed", "seeds", multiple=True, default=[3, 4, 5], show_default=True)
def main(names: tuple[str, ...], seeds: tuple[int, ...]) -> None:
    groups = [name for name in names if name in GROUPS] or GROUPS
    algorithms = set(names) - GROUPS.keys()
    print(
        "| algorithm | task | return to reach | budget | "
        + " | ".join(f"seed {s}" for s in seeds)
        + " |"
    )
    print("| --- " * (4 + len(seeds)) + "|")
    for task in (task for group in groups for task in GROUPS[group]):
        if not algorithms or task.algorithm in algorithms:
            cells = " | ".join(solved(task, seed) for seed in seeds)
            print(f"| {task} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
