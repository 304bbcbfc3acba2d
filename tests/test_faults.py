"""Real signals to real processes. However a run is disturbed, it ends on the same weights."""

import os
import signal

import psutil
import pytest

import orchestrator as orch
from tests.commands import ORCH, Shell, events_of, eventually

STEPS = 2000
MODEL = """
import os, time
from pathlib import Path
import keras, numpy as np
from keras import layers

def rows():
    x = np.random.default_rng(0).normal(size=(500, 8))
    return {"x": x, "y": np.sin(x[:, 0]), "number": np.arange(500)}

def build():
    import tensorflow as tf
    intra = tf.config.threading.get_intra_op_parallelism_threads()
    print("threads", intra * tf.config.threading.get_inter_op_parallelism_threads())
    model = keras.Sequential([keras.Input((8,)), layers.Dense(16), layers.BatchNormalization(),
                              layers.Dropout(0.2), layers.Dense(1)])
    warm_up = keras.optimizers.schedules.CosineDecay(0, 9, warmup_target=0.01, warmup_steps=1500)
    model.compile(keras.optimizers.Adam(warm_up), "mse")
    return model

def augment(batch, rng, training):
    # The tests set the pace with files, which changes no number.
    if training and Path("slow").exists():
        time.sleep(0.05)
    scoring = not training and len(batch["y"]) > 2
    while Path("stuck").exists() or (scoring and Path("scoring").exists()):
        Path("waiting").touch()
        time.sleep(0.05)
    if training and Path("fatal").exists() and 417 in batch["number"]:
        os._exit(1)
    return batch | {"x": batch["x"] + training * rng.normal(0, 0.1, batch["x"].shape)}
"""
JOB = f"""
model: model.py:build
data: {{train: model.py:rows, eval: model.py:rows, features: x, label: y,
       transform: model.py:augment}}
train: {{batch_size: 48, steps: {STEPS}, shards: 4, log_every: 1}}
eval: {{every: 100}}
checkpoint: {{every: 25}}
cluster: {{workers: 2, heartbeat_timeout: 4}}
"""


class Trial(Shell):
    def __init__(self, folder, **variables):
        super().__init__(folder, **variables)
        (folder / "model.py").write_text(MODEL)
        (folder / "job.yaml").write_text(JOB)
        self.output = str(folder / "run")

    def submit(self, *settings):
        arguments = ["submit", "job.yaml", "--output", self.output]
        return [*arguments, *(f"--set={setting}" for setting in settings)]

    def set(self, name, on=True):
        (self.folder / name).touch() if on else (self.folder / name).unlink()

    @property
    def handle(self):
        eventually(lambda: orch.list_runs(self.output.rpartition("/")[0]))
        return orch.get_run(self.output)

    def running(self, workers=None):
        """Wait until steps are being taken, by that many workers."""

        def status():
            now = self.handle.status()
            assert now["state"] not in ("failed", "succeeded"), now
            return now if now["state"] == "running" and workers in (None, now["workers"]) else None

        first = eventually(status)["step"]
        return eventually(lambda: (now := status()) and now["step"] != first and now)

    def signal(self, number, role, *indices):
        actors = [a for a in self.handle.status()["actors"] if a["role"] == role]
        pids = [actor["pid"] for actor in actors if actor["index"] in indices]
        assert len(pids) == len(indices)
        for pid in pids:
            os.kill(pid, number)
        eventually(lambda: not set(pids) & {a["pid"] for a in self.handle.status()["actors"]})
        return pids

    def finish(self):
        self.set("slow", False)
        status = self.json("wait", self.output)
        assert status["reproducible"] and self.processes() == []
        return status


@pytest.fixture
def trial(tmp_path, horovod):
    with Trial(tmp_path) as trial:
        trial.set("slow")
        yield trial


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    with Trial(tmp_path_factory.mktemp("undisturbed")) as trial:
        status = trial.json(*trial.submit("cluster.workers=1"))
        status["losses"] = [event["metrics"] for event in events_of(trial.handle, "step")]
        return status


