"""Checking that this machine can be a worker."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

import numpy as np

from orchestrator.core.errors import OrchError
from workers.collective import build


def checks(note: Callable[[str], None]) -> Iterator[tuple[str, str]]:
    """Yields what was checked and what was found. Raises `OrchError` at the first that fails."""
    yield "Horovod", f"{build.VERSION}, patched, in {build.ensure(note)}"

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    from workers.collective.group import Group

    gpus = tf.config.list_physical_devices("GPU")
    yield "GPUs", f"{len(gpus)}" if gpus else "none, so workers will use the CPU"

    try:
        received = Group().self_test(np.arange(3))
    except (ImportError, OSError, tf.errors.OpError) as error:
        raise OrchError(
            f"Horovod doesn't load: {error}\nDelete {build.location()} to rebuild it."
        ) from None
    if received.tolist() != [0, 1, 2]:
        raise OrchError(f"Horovod returned {received} for [0 1 2]. Delete {build.location()}.")
    yield "collectives", "working, over Gloo"
