"""Files in pieces, so that a download goes on where it broke off.

Ray serves only whole files, so the gateway copies one piece at a time to a file of its own.
`download.py` is the client's side.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from orchestrator.errors import OrchError
from orchestrator.remote import wire
from orchestrator.storage.store import DiskStore

PIECE = 16 << 20  # bytes


def digest_of_start(file: IO[bytes], length: int) -> str:
    """The SHA-256 of a file's first bytes."""
    digest = hashlib.sha256()
    file.seek(0)
    while length and (data := file.read(min(length, PIECE))):
        digest.update(data)
        length -= len(data)
    return digest.hexdigest()


def start_over(file: IO[bytes]) -> None:
    file.seek(0)
    file.truncate()


def serve(
    path: Path,
    held: int,
    digest: str,
    outbox: Path,
    answer: Callable[[object], None],
    offsets: Iterable[int],
) -> None:
    """The client holds `held` bytes with that digest.

    The first answer is the offset from which it must read, or None if the file is gone. Each later
    one is the length of the piece that it asked for, which is then in `outbox`.
    """
    store = DiskStore(str(outbox))
    try:
        # It stays open, so that all pieces are of one version even if the run replaces the file.
        file = path.open("rb")
    except FileNotFoundError:
        answer(None)
        return
    except OSError as error:
        raise OrchError(f"the head can't read {path}: {error.strerror}.") from None
    with file:
        answer(held if digest_of_start(file, held) == digest else 0)
        for offset in offsets:
            file.seek(offset)
            piece = file.read(PIECE)
            store.write(wire.FILE_PIECE, piece, durable=False)
            answer(len(piece))
    store.delete(wire.FILE_PIECE)
