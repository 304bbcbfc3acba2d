"""Putting a worker's parts together: the task for its kind of job, its state and its features."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from orchestrator.bundle.code import Load
from orchestrator.formats import pretrained
from orchestrator.protocols import ENDLESS, Setup, TaskInfo
from workers.comm.all_reduce import Collectives
from workers.data.defaults import with_fitting_columns
from workers.features import warm_start
from workers.features.callbacks import Callbacks
from workers.protocols import Feed, Program, Updater, digest
from workers.services import Services
from workers.state import TrainState
from workers.tasks.base import Task
from workers.timeline import Timeline
from workers.updaters.audit import AuditedUpdate
from workers.updaters.divergence import DiagnosedUpdate
from workers.updaters.replicated import ReplicatedUpdate


@dataclass(frozen=True)
class TrainingParts:
    feed: Feed[Any]
    program: Program[Any]
    updater: AuditedUpdate
    diagnosis: DiagnosedUpdate | None  # it lies inside `updater`


@dataclass(frozen=True)
class Assembly:
    task: Task
    state: TrainState
    info: TaskInfo
    training: TrainingParts | None = None  # a worker that only uses a checkpoint has none


def assemble(
    setup: Setup, load: Load, services: Services, workers: Collectives, note: Callable[[str], None]
) -> Assembly:
    spec = setup.spec
    if spec.script:
        return _assemble_shipped(setup, load, services, workers, note)
    task = _build_task(setup, load, services, note)
    timeline = Timeline.of(spec, task.pace, task.steps_per_epoch)
    state = TrainState(task.weights, task.state_parts, task.metric_count, task.schedules, timeline)
    if setup.purpose != "train":
        return Assembly(task, state, task.info())

    reports, warnings = {}, []
    if spec.init_from:
        report = warm_start.start(task, pretrained.of_run(setup.folder), spec.init_from)
        reports["init_from"] = report.note, report.table
        warnings = report.warnings
    info = task.info()
    state.parts |= task.program.state_parts()
    feed, updater = task.feed_and_updater()
    if spec.train.callbacks:
        state.hooks = Callbacks(task, state, setup)
    info = replace(
        info,
        summary=info.summary | {pretrained.LAYERS: warm_start.describe_layers(task.weights)},
        initial_state=digest(state.get_parts().values()),
        caveats=[*info.caveats, *task.program.caveats(), *state.hooks.caveats()],
        warnings=[*info.warnings, *warnings, *task.program.warnings(), *state.hooks.warnings()],
        notes=[*info.notes, *task.program.notes()],
        reports=reports,
        first_rate=task.schedules.first_rate,
        platform=info.platform | task.program.platform(),
    )
    parts = _watched(setup, task, *task.in_turns(feed), updater, workers)
    return Assembly(task, state, info, parts)


def _watched(
    setup: Setup,
    task: Task,
    feed: Feed[Any],
    program: Program[Any],
    updater: Updater,
    workers: Collectives,
) -> TrainingParts:
    """Wrap the updater in those that look out for a NaN and for a bad worker."""
    diagnosis = None
    if task.places:
        updater = diagnosis = DiagnosedUpdate(updater, task.program, task.weights, task.places)
    shards = setup.spec.train.shards or 1
    audited = AuditedUpdate(updater, workers, shards, task.pace.steps)
    return TrainingParts(feed, program, audited, diagnosis)


def _assemble_shipped(
    setup: Setup, load: Load, services: Services, workers: Collectives, note: Callable[[str], None]
) -> Assembly:
    """A script's `fit` has no features here, and only the script knows when it ends."""
    from workers.tasks.shipped import ShippedTask

    task = ShippedTask(setup, load, services, note)
    timeline = Timeline(task.pace, ENDLESS, ENDLESS)
    state = TrainState(task.weights, {}, task.metric_count, task.schedules, timeline)
    parts = _watched(setup, task, task.feed, task.program, ReplicatedUpdate(), workers)
    return Assembly(task, state, task.info(), parts)


def _build_task(setup: Setup, load: Load, services: Services, note: Callable[[str], None]) -> Task:
    """Each task is imported only if it is needed, since some imports take a second."""
    spec = setup.spec
    if spec.rl:
        from workers.tasks.rl import RlTask

        return RlTask(setup, load, services, note)
    if spec.problems and spec.ps:
        from workers.tasks.remote_sequences import RemoteSequenceTask

        return RemoteSequenceTask(setup, load, services, note)
    if spec.problems:
        from workers.tasks.sequences import SequenceTask

        return SequenceTask(setup, load, note)
    build: Callable[[Setup], Task]
    if spec.ps:
        from workers.tasks.remote_tables import RemoteTablesTask

        build = partial(RemoteTablesTask, load=load, services=services, note=note)
    else:
        from workers.tasks.supervised import SupervisedTask

        build = partial(SupervisedTask, load=load, note=note)
    return with_fitting_columns(build, setup)
