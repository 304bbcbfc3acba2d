"""Training the models of `coupled.py` by orch and by `fit`."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

import orchestrator as orch
from orchestrator.runs.folder import RUN_FORMAT
from tests.support import coupled
from tests.support.coupled import BATCH, CASES, STEPS
from tests.support.pool import setup_of
from workers.worker import Worker

FILE = Path(coupled.__file__)


def job_of(name, shards, train=None, data=None, **sections):
    case = CASES[name]
    columns = {"train": f"{FILE}:rows", "features": case.features, "label": case.label}
    return orch.Job(
        model=f"{FILE}:build",
        hparams={"case": name},
        data=columns | {"shuffle": False} | (data or {}),
        train={"steps": STEPS, "batch_size": BATCH, "shards": shards} | (train or {}),
        **sections,
    )


@contextmanager
def worker_of(job, run_format=RUN_FORMAT):
    """A worker in this process that is ready to train, with what it has found out."""
    worker = Worker()
    try:
        yield worker, worker.prepare(replace(setup_of(job), run_format=run_format))
    finally:
        worker.close()
        keras.config.set_dtype_policy("float32")


def model_of(worker):
    return worker._task._model


def fit(model, arrays, steps=STEPS, batch_size=BATCH):
    """`model.fit` on the batches that an unshuffled job takes."""
    count = len(keras.tree.flatten(arrays)[0])
    starts = np.resize(np.arange(0, count, batch_size), steps)
    batches = (
        keras.tree.map_structure(lambda a, s=s: a[s : s + batch_size], arrays) for s in starts
    )
    return model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0)


def oracle_of(build, arrays, initial):
    """A second model, from the same initial weights."""
    oracle = build()
    oracle(keras.tree.map_structure(lambda array: array[:2], arrays[0]))
    oracle.set_weights(initial)
    return oracle


def largest_difference(ours, theirs):
    return max(np.abs(np.float64(a) - b).max() for a, b in zip(ours, theirs, strict=True))
