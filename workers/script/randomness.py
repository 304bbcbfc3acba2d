"""The global random generators of a script: seeding them, and keeping orch out of them."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf

from workers.backend import keras_private, random_state, tf_private
from workers.protocols import Arrays


class _DefaultSeed(int):
    """Its type tells orch's seed from the script's own, even if the two are equal."""


def seed(value: int, seeds_all: bool) -> None:
    """Without `seeds_all`, the generators that the user has seeded are left as they are."""
    if not seeds_all and tf_private.global_seed() is not None:
        return
    generator = np.random.mtrand.get_bit_generator()
    # NumPy drops the entropy that its generator began with, once it is given a seed.
    keeps_numpy = not seeds_all and generator.seed_seq is None
    numpy_state = np.random.get_state()
    keras.utils.set_random_seed(value)
    tf.random.set_seed(_DefaultSeed(value))
    if keeps_numpy:
        np.random.set_state(numpy_state)


def script_has_own_seed() -> bool:
    return not isinstance(tf_private.global_seed(), _DefaultSeed)


def own_generator() -> keras.random.SeedGenerator:
    """A generator for orch's use. Making Keras's global one would draw from Python's `random`."""
    value = np.random.default_rng(abs(tf_private.global_seed() or 0)).integers(1 << 30)
    return keras.random.SeedGenerator(int(value))


def get() -> Arrays:
    """The states of the global generators, for a checkpoint."""
    arrays = {"random": random_state.get()}
    if keras_private.has_global_seed_generator():
        arrays["keras_random"] = keras_private.global_seed_generator().state.numpy()
    return arrays


def put(arrays: Arrays) -> None:
    if "keras_random" in arrays:
        keras_private.global_seed_generator().state.assign(arrays["keras_random"])
    random_state.put(arrays["random"])


@contextmanager
def isolated(value: int) -> Iterator[None]:
    """Inside, the generators start from that seed. Afterwards it is as if nothing was drawn."""
    before = random_state.get()
    random.seed(value)
    np.random.seed(value)
    try:
        yield
    finally:
        random_state.put(before)
