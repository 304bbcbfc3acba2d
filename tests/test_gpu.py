"""These need NVIDIA GPUs, and `uv sync --extra gpu`."""

import re
import shutil
import subprocess

import pytest

from tests.commands import Shell

GPUS = subprocess.getoutput("nvidia-smi -L").count("UUID: GPU") if shutil.which("nvidia-smi") else 0
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU")]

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
