"""The arrays that a model is given, from the real task, with no driver and no training."""

from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

from orchestrator.bundle.code import Code
from orchestrator.protocols import Setup
from orchestrator.spec.job import Spec
from workers.tasks.supervised import SupervisedTask


def taking(**inputs):
    """A `build` function. Each input is a dtype, or a dtype and the shape of a row."""

    def build():
        specs = {name: (i, ()) if isinstance(i, str) else i for name, i in inputs.items()}
        tensors = {
            n: keras.Input(shape, dtype=dtype, name=n) for n, (dtype, shape) in specs.items()
        }
        return Reader(tensors, [keras.layers.Identity(autocast=False)(x) for x in tensors.values()])

    return build


class Reader(keras.Model):
    """It learns nothing, so it can take inputs of any type."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.compile("sgd")

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.ops.zeros(())


def task_of(build, train, transform=None, setup=None, batch_size=1000, shards=1, **data):
    """`train` is a path, some paths, or the rows themselves."""
    functions = {"m.py:build": build, "m.py:transform": transform, "m.py:rows": lambda: train}
    paths = train if isinstance(train, list) else [train]
    sources = list(map(str, paths)) if isinstance(paths[0], Path) else "m.py:rows"
    data = {"train": sources, "shuffle": False, "transform": transform and "m.py:transform"} | data
    settings = {"steps": 1, "batch_size": batch_size, "shards": shards}
    spec = Spec.parse({"model": "m.py:build", "data": data, "train": settings})
    attempt = np.random.default_rng().bytes(8).hex()  # a function's rows are cached by this
    usual = Setup(spec, Code("/", "/", {}, []), attempt, cores=1)
    return SupervisedTask(replace(usual, **setup or {}), functions.__getitem__, lambda _: None)


def given(task, feed=None):
    """(x, y, weight), over one epoch of the training rows, or of another feed."""
    feed = feed or task.feed
    steps = map(feed.batches, range(feed.steps_per_epoch))
    batches = [batch.arrays for shards in steps for batch in shards if batch.rows]
    return task._binding.pack([np.concatenate(arrays) for arrays in zip(*batches, strict=True)])


def inputs_of(build, train, **data):
    x, _, _ = given(task_of(build, train, **data))
    return {name: array.tolist() for name, array in x.items()}


def warnings_of(task):
    """About its rows."""
    given(task)
    return task._data.warnings()
