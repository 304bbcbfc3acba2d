"""Checkpoints in a run folder. A checkpoint exists only once its manifest is written.

Large state that changes slowly, such as a replay buffer, is stored in segments. These are files
named by their checksums, which checkpoints share. A large state of the workers is cut into pieces,
which are stored in the same way, so frozen weights are stored once.

An **interim** checkpoint bounds what the loss of a server costs. It adds only the servers' changes
to the segments of the one before, and soon gives way to the next. So it is kept apart, and only
a run that recovers reads it.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import JobError, OrchError, listed
from orchestrator.protocols import STATE, Files, Segment
from orchestrator.storage.store import Store

# Format 1 had no segments. Up to 2, every file was stored under its own name. Up to 3, no pieces.
FORMAT = 4
MANIFEST = "manifest.json"
SEGMENTS = "checkpoints/segments"
_INTERIM = "interim"


class Damaged(OrchError):
    """A checkpoint's files are not what its manifest says."""


Skipped = Callable[[int, Damaged], None]  # called with the step of each damaged checkpoint


@dataclass(frozen=True)
class Checkpoint:
    step: int
    progress: dict[str, Any]  # the driver's own state
    files: Files
    segments: list[Segment] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)  # joined, they are the workers' file
    is_interim: bool = False

    @property
    def shared_files(self) -> set[str]:
        """The checksums of its segments and pieces."""
        return {checksum for _, checksum in self.segments}.union(self.pieces)

    @property
    def digest(self) -> str:
        files = {name: _sha256(data) for name, data in self.files.items()}
        pieces = {"pieces": self.pieces} if self.pieces else {}
        return _checksum({"files": files, "segments": sorted(self.segments), **pieces})


