"""Starting a user's own script as a run. Each of its fits is then a run inside its folder."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from orchestrator.api import locating
from orchestrator.api.addresses import Location
from orchestrator.api.leasing import leased_within
from orchestrator.api.run import Run
from orchestrator.bundle import requirements
from orchestrator.bundle.code import Code
from orchestrator.errors import JobError, nearest
from orchestrator.references import child, no_such_path
from orchestrator.runs.folder import ASKED_SPEC, RUNS, RunFolder, check_free, new_id
from orchestrator.runtime import processes
from orchestrator.spec import jobfile
from orchestrator.spec.job import Spec
from orchestrator.spec.jobfile import Overrides, Settings
from orchestrator.spec.keys import Script
from orchestrator.storage.store import DiskStore

# The job keys that a script takes, and whole sections. The script itself decides all else.
KEYS = ("name", "seed", "train.shards", "train.threads", "train.xla", "train.deterministic",
        "train.whole_batch", "train.log_every", "checkpoint.every", "checkpoint.interval",
        "checkpoint.keep", "cluster", "code", "environment", "tracking")  # fmt: skip
_EXIT_SECONDS = 10  # for a script whose fit has just stopped to leave


def script_spec(
    path: Location, arguments: Sequence[str], workers: int | None, overrides: Overrides
) -> Spec:
    file = Path(os.path.abspath(path))
    if not file.is_file():
        raise JobError(
            f"{path} is a folder. Name a script." if file.is_dir() else no_such_path(str(file))
        )
    if file.suffix in (".yaml", ".yml", ".ipynb"):
        raise JobError(
            f"{path} is not a Python script. A job file is for `orch submit`, and in a notebook "
            "`with orchestrator.distribute():` does what `orch run` does."
        )
    ours = Path(__file__).parents[2] / "workers"
    for taken in file.with_name("workers.py"), file.with_name("workers") / "__init__.py":
        if taken.is_file() and taken.parent != ours:
            raise JobError(
                f"orch has a package named workers, which would hide {taken}. Rename it."
            )
    script = Script(path=str(file), name=os.fspath(path), args=list(arguments), folder=os.getcwd())
    return spec_of(script, file.stem[:100], workers, overrides)


def spec_of(script: Script, name: str, workers: int | None, overrides: Overrides) -> Spec:
    changes = dict(jobfile.parse_overrides(overrides))
    if workers is not None:
        if any(key.startswith("cluster.workers") for key in changes):
            raise JobError("give the number of workers, or cluster.workers, but not both.")
        changes["cluster.workers"] = workers
    return changed({"name": name, "script": script.model_dump(exclude_none=True)}, changes)


def changed(values: dict[str, object], overrides: Overrides) -> Spec:
    changes = jobfile.parse_overrides(overrides)
    for key in changes:
        if not any(key == each or key.startswith(f"{each}.") for each in KEYS):
            raise JobError(f"a script doesn't take the key {key}. {nearest(key, KEYS)}")
    settings = Settings(values).override(changes)
    try:
        requirements.resolve(settings.values, Path.cwd())
        return Spec.parse(settings.values)
    except JobError as error:
        raise error.located({}) from None


def folder_for(spec: Spec, output: Location | None) -> tuple[RunFolder, str]:
    """The script's folder, and an id for it. With no `output`, the same command still resumes."""
    id_ = new_id(spec.name)
    if output:
        return RunFolder(os.fspath(output)), id_
    parent = spec.cluster.storage or RUNS
    script = _script_digest(spec)
    folders, _ = locating.under(parent, with_remote=False) if script else ([], [])
    for folder in sorted(folders, key=lambda each: -each.about["created"]):
        if folder.about.get("script") == script and not _difference(folder.spec(), spec):
            was_cut_off = folder.history().state in ("paused", "pending", "running")
            if was_cut_off and not folder.lease.is_held():
                return folder, id_
            break
    return RunFolder(child(parent, id_)), id_


