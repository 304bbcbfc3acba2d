"""The files that travel with a script to a cluster, and those that it writes there.

A script names its data in its code, so its whole working folder is sent, and its own folder too.
"""

from __future__ import annotations

import io
import json
import os
import tarfile
from pathlib import Path

from orchestrator.bundle import inclusion, shipment
from orchestrator.storage.store import Store

FOLDER = "files"  # within the script's run
_UPLOADED = "uploaded.json"  # the size and the time of each file, as it was unpacked
_UNCHANGED = "unchanged.json"  # those of them that the script has left as they were


def to_send(script: Path, include: list[str], exclude: list[str]) -> tuple[Path, dict[Path, int]]:
    """The folder that holds all the files, and each file's size."""
    here = Path.cwd()
    paths = {script, *inclusion.included(here, [".", *include], exclude)}
    if not script.is_relative_to(here):
        paths.update(inclusion.included(script.parent, ["."], exclude))
    root = Path(os.path.commonpath([here, *(path.parent for path in paths)]))
    return root, {path: path.stat().st_size for path in sorted(paths)}


def pack(root: Path, paths: list[Path]) -> bytes:
    return shipment.tar_of((str(path.relative_to(root)), path) for path in paths)


def unpack(archive: bytes, store: Store) -> None:
    folder = Path(store.location, FOLDER)
    shipment.unpack(archive, folder)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        versions = {name: _version(folder / name) for name in tar.getnames()}
    store.write(_UPLOADED, json.dumps(versions).encode())
    note_unchanged(store)


def note_unchanged(store: Store) -> None:
    """Call this on the cluster, when the script ends."""
    if uploaded := store.read(_UPLOADED):
        folder = Path(store.location, FOLDER)
        versions = json.loads(uploaded)
        names = [name for name in versions if _version(folder / name) == versions[name]]
        store.write(_UNCHANGED, json.dumps(names).encode())


def written(store: Store) -> list[str]:
    """The files that the script has made or changed, by their names in its run."""
    unchanged = {f"{FOLDER}/{name}" for name in json.loads(store.read(_UNCHANGED) or "[]")}
    names = store.files(FOLDER)
    return [name for name in names if name not in unchanged and "/__pycache__/" not in name]


def _version(path: Path) -> list[int] | None:
    return [path.stat().st_size, path.stat().st_mtime_ns] if path.is_file() else None
