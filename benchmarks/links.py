"""Training over the links between the tests' hosts, whose rate can be limited. It needs root."""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import ours
from contest import MODELS, STEPS, in_pair, job, step_time

import orchestrator as orch
from tests.support.commands import eventually
from tests.support.hosts import NODES, Hosts
from workers.comm import build

MODEL = "deep"


def train(hosts: Hosts, workers: int, shards: int, on_each_host: int = 1) -> dict[str, Any]:
    """Milliseconds a step, the bytes that a host sends in one, and the digest of the weights."""
    values: dict[str, Any] = job(MODEL, workers, shards=shards, threads=1, log_every=1).given
    values["model"], values["data"]["train"] = "models.py:build", "models.py:rows"
    values["checkpoint"] = {"every": STEPS[MODEL]}
    values["cluster"]["cpus_per_worker"] = 1 / on_each_host  # each host offers one
    (hosts.home / "job.yaml").write_text(json.dumps(values))
    started = hosts.json("submit", "job.yaml", "--cluster", "cluster.yaml", "--detach")
    run = orch.get_run(hosts.state / "head/home/orch/runs" / started["id"])

    def logged() -> dict[int, float]:
        return {e["step"]: e["time"] for e in run.events() if e["event"] == "step"}

    def sent_by(step: int) -> tuple[float, int]:
        eventually(lambda: step in logged(), 600)
        return time.time(), sum(map(hosts.bytes_sent, NODES))

    # Watching takes a core's time, so the bytes are counted in the half that is not timed.
    (start, before), (end, after) = sent_by(4), sent_by(STEPS[MODEL] // 2 - 4)
    while (status := run.status())["state"] not in ("succeeded", "failed"):
        time.sleep(2)
    if status["state"] == "failed":
        sys.exit(status["reason"])
    times = logged()
    first, last = np.interp([start, end], list(times.values()), list(times))
    used_hosts = workers // on_each_host
    return {
        "step": step_time(MODEL, times),
        "bytes": (after - before) / (last - first) / used_hosts,
        "weights": status["weights_sha256"],
    }


def overlap(hosts: Hosts) -> dict[str, float]:
    """Two hosts, on a link whose rate makes a step's transfer as long as its compute."""
    compute = max(in_pair(ours.unjoined, MODEL))
    unlimited = train(hosts, workers=2, shards=2)
    hosts.limit(round(8000 * unlimited["bytes"] / compute))
    try:
        limited = train(hosts, workers=2, shards=2)
    finally:
        hosts.limit(None)
    _check_same(unlimited, limited)
    return {
        "compute": compute,
        "bytes": unlimited["bytes"],
        "unlimited": unlimited["step"],
        "limited": limited["step"],
    }


def traffic(hosts: Hosts) -> dict[str, float]:
    """The bytes that each of three hosts sends in a step, with one worker on each and with two."""
    one, two = (train(hosts, count * len(NODES), 2 * len(NODES), count) for count in (1, 2))
    _check_same(one, two)
    return {"one": one["bytes"], "two": two["bytes"]}


def _check_same(first: dict[str, Any], second: dict[str, Any]) -> None:
    if first["weights"] != second["weights"]:
        sys.exit("two runs of one job ended on different weights.")


def measure(rounds: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as state:
        hosts = Hosts(Path(state))
        try:
            hosts.up(build.ensure(print))
            shutil.copy(MODELS, hosts.home)
            return {"overlap": [overlap(hosts) for _ in range(rounds)], "traffic": traffic(hosts)}
        finally:
            hosts.do("down")
