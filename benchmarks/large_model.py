"""The peak memory of a run with a large model, against `model.fit` followed by `save`.

The run has two workers. It saves checkpoints, loses a worker and takes a new one in, is paused and
resumed, and exports its model.
"""

import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from contest import apart

import orchestrator as orch

BATCH_SIZE = 32


def build(hparams: dict[str, int]) -> Any:
    import keras

    dense = [keras.layers.Dense(hparams["width"], "relu") for _ in range(16)]
    model = keras.Sequential([keras.Input((8,)), *dense, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def rows() -> dict[str, np.ndarray]:
    x = np.random.default_rng(0).normal(size=(8 * BATCH_SIZE, 8)).astype("float32")
    return {"x": x, "y": x[:, 0]}


def peak_of(pid: int) -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def fit_and_save(hparams: dict[str, int]) -> int:
    model = build(hparams)
    model.fit(*rows().values(), BATCH_SIZE, verbose=0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
    return peak_of(os.getpid())


def watch(folder: str, peaks: dict[str, int], is_done: threading.Event) -> None:
    while not is_done.wait(0.1):
        for event in orch.get_run(folder).events():
            if event["event"] == "actor":
                with suppress(OSError):  # it has ended
                    peak = peak_of(event["pid"])
                    peaks[event["role"]] = max(peaks.get(event["role"], 0), peak)


def disturbed(run: orch.Run) -> orch.Run:
    def count(kind: str) -> int:
        return sum(event["event"] == kind for event in run.events())

    def wait_for(condition: Callable[[], bool]) -> None:
        while not condition():
            if run.status()["state"] == "failed":
                sys.exit(run.status()["reason"])
            time.sleep(0.2)

    wait_for(lambda: count("checkpoint") > 0)
    regroups = count("regroup")
    worker = next(actor for actor in run.status()["actors"] if actor["role"] == "worker")
    os.kill(worker["pid"], signal.SIGKILL)
    wait_for(lambda: count("regroup") >= regroups + 2)
    run.pause()
    steps = run.wait().step + 2
    return orch.resume(run, {"train.steps": steps})


def checkpoint_sizes(run: orch.Run) -> dict[str, int]:
    """The bytes of the last checkpoint's state, and those that the one before it didn't have."""
    store = run.folder.checkpoints
    *_, earlier, last = (store.at(step) for step in store.steps())
    sizes = {piece: len(store.segment(piece)) for piece in last.pieces}
    return {
        "state": sum(sizes[piece] for piece in last.pieces),
        "added": sum(size for piece, size in sizes.items() if piece not in earlier.pieces),
    }


def measure(width: int) -> dict[str, int]:
    """The model has 15 x width² parameters."""
    hparams = {"width": width}
    peer = apart(fit_and_save, hparams)
    job = orch.Job(
        model=f"{__file__}:build",
        hparams=hparams,
        data={"train": f"{__file__}:rows", "label": "y"},
        train={"batch_size": BATCH_SIZE, "steps": 10**6, "shards": 2, "log_every": 1},
        checkpoint={"every": 8, "keep": 2},
        cluster={"workers": 2},
    )
    peaks: dict[str, int] = {}
    is_done = threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        run = orch.submit(job, folder)
        watcher = threading.Thread(target=watch, args=(folder, peaks, is_done), daemon=True)
        watcher.start()
        disturbed(run).wait()
        is_done.set()
        watcher.join()
        faults = [event["reason"] for event in run.events() if event["event"] == "fault"]
        if len(faults) != 1:
            sys.exit(f"the kill should be the only fault, but there were these: {faults}")
        return peaks | checkpoint_sizes(run) | {"fit": peer}
