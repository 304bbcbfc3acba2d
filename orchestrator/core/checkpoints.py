"""Checkpoints in a run folder. One exists once its manifest does, and not before."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrator.core.errors import JobError, OrchError, listed
from orchestrator.core.roles import Files
from orchestrator.core.store import Store

FORMAT = 1
MANIFEST = "manifest.json"


class Damaged(OrchError):
    """A checkpoint's files are not what its manifest says."""


@dataclass(frozen=True)
class Checkpoint:
    step: int
    progress: dict[str, Any]  # the driver's own state
    files: Files


class Checkpoints:
    def __init__(self, store: Store) -> None:
        self._store = store

    @staticmethod
    def folder(step: int) -> str:
        return f"checkpoints/step-{step}"

    def steps(self) -> list[int]:
        return [s for s in self._folders() if MANIFEST in self._store.names(self.folder(s))]

    def write(self, checkpoint: Checkpoint) -> None:
        """Writing a step again is safe: its files are the same, so only the manifest changes."""
        folder = self.folder(checkpoint.step)
        for name, data in checkpoint.files.items():
            self._store.write(f"{folder}/{name}", data)
        files = {name: _sha256(data) for name, data in checkpoint.files.items()}
        body = {"format": FORMAT, "step": checkpoint.step, "progress": checkpoint.progress,
                "files": files}  # fmt: skip
        manifest = body | {"sha256": _checksum(body)}
        self._store.write(f"{folder}/{MANIFEST}", json.dumps(manifest, indent=1).encode())

    def read(self, step: int) -> Checkpoint:
        folder = self.folder(step)
        manifest = self._manifest(folder)
        files = {}
        for name, checksum in manifest["files"].items():
            data = self._store.read(f"{folder}/{name}")
            if data is None or _sha256(data) != checksum:
                problem = "is missing" if data is None else "doesn't match its checksum"
                raise Damaged(f"{folder} is damaged: {name} {problem}")
            files[name] = data
        return Checkpoint(step, manifest["progress"], files)

    def latest(self, skipped: Callable[[int, Damaged], None]) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        for step in reversed(self.steps()):
            try:
                return self.read(step)
            except Damaged as damage:
                skipped(step, damage)
        return None

    def at(self, step: int) -> Checkpoint:
        if step not in (steps := self.steps()):
            kept = listed(map(str, steps)) or "none"
            raise JobError(f"there is no checkpoint at step {step}. The run has: {kept}.")
        return self.read(step)

    def set_aside(self, step: int) -> None:
        """Stop counting a damaged checkpoint. Its files stay until the run is past that step."""
        self._store.delete(f"{self.folder(step)}/{MANIFEST}")

    def prune(self, keep: int, best: int | None) -> None:
        """Remove all but the newest `keep` and the best, and the remains of unfinished writes."""
        steps = self.steps()
        for step in self._folders():
            if step < steps[-1] and step not in (*steps[-keep:], best):
                self.set_aside(step)
                self._store.delete(self.folder(step))

    def _folders(self) -> list[int]:
        found = (re.fullmatch(r"step-(\d+)", name) for name in self._store.names("checkpoints"))
        return sorted(int(match[1]) for match in found if match)

    def _manifest(self, folder: str) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads(self._store.read(f"{folder}/{MANIFEST}") or b"")
            whole = manifest.pop("sha256") == _checksum(manifest)
        except (ValueError, KeyError, TypeError, AttributeError):
            whole = False
        if not whole:
            raise Damaged(f"{folder} is damaged: its manifest can't be read")
        if manifest["format"] > FORMAT:
            raise JobError(f"{folder} was written by a newer orch. Upgrade to read it.")
        return manifest


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(body: dict[str, Any]) -> str:
    return _sha256(json.dumps(body, sort_keys=True).encode())
