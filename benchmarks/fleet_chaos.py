"""Strike jobs on the tests' three hosts at random, and check that each ends on the right weights.

It needs root. The faults are shared among the kinds of job, and each kind is a part that can run by
itself. Only a fault that has struck a training run is counted.
"""

import contextlib
import json
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from chaos_jobs.parts import PACE

import orchestrator as orch
from orchestrator.runs.events import Event, Tail
from tests.support.commands import Shell, events_of, eventually
from tests.support.hosts import CLOUDS, NODES, Hosts
from workers.comm import build

FAULTS = {  # by weight
    "kill": 20, "kill a service": 3, "freeze": 5, "SIGTERM": 12, "spot notice": 2,
    "cut a host briefly": 14, "cut a link": 8, "slow": 24, "resize": 18,
}  # fmt: skip
KINDS = ("supervised", "script", "ps", "rl")
STEPS_PER_FAULT = 25  # more than the jobs take between two faults, while they dawdle
SLOW_SECONDS = 8
CLUSTER = {"workers": 3, "spares": 1, "heartbeat_timeout": 4}
ALONE = ["--set=cluster.workers=1", "--set=cluster.spares=0"]

Actor = dict[str, Any]


def job_of(kind: str, steps: int) -> dict[str, Any]:
    if kind == "rl":
        return {
            "rl": {"algorithm": "dqn", "env": "CartPole-v1", "steps": 8 * steps, "envs": 2,
                   "wrappers": ["parts.py:paced"]},
            "hparams": {"hidden": [16], "prioritized": True, "warm_up": 200, "rollout_steps": 8,
                        "updates_per_step": 0.125},
            "train": {"shards": 8},
            "eval": {"episodes": 1, "max_steps": 30},
            "cluster": CLUSTER | {"spares": 0},
        }  # fmt: skip
    return {
        "model": "parts.py:build",
        "data": {"train": "parts.py:rows", "label": "y", "transform": "parts.py:augment",
                 "eval_fraction": 0.02},
        "train": {"batch_size": 128, "steps": steps, "shards": 8},
        "eval": {"every": 500},
        "checkpoint": {"every": 500},
        "cluster": CLUSTER,
    } | ({"ps": {"shards": 1}} if kind == "ps" else {})  # fmt: skip


def command_of(kind: str, steps: int, folder: Path, options: list[str]) -> list[str]:
    if kind == "script":
        settings = [f"--set=cluster.{key}={value}" for key, value in CLUSTER.items()]
        return ["run", *settings, "--set=train.shards=8", *options, "train.py", str(steps)]
    (folder / f"{kind}.yaml").write_text(json.dumps(job_of(kind, steps)))
    return ["submit", f"{kind}.yaml", *options]


