"""Copying a run from a cluster, or from an object store, to this machine."""

from __future__ import annotations

import os
import warnings

from orchestrator.api.locating import locate
from orchestrator.bundle import script_files
from orchestrator.errors import JobError
from orchestrator.references import child, is_uri
from orchestrator.remote.copying import Copier
from orchestrator.runs import events
from orchestrator.runs.checkpoints import MANIFEST, SEGMENTS, Damaged
from orchestrator.runs.folder import GIVEN, MODEL, RUNS, RunFolder
from orchestrator.runs.history import ENDED

_UNFINISHED = ".fetching"  # marks a copy that was cut short, and may be overwritten
_FILES = ("job.yaml", GIVEN, MODEL)
_FOLDERS = ("code", "data", "summary", "logs", "tensorboard")


def fetch(folder: RunFolder, output: str | None) -> str:
    """Copy the run to `output`, or else into its local stub or `./runs`. Returns where it is."""
    # `folder` may itself be a fetched copy. That can be copied elsewhere, but not onto itself.
    source = folder if output else locate(folder, None, None)
    if output and is_uri(output):
        raise JobError(f"can't fetch to {output}. Name a folder on this machine.")
    is_local = os.path.isabs(source.location)
    default = source.location if is_local else child(RUNS, folder.about["id"])
    copy = RunFolder(output or default)
    if copy.location == source.location and not source.remote:
        return copy.location
    if source.remote and not source.exists():
        raise JobError("{cluster} no longer has {location}.".format(**source.remote))
    _check_free(copy, source)
    _copy(source, copy)
    return copy.location


def _check_free(copy: RunFolder, source: RunFolder) -> None:
    if copy.exists():
        is_same = all(copy.about[key] == source.about[key] for key in ("id", "created"))
        if (
            not is_same
            or copy.lease.is_held()
            or copy.history().attempts > source.history().attempts
        ):
            raise JobError(
                f"{copy.location} holds another run, or has gone on training since it was fetched. "
                "Choose another folder."
            )
    elif os.path.isfile(copy.location) or (
        copy.location != source.location and copy.store.names() and not copy.store.read(_UNFINISHED)
    ):
        raise JobError(f"{copy.location} holds other files. Choose another folder.")


def _copy(source: RunFolder, copy: RunFolder) -> None:
    """`run.json` and each manifest are written last, so a partial copy is never used."""
    store = source.store
    is_live = source.lease.is_held()
    copy.store.write(_UNFINISHED, b"1")
    copier = Copier(store, copy.location)
    for name in events.EVENTS, *(name for folder in _FOLDERS for name in store.files(folder)):
        copier.copy(name, is_appended=True)
    for name in _FILES:
        copier.copy(name)
    for step in source.checkpoints.steps():
        _copy_checkpoint(source, copy, step, copier)
    for number in store.names("trials"):
        if (trial := source.trial(int(number))).exists():
            _copy(trial, copy.trial(int(number)))
    for fit in source.fits():
        _copy(fit, copy.fit(fit.about["fit"]))
    for name in script_files.written(store) if source.is_script else []:
        copier.copy(name)
    copier.finish()
    events.repair(copy.store)
    if is_live and copy.history().state not in ENDED:
        copy.record("rollback", step=max(copy.checkpoints.steps(), default=0))
        copy.record("state", state="paused", reason="this is a copy of a run that was still live")
    copy.store.write("run.json", source.read("run.json"))
    copy.store.delete(_UNFINISHED)


def _copy_checkpoint(source: RunFolder, copy: RunFolder, step: int, copier: Copier) -> None:
    manifest = f"{source.checkpoints.folder(step)}/{MANIFEST}"
    if source.store.read(manifest) == copy.store.read(manifest):
        return
    try:
        checkpoint = source.checkpoints.read(step)
        held = set(copy.store.names(SEGMENTS))
        for checksum in checkpoint.shared_files - held:
            if not copier.copy(f"{SEGMENTS}/{checksum}", checksum=checksum):
                raise Damaged(f"{SEGMENTS} is damaged: {checksum} is missing or has changed")
    except Damaged as damage:
        if step in source.checkpoints.steps():  # else the run has just pruned it
            warnings.warn(f"{damage}. It is not fetched.", stacklevel=2)
        return
    copy.checkpoints.write(checkpoint)
