"""A script's batches: reading them as `fit` would, as flat arrays that can be cut into shards."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import google_crc32c
import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend.memory import bytes_of, on_host
from workers.comm.tree import share

_AHEAD_BYTES = 32 << 20
_MOST_AHEAD = 32  # batches


@dataclass(frozen=True)
class WholeBatch:
    arrays: list[Array]

    @property
    def rows(self) -> int:
        return len(self.arrays[0])

    @property
    def nbytes(self) -> int:
        return sum(map(size_of, self.arrays))

    @property
    def has_rows_throughout(self) -> bool:
        return all(array.shape[:1] == (self.rows,) for array in self.arrays)

    def split(self, shards: int, usual_rows: int) -> list[list[Array]]:
        """The arrays of each shard. The last shards of a short batch get none, as in a job."""
        used = min(shards, self.rows, -(-shards * self.rows // usual_rows))
        if used <= 1 or not self.has_rows_throughout:
            return [self.arrays, *[[]] * (shards - 1)]
        parts = (share(self.rows, shard, used) for shard in range(used))
        cut = [[array[part.start : part.stop] for array in self.arrays] for part in parts]
        return [*cut, *[[]] * (shards - used)]


class BatchStructure:
    """The `Packing` of a Dataset's elements. The first array has an entry for each row."""

    masks_labels = False

    def __init__(self, element_spec: Any) -> None:
        self._structure = element_spec
        self._specs = tf.nest.flatten(element_spec)
        given = [spec for spec in self._specs if not _stands_for_none(spec)]
        self.is_dense = all(isinstance(spec, tf.TensorSpec) for spec in given)
        # If the first value can't count the rows, an array with no columns goes before it.
        self._has_counter = not isinstance(given[0], tf.TensorSpec) or given[0].shape.rank == 0

    def flatten(self, element: Any) -> WholeBatch:
        leaves = zip(self._specs, tf.nest.flatten(element), strict=True)
        values = [value for spec, value in leaves if not _stands_for_none(spec)]
        tensors = values if self.is_dense else tf.nest.flatten(values, expand_composites=True)
        arrays = [_as_array(tensor) for tensor in tensors]
        if self._has_counter:
            rows = values[0].shape[0] if values[0].shape.rank else 1
            arrays.insert(0, np.zeros((rows, 0), np.uint8))
        return WholeBatch(arrays)

    def as_data(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays[self._has_counter :])

        def value_of(spec: tf.TypeSpec) -> Any:
            if _stands_for_none(spec):
                return None
            parts = [next(remaining) for _ in tf.nest.flatten(spec, expand_composites=True)]
            return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)

        return tf.nest.map_structure(value_of, self._structure)

    def pack(self, arrays: Sequence[Any]) -> tuple[Any, Any, Any]:
        data = self.as_data(arrays)
        if isinstance(data, tuple) and len(data) > 3:  # only a model's own step can take that
            return data, None, None
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        return x, y, weight

    def masking(self, outputs: Any, arrays: Sequence[Any]) -> AbstractContextManager[None]:
        return nullcontext()


class ReadAhead:
    """The coming batches of the epoch.

    How far this reads ahead depends on the batches' size alone. If it went by the workers' pace, a
    generator that a callback cuts short would be left in a different place in each run.
    """

    def __init__(self, structure: BatchStructure) -> None:
        self.structure = structure
        self.coming: deque[WholeBatch] = deque()
        self.checksum = 0  # of all the batches that have been taken
        self.seconds = 0.0  # spent waiting for the script's pipeline
        self._depth = 0
        self._left: float = 0  # how many more batches the epoch may read

    def begin_epoch(self, steps: int | None) -> None:
        self.coming.clear()
        self._left = steps or np.inf

    def read(self, iterator: Iterator[Any]) -> bool:
        """Read one more batch, if one is due. Returns whether one was read."""
        if not self._left or len(self.coming) > self._depth:
            return False
        began = time.perf_counter()
        element = next(iterator, None)
        self.seconds += time.perf_counter() - began
        if element is None:
            self._left = 0
            return False
        self._left -= 1
        batch = self.structure.flatten(element)
        self.coming.append(batch)
        if not self._depth:
            self._depth = int(np.clip(_AHEAD_BYTES // max(batch.nbytes, 1), 2, _MOST_AHEAD))
        return True

    def take(self) -> WholeBatch:
        batch = self.coming.popleft()
        for array in batch.arrays:
            self.checksum = google_crc32c.extend(self.checksum, bytes_of(array))
        return batch


def size_of(array: Array) -> int:
    return sum(map(len, array.flat)) if array.dtype == object else array.nbytes


def _as_array(tensor: tf.Tensor) -> Array:
    value = on_host(tensor)
    return np.asarray(value, object if tensor.dtype == tf.string else None)


def _stands_for_none(spec: tf.TypeSpec) -> bool:
    """Keras gives an input that is None as an empty optional."""
    return isinstance(spec, tf.OptionalSpec) or spec.value_type is type(None)