class Chaos:
    """Strikes one run. It follows the run's events on the head's disk."""

    def __init__(self, hosts: Hosts, run: orch.Run, dice: random.Random) -> None:
        self.events: list[Event] = []
        self._hosts, self._run, self._dice = hosts, run, dice
        self._tail = Tail(run.folder.store)
        self._size = CLUSTER["workers"]
        self._slowed: set[psutil.Process] = set()
        self._signalling = threading.Lock()

    def strike(self, fault: str) -> bool:
        """False if the run has no such victim now."""
        # Now and then the last worker goes. Usually some are left, to recover in place.
        is_fatal = fault in ("kill", "freeze", "SIGTERM", "spot notice", "cut a link")
        status = self._training(2 if is_fatal and self._dice.random() > 0.03 else 1)
        members = [e for e in self.events if e["event"] == "regroup"][-1]["members"]
        actors = status["actors"]
        group = [a for a in actors if a["role"] == "worker" and a["index"] in members]
        if fault == "kill a service":
            group = [a for a in actors if a["role"] not in ("worker", "driver")]
        if fault in ("spot notice", "cut a host briefly"):
            group = [actor for actor in group if host_of(actor) in CLOUDS]
        if fault == "cut a link" and not {*CLOUDS} <= set(map(host_of, group)):
            return False
        time.sleep(self._dice.random() / 4)
        try:
            return bool(group) and self._apply(fault, self._dice.choice(group))
        except psutil.NoSuchProcess:  # it has just been retired
            return False

    def _apply(self, fault: str, victim: Actor) -> bool:
        hosts, host = self._hosts, host_of(victim)
        match fault:
            case "resize":
                self._size = self._dice.choice([n for n in (2, 3, 4) if n != self._size])
                self._run.scale(self._size)
                self._wait(lambda _: self._last("asked").get("workers") == self._size)
            case "slow":
                threading.Thread(target=self._slow, args=(victim, self._process(victim))).start()
            case "cut a host briefly":
                hosts.do("cut", host)
                time.sleep(self._dice.uniform(0.2, 1))
                hosts.do("mend", host)
            case "cut a link":
                before = self._last("fault")
                hosts.do("part", *CLOUDS)
                began = time.monotonic()  # a worker that a resize retires may leave no link to miss
                self._wait(lambda _: self._last("fault") != before or time.monotonic() > began + 15)
                hosts.do("join", *CLOUDS)
            case "spot notice":
                hosts.give_notice(host)
                self._wait(lambda status: victim not in status["actors"])
                eventually(lambda: not hosts.has_ray(host), 120)
                hosts.restart_ray(host)
            case _:
                signals = {"freeze": signal.SIGSTOP, "SIGTERM": signal.SIGTERM}
                process = self._process(victim)
                with self._signalling:
                    self._slowed.discard(process)  # or it would be thawed
                    process.send_signal(signals.get(fault, signal.SIGKILL))
                self._wait(lambda status: victim not in status["actors"])
        return True

    def _slow(self, victim: Actor, process: psutil.Process) -> None:
        """Its batches take three times as long, and it is stopped for two thirds of the time."""
        flag = flag_on(self._hosts, host_of(victim), f"-slow-{victim['pid']}")
        flag.touch()
        self._slowed.add(process)
        end = time.monotonic() + SLOW_SECONDS
        with contextlib.suppress(psutil.NoSuchProcess):
            while time.monotonic() < end:
                with self._signalling:
                    if process not in self._slowed:
                        break
                    process.suspend()
                    time.sleep(0.04)
                    process.resume()
                time.sleep(0.02)
        flag.unlink(missing_ok=True)

    def _process(self, actor: Actor) -> psutil.Process:
        """A host numbers its processes by itself."""
        init = int((self._hosts.state / host_of(actor) / "pid").read_text().split()[0])
        for process in psutil.Process(init).children(recursive=True):
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                if next(n for n in lines if n.startswith("NSpid")).split()[-1] == str(actor["pid"]):
                    return process
        raise psutil.NoSuchProcess(actor["pid"])

    def _last(self, kind: str) -> Event:
        return next((event for event in reversed(self.events) if event["event"] == kind), {})

    def _training(self, workers: int) -> dict[str, Any]:
        def is_ready(status: dict[str, Any]) -> bool:
            return status["state"] == "running" and status["workers"] >= workers

        step = self._wait(is_ready)["step"]
        return self._wait(lambda status: is_ready(status) and status["step"] > step)

    def _wait(self, condition: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        deadline = time.monotonic() + 240
        while True:
            status = self._run.status()
            self.events += [e for e in self._tail.events() if e["event"] != "step"]
            if condition(status):
                return status
            if status["state"] in ("failed", "succeeded") or time.monotonic() > deadline:
                raise click.ClickException(f"{self._run.output} is not training: {status}")
            time.sleep(0.15)


def host_of(actor: Actor) -> str:
    return next(host for host, address in NODES.items() if address == actor["node"])


def flag_on(hosts: Hosts, host: str, ending: str = "") -> Path:
    return hosts.state / host / f"{PACE[1:]}{ending}"


def disturbed(hosts: Hosts, kind: str, faults: int, dice: random.Random) -> str:
    """Returns the digest of the run's weights."""
    for host in NODES:
        flag_on(hosts, host).touch()
    options = ["--cluster=cluster.yaml", "--detach", f"--output=runs/{kind}"]
    hosts.orch(*command_of(kind, steps_for(faults), hosts.home, options))
    stub = json.loads((hosts.home / "runs" / kind / "remote.json").read_text())
    whole = orch.get_run(hosts.state / "head/home/orch" / stub["there"])
    run = eventually(whole.fits, 300)[0] if kind == "script" else whole

    chaos, struck, began = Chaos(hosts, run, dice), Counter[str](), time.monotonic()
    while struck.total() < faults:
        (fault,) = dice.choices(list(FAULTS), list(FAULTS.values()))
        if chaos.strike(fault):
            struck[fault] += 1
            click.echo(f"{kind} {struck.total()}: {fault}", err=True)
    for host in NODES:
        flag_on(hosts, host).unlink()
    run.scale(1)
    seen = Counter(event["event"] for event in chaos.events)
    counts = {name: seen[name] for name in ("fault", "retire", "regroup", "rebalance", "restore")}
    print(f"{kind}: {dict(struck)} in {time.monotonic() - began:.0f} s; events: {counts}")
    eventually(lambda: whole.status()["state"] in ("succeeded", "failed"), 1800)
    if any(event["role"] == "driver" for event in events_of(run, "fault")):
        raise click.ClickException(
            f"no fault struck the driver, yet it died: see {run.output}/logs"
        )
    return str(whole.wait().weights_sha256)


def steps_for(faults: int) -> int:
    return STEPS_PER_FAULT * (faults + 10)


@click.command(help=__doc__)
@click.option("--faults", default=1000, show_default=True, help="Over all the kinds.")
@click.option("--kind", "kinds", type=click.Choice(KINDS), multiple=True, default=KINDS)
@click.option("--seed", default=0, show_default=True)
def main(faults: int, kinds: list[str], seed: int) -> None:
    hosts, each = Hosts(Path(tempfile.mkdtemp(prefix="chaos-")), cpus=2), faults // len(kinds)
    print(f"the hosts' disks are in {hosts.state}")
    try:
        hosts.up(build.ensure(print))
        for file in Path(__file__).with_name("chaos_jobs").glob("*.py"):
            shutil.copy(file, hosts.home)
        for kind in kinds:
            weights = disturbed(hosts, kind, each, random.Random(f"{kind} {seed}"))
            options = [*ALONE, f"--output=undisturbed/{kind}"]
            with Shell(hosts.home) as shell:
                shell.orch(*command_of(kind, steps_for(each), hosts.home, options))
                wanted = shell.json("status", f"undisturbed/{kind}")["weights_sha256"]
            print(f"{kind}: the same weights: {weights == wanted}", flush=True)
            if weights != wanted:
                raise SystemExit(1)
    finally:
        hosts.do("down")
    shutil.rmtree(hosts.state)


if __name__ == "__main__":
    main()
