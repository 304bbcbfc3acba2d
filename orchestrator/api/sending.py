"""Starting runs on a remote cluster. The gateway on its head then calls `launch`."""

from __future__ import annotations

import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from orchestrator.api.job import Job
from orchestrator.api.job_bundle import JobBundle
from orchestrator.api.run import Run
from orchestrator.bundle import script_files
from orchestrator.errors import JobError
from orchestrator.protocols import RUN_FORMAT
from orchestrator.references import child, is_uri, is_url
from orchestrator.remote import wire
from orchestrator.remote.cluster import Cluster, cluster_at
from orchestrator.remote.folder import RemoteFolder
from orchestrator.runs.folder import RUNS, RunFolder, new_id
from orchestrator.spec import jobfile
from orchestrator.spec.job import Spec
from orchestrator.spec.jobfile import Overrides
from orchestrator.spec.keys import Shipping
from orchestrator.storage.store import DiskStore, cannot_write


def submit(job: Job, id_: str, output: str | None, name: str) -> Run:
    """Send a job to the cluster `name`.

    A URI in `output` is where the run is stored. A local `output` gets the run's stub: a small file
    that records where the run is.
    """
    cluster = cluster_at(name)
    if output:
        output = output.removeprefix("file://")
    stub = output if output and not is_uri(output) else None
    existing = _stub_at(stub, name) if stub else None
    bundle = JobBundle.to_send(job, existing.format if existing else RUN_FORMAT)
    cluster.check_ray()
    _check_writable(stub or RUNS)
    location: str | None
    if existing:
        location = existing.there
    elif stub:
        location = None  # the gateway chooses a folder on the head
    else:
        location = output
    has_pickles = any(each.endswith(".pkl") for each in job.spec.functions().values())
    answer = cluster.call(
        "submit", bundle.packed(), id_=id_, location=location, versions=versions(has_pickles)
    )
    return _write_stub(cluster, answer["location"], answer["about"], stub)


def submit_script(spec: Spec, output: str | None, name: str) -> Run:
    """Send a script with its files to the cluster `name`. `output` gets the run's stub."""
    assert spec.script and spec.script.path
    if is_uri(output or "") or is_uri(spec.cluster.storage or ""):
        raise JobError(
            "on a cluster, a script works in its run's folder, which must be on the head's disk. "
            "For one that outlives the head, mount a volume there, and name it in cluster.storage."
        )
    cluster = cluster_at(name)
    existing = _stub_at(output, name) if output else None
    script, patterns = Path(spec.script.path), spec.code or Shipping()
    root, sizes = script_files.to_send(script, patterns.include or [], patterns.exclude or [])
    if (total := sum(sizes.values())) > wire.LIMIT:
        raise JobError(
            f"{total >> 20:,} MiB of files would be uploaded with the script, and the limit is "
            f"{wire.LIMIT >> 20} MiB. The largest is {max(sizes, key=sizes.__getitem__)}. Leave "
            "files out with --set code.exclude=[PATTERN], and read large data from an object store."
        )

    def there(path: Path) -> str:
        return str(script_files.FOLDER / path.relative_to(root))

    moved = spec.replace("script", path=there(script), folder=there(Path.cwd()))
    moved = moved.replace("script", name=os.path.relpath(script))
    files = {
        "spec": jobfile.dump(moved.values()).encode(),
        "archive": script_files.pack(root, [*sizes]),
    }
    cluster.check_ray()
    _check_writable(output or RUNS)
    answer = cluster.call(
        "script",
        files,
        id_=new_id(spec.name),
        location=existing.there if existing else None,
        versions=versions(has_pickles=False),
    )
    return _write_stub(cluster, answer["location"], answer["about"], output)


def resume(folder: RunFolder, overrides: Overrides, address: str | None) -> Run:
    assert isinstance(folder, RemoteFolder)
    if address and not is_url(address):
        raise JobError(f"this run is on {folder.cluster.name}. To move it, `orch fetch -o DIR`.")
    changes = jobfile.dump(jobfile.parse_overrides(overrides))
    folder.cluster.check_ray()
    folder.cluster.call(
        "resume", location=folder.there, overrides=changes, versions=versions(has_pickles=False)
    )
    if "/trials/" in folder.there:  # a trial is reached through its sweep's stub
        return Run(folder)
    stub = folder.location if os.path.isabs(folder.location) else None
    return _write_stub(folder.cluster, folder.there, folder.about, stub)


def _write_stub(cluster: Cluster, there: str, about: dict[str, Any], stub: str | None) -> Run:
    folder = RemoteFolder(cluster, there, DiskStore(stub or child(RUNS, about["id"])).location)
    folder.about = about
    folder.write_stub()
    return Run(folder)


def _stub_at(location: str, cluster: str) -> RemoteFolder | None:
    store = DiskStore(location)
    existing = RemoteFolder.of_stub(location, cluster)
    if not existing and (os.path.isfile(store.location) or store.names()):
        raise JobError(f"{store.location} holds files, and no remote run. Choose another folder.")
    return existing


def _check_writable(folder: str) -> None:
    """Check before the run starts that its stub can be written."""
    try:
        os.makedirs(DiskStore(folder).location, exist_ok=True)
    except OSError as error:
        raise cannot_write(folder, error) from error


def versions(has_pickles: bool) -> dict[str, str]:
    """Return the versions that the cluster must match. Pickled code also needs the same Python."""
    python = {"Python": "{}.{}".format(*sys.version_info)} if has_pickles else {}
    return {name: version(name) for name in ("orch", "Keras", "TensorFlow")} | python
