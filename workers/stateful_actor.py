"""The base of actors that save their own state, in segments. See `StatefulActor`."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator

from orchestrator import machine
from orchestrator.protocols import Saved
from orchestrator.references import is_uri
from orchestrator.runs.folder import RunFolder
from workers.actor import BaseRole
from workers.failures import reports_errors

# The unit that a segment belongs to, its checksum, and its bytes, or None if already stored.
Segment = tuple[int, str, bytes | None]


def with_checksum(unit: int, segment: bytes) -> Segment:
    return unit, hashlib.sha256(segment).hexdigest(), segment


class BaseStatefulActor(BaseRole):
    _saving: Iterator[Saved]

    def node(self) -> tuple[str, int]:
        """The name of this actor's node, and its memory in bytes."""
        return os.uname().nodename, machine.memory()

    @reports_errors
    def save(self) -> None:
        self._saving = self._write_or_yield(self._snapshot())

    @reports_errors
    def save_changes(self) -> None:
        self._saving = self._write_or_yield(self._snapshot_of_changes())

    @reports_errors
    def collect(self, with_files: bool) -> Saved:
        return next(self._saving)

    def _snapshot(self) -> Iterator[Segment]:
        """Capture the state as it is now. The iterator is consumed later, on another thread."""
        raise NotImplementedError

    def _snapshot_of_changes(self) -> Iterator[Segment]:
        """A subclass overrides this, unless its every snapshot builds on the one before."""
        return self._snapshot()

    def _write_or_yield(self, pieces: Iterator[Segment]) -> Iterator[Saved]:
        """Write the segments to the run's folder, or yield them if only the driver can reach it."""
        folder = RunFolder(self._setup.folder)
        segments = []
        is_reachable = is_uri(folder.location) or folder.exists()
        for unit, checksum, segment in pieces:
            segments.append((unit, checksum))
            if segment and is_reachable:
                folder.checkpoints.write_segments({checksum: segment})
            elif segment:
                yield Saved("", {checksum: segment}, more=True)
        yield Saved("", {}, segments)
