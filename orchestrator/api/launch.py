"""Starting new runs, and resuming runs from a checkpoint."""

from __future__ import annotations

import atexit
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from orchestrator.api import compatibility, scripts, sending
from orchestrator.api.addresses import Location, find_joinable, find_remote
from orchestrator.api.finding import folder_to_resume
from orchestrator.api.job import Job
from orchestrator.api.job_bundle import JobBundle
from orchestrator.api.leasing import leased_within
from orchestrator.api.run import Run
from orchestrator.driver.plan import with_arithmetic
from orchestrator.driver.progress import direction
from orchestrator.errors import JobError
from orchestrator.protocols import RUN_FORMAT
from orchestrator.references import child
from orchestrator.runs.folder import ASKED_SPEC, RUNS, RunFolder, check_free, new_id
from orchestrator.runs.history import ENDED
from orchestrator.runtime import processes
from orchestrator.runtime.classes import can_preload, check_local_workers
from orchestrator.spec.job import Spec
from orchestrator.spec.jobfile import Overrides
from orchestrator.tracking.tracker import catch_up, destination

_EXIT_TIMEOUT = 15  # seconds to wait for the processes of an ended run to exit
# The runs that pause when this program exits: (folder, supervisor, pid of the starting process).
_attached: list[tuple[RunFolder, subprocess.Popen[bytes], int]] = []


def submit(
    job: Job,
    output: Location | None = None,
    *,
    address: str | None = None,
    cluster: Location | None = None,
    detach: bool = False,
) -> Run:
    """Start a run, and return at once. The same job, sent to the same `output`, is resumed.

    A URL in `address`, or a file for `ray up` in `cluster`, sends it to that cluster. Any other run
    pauses when this program ends, unless `detach` is set. Any `sweep` section is left out.
    """
    return _launch(job.without_sweep(), output, address, cluster, detach)


def sweep(
    job: Job,
    output: Location | None = None,
    *,
    address: str | None = None,
    cluster: Location | None = None,
    detach: bool = False,
) -> Run:
    """Like `submit`, but search the job's `sweep` section. The best trial gives the model."""
    if not (search := job.spec.sweep):
        example = "sweep: {metric: loss, space: {hparams.lr: {log_uniform: [1e-4, 1e-1]}}}"
        raise JobError(f"the job has nothing to search. Add a section like `{example}`.")
    try:
        direction(search.metric or "", search.mode, "sweep.metric")
    except JobError as error:
        raise error.located(job.places) from None
    return _launch(job, output, address, cluster, detach)


def resume(
    run: Run | Location,
    overrides: Overrides = (),
    *,
    address: str | None = None,
    cluster: Location | None = None,
    detach: bool = False,
) -> Run:
    """Resume from the last checkpoint.

    `overrides` may extend the run, and change its learning rate, its schedule or `cluster.*`.
    """
    folder = folder_to_resume(run, address, cluster)
    if folder.remote:
        return sending.resume(folder, overrides, address)
    return resume_here(folder, overrides, find_joinable(address), detach)


def _launch(
    job: Job, output: Location | None, address: str | None, cluster: Location | None, detach: bool
) -> Run:
    id_ = new_id(job.spec.name)
    if remote := find_remote(address, cluster):
        return sending.submit(job, id_, os.fspath(output) if output else None, remote)
    folder = RunFolder(os.fspath(output or child(job.spec.cluster.storage or RUNS, id_)))
    run_format = folder.format if folder.exists() else RUN_FORMAT
    return begin(JobBundle.of(job, run_format), folder, id_, find_joinable(address), detach)


def begin(job: JobBundle, folder: RunFolder, id_: str, address: str | None, detach: bool) -> Run:
    """Start a job from this machine, in a new folder or in one that holds the same job."""
    check_local_workers(job.spec, address)
    check_free(folder)
    with leased(folder):
        if folder.exists() and (folder.is_script or folder.is_fit):
            raise JobError(f"{folder.location} holds the run of a script. Choose another folder.")
        if folder.exists() and not _failed_before_checkpoint(folder):
            spec = compatibility.resubmitted(folder, job)
        else:
            spec = job.spec if job.spec.sweep else with_arithmetic(job.spec, embedded=not address)
            job.create_run(folder, id_, spec)
        return start(folder, spec, address, detach)


def resume_here(folder: RunFolder, overrides: Overrides, address: str | None, detach: bool) -> Run:
    """Resume the run in `folder` from this machine."""
    if folder.is_script:
        spec = scripts.resumed_spec(folder, overrides)
        scripts.check_keeps_output(folder)
        with scripts.opened(folder, folder.about["id"], spec):
            return scripts.spawn(folder, spec, address, detach)
    with leased(folder):
        return start(folder, compatibility.resumed(folder, overrides), address, detach)


def _failed_before_checkpoint(folder: RunFolder) -> bool:
    """Such a run has nothing to resume, so a corrected job may replace it."""
    history = folder.history()
    if history.state != "failed":
        return False
    return not folder.store.names("checkpoints") and not history.best_trial


@contextmanager
def leased(folder: RunFolder) -> Iterator[None]:
    """Hold the run's lease. If the run has just ended, wait for its processes to release it."""
    with leased_within(folder, _EXIT_TIMEOUT if folder.history().state in ENDED else 0):
        yield


def start(
    folder: RunFolder,
    spec: Spec,
    address: str | None,
    detach: bool,
    variables: Mapping[str, str] = {},
) -> Run:
    """Spawn the run's supervisor, and pass it the lease, which the caller must hold."""
    run = Run(folder)
    history = folder.history()
    stored = folder.spec()
    is_same = (spec.train, spec.rl, spec.sweep) == (stored.train, stored.rl, stored.sweep)
    if history.state == "succeeded" and is_same:
        if where := destination(spec):  # the server may have been down, or be named only now
            folder.write_spec(stored.model_copy(update={"tracking": spec.tracking}))
            for each in folder, *filter(RunFolder.exists, map(folder.trial, history.trials)):
                catch_up(each, where)
        return run
    start_supervisor(folder, spec, address, variables, detach)
    return run


def start_supervisor(
    folder: RunFolder,
    spec: Spec,
    address: str | None,
    variables: Mapping[str, str] = {},
    detach: bool = False,
) -> None:
    """`variables` are added to its environment."""
    folder.begin()
    folder.write_spec(spec, ASKED_SPEC)
    lease, descriptors = folder.lease.share_with_child()
    request: dict[str, object] = {
        "location": folder.location,
        "address": address,
        "lease": lease,
        "detach": detach,
        "preloads": can_preload(spec, address),
        "tracking": destination(spec),
    }
    module = "sweeps.sweeper" if spec.sweep else "runtime.supervisor"
    with folder.open_log("supervisor.log") as log:
        supervisor = processes.spawn(module, request, log, descriptors, variables=variables)
    folder.lease.hand_over(supervisor.pid)
    processes.reap(supervisor)
    if not detach:
        _attached.append((folder, supervisor, os.getpid()))


@atexit.register
def pause_all() -> None:
    """Pause the runs that this process started without `detach`, and wait for them.

    A supervisor pauses by itself when its parent dies. Waiting here means that the checkpoints are
    written by the time this program exits.
    """
    live = [
        (folder, process)
        for folder, process, pid in _attached
        if pid == os.getpid() and process.returncode is None
    ]
    for folder, _ in live:
        folder.pause()
    for _, process in live:
        process.wait()
