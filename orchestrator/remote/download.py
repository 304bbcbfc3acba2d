"""Copying a file of any size from a cluster's head, over a link that may drop."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, TypeVar

from orchestrator.errors import OrchError, RunFailed, Unreachable
from orchestrator.remote import pieces, wire
from orchestrator.remote.cluster import Call, Cluster
from orchestrator.storage.store import cannot_write

T = TypeVar("T")

_PATIENCE = 120  # seconds for which the cluster may stay out of reach
_PAUSE = 1.0  # seconds between two tries


def download(cluster: Cluster, path: str, file: IO[bytes]) -> bool:
    """Make `file` a copy of the one at that path on the head. Returns False if there is none.

    `file` is open for appending. It may hold the start of the file, or of an earlier version.
    """
    if file.tell() < pieces.PIECE:  # reading so little again is quicker than starting a Ray job
        with suppress(Unreachable):
            return _read_whole(cluster, path, file)
    try:
        return _read_rest(cluster, path, file)
    except RunFailed as error:
        if f"KeyError: '{wire.SEND_PIECES}'" not in str(error):
            raise
    warnings.warn(f"the cluster's orch is too old to resume {path}. It starts again.", stacklevel=2)
    return _read_whole(cluster, path, file)


def _read_whole(cluster: Cluster, path: str, file: IO[bytes]) -> bool:
    pieces.start_over(file)

    def write(data: bytes) -> None:
        try:
            file.write(data)
        except OSError as error:  # which the link would take for a drop
            raise cannot_write(f"the copy of {path}", error) from error

    return cluster.stream(path, write)


def _read_rest(cluster: Cluster, path: str, file: IO[bytes]) -> bool:
    held = file.tell()
    digest = pieces.digest_of_start(file, held)
    call = _patiently(lambda: cluster.submit(wire.SEND_PIECES, path=path, held=held, digest=digest))
    offset = _patiently(call.answer)
    if offset is None:
        return False
    try:
        if offset != held:
            pieces.start_over(file)
        while piece := _read_piece(cluster, call, file.tell()):
            file.write(piece)
    finally:
        with suppress(OrchError):  # with no word from us, the job ends by itself
            call.tell(None)
    return True


def _read_piece(cluster: Cluster, call: Call, offset: int) -> bytes:
    _patiently(partial(call.tell, offset))
    length = _patiently(call.answer)
    if not length:
        return b""
    piece = _patiently(partial(cluster.read, f"{wire.CALLS}/{call.id}/{wire.FILE_PIECE}")) or b""
    if len(piece) != length:
        raise OrchError(f"{cluster.name} sent {len(piece)} of a piece's {length} bytes. Try again.")
    return piece


def _patiently(request: Callable[[], T]) -> T:
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return request()
        except Unreachable as error:
            if time.monotonic() > deadline:
                raise Unreachable(f"{error} `orch fetch` goes on from where it stopped.") from None
        time.sleep(_PAUSE)
