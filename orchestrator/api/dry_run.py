"""A dry run: one step, one evaluation and one checkpoint, in this process, and nothing kept."""

from __future__ import annotations

import copy
import tempfile
from contextlib import closing
from functools import partial
from typing import Any

from orchestrator.api.job import Job
from orchestrator.api.job_bundle import JobBundle
from orchestrator.api.run import Run
from orchestrator.driver.plan import plan, setup_of, with_arithmetic
from orchestrator.driver.resharding import NeedsFewerShards, reshard
from orchestrator.driver.training import Training
from orchestrator.runs.folder import RunFolder
from orchestrator.runtime.inference import export_checkpoint
from orchestrator.runtime.inline import InlineCluster
from orchestrator.spec.job import Spec


def dry_run(job: Job) -> dict[str, Any]:
    """Returns the run's status with its `warnings` and `notes`, or raises as `Run.wait` does."""
    with tempfile.TemporaryDirectory(prefix="orch-") as scratch:
        short = copy.copy(job)
        if job.spec.rl:  # one round, with no warm-up
            hparams = dict(job.spec.hparams)
            if "warm_up" in hparams:
                hparams["warm_up"] = 0
            short.spec = job.spec.replace("rl", steps=1).model_copy(update={"hparams": hparams})
        else:
            short.spec = job.spec.replace("train", steps=1, epochs=None)
        short.spec = short.spec.model_copy(update={"profile": None})
        run = run_inline(short, scratch)
        run.wait()
        warnings = [event["message"] for event in run.events() if event["event"] == "warning"]
        notes = [event["message"] for event in run.events() if event["event"] == "note"]
        nothing_kept: dict[str, Any] = {"output": None, "checkpoints": [], "best": None}
        return run.status() | nothing_kept | {"warnings": warnings, "notes": notes}


def run_inline(job: Job, output: str, **train: Any) -> Run:
    """Take a job to its end on one worker, with no Ray and no other process."""
    bundle = JobBundle.of(job)
    folder = RunFolder(output)
    spec = with_arithmetic(job.without_sweep().spec, embedded=True).replace("train", **train)
    spec = spec.replace("cluster", workers=1, spares=0)
    bundle.create_run(folder, "dry-run", spec)
    return drive_inline(folder, spec)


def drive_inline(folder: RunFolder, spec: Spec) -> Run:
    folder.begin()
    try:
        _drive(folder, spec)
    except NeedsFewerShards as need:
        _drive(folder, reshard(folder, spec, need.task_info, embedded=True))
    return Run(folder)


def _drive(folder: RunFolder, spec: Spec) -> None:
    setup = setup_of(folder, spec, embedded=True)
    exporter = partial(export_checkpoint, folder)
    with closing(InlineCluster()) as cluster:
        Training(folder, cluster, plan(spec, 1), setup, exporter=exporter).driver.run()
