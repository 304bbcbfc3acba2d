"""Runs and places under Ray's real autoscaler, on a head that starts with no worker node."""

import pytest

import orchestrator as orch
from tests.support import hosts as rig
from tests.support.autoscaling import ADDRESS, HOME, AutoscalingHost
from tests.support.commands import events_of, eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(rig.lacking()), reason=rig.lacking() or "")]

MODEL = """
import time
import keras, numpy as np

def rows():
    return {"x": np.ones((64, 2)), "y": np.ones(64)}

def build():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model

def pace(batch, rng, training):
    time.sleep(0.1)
    return batch
"""
JOB = """
model: model.py:build
data: {train: model.py:rows, features: x, label: y, transform: model.py:pace}
train: {batch_size: 8, steps: 100000, shards: 2, log_every: 1}
cluster: {workers: 2}
"""


@pytest.fixture(scope="module")
def host(tmp_path_factory, horovod):
    host = AutoscalingHost(tmp_path_factory.mktemp("autoscaling"))
    try:
        host.up(horovod)
        yield host
    finally:
        host.do("down")


def test_a_run_waits_out_a_quota_gets_its_nodes_and_frees_them_as_it_shrinks(host):
    def is_running_on(workers):
        status = run.status()
        assert status["state"] != "failed", status
        return (status["state"], status["workers"]) == ("running", workers)

    (host.home / "model.py").write_text(MODEL)
    (host.home / "job.yaml").write_text(JOB)
    host.set_quota(False)
    host.orch("submit", f"{HOME}/job.yaml", "--address", ADDRESS, "-o", f"{HOME}/run", "--detach")
    run = orch.get_run(host.home / "run")
    status = eventually(lambda: "quota" in ((now := run.status())["reason"] or "") and now, 60)
    assert status["state"] == "pending" and host.worker_nodes() == 0
    assert status["reason"].endswith(
        "the autoscaler can't start a node of type spot: "
        "Node Launch Exception (MaxSpotInstanceCountExceeded): the quota is 0"
    )

    host.set_quota(True)
    eventually(lambda: is_running_on(2))
    eventually(lambda: host.worker_nodes() == 2)
    host.orch("scale", f"{HOME}/run", "--workers", 1)
    eventually(lambda: host.worker_nodes() == 1)
    assert is_running_on(1) and not events_of(run, "fault")
    host.orch("cancel", f"{HOME}/run")
    eventually(lambda: host.worker_nodes() == 0)


def test_jobs_get_all_their_places_or_none_and_actors_move_off_draining_nodes(host):
    host.run("python", "-m", "tests.support.placing", "two_jobs_then_notices")
