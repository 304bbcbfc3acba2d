"""Train with a second logical CPU in place of a GPU, and print what leaves it in each step.

It needs a process of its own: TensorFlow fixes its devices at its first operation.
"""

import json

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from tensorflow.python.framework import ops

import orchestrator as orch
from orchestrator.protocols import Setup
from workers.backend import gpu
from workers.backend.graphs import Graph
from workers.worker import Worker

STAND_IN = "/device:CPU:1"
STEPS = 4


class Own(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


def build(hparams):
    middle = layers.Embedding(500, 64), layers.Flatten(), layers.Dense(300)
    if not hparams["sparse"]:
        middle = middle[2:]
    kind = Own if hparams["own"] else keras.Sequential
    model = kind([keras.Input((20,)), *middle, layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"])
    return model


def rows():
    ids = np.random.default_rng(0).integers(500, size=(64, 20))
    return {"x": ids, "y": ids[:, 0] / 500}


def traffic(run_format, **hparams):
    """The bytes of a step that come to the host, and those that reach a graph from the host."""
    job = orch.Job(
        model=build,
        hparams=hparams,
        data={"train": rows, "label": "y"},
        train={"batch_size": 32, "steps": 99, "shards": 4},
        cluster={"gpus_per_worker": 1},
    )
    worker = Worker()
    worker.prepare(Setup(job.spec, job.validate(), str(hparams), 1, run_format=run_format))
    counts = {"to_host": 0, "from_host": 0}
    to_numpy, call = ops.EagerTensor._numpy, Graph.__call__

    def counted_numpy(tensor):
        array = to_numpy(tensor)
        counts["to_host"] += array.nbytes * tensor.device.endswith(STAND_IN) / STEPS
        return array

    def counted_call(graph, *arrays):
        for each in arrays:
            if not (tf.is_tensor(each) and each.device.endswith(STAND_IN)):
                counts["from_host"] += np.asarray(each).nbytes / STEPS
        return call(graph, *arrays)

    ops.EagerTensor._numpy, Graph.__call__ = counted_numpy, counted_call
    worker.run(STEPS, 1)
    ops.EagerTensor._numpy, Graph.__call__ = to_numpy, call
    worker.close()
    return counts


if __name__ == "__main__":
    (processor,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(
        processor, [tf.config.LogicalDeviceConfiguration()] * 2
    )
    gpu.DEVICE = STAND_IN
    with tf.device(STAND_IN):
        tf.zeros(1)
        found = {
            "dense": traffic(2, own=False, sparse=False),
            "embedding": traffic(2, own=False, sparse=True),
            "own step": traffic(2, own=True, sparse=True),
            "format 1": traffic(1, own=False, sparse=False),
        }
    print(json.dumps(found))
