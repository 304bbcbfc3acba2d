"""What the contestants of `compare.py` share: the task, and processes of their own."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import orchestrator as orch
from orchestrator.runtime.rendezvous import Rendezvous

MODELS = Path(__file__).with_name("models.py")
WITH_PEERS = ("mlp", "resnet", "transformer")  # these are also timed on two workers
BATCH_SIZES = {
    "mlp": 256,
    "resnet": 64,
    "transformer": 64,
    "tabular": 128,
    "gru": 64,
    "convnet": 64,
    "large": 64,
    "deep": 1024,
}
OPTIMIZERS = dict.fromkeys(BATCH_SIZES, "adam") | {
    "tabular": "adamw",
    "gru": "rmsprop",
    "convnet": "sgd",
}
LOG_EVERY = 32
# The first half is not timed, and is a multiple of `LOG_EVERY`.
STEPS = {
    "mlp": 512,
    "resnet": 256,
    "transformer": 192,
    "tabular": 2048,
    "gru": 384,
    "convnet": 1024,
    "large": 64,
    "deep": 64,
}


def job(name: str, workers: int, **train: Any) -> orch.Job:
    length = {"batch_size": BATCH_SIZES[name], "steps": STEPS[name], "log_every": LOG_EVERY}
    return orch.Job(
        model=f"{MODELS}:build",
        hparams={"model": name, "optimizer": OPTIMIZERS[name]},
        data={"train": f"{MODELS}:rows", "label": "y"},
        train=length | train,
        cluster={"workers": workers},
    )


def step_time(name: str, times: dict[int, float]) -> float:
    """Milliseconds, from when the steps of those numbers ended."""
    half = STEPS[name] // 2
    return 1000 * (times[STEPS[name]] - times[half]) / half


def apart(function: Callable[..., Any], *given: Any, **variables: str) -> Any:
    """Its result in a fresh process, which has those environment variables."""
    return _in_processes(function, [given], variables)[0]


def in_pair(function: Callable[..., Any], *given: Any, **variables: str) -> list[Any]:
    """The same in two, side by side. Each first gets its rank, and some places to meet at."""
    places = [Rendezvous("127.0.0.1") for _ in range(5)]
    try:
        ports = [place.address[1] for place in places]
        return _in_processes(function, [(rank, ports, *given) for rank in (0, 1)], variables)
    finally:
        for place in places:
            place.close()


def _in_processes(function: Any, calls: list[Any], variables: dict[str, str]) -> list[Any]:
    module, name = Path(function.__code__.co_filename).stem, function.__name__
    script = (
        f"import json, os, sys, {module}; result = {module}.{name}(*json.loads(sys.argv[1]));"
        "print('\\n' + json.dumps(result), flush=True); os._exit(0)"
    )
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in calls]
        processes = [
            subprocess.Popen([sys.executable, "-c", script, json.dumps(given)], text=True,
                             cwd=MODELS.parent, env=os.environ | variables,
                             stdout=subprocess.PIPE, stderr=log)
            for given, log in zip(calls, logs, strict=True)
        ]  # fmt: skip
        for process in processes:
            stack.callback(process.kill)
        results = []
        for process, log in zip(processes, logs, strict=True):
            output = process.communicate(timeout=900)[0]
            if process.returncode:
                log.seek(0)
                sys.exit(f"{module}.{name} failed:\n{log.read()[-4000:]}")
            results.append(json.loads(output.splitlines()[-1]))
        return results
