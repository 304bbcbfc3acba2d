"""What training does next. Nothing here acts: `decide` takes a `View`, and returns a decision."""

from __future__ import annotations

from dataclasses import dataclass

from orchestrator.driver.progress import Progress, RunSchedule
from orchestrator.runs.folder import Stop


@dataclass(frozen=True)
class Wait:
    for_workers: bool = False  # if not, the wait is for a checkpoint to be written or scored


@dataclass(frozen=True)
class Restore:
    """Load the last checkpoint, or the initial state, into a worker and the stateful services."""


@dataclass(frozen=True)
class Regroup:
    """Give the chosen workers their ranks, and have them agree on the state."""


@dataclass(frozen=True)
class Train:
    until: int


@dataclass(frozen=True)
class Evaluate:
    pass


@dataclass(frozen=True)
class StartAsyncEval:
    """Leave this step's score to the sidecar."""


@dataclass(frozen=True)
class ApplyAsyncEval:
    """Act on the sidecar's score."""


@dataclass(frozen=True)
class EndEpoch:
    """Have the callbacks end the epoch, or the run."""

    finished: bool


@dataclass(frozen=True)
class Save:
    is_interim: bool = False


@dataclass(frozen=True)
class Export:
    pass


@dataclass(frozen=True)
class RunPieces:
    """Run the pieces of a prediction, a decoding or an export. Only inference decides this."""


@dataclass(frozen=True)
class End:
    state: str


Decision = (
    Wait
    | Restore
    | Regroup
    | Train
    | Evaluate
    | StartAsyncEval
    | ApplyAsyncEval
    | EndEpoch
    | Save
    | Export
    | RunPieces
    | End
)


@dataclass(frozen=True)
class View:
    """All that a decision depends on."""

    timetable: RunSchedule | None  # known once any worker is ready
    progress: Progress
    saved: Progress  # of the newest checkpoint, even one that is still being written
    writing: bool  # a checkpoint is being collected or written
    overdue: bool  # `checkpoint.interval` has passed, and there is something to save
    has_state: bool  # some worker holds the run's state, and so do the stateful services
    grouped: bool  # the group is unbroken, and consists of the chosen workers
    enough_actors: bool  # enough workers and services are ready to train
    enough_services: bool  # enough services are ready to evaluate
    suspect_steps: range  # these are taken one at a time, to pin down a fault that may repeat
    stop: Stop | None
    exported: bool
    out_of_time: bool = False
    has_async_score: bool = False  # the sidecar has delivered the pending score
    leaving: bool = False  # an actor that has had notice is still needed
    interim_due: bool = False  # the servers have gone unsaved for `checkpoint.interim`


def decide(view: View) -> Decision:
    timetable = view.timetable
    progress = view.progress
    if timetable is None or not view.has_state:
        if view.writing:
            return Wait()
        if view.stop:
            return End(view.stop)
        return Restore() if view.enough_actors else Wait(for_workers=True)
    if not view.grouped:
        return Regroup()
    if view.leaving:  # that actor has only seconds, so save its state before anything else
        return Wait() if view.writing or progress == view.saved else Save()

    step = progress.step
    finished = progress.stopped or step >= timetable.last or (view.out_of_time and step > 0)
    feedback = _feedback(timetable, progress, finished)
    awaits_sidecar = isinstance(feedback, ApplyAsyncEval)
    is_possible = view.enough_services and (view.has_async_score or not awaits_sidecar)
    if feedback and is_possible and not view.stop:
        return feedback

    halting = finished or view.stop or not view.enough_actors
    is_save_due = halting or view.overdue or step in progress.protected or timetable.saves_at(step)
    # While the run waits for the sidecar, it saves only the step that the sidecar is to score.
    is_save_early = awaits_sidecar and not view.stop and progress.pending != step
    if is_save_due and progress != view.saved and not is_save_early:
        return Wait() if view.writing else Save()

    if (finished or view.stop) and view.writing:
        return Wait()
    if finished and not feedback:
        return End("succeeded") if view.exported else Export()
    if view.stop:
        return End(view.stop)
    if feedback or not view.enough_actors:
        return Wait(for_workers=not awaits_sidecar)
    if view.interim_due and not view.writing:
        return Save(is_interim=True)
    return Train(_next_stop(step, timetable, view.suspect_steps))


def _feedback(timetable: RunSchedule, progress: Progress, finished: bool) -> Decision | None:
    """The evaluation or the callbacks that must come before the next step, or before the end.

    A sidecar's score takes effect when the next evaluation is due, however early it arrived. So
    the result doesn't depend on the sidecar's speed.
    """
    step = progress.step
    is_due = finished or timetable.scores_at(step)
    if progress.pending and (finished or (is_due and progress.pending != step)):
        return ApplyAsyncEval()
    is_scored = step in (progress.evaluated, progress.pending) or (
        progress.stopped and progress.kept
    )
    if timetable.evaluations and is_due and not is_scored:
        return StartAsyncEval() if timetable.has_sidecar and not finished else Evaluate()
    if not timetable.epochs:
        return None
    if finished:
        are_callbacks_due = progress.closed != step
    else:
        are_callbacks_due = timetable.epochs.due(step) and progress.concluded != step
    return EndEpoch(finished) if are_callbacks_due else None


def should_interrupt(doing: Decision, view: View) -> bool:
    """Is there a reason to have the workers stop early, at a step that they agree on?"""
    if isinstance(doing, Train):
        is_late = view.out_of_time or ((view.overdue or view.interim_due) and not view.writing)
        return bool(view.stop) or view.leaving or not view.grouped or is_late
    return isinstance(doing, Evaluate) and (bool(view.stop) or view.leaving)


def _next_stop(step: int, timetable: RunSchedule, suspect: range) -> int:
    if step in suspect:
        return step + 1
    stops = [timetable.last, suspect.start, *(every.after(step) for every in timetable.periods)]
    return min(stop for stop in [*stops, *timetable.extra_saves] if stop > step)
