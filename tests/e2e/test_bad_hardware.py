"""Real runs with a slow worker and a corrupt one, and `orch verify` on what they leave."""

import json

import pytest

import orchestrator as orch
from tests.support import faulty
from tests.support.commands import Shell, events_of, eventually

pytestmark = pytest.mark.slow

STEPS = 10**6


def start(shell, name, **cluster):
    train = {"steps": STEPS, "shards": 9, "log_every": 5}
    sections = {"cluster": cluster, "checkpoint": {"every": 100, "keep": 99}}
    job = faulty.settings(shell.folder, train, {"seconds": 0.004}, **sections)
    (shell.folder / "job.yaml").write_text(json.dumps(job))
    shell.orch("submit", "job.yaml", "--output", name, "--detach")
    return orch.get_run(shell.folder / name)


def pid_of(run, index):
    return next(
        a["pid"] for a in run.status()["actors"] if a["role"] == "worker" and a["index"] == index
    )


def reach(run, step):
    eventually(lambda: run.status()["step"] >= step)


def test_a_slow_and_a_corrupt_worker_change_no_bit(tmp_path, horovod):
    with Shell(tmp_path) as shell:
        run = start(shell, "run", workers=3, audit=0.05)
        reach(run, 10)
        faulty.make(tmp_path, "slow", pid_of(run, 2))
        eventually(lambda: [4, 4, 1] in [move["shards"] for move in events_of(run, "rebalance")])
        assert "worker 2 on 127.0.0.1, " in shell.orch("status", "run").stdout

        faulty.make(tmp_path, "corrupt", pid_of(run, 0))
        (fault,) = eventually(lambda: events_of(run, "fault"))
        assert fault["index"] == 0 and "corrupt" in fault["reason"]
        (back,) = eventually(lambda: events_of(run, "rollback"))
        eventually(lambda: run.status()["state"] == "running")
        reach(run, back["step"] + 110)
        assert "needs a second worker" in shell.orch("scale", "run", "--workers=1", exits=2).stderr
        paused = shell.json("pause", "run")["step"]

        start_at = max(0, back["step"] - 100)
        found = shell.json("verify", "run", "--from", start_at + 7)
        assert (found["stretches"], found["same_weights_at"]) == ([[start_at, paused]], paused)


def test_verify_names_the_step_that_a_worker_spoiled_unnoticed(tmp_path, horovod):
    with Shell(tmp_path) as shell:
        run = start(shell, "run", workers=2)
        reach(run, 20)
        before = run.status()["step"]
        faulty.make(tmp_path, "corrupt", pid_of(run, 1))
        reach(run, run.status()["step"] + 40)
        end = shell.json("pause", "run")["step"]

        found = shell.json("verify", "run", exits=1)
        assert before < found["first_difference"] < end
        assert found["first_difference"] - found["same_weights_at"] <= 5
        assert "from 0 to" in shell.orch("verify", "run", "--to", end + 1, exits=2).stderr
        assert not shell.processes()


CALLBACKS = """
import keras

def make():
    halve = lambda logs: [weight.assign(weight / 2) for weight in ending.model.weights]
    ending = keras.callbacks.LambdaCallback(on_train_end=halve)
    return [ending, keras.callbacks.CSVLogger("history.csv")]
"""


def test_verify_follows_an_extended_run_whose_callbacks_acted_at_its_end(tmp_path):
    (tmp_path / "callbacks.py").write_text(CALLBACKS)
    job = faulty.settings(tmp_path, {"epochs": 1, "callbacks": "callbacks.py:make"})
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    with Shell(tmp_path) as shell:
        shell.orch("submit", "job.yaml", "--output", "run")
        shell.orch("resume", "run", "--set", "train.epochs=2")
        (tmp_path / "history.csv").write_text("the user's own")
        assert shell.orch("verify", "run").stdout == "Steps 1 to 32 and 33 to 64 match.\n"
    assert (tmp_path / "history.csv").read_text() == "the user's own"
