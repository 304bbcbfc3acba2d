"""The archive of code and local data that a job takes to a cluster, and that its run keeps.

Each file keeps its absolute path in the archive, which is unpacked into a folder of the driver's
cache. So the job's own paths work once that folder is put before them.
"""

from __future__ import annotations

import hashlib
import io
import json
import tarfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.storage.store import Store, open_store

FORMAT = 1
ABOUT = "shipped.json"
ARCHIVE = "shipped.tar"


def pack(paths: Iterable[str], texts: Mapping[str, bytes]) -> bytes:
    """Build a tar of the files at `paths`, and of `texts`, which have been read already.

    Equal files give an equal archive.
    """
    names = sorted({*paths, *texts})
    return tar_of((name.lstrip("/"), texts.get(name, Path(name))) for name in names)


def tar_of(members: Iterable[tuple[str, bytes | Path]]) -> bytes:
    """Build a tar, given each member's name, and its bytes or the file that has them."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in members:
            try:
                add(tar, name, content.read_bytes() if isinstance(content, Path) else content)
            except OSError as error:
                raise JobError(f"can't read {content!s}: {error.strerror}.") from None
    return archive.getvalue()


def add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def unpack(archive: bytes, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")


@dataclass(frozen=True)
class Shipment:
    """The description of a run's archive, as stored in `shipped.json`."""

    sha256: str
    sources: list[str]  # the job's data sources that are in the archive
    holder: str  # the folder that has the archive: the run's own, or its sweep's
    format: int = FORMAT

    @classmethod
    def of(cls, archive: bytes, sources: list[str], holder: str) -> Shipment:
        return cls(hashlib.sha256(archive).hexdigest(), sources, holder)

    @classmethod
    def read(cls, store: Store) -> Shipment | None:
        about = store.read(ABOUT)
        return cls(**json.loads(about)) if about else None

    def write(self, store: Store) -> None:
        store.write(ABOUT, json.dumps(asdict(self), indent=1).encode())

    def unpacked_folder(self, store: Store) -> str:
        """Unpack the archive into this machine's cache, if needed, and return that folder."""
        from orchestrator.storage.cache import cached

        def write(folder: Path) -> None:
            archive = store.read(ARCHIVE) or open_store(self.holder).read(ARCHIVE) or b""
            if hashlib.sha256(archive).hexdigest() != self.sha256:
                raise JobError(f"{ARCHIVE} of {self.holder} is missing or damaged.")
            unpack(archive, folder)

        return cached(["shipment", self.sha256], write, str)
