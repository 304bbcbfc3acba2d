"""Real signals to real processes. However a run is disturbed, it ends on the same weights."""

import os
import signal

import numpy as np
import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.commands import ORCH, events_of, eventually

pytestmark = pytest.mark.slow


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

    # For longer than a silent worker is given. A slow warm-up is a stall too, but not in `hold`.
    trial.set("stuck")
    trial.held("stuck")
    eventually(lambda: any("in hold" in e["stacks"] for e in events_of(trial.handle, "stall")))
    assert len(events_of(trial.handle, "fault")) == 2
    trial.set("stuck", False)

    (frozen,) = trial.signal(signal.SIGSTOP, "worker", 1)
    eventually(lambda: not psutil.pid_exists(frozen))
    trial.running(2)

    trial.set("scoring")
    trial.held("scoring")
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
    trial.held("stuck")
    assert trial.json("cancel", trial.output, "--now")["state"] == "cancelled"
    assert trial.processes() == []


def test_code_that_exits_at_the_same_step_fails_the_run_naming_it(trial):
    trial.set("fatal")
    settings = ["data.shuffle=false", "cluster.workers=3", "cluster.max_tries=2"]
    done = trial.orch(*trial.submit(*settings), exits=1)
    assert "gave up after 2 tries at step 9:" in done.stderr  # row 417 is in the ninth batch
    assert trial.processes() == []


def test_sigterm_to_the_only_worker_and_a_killed_raylet_cost_what_they_must(trial, undisturbed):
    rarely = ["checkpoint.every=1000", "eval.every=1000"]
    trial.orch(*trial.submit("cluster.workers=1", *rarely), "--detach")
    step = trial.running()["step"]
    trial.signal(signal.SIGTERM, "worker", 0)
    (saved,) = events_of(trial.handle, "checkpoint")
    assert saved["step"] >= step
    trial.running()
    assert [event["step"] for event in events_of(trial.handle, "restore")] == [saved["step"]]
    assert not events_of(trial.handle, "rollback") and not events_of(trial.handle, "fault")

    (raylet,) = (process for process in trial.processes() if process.name() == "raylet")
    raylet.kill()
    (rollback,) = eventually(lambda: events_of(trial.handle, "rollback"))
    assert rollback["step"] == saved["step"]
    assert "its Ray died" in [event["reason"] for event in events_of(trial.handle, "fault")]
    assert trial.finish()["weights_sha256"] == undisturbed["weights_sha256"]


def test_an_evaluation_goes_on_through_three_deaths_and_a_replacement_that_fails(trial):
    def scored():
        return (trial.folder / "scored").read_text().split()

    trial.set("scored")
    settings = ["cluster.workers=4", "cluster.max_tries=3", "train.steps=2", "train.batch_size=4"]
    trial.orch(*trial.submit(*settings), "--detach")
    eventually(lambda: trial.handle.status()["state"] == "running")
    trial.set("outage")
    for index in range(3):
        eventually(lambda index=index: len(set(scored())) >= 150 + 80 * index)
        trial.signal(signal.SIGKILL, "worker", index)
    eventually(lambda: any("is down" in e["reason"] for e in events_of(trial.handle, "fault")))
    trial.set("outage", False)

    status = trial.finish()
    assert len(scored()) < 500 + 300  # had it started over each time, 690 more rows
    assert trial.json("eval", trial.output)["metrics"] == status["metrics"]["eval"]


def test_a_stream_gives_the_same_bits_through_a_kill_a_join_and_a_resume(trial):
    """Each of its four shards goes through two windows in an epoch."""
    x = np.random.default_rng(0).normal(size=(700, 8))
    rows = pa.table({"x": x.tolist(), "y": np.sin(x[:, 0]), "number": np.arange(700)})
    parquet.write_table(rows, trial.folder / "rows.parquet", row_group_size=1)
    job = ["data.train=rows.parquet", "data.eval=rows.parquet", "data.stream=true"]
    job += ["train.steps=300", "eval.max_rows=50"]
    trial.orch(*trial.submit(*job), "--detach")
    trial.running(2)
    trial.signal(signal.SIGKILL, "worker", 0)
    trial.orch("scale", trial.output, "--workers", 3)
    trial.running(3)
    trial.orch("pause", trial.output)
    eventually(lambda: not trial.processes())
    assert 0 < trial.handle.status()["step"] < 300
    trial.orch("resume", trial.output, "--set=cluster.workers=2", "--detach")
    disturbed = trial.finish()

    trial.output += "-alone"
    alone = trial.json(*trial.submit(*job, "cluster.workers=1"))
    assert disturbed["weights_sha256"] == alone["weights_sha256"]
    assert disturbed["metrics"] == alone["metrics"]
