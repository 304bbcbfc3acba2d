"""Finding out, before the first step, where a job will not behave as its user expects."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from orchestrator.core.roles import Metrics
from workers.data.encoding import mask_of
from workers.data.feed import Batch
from workers.training.forward import Bound, Compiled, Forward, summed

GLOBAL_DRAWS = "the model draws from random, np.random or tf.random. Use keras.random."


def draws_globally(act: Callable[[], object]) -> bool:
    """Does `act` draw from Python's, NumPy's or eager TensorFlow's own generator?"""

    def states() -> bytes:
        eager = getattr(context.context(), "_rng", random)
        return pickle.dumps([random.getstate(), np.random.get_state(), eager.getstate()])

    before = states()
    act()
    return states() != before


def is_repeatable(make: Callable[[], Batch]) -> bool:
    made: list[Batch] = []
    if draws_globally(lambda: made.extend([make(), make()])):
        return False
    pairs = zip(made[0].arrays, made[1].arrays, strict=True)
    return all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in pairs)


def split_dependent(compiled: Compiled) -> list[str]:
    """The loss and the metrics whose value on a batch changes when that is cut in two."""
    rows, scoring = len(compiled.example[0]), Forward(compiled, False, None, summed)

    def measure(cuts: list[slice], seed: int) -> Metrics:
        parts = [[tensor[cut] for tensor in compiled.example] for cut in cuts]
        key, totals = tf.constant([seed, 0], tf.int64), scoring.counts_of(compiled.example)
        passes = (
            scoring.run(key, tf.constant([len(p[0]) / rows, *totals], tf.float64), *p)
            for p in parts
        )
        return compiled.metrics.results(np.sum([summed(done)[0] for done in passes], 0))

    def same(first: Any, second: Any) -> bool:
        rounding = 1e-3 if compiled.model.compute_dtype in ("float32", "float64") else 5e-2
        return bool(np.allclose(first, second, rounding, 1e-5, equal_nan=True))

    whole, redrawn = (measure([slice(None)], seed) for seed in (0, 1))
    cut = measure([slice(2), slice(2, None)], 0)
    steady = [name for name in whole if np.array_equal(whole[name], redrawn[name])]  # not sampled
    return [name for name in steady if not same(whole[name], cut[name])]


def unmasked(bound: Bound) -> list[str]:
    """Padding that the model has no way to tell from values."""
    encoding, taken = bound.binding.encoding, bound.binding.inputs
    if any(
        getattr(x, "mask_zero", False) or hasattr(x, "mask_value")
        for x in bound.model._flatten_layers()
    ):
        return []
    return [
        f"the lists in {name!r} are padded with zeros, and the model doesn't mask them. Give it "
        f"mask_zero=True, a Masking layer, or an input named {mask_of(name)!r}."
        for name in encoding.summary.longest
        if name in taken and mask_of(name) not in taken
    ]
