"""These need NVIDIA GPUs: `uv run --extra gpu pytest -m gpu`. Those of NCCL also need CUDA 12."""

import re
import shutil
import signal
import subprocess

import pytest

import orchestrator as orch
from tests.support import gpu_jobs
from tests.support.commands import Shell, events_of
from tests.support.trial import Trial

GPUS = subprocess.getoutput("nvidia-smi -L").count("UUID: GPU") if shutil.which("nvidia-smi") else 0
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]
needs_two = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
NCCL = "cluster.collectives=nccl", "cluster.gpus_per_worker=1", "cluster.heartbeat_timeout=20"

REPORT = """
import os, tensorflow as tf
import model

def build(hparams):
    (gpu,) = tf.config.get_visible_devices("GPU")
    built = model.build(hparams)
    assert tf.config.experimental.get_memory_growth(gpu) and "GPU" in built.weights[0].value.device
    print("pinned to", os.environ["CUDA_VISIBLE_DEVICES"])
    return built
"""


def test_each_worker_has_its_own_gpu_and_their_number_changes_no_bit(tmp_path, horovod):
    with Shell(tmp_path) as shell:
        shell.orch("init", "digits", ".")
        (tmp_path / "report.py").write_text(REPORT)
        weights = set()
        for workers in 1, 2:
            share = min(1, GPUS / workers)  # two workers may share one card
            given = [
                "model=report.py:build",
                f"cluster={{workers: {workers}, gpus_per_worker: {share}}}",
            ]
            status = shell.json("submit", "job.yaml", *(f"--set={each}" for each in given))
            pinned = re.findall(r"pinned to (\S+)", shell.orch("logs", status["id"]).stdout)
            assert (len(pinned), len(set(pinned))) == (workers, min(workers, GPUS))
            assert status["metrics"]["eval"]["accuracy"] > 0.95
            weights.add(status["weights_sha256"])
        assert len(weights) == 1


def check_that_workers_change_no_bit(folder, kind, **cluster):
    runs = [
        orch.submit(gpu_jobs.job_of(kind, workers=count, **cluster), folder / str(count)).wait().run
        for count in (1, 2)
    ]
    one, two = (run.status() for run in runs)
    assert one["reproducible"] and one["weights_sha256"] == two["weights_sha256"]
    if kind != "rl":
        first, *_, last = (event["metrics"]["loss"] for event in events_of(runs[0], "step"))
        assert last < first


@pytest.mark.parametrize("kind", ["100M", "mixed", "lstm", "ps", "rl"])
def test_each_kind_of_job_learns_and_its_workers_change_no_bit(tmp_path, horovod, kind):
    check_that_workers_change_no_bit(tmp_path, kind, gpus_per_worker=min(1, GPUS / 2))


@needs_two
@pytest.mark.parametrize("kind", ["100M", "mixed", "lstm"])
def test_each_kind_of_job_does_so_under_nccl(tmp_path, doctor, kind):
    check_that_workers_change_no_bit(tmp_path, kind, gpus_per_worker=1, collectives="nccl")


@pytest.fixture(scope="module")
def doctor(tmp_path_factory):
    """The build comes first, since no time limit of a command would allow for it."""
    from workers.comm import build

    build.ensure(lambda _: None, with_nccl=True)
    with Shell(tmp_path_factory.mktemp("doctor")) as shell:
        return shell.json("doctor", "--nccl")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """With batch norm, dropout and augmentation."""
    with Trial(tmp_path_factory.mktemp("alone")) as trial:
        return trial.json(*trial.submit(*NCCL, "cluster.workers=1")), trial.handle


def test_the_nccl_build_moves_a_tensor_on_the_gpu(doctor):
    assert doctor["found"]["collectives"] == "working, over Gloo and NCCL"
    assert doctor["paths"] == ["gloo", "nccl"]


def test_the_step_compiles_with_xla_and_learns(alone):
    status, run = alone
    (plan,) = events_of(run, "plan")
    assert plan["platform"]["collectives"] == "nccl" and plan["platform"]["GPU"] != "none"
    assert not events_of(run, "warning")
    assert status["metrics"]["eval"]["loss"] < 0.1


@needs_two
@pytest.mark.parametrize("workers", sorted({2, max(2, min(GPUS, 3))}))
def test_under_nccl_the_number_of_workers_changes_no_bit(doctor, alone, trial, workers):
    trial.orch(*trial.submit(*NCCL, f"cluster.workers={workers}"), "--detach")
    assert trial.finish()["weights_sha256"] == alone[0]["weights_sha256"]


@needs_two
def test_under_nccl_a_resize_and_a_fault_keep_the_state(doctor, alone, trial):
    trial.orch(*trial.submit(*NCCL), "--detach")
    for workers in 2, 1, 2:
        trial.orch("scale", trial.output, "--workers", workers)
        actors = trial.running(workers)["actors"]
    survivor, killed = (actor for actor in actors if actor["role"] == "worker")

    trial.signal(signal.SIGKILL, "worker", killed["index"])
    assert survivor["pid"] in {actor["pid"] for actor in trial.running(2)["actors"]}
    assert not events_of(trial.handle, "restore")
    status = trial.finish()
    assert (status["weights_sha256"], status["recoveries"]) == (alone[0]["weights_sha256"], 1)