@contextmanager
def opened(folder: RunFolder, id_: str, spec: Spec) -> Iterator[None]:
    """Hold the lease of a new script's folder, or of one that holds the same script."""
    check_free(folder)
    with leased_within(folder, _EXIT_SECONDS):
        if not folder.exists():
            folder.create(id_, spec, Code("/", "/", {}, []), {})
        elif not folder.is_script:
            raise JobError(
                f"{folder.location} is the run of a job, or of one fit. Choose another output."
            )
        elif any(fit.checkpoints.steps() for fit in folder.fits()) and (
            difference := _difference(folder.spec(), spec)
        ):
            raise JobError(
                f"{folder.location} holds another script's run: {difference}. Choose another "
                "output, or go on with that run by `orch resume`."
            )
        folder.amend(script=_script_digest(spec))
        folder.begin()
        folder.record("attempt", number=folder.history().attempts + 1)
        folder.write_spec(spec, ASKED_SPEC)
        yield


def resumed_spec(folder: RunFolder, overrides: Overrides) -> Spec:
    stored = folder.spec()
    if not (stored.script and stored.script.path):
        raise JobError(
            "this run was made by `orchestrator.distribute`. To go on, run that block again, with "
            "the same output."
        )
    return changed(stored.values(), overrides)


def become(folder: RunFolder, spec: Spec, address: str | None) -> NoReturn:
    """Replace this process by the script's. Call this inside `opened`."""
    lease, descriptors = folder.lease.share_with_child()
    request = _request(folder, address, lease, pauses_with_parent=False)
    processes.become("scripts", request, descriptors, _variables(spec))


def spawn(folder: RunFolder, spec: Spec, address: str | None, detach: bool) -> Run:
    """Start the script with its output in the run's logs. Call this inside `opened`."""
    lease, descriptors = folder.lease.share_with_child()
    request = _request(folder, address, lease, pauses_with_parent=not detach)
    stdout, stderr = output_logs(folder)
    with folder.open_log(stdout) as output, folder.open_log(stderr) as errors:
        process = processes.spawn("scripts", request, output, descriptors, errors, _variables(spec))
    folder.lease.hand_over(process.pid)
    processes.reap(process)
    return Run(folder)


def check_keeps_output(folder: RunFolder) -> None:
    if not isinstance(folder.store, DiskStore):
        raise JobError(
            "a script that runs in the background keeps its output in its run's folder, which must "
            "be on a disk. Name a folder, or run it in the foreground."
        )


def output_logs(folder: RunFolder) -> tuple[str, str]:
    """The logs that hold the stdout and the stderr of the script's latest start."""
    number = folder.history().attempts
    return f"stdout-{number}.log", f"stderr-{number}.log"


def _request(
    folder: RunFolder, address: str | None, lease: str, pauses_with_parent: bool
) -> dict[str, object]:
    return {"location": folder.location, "address": address, "lease": lease,
            "pauses_with_parent": pauses_with_parent}  # fmt: skip


def _variables(spec: Spec) -> dict[str, str]:
    """The order of a set of strings, such as a vocabulary, must be the same in each run."""
    variables = {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or str(spec.seed)}
    if spec.cluster.gpus_per_worker:  # or the script would take all the memory of its workers' GPUs
        variables["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"
    return variables


def _script_digest(spec: Spec) -> str:
    """A digest of the script's file and its place. It is empty if this machine has no such file."""
    script = spec.script
    if not (script and script.path and os.path.isabs(script.path)):
        return ""
    try:
        text = Path(script.path).read_bytes()
    except OSError as error:
        raise JobError(f"can't read {script.path}: {error.strerror}.") from None
    return hashlib.sha256(os.fsencode(script.path) + text).hexdigest()


def _difference(stored: Spec, new: Spec) -> str:
    """Why the new command can't go on with the stored run. Each fit checks the rest for itself."""
    assert stored.script and new.script
    if os.path.basename(stored.script.path or "") != os.path.basename(new.script.path or ""):
        return f"it ran {stored.script.name or 'a `distribute` block'}"
    if stored.script.args != new.script.args:
        return f"its arguments were {stored.script.args}"
    if stored.seed != new.seed:
        return f"its seed was {stored.seed}"
    for key in "shards", "threads", "xla", "deterministic", "whole_batch":
        was = getattr(stored.train, key)
        if getattr(new.train, key) not in (None, was):
            return f"its train.{key} was {'the default' if was is None else str(was).lower()}"
    return ""
