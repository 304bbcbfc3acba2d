"""Disturb a real run at random, and check that it ends on the weights of an undisturbed one."""

import contextlib
import os
import random
import signal
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import click
import numpy as np
import psutil

import orchestrator as orch

FAULTS = {"kill": 10, "kill two": 1, "freeze": 3, "resize": 5, "kill the driver": 1}  # by weight
PACE = "CHAOS_PACE"
WORKERS = 3  # at the start


def build() -> Any:
    import keras
    from keras import layers

    hidden = [layers.Dense(256), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def augment(batch: dict[str, Any], rng: np.random.Generator, training: bool) -> dict[str, Any]:
    if training:  # the disturbed run dawdles, so that the undisturbed one needn't take as long
        time.sleep(float(os.environ.get(PACE, 0)))
    return batch | {"x": batch["x"] + training * rng.normal(0, 0.1, batch["x"].shape)}


def job(steps: int, workers: int) -> orch.Job:
    x = np.random.default_rng(0).normal(size=(5000, 64))
    data = {"train": {"x": x, "y": np.sin(x[:, 0])}, "label": "y", "eval_fraction": 0.05}
    return orch.Job(
        model=build,
        data=data | {"transform": augment},
        train={"batch_size": 128, "steps": steps, "shards": 4, "log_every": 1},
        cluster={"workers": workers, "heartbeat_timeout": 3},
    )


def wait_for(run: orch.Run, condition: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
    deadline = time.monotonic() + 300
    while not condition(status := run.status()):
        if status["state"] == "failed" or time.monotonic() > deadline:
            raise click.ClickException(f"{run.output} is stuck: {status}")
        time.sleep(0.5)
    return status


def disturb(run: orch.Run, fault: str, dice: random.Random, pids: set[int]) -> float:
    """Strike while the run trains, whether or not the last victim has been replaced yet."""
    # Now and then, every worker goes. Usually one is left, for recovery in place to be timed.
    fewest = 1 if fault in ("resize", "kill the driver") or dice.random() < 0.05 else 2
    step = run.status()["step"]
    status = wait_for(
        run, lambda s: s["state"] == "running" and s["step"] != step and s["workers"] >= fewest
    )
    pids |= {actor["pid"] for actor in status["actors"]}
    driver, *workers = (actor["pid"] for actor in status["actors"])
    time.sleep(dice.random() / 2)
    if fault == "resize":
        size = run.folder.wanted().workers or WORKERS
        run.scale(dice.choice([other for other in (2, 3, 4) if other != size]))
        return time.time()
    victims = (
        [driver]
        if "driver" in fault
        else dice.sample(workers, len(workers))[: 1 + ("two" in fault)]
    )
    struck = time.time()
    for pid in victims:
        with contextlib.suppress(ProcessLookupError):  # it has just been retired
            os.kill(pid, signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
    wait_for(run, lambda s: not set(victims) & {actor["pid"] for actor in s["actors"]})
    return struck


def pause_after(struck: float, events: list[dict[str, Any]]) -> tuple[str, float] | None:
    """How the run recovered, and its longest time without a step until it had."""
    later = [event for event in events if event["time"] > struck]
    first = next(e for e in later if e["event"] in ("fault", "retire"))
    after = [e for e in later if e["time"] >= first["time"] and e["event"] != "step"]
    if not any(e.get("state") == "recovering" and e["time"] < first["time"] + 0.5 for e in after):
        return None  # the victim was still warming up, or on its way out
    regroup = next(e for e in after if e["event"] == "regroup")
    times = sorted(event["time"] for event in events if event["event"] == "step")
    gaps = [b - a for a, b in pairwise(times) if b > struck and a < regroup["time"]]
    restored = any(
        e["event"] in ("restore", "rollback") and e["time"] < regroup["time"] for e in after
    )
    return "from a checkpoint" if restored else "in place", max(gaps)


def steps_redone(events: list[dict[str, Any]]) -> int:
    """Those that had finished, and that a regroup went back on without a rollback."""
    reached = redone = 0
    for event in events:
        if event["event"] == "regroup":
            redone += max(0, reached - event["step"])
        if event["event"] in ("step", "rollback", "regroup"):
            reached = event["step"]
    return redone


@click.command(help=__doc__)
@click.option("--faults", default=100, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(faults: int, seed: int) -> None:
    dice, folder, pids = random.Random(seed), tempfile.mkdtemp(prefix="chaos-"), set[int]()
    os.environ[PACE] = "0.025"
    run = orch.submit(job(steps=10**9, workers=WORKERS), f"{folder}/disturbed")
    struck = []
    for fault in dice.choices(list(FAULTS), list(FAULTS.values()), k=faults):
        struck.append((fault, disturb(run, fault, dice, pids)))
        click.echo(f"{len(struck)}: {fault}", err=True)
    wait_for(run, lambda status: status["state"] == "running")
    run.pause()
    steps = run.wait().step + 100
    del os.environ[PACE]
    disturbed = orch.resume(run, {"train.steps": steps}).wait()
    undisturbed = orch.submit(job(steps, workers=1), f"{folder}/undisturbed").wait()

    events, pauses = run.events(), dict[tuple[str, str], list[float]]()
    for fault, when in struck:
        if fault != "resize" and (found := pause_after(when, events)):
            pauses.setdefault((fault, found[0]), []).append(found[1])
    print(f"{steps} steps in {folder}; faults: {dict(Counter(fault for fault, _ in struck))}")
    for (fault, how), seconds in sorted(pauses.items()):
        middle, worst = statistics.median(seconds), max(seconds)
        print(f"{fault}, {how}: {len(seconds)} times, median {middle:.2f} s, worst {worst:.2f} s")
    time.sleep(1)
    left = [*filter(psutil.pid_exists, pids), *psutil.Process().children(recursive=True)]
    same = disturbed.weights_sha256 == undisturbed.weights_sha256
    print(f"same weights: {same}; steps redone in place: {steps_redone(events)}; left: {left}")
    if not same or left or steps_redone(events):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
