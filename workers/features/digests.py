"""What a run logs so that `orch verify` can tell at which step a replay departs from it.

Each turn gets a short checksum of its metric sums, which costs next to nothing. A digest of the
weights reads them all, so the larger they are, the further apart their digests are.
"""

from __future__ import annotations

import zlib

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.protocols import CHECKSUM_DIGITS, DIGEST_DIGITS
from workers.state import Weights

_BYTES_PER_STEP = 1 << 16  # of weights, for each step between two digests
# Hashing the weights takes less time than a step on a CPU, so with this many it costs about 1%.
_MOST_STEPS_APART = 64
_MOST_STEPS_APART_ON_GPU = 1024


class Digests:
    def __init__(self, weights: Weights, weight_bytes: int, is_on_gpu: bool) -> None:
        most = _MOST_STEPS_APART_ON_GPU if is_on_gpu else _MOST_STEPS_APART
        self._period = int(np.clip(weight_bytes // _BYTES_PER_STEP, 1, most))
        self._weights = weights
        self._checksums: list[str] = []
        self._step = 0  # which those lead up to

    def add(self, steps: range, sums: Array) -> None:
        """Note the metric sums of those steps, which have a row for each turn."""
        if steps.start != self._step:  # the state was loaded, or taken from a peer
            self._checksums = []
        self._step = steps.stop
        for row in sums if sums.size else ():
            plain = np.where(np.isnan(row), np.nan, row + 0.0)  # with one kind of NaN, and of zero
            checksum = zlib.crc32(plain.tobytes())
            self._checksums.append(f"{checksum:08x}"[:CHECKSUM_DIGITS])

    def take_checksums(self) -> str:
        """Those since the last call. A worker that has just joined lacks the first ones."""
        checksums, self._checksums = self._checksums, []
        return "".join(checksums)

    def of_weights(self, step: int, log_every: int) -> str:
        """A digest, if one has fallen due since the last log."""
        is_due = step // self._period > (step - log_every) // self._period
        return self._weights.fingerprint()[:DIGEST_DIGITS] if is_due else ""
