"""Copying one file of a run to this machine, a piece at a time, and on from where it broke off."""

from __future__ import annotations

import hashlib
import os
import shutil
from pathlib import Path
from typing import IO

from orchestrator.remote import pieces
from orchestrator.remote.head_store import HeadStore
from orchestrator.storage.object_store import ObjectStore
from orchestrator.storage.store import DiskStore, Store, cannot_write

_PARTIAL = ".partial"  # the folder of the files that have not yet come whole


class Copier:
    def __init__(self, source: Store, folder: str) -> None:
        self._source = source
        self._folder = Path(folder)
        self._partials = DiskStore(str(self._folder / _PARTIAL))

    def copy(self, name: str, is_appended: bool = False, checksum: str | None = None) -> bool:
        """Returns False, and copies nothing, if the file is missing or lacks that checksum.

        `is_appended` is for what `Store.read_appended` reads. Only other files are synced.
        """
        target = self._folder / name
        partial = Path(self._partials.location, _key(name))
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("a+b") as file:
                is_whole = self._fill(name, file, target, is_appended)
                if is_whole and checksum:
                    is_whole = pieces.digest_of_start(file, file.tell()) == checksum
                if is_whole and not is_appended:
                    file.flush()
                    os.fsync(file.fileno())
            if is_whole:
                target.parent.mkdir(parents=True, exist_ok=True)
                partial.replace(target)
            else:
                partial.unlink()
        except OSError as error:
            raise cannot_write(target, error) from error
        return is_whole

    def finish(self) -> None:
        self._partials.delete("")

    def _fill(self, name: str, file: IO[bytes], target: Path, is_appended: bool) -> bool:
        """`file` holds whatever an earlier fetch left of this one."""
        if isinstance(self._source, ObjectStore):
            exists = self._fill_from_bucket(self._source, name, file)
            if is_appended:  # a live run's last lines are in segments, and not yet in the object
                file.write(self._source.read_appended(name, file.tell()))
            return exists or file.tell() > 0
        if isinstance(self._source, HeadStore):
            if not file.tell() and target.is_file():  # the head says whether it is still the same
                _append(target, file)
            return self._source.download(name, file)
        pieces.start_over(file)
        original = Path(self._source.location, name)
        if original.is_file():
            _append(original, file)
        return original.is_file()

    def _fill_from_bucket(self, bucket: ObjectStore, name: str, file: IO[bytes]) -> bool:
        """A note beside the partial file says of which version of the object it is."""
        note = f"{_key(name)}.version"
        while True:
            version = bucket.version(name)
            if version is None or self._partials.read(note) != version.encode():
                pieces.start_over(file)
            if version is None:
                return False
            self._partials.write(note, version.encode(), durable=False)
            while len(piece := bucket.read(name, file.tell(), pieces.PIECE) or b"") == pieces.PIECE:
                file.write(piece)
            file.write(piece)
            took_one_request = file.tell() == len(piece) > 0
            if took_one_request or bucket.version(name) == version:
                return True


def _key(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()


def _append(path: Path, file: IO[bytes]) -> None:
    with path.open("rb") as original:
        shutil.copyfileobj(original, file)
