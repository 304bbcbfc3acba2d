"""Reading NumPy's `.npz` archives."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import IO

import numpy as np
import pyarrow as pa

from orchestrator.formats.arrays import check_lengths, to_arrow
from orchestrator.formats.files import File


class NpzReader:
    """Reads each array as a column. They are streamed together, so none need fit in memory."""

    def __init__(self, file: File, chunk_bytes: int) -> None:
        self._name = file.name
        self._chunk_bytes = chunk_bytes
        self._archive = zipfile.ZipFile(file.open())

    def names(self) -> list[str]:
        members = self._archive.namelist()
        return [name.removesuffix(".npy") for name in members if name.endswith(".npy")]

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        with ExitStack() as stack:
            opened = {n: stack.enter_context(self._archive.open(f"{n}.npy")) for n in columns}
            arrays = {name: _NpyStream(name, stream) for name, stream in opened.items()}
            lengths = {name: array.shape[0] for name, array in arrays.items()}
            check_lengths(lengths, self._name)
            step = max(1, self._chunk_bytes // sum(array.row_bytes for array in arrays.values()))
            for start in range(0, lengths[columns[0]], step):
                yield pa.table({name: array.rows(start, step) for name, array in arrays.items()})


class _NpyStream:
    """Reads the rows of one `.npy` array in order."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        npy = np.lib.format
        if npy.read_magic(stream) == (1, 0):
            read_header = npy.read_array_header_1_0
        else:
            read_header = npy.read_array_header_2_0
        self.shape, is_fortran_order, self._dtype = read_header(stream)
        if self._dtype.hasobject or not self.shape:
            raise ValueError(f"{name!r} is not an array of rows of numbers or text")
        self.row_bytes = max(1, self._dtype.itemsize * math.prod(self.shape[1:]))
        self._stream = stream
        self._whole = None
        if is_fortran_order:  # rows are not contiguous, so the whole array must be read at once
            self._whole = np.frombuffer(stream.read(), self._dtype).reshape(self.shape, order="F")

    def rows(self, start: int, count: int) -> pa.Array:
        """Return the next `count` rows. `start` must be the number of rows read so far."""
        if self._whole is not None:
            return to_arrow(self._whole[start : start + count])
        flat = np.frombuffer(self._stream.read(count * self.row_bytes), self._dtype)
        return to_arrow(flat.reshape(min(count, self.shape[0] - start), *self.shape[1:]))
