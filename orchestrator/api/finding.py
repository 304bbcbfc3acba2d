"""Opening a run by its name, and listing runs, on this machine or on a cluster."""

from __future__ import annotations

import os
import warnings

from orchestrator.api import locating
from orchestrator.api.addresses import Location, named_remote
from orchestrator.api.run import Run
from orchestrator.errors import JobError, Unreachable
from orchestrator.references import is_uri
from orchestrator.runs.folder import FIT, RUNS, RunFolder


def get_run(run: Location, *, address: str | None = None, cluster: Location | None = None) -> Run:
    """A run, by its folder or URI, or by its id under `./runs` or on the cluster that is named."""
    return Run(_or_fetched_copy(folder_of(run, address, cluster)))


def list_runs(
    location: Location = RUNS, *, address: str | None = None, cluster: Location | None = None
) -> list[Run]:
    """The runs directly under a folder or URI, or on the cluster that is named; oldest first.

    One that can't be opened is left out, with a warning that names it.
    """
    runs, problems = survey(location, named_remote(address, cluster))
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return runs


def survey(location: Location, remote: str | None = None) -> tuple[list[Run], list[str]]:
    """The runs that `list_runs` gives, and what is wrong with each that it leaves out."""
    if remote:
        folders, problems = locating.on_cluster(remote)
    else:
        folders, problems = locating.under(os.fspath(location))
    runs = [Run(_or_fetched_copy(folder)) for folder in folders]
    return sorted(runs, key=lambda run: run.folder.about["created"]), problems


def folder_of(run: Run | Location, address: str | None, cluster: Location | None) -> RunFolder:
    """The run's own folder, and never a fetched copy that stands in for it."""
    return locating.locate(run.folder if isinstance(run, Run) else run, address, cluster)


def folder_to_resume(
    run: Run | Location, address: str | None, cluster: Location | None
) -> RunFolder:
    """Like `folder_of`. But a fit can go on only within its script, so it stands for that."""
    folder = folder_of(run, address, cluster)
    if not folder.is_fit:
        return folder
    if fit := FIT.fullmatch(folder.location):
        return locating.locate(fit["script"] + fit["options"], address, cluster)
    raise JobError(f"{folder.location} is one fit of a script. Resume the script's own run.")


def _or_fetched_copy(folder: RunFolder) -> RunFolder:
    """If the cluster or its run is gone, fall back on a copy that was fetched earlier."""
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