class Checkpoints:
    def __init__(self, store: Store, kind: str = "step") -> None:
        self._store = store
        self._kind = kind

    @property
    def interim(self) -> Checkpoints:
        return Checkpoints(self._store, _INTERIM)

    def folder(self, step: int) -> str:
        return f"checkpoints/{self._kind}-{step}"

    def steps(self) -> list[int]:
        return list(filter(self.has_manifest, self.steps_among(self._store.names("checkpoints"))))

    def has_manifest(self, step: int) -> bool:
        return MANIFEST in self._store.names(self.folder(step))

    def steps_among(self, names: Iterable[str]) -> list[int]:
        """The steps of those folders of `checkpoints/` that are of this kind."""
        found = (re.fullmatch(rf"{self._kind}-(\d+)", name) for name in names)
        return sorted(int(match[1]) for match in found if match)

    def newest_step(self) -> int:
        """The step from which the run would go on."""
        return max([0, *self.steps(), *self.interim.steps()])

    def newest_progress(self) -> dict[str, Any]:
        """The driver's part of the checkpoint at `newest_step`. It is empty if there is none."""
        step = self.newest_step()
        kind = self if step in self.steps() else self.interim
        return dict(self._read_manifest(kind.folder(step))["progress"]) if step else {}

    def write_segments(self, segments: Files) -> None:
        for checksum, data in segments.items():
            self._store.write(f"{SEGMENTS}/{checksum}", data)

    def segment(self, checksum: str) -> bytes:
        return self._read_verified(SEGMENTS, checksum, checksum)

    def whole_state(self, checkpoint: Checkpoint) -> bytes:
        if checkpoint.pieces:
            return b"".join(map(self.segment, checkpoint.pieces))
        return checkpoint.files[STATE]

    def write(self, checkpoint: Checkpoint) -> None:
        """Write a checkpoint, whose segments and pieces must already be stored.

        A step may be written again with other content. Changed files then get new names, so the old
        checkpoint stays valid until the new manifest replaces it.
        """
        folder = self.folder(checkpoint.step)
        stored = self._store.names(SEGMENTS) if checkpoint.shared_files else []
        lacking = checkpoint.shared_files.difference(stored)
        if lacking:
            raise OrchError(
                f"{SEGMENTS}/{min(lacking)} is missing. It was deleted, or a node has a copy of "
                "the run's folder at the same path, and wrote there."
            )
        files = {name: _sha256(data) for name, data in checkpoint.files.items()}
        old = self._stored_checksums(folder)
        places = {}  # the name under which each file is stored
        for name, checksum in files.items():
            would_overwrite = name in old and old[name] != checksum
            places[name] = f"{checksum[:8]}.{name}" if would_overwrite else name
        for name, data in checkpoint.files.items():
            self._store.write(f"{folder}/{places[name]}", data)
        body = {
            "format": FORMAT,
            "step": checkpoint.step,
            "progress": checkpoint.progress,
            "files": files,
            "places": places,
            "segments": checkpoint.segments,
            "pieces": checkpoint.pieces,
        }
        manifest = body | {"sha256": _checksum(body)}
        self._store.write(f"{folder}/{MANIFEST}", json.dumps(manifest, indent=1).encode())
        for name in old.keys() - places.values():
            self._store.delete(f"{folder}/{name}")

    def read(self, step: int) -> Checkpoint:
        """Read and verify a checkpoint, except for its segments and pieces."""
        folder = self.folder(step)
        manifest = self._read_manifest(folder)
        places = manifest["places"]
        files = {
            name: self._read_verified(folder, places[name], checksum)
            for name, checksum in manifest["files"].items()
        }
        segments = [(unit, checksum) for unit, checksum in manifest["segments"]]
        is_interim = self._kind == _INTERIM
        return Checkpoint(
            step, manifest["progress"], files, segments, manifest["pieces"], is_interim
        )

    def read_whole(self, step: int) -> Checkpoint:
        """Like `read`, but verify its segments and pieces too."""
        checkpoint = self.read(step)
        if damage := self._first_damage(sorted(checkpoint.shared_files)):
            raise damage
        return checkpoint

    def latest(self, skipped: Skipped) -> Checkpoint | None:
        """Return the newest checkpoint whose files and pieces are intact, whatever its segments."""
        for checkpoint in self._intact_newest_first(skipped):
            if damage := self._first_damage(checkpoint.pieces):
                skipped(checkpoint.step, damage)
            else:
                return checkpoint
        return None

    def resumable(self, skipped: Skipped) -> Checkpoint | None:
        """Return the newest checkpoint whose files, pieces and segments are all intact."""
        lacking: dict[int, Damaged] = {}
        for checkpoint in self._intact_newest_first(skipped):
            if damage := self._first_damage(sorted(checkpoint.shared_files)):
                lacking[checkpoint.step] = damage
                continue
            for step, problem in lacking.items():
                skipped(step, problem)
            return checkpoint
        if lacking:  # starting over would throw good weights away, so let the user decide
            damage = lacking[max(lacking)]
            message = f"{damage}, and no checkpoint is whole. Put that file back to resume."
            if self.latest(lambda *_: None):
                message += " `orch eval` and `orch export` work without it."
            raise Damaged(message)
        return None

    def recover(self) -> tuple[Checkpoint | None, list[Damaged]]:
        """Return the checkpoint to resume from, and the errors of any newer, damaged ones.

        The damaged checkpoints are set aside.
        """
        errors: list[Damaged] = []
        newest = max(self.steps(), default=0)
        for step in [step for step in reversed(self.interim.steps()) if step > newest]:
            try:
                return self.interim.read_whole(step), errors
            except Damaged as damage:
                errors.append(damage)
                self.interim.set_aside(step)
        damaged: dict[int, Damaged] = {}
        checkpoint = self.resumable(damaged.__setitem__)
        for step in damaged:
            self.set_aside(step)
        return checkpoint, [*errors, *damaged.values()]

    def discard_after(self, step: int) -> None:
        """Set aside every later checkpoint."""
        for kind in self.interim, self:
            for later in [each for each in kind.steps() if each > step]:
                kind.set_aside(later)

    def at(self, step: int) -> Checkpoint:
        steps = self.steps()
        if step not in steps:
            kept = listed(map(str, steps)) or "none"
            raise JobError(f"there is no checkpoint at step {step}. The run has: {kept}.")
        return self.read(step)

    def choose(self, which: str | None, warnings: list[str]) -> Checkpoint:
        """Return the checkpoint that `which` names: `best`, `latest` or a step.

        With None, return the one that the run's model is made from. Damaged checkpoints that are
        skipped add to `warnings`.
        """
        if which and which.isdecimal():
            return self.at(int(which))
        if which and which not in ("best", "latest"):
            raise JobError(f"a checkpoint is best, latest or a step's number, not {which!r}.")
        latest = self.latest(lambda _, damage: warnings.append(f"{damage}. It is skipped."))
        if latest is None:
            raise JobError(" ".join([*warnings, "The run has no checkpoint to use yet."]))
        best = latest.progress["best"]
        kept = latest.progress.get("kept")
        if which == "best" and not (best or kept):
            raise JobError(
                "the run has no best checkpoint. A job names its metric in checkpoint.best."
            )
        if which == "latest":
            return latest
        chosen = (best or kept) if which == "best" else kept
        if chosen and chosen["step"] != latest.step:
            return self.at(chosen["step"])
        return latest

    def set_aside(self, step: int) -> None:
        """Delete a checkpoint's manifest. Its files stay until `prune` passes that step."""
        self._store.delete(f"{self.folder(step)}/{MANIFEST}")

    def prune(self, keep: int, spared: Collection[int]) -> None:
        """Delete all checkpoints but the newest `keep` and the `spared` steps.

        An interim one is kept only while it is the newest of all. The leftovers of unfinished
        writes, and segments that no checkpoint uses, are deleted too.
        """
        names = self._store.names("checkpoints")
        steps = list(filter(self.has_manifest, self.steps_among(names)))
        interim = list(filter(self.interim.has_manifest, self.interim.steps_among(names)))
        newest = max([*steps, *interim])
        kept_interim = set() if newest in steps else {newest}
        kept = {self: {*steps[-keep:], *spared}, self.interim: kept_interim}
        for kind, kept_steps in kept.items():
            for step in kind.steps_among(names):
                if step <= newest and step not in kept_steps:
                    kind.set_aside(step)
                    self._store.delete(kind.folder(step))
        unused = set(self._store.names(SEGMENTS))
        if not unused:
            return
        for folder in (kind.folder(step) for kind, each in kept.items() for step in each):
            with suppress(Damaged):
                manifest = self._read_manifest(folder)
                unused -= {checksum for _, checksum in manifest["segments"]}
                unused -= set(manifest["pieces"])
        for checksum in unused:
            self._store.delete(f"{SEGMENTS}/{checksum}")

    def _intact_newest_first(self, skipped: Skipped) -> Iterator[Checkpoint]:
        for step in reversed(self.steps()):
            try:
                yield self.read(step)
            except Damaged as damage:
                skipped(step, damage)

    def _first_damage(self, checksums: Iterable[str]) -> Damaged | None:
        try:
            for checksum in checksums:
                self.segment(checksum)
        except Damaged as damage:
            return damage
        return None

    def _read_verified(self, folder: str, name: str, checksum: str) -> bytes:
        data = self._store.read(f"{folder}/{name}")
        if data is None or _sha256(data) != checksum:
            problem = "is missing" if data is None else "doesn't match its checksum"
            raise Damaged(f"{folder} is damaged: {name} {problem}")
        return data

    def _stored_checksums(self, folder: str) -> dict[str, str]:
        """Return the checksum of each file that the folder's checkpoint uses, by stored name."""
        try:
            manifest = self._read_manifest(folder)
        except Damaged:
            return {}
        return {manifest["places"][name]: checksum for name, checksum in manifest["files"].items()}

    def _read_manifest(self, folder: str) -> dict[str, Any]:
        try:
            manifest: dict[str, Any] = json.loads(self._store.read(f"{folder}/{MANIFEST}") or b"")
            is_intact = manifest.pop("sha256") == _checksum(manifest)
        except (ValueError, KeyError, TypeError, AttributeError):
            is_intact = False
        if not is_intact:
            raise Damaged(f"{folder} is damaged: its manifest can't be read")
        if manifest["format"] > FORMAT:
            raise JobError(f"{folder} was written by a newer orch. Upgrade to read it.")
        places = {name: name for name in manifest["files"]}
        return {"places": places, "segments": [], "pieces": []} | manifest


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(body: dict[str, Any]) -> str:
    return _sha256(json.dumps(body, sort_keys=True).encode())
