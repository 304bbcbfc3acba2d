"""From what users call a run (its folder, its URI or its id) to the run, here or on a cluster."""

from __future__ import annotations

import os
import re
import warnings

from orchestrator.api.addresses import Location, named_remote
from orchestrator.api.run import Run
from orchestrator.core.errors import JobError, Unreachable, nearest
from orchestrator.core.folder import RUNS, STUB, RunFolder
from orchestrator.core.references import child, is_uri


def get_run(run: Location, *, address: str | None = None, cluster: Location | None = None) -> Run:
    """A run, by its folder or URI, or by its id under `./runs` or on the cluster that is named."""
    return Run(_or_its_copy(folder_of(run, address, cluster)))


def list_runs(
    location: Location = RUNS, *, address: str | None = None, cluster: Location | None = None
) -> list[Run]:
    """The runs directly under a folder or URI, or on the cluster that is named; oldest first."""
    remote = named_remote(address, cluster)
    folders = _on(remote) if remote else _under(os.fspath(location))
    runs = [Run(_or_its_copy(folder)) for folder in folders]
    return sorted(runs, key=lambda run: run.folder.about["created"])


def folder_of(run: Run | Location, address: str | None, cluster: Location | None) -> RunFolder:
    """The run's own folder, and never a fetched copy that stands in for it."""
    remote = named_remote(address, cluster)
    if isinstance(run, Run) and run.folder.remote and not remote:
        return run.folder
    name = run.output if isinstance(run, Run) else os.fspath(run)
    if folder := _at(name, remote):
        return folder
    known = [] if is_uri(name) else _under(RUNS)
    for folder in known:
        if name in (folder.about["id"], os.path.basename(folder.location)):
            return _at(folder.location, remote) or folder
    for folder in (there := _on(remote) if remote else []):
        if name == folder.location:
            return folder
    ids = [folder.about["id"] for folder in [*known, *there]]
    raise JobError(f"there is no run {name!r}. {nearest(os.path.basename(name), ids)}".strip())


def _at(location: str, remote: str | None) -> RunFolder | None:
    trial = re.fullmatch(r"(.+)/trials/(\d+)/?", location)
    if trial and not is_uri(location) and os.path.isfile(child(trial[1], STUB)):
        return (sweep := _at(trial[1], remote)) and sweep.trial(int(trial[2]))
    if not is_uri(location) and os.path.isfile(child(os.path.expanduser(location), STUB)):
        from orchestrator.remote.folder import RemoteFolder

        return RemoteFolder.of_stub(location, remote)
    if not (folder := RunFolder(location)).exists():
        return None
    if not remote:
        return folder
    if not is_uri(folder.location):
        raise JobError(f"{location} is on this machine's disk, where {remote} can't read it.")
    from orchestrator.remote.cluster import cluster_at
    from orchestrator.remote.folder import RemoteFolder

    return RemoteFolder(cluster_at(remote), location, location)


def _under(location: str) -> list[RunFolder]:
    store, folders = RunFolder(location).store, []
    for name in store.names():
        try:
            if (folder := _at(child(store.location, name), None)) and folder.about:
                folders.append(folder)
        except JobError as error:
            warnings.warn(str(error), stacklevel=3)
    return folders


def _on(remote: str) -> list[RunFolder]:
    from orchestrator.remote.cluster import cluster_at
    from orchestrator.remote.folder import runs_on

    return [folder for folder in runs_on(cluster_at(remote)) if folder.exists()]


def _or_its_copy(folder: RunFolder) -> RunFolder:
    """What was fetched stays of use when its cluster is gone."""
    if not folder.remote or is_uri(folder.location) or not RunFolder(folder.location).exists():
        return folder
    try:
        if folder.exists():
            return folder
        why = f"{folder.remote['cluster']} no longer has this run."
    except Unreachable as error:
        why = str(error)
    warnings.warn(f"using the fetched copy of {folder.about['id']}, as {why}", stacklevel=3)
    return RunFolder(folder.location)
