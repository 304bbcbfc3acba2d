"""The training loop. It is the same for every kind of job: only its parts differ."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestrator.errors import RunFailed
from orchestrator.formats.arrays import Array
from orchestrator.protocols import Feedback, Logged, Metrics
from orchestrator.spec.job import Spec
from workers.comm.communicator import Communicator
from workers.features.digests import Digests
from workers.profiling import ShardTimer, Stopwatch, Tracer
from workers.protocols import BatchT, Feed, Program, StepResult, Updater
from workers.state import TrainState


class Diverged(RunFailed):
    """A loss or a weight is NaN or infinite."""


def take_step(
    program: Program[BatchT],
    updater: Updater,
    step: int,
    batch: BatchT,
    group: Communicator,
    interrupt: bool = False,
    timing: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> StepResult:
    """Learn from one batch. If the group breaks on the way, no variable is left changed."""
    communicator = updater.begin(step, group)
    metrics, overflowed = [], False
    with ExitStack() as rollback:
        for stage in program.stages(step, batch, communicator):
            with timing():
                partials = stage.compute(stage.inputs, communicator)
                total = updater.reduce(stage, partials, communicator, interrupt)
            interrupt = total.interrupted
            metrics.append(stage.metrics(total))
            overflowed |= _check_losses(program, metrics[-1], step + stage.step_offset)
            if stage.undo:
                rollback.callback(stage.undo)
            updater.apply(stage, total)
        if overflowed:  # the optimizer has skipped this step, so the metrics skip it too
            metrics = [np.zeros_like(each) for each in metrics]
        result = program.finish(step, batch, metrics)
        rollback.pop_all()
    return updater.finish(replace(result, interrupted=interrupt))


def _check_losses(program: Program[Any], metrics: Array, step: int) -> bool:
    """Fail the run if a loss is not finite. Returns True for an overflow that can be skipped."""
    losses = np.atleast_2d(metrics)[:, program.losses]
    if np.isfinite(losses).all():
        return False
    if program.can_skip_overflow():
        return True
    first_bad = int(np.isfinite(losses).all(axis=1).argmin())
    kind = "NaN" if np.isnan(losses[first_bad]).any() else "infinite"
    raise Diverged(
        f"{program.loss_name} became {kind} at step {step + first_bad + 1}. "
        f"{program.divergence_advice} Earlier checkpoints are kept."
    )


class MetricLog:
    """The logged metrics that the driver has yet to record. Heartbeats read it on their thread."""

    def __init__(self) -> None:
        self._entries: list[Logged] = []
        self._lock = threading.Lock()

    def append(self, entry: Logged) -> None:
        with self._lock:
            self._entries.append(entry)

    def entries(self) -> list[Logged]:
        return list(self._entries)

    def keep(self, after: float = -1, until: float = math.inf) -> None:
        """Drop the entries of all other steps."""
        with self._lock:
            self._entries = [entry for entry in self._entries if after < entry.step <= until]


@dataclass
class TrainingLoop:
    spec: Spec
    feed: Feed[Any]
    program: Program[Any]
    updater: Updater
    state: TrainState
    metrics: Callable[[Array], Metrics]  # from the sums since the last log
    log: MetricLog
    digests: Digests
    stopwatch: Stopwatch
    timer: ShardTimer
    tracer: Tracer

    def run(self, until: int, group: Communicator, is_interrupted: Callable[[], bool]) -> None:
        """Train until that step, or until a callback or the driver stops the whole group."""
        state, hooks = self.state, self.state.hooks
        profile = self.spec.profile if group.rank == 0 else None
        self.timer.restart()
        with closing(self.feed.stream(range(state.step, until), group)) as batches, self.tracer:
            for batch in self.stopwatch.awaiting(batches):
                self._run_on_leader(hooks.before_step(state.step), group)
                if hooks.is_stopped(group):
                    break
                self.tracer.at(state.step, profile)
                with self.stopwatch.timing("compute"):
                    result = self._take_step(batch, group, is_interrupted())
                    # No collective follows, so no lost peer can leave this step half done.
                    self.feed.commit(result.feedback)
                    self._advance(result)
                    hooks.after_step(state.step, result.sums)
                self.timer.end_turn()
                if result.interrupted:
                    break

    def end_epoch(self, feedback: Feedback, group: Communicator) -> None:
        self._run_on_leader(self.state.hooks.at_epoch_end(self.state.step, feedback), group)

    def _take_step(self, batch: Any, group: Communicator, interrupt: bool) -> StepResult:
        step, timing = self.state.step, self.timer.computing
        return take_step(self.program, self.updater, step, batch, group, interrupt, timing)

    def _run_on_leader(self, hook: Callable[[], None] | None, group: Communicator) -> None:
        """Run it on the first worker, whose state the others then take."""
        if hook is None:
            return
        if group.rank == 0:
            hook()
        if group.size > 1:
            self.state.broadcast(group, leader=0, is_behind=group.rank > 0)

    def _advance(self, result: StepResult) -> None:
        state, log_every = self.state, self.spec.train.log_every
        step = state.step + result.steps
        for sums in np.atleast_2d(result.sums):  # in order, so the turns' lengths change no bit
            state.sums += sums
        self.digests.add(range(state.step, step), np.atleast_2d(result.sums))
        if result.has_learned:
            self.stopwatch.steps += result.steps
        scheduled = state.schedules.now  # the values that this step has used
        if result.logged is not None:
            for entry in result.logged:
                self.log.append(replace(entry, metrics=entry.metrics | scheduled))
        elif step // log_every > state.step // log_every or step == state.timeline.last_step:
            metrics = self.metrics(state.sums) | scheduled
            checksums = self.digests.take_checksums()
            digest = self.digests.of_weights(step, log_every)
            self.log.append(Logged(step, time.time(), metrics, checksums, digest))
            state.sums[:] = 0
        state.set_step(step)
