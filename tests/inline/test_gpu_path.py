"""All that can be known of a job's path on a GPU without one."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework import kernels

import orchestrator as orch
from orchestrator.api.dry_run import dry_run
from workers.backend import determinism, graphs, tf_private
from workers.programs import split_function, xla
from workers.whole_batch.segments import cut
from workers.worker import Worker

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# With determinism on, these raise or go through the host.
UNFIT = determinism._REFUSED | {
    "ResourceScatterAdd", "ResourceScatterSub", "ResourceScatterUpdate",
    "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits",
}  # fmt: skip


def test_in_a_step_only_the_metrics_leave_the_device_and_only_seeds_wait_to_reach_it():
    command = [sys.executable, "-m", "tests.support.stand_in"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found.pop("format 1")["to_host"] > 4 * 4 * 6000  # four shards' gradients
    for counts in found.values():
        assert 0 < counts["to_host"] <= 32 and counts["from_host"] <= 4 * 32


RANDOM = np.random.default_rng(0)
LABELS = np.arange(160) % 5


def pictures(side):
    images = RANDOM.integers(256, size=(160, side, side, 1), dtype="uint8")
    return {"image": images, "label": LABELS}


ROWS = {
    "clothes": pictures(28),
    "pixels": {"pixels": RANDOM.random((160, 784), "float32")},
    "digits": pictures(16),
    "sparse": {"indices": LABELS[:, None] + [0, 5], "values": np.ones((160, 2)), "label": LABELS},
    "viewings": dict.fromkeys(["user", "movie"], LABELS) | {"log_share": np.zeros(160)},
    "ratings": dict.fromkeys(["user", "movie", "rating"], LABELS)
    | {"genres": np.ones((160, 10), int)},
}
SPELLING = {
    "name": "p",
    "train": "workers.seq.toys:reversed_letters",
    "source": "source",
    "target": "target",
}
# Made-up rows take the place of those that an example must install or prepare.
EXAMPLES = {
    "atari": {
        "rl.envs": 2,
        "rl.mode": "sync",
        "hparams.replay_size": 1000,
        "cluster.simulators": 1,
    },
    "autoencoder": {"data.train": "pixels", "data.eval": "pixels"},
    "cartpole": {},
    "digits": {},
    "experts": {"problems": [SPELLING], "eval": None, "ps": None, "train.pack": True},
    "fashion_mnist": {"data.train": "clothes", "data.eval": "clothes"},
    "fine_tune": {
        "data.train": "digits",
        "data.image": None,
        "init_from": None,
        "train.callbacks": None,
        "hparams.frozen": False,
    },
    "gan": {},
    "movielens": {"data.train": "ratings", "data.eval": "ratings"},
    "pronounce": {"problems": [SPELLING | {"tokens": "characters"}], "eval": None},
    "retrieval": {"data.train": "viewings", "data.eval": "viewings"},
    "shufflenet": {
        "data.train": "digits",
        "data.eval": "digits",
        "data.image": None,
        "hparams.version": 1,
        "hparams.groups": 2,
        "hparams.filters": [32],
        "hparams.blocks": [2],
    },
    "sparse": {"data.train": "sparse", "data.eval": "sparse", "ps": None},
    "simclr": {"data.train": "clothes"},
    "tabular": {},
}


def has_gpu_kernel(node):
    """Text is looked up on the host, as it is in `fit`."""
    if any(value.type == tf.string.as_datatype_enum for value in node.attr.values()):
        return True

    def allows(constraint):
        given = node.attr[constraint.name]
        types = given.list.type if given.HasField("list") else [given.type]
        return set(types) <= set(constraint.allowed_values.list.type)

    registered = kernels.get_registered_kernels_for_op(node.op).kernel
    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in registered
    )


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_operation_of_an_examples_step_has_a_deterministic_gpu_kernel(
    example, monkeypatch, tmp_path
):
    called, call, run = set(), ConcreteFunction._call_flat, Worker.run

    def noted(function, *arguments):
        called.add(function)
        return call(function, *arguments)

    def watched(*arguments):
        with mock.patch.object(ConcreteFunction, "_call_flat", noted):
            return run(*arguments)

    def noted_cut(graph, with_xla=False):
        called.add(graph.traced)
        return cut(graph, with_xla)

    monkeypatch.setattr(Worker, "run", watched)
    for module in xla, split_function:
        monkeypatch.setattr(module, "cut", noted_cut)
    tf.zeros(1)  # a worker looks for a GPU only if TensorFlow has yet to start
    settings = {"cluster.gpus_per_worker": 1, "train.xla": False} | EXAMPLES[example]
    for key in "data.train", "data.eval":
        if name := settings.get(key):
            settings[key] = str(tmp_path / f"{name}.npz")
            np.savez(settings[key], **ROWS[name])
    with tf_private.op_determinism():
        dry_run(orch.Job.from_yaml(ROOT / "examples" / example, settings))
    nodes = [node for each in called for node in graphs.nodes_of(each.graph.as_graph_def())]
    assert any("MatMul" in node.op or "Gather" in node.op for node in nodes)
    assert not {node.op for node in nodes} & UNFIT
    assert not {str(node) for node in nodes if not has_gpu_kernel(node)}


def test_no_example_is_left_out():
    found = {path.parent.name for path in ROOT.glob("examples/*/job.yaml")}
    on_the_host = {"mixture", "hmm", "speech"}  # NumPy objectives; a metric that decodes CTC
    like_others = {"detect", "multimodal"}  # they need prepared files, and add only stock layers
    assert found - EXAMPLES.keys() == on_the_host | like_others