def test_workers_are_killed_frozen_and_rescaled_in_place(trial, undisturbed):
    trial.orch(*trial.submit("cluster.workers=3", "cluster.stall_warning=5"), "--detach")
    trial.running(3)
    logs = trial.orch("logs", trial.output).stdout
    assert logs.count(f"threads {max(1, len(os.sched_getaffinity(0)) // 3)}\n") == 3
    assert "still live" in trial.orch("resume", trial.output, exits=2).stderr
    assert "4 shards" in trial.orch("scale", trial.output, "--workers", 5, exits=2).stderr

    trial.signal(signal.SIGKILL, "worker", 0, 2)  # two at once, with rank 0
    trial.running(1)
    trial.orch("scale", trial.output, "--workers", 2)
    trial.running(2)

    trial.set("stuck")  # for longer than a silent worker is given
    stall = eventually(lambda: events_of(trial.handle, "stall"))[0]
    assert "in augment" in stall["stacks"] and len(events_of(trial.handle, "fault")) == 2
    trial.set("stuck", False)

    (frozen,) = trial.signal(signal.SIGSTOP, "worker", 1)
    eventually(lambda: not psutil.pid_exists(frozen))
    trial.running(2)

    trial.set("waiting", False)
    trial.set("scoring")
    eventually((trial.folder / "waiting").exists)
    trial.signal(signal.SIGKILL, "worker", 0)  # in the middle of an evaluation
    trial.set("scoring", False)

    status = trial.finish()
    assert (status["weights_sha256"], status["recoveries"]) == (undisturbed["weights_sha256"], 4)
    assert status["metrics"] == undisturbed["metrics"] and not events_of(trial.handle, "rollback")
    assert [event["metrics"] for event in events_of(trial.handle, "step")] == undisturbed["losses"]


def test_a_run_outlives_signals_its_client_its_driver_and_a_bad_checkpoint(trial, undisturbed):
    for number in signal.SIGINT, signal.SIGKILL:
        with trial.start(ORCH, *trial.submit("cluster.workers=1")) as client:
            eventually(lambda: trial.handle.status()["state"] != "paused")
            trial.running()
            client.send_signal(number)
            client.communicate(timeout=100)
        assert client.returncode == (3 if number == signal.SIGINT else -number)
        eventually(lambda: not trial.processes())
        status = trial.json("status", trial.output)
        assert (status["state"], status["checkpoints"][-1]["step"]) == ("paused", status["step"])
    assert not events_of(trial.handle, "rollback")

    last = trial.folder / f"run/checkpoints/step-{status['step']}/state.safetensors"
    last.write_bytes(last.read_bytes()[:-9])
    with trial.start(ORCH, "resume", trial.output) as client:
        eventually(lambda: trial.handle.status()["state"] != "paused")
        actors = trial.running()["actors"]
        trial.signal(signal.SIGKILL, "driver", 0)
        assert trial.running()["recoveries"] == 1
        assert not any(psutil.pid_exists(actor["pid"]) for actor in actors)
        client.terminate()
        assert "is damaged" in client.communicate(timeout=100)[1] and client.returncode == 3

    trial.orch("resume", trial.output, "--detach")
    assert trial.finish()["weights_sha256"] == undisturbed["weights_sha256"]


def test_a_run_whose_processes_all_died_is_not_shown_as_running(trial):
    trial.orch(*trial.submit(), "--detach")
    eventually(lambda: trial.handle.status()["actors"])
    trial.__exit__()
    assert "its processes were killed" in trial.orch("wait", trial.output, exits=1).stderr
    assert trial.json("status", trial.output)["actors"] == []


def test_a_step_that_never_ends_can_still_be_cancelled(trial):
    trial.set("stuck")
    trial.orch(*trial.submit("cluster.workers=1"), "--detach")
    eventually((trial.folder / "waiting").exists)
    assert trial.json("cancel", trial.output, "--now")["state"] == "cancelled"
    assert trial.processes() == []


def test_code_that_exits_at_the_same_step_fails_the_run_naming_it(trial):
    trial.set("fatal")
    settings = ["data.shuffle=false", "cluster.workers=3", "cluster.max_tries=2"]
    done = trial.orch(*trial.submit(*settings), exits=1)
    assert "gave up after 2 tries at step 9:" in done.stderr  # row 417 is in the ninth batch
    assert trial.processes() == []
