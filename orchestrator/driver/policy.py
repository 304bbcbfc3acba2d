"""What to do next. Nothing here acts: it looks at a `View`, and returns a decision."""

from __future__ import annotations

from dataclasses import dataclass

from orchestrator.core.folder import Stop
from orchestrator.driver.progress import Progress, Timetable


@dataclass(frozen=True)
class Wait:
    for_workers: bool = False  # otherwise for a checkpoint to be written


@dataclass(frozen=True)
class Restore:
    """Give one worker, and the keepers, the last checkpoint, or the initial state."""


@dataclass(frozen=True)
class Regroup:
    """Seat the chosen workers, and have them agree on the state."""


@dataclass(frozen=True)
class Train:
    until: int


@dataclass(frozen=True)
class Evaluate:
    pass


@dataclass(frozen=True)
class Save:
    pass


@dataclass(frozen=True)
class Export:
    pass


@dataclass(frozen=True)
class End:
    state: str


Decision = Wait | Restore | Regroup | Train | Evaluate | Save | Export | End


@dataclass(frozen=True)
class View:
    timetable: Timetable | None  # known once any worker is ready
    progress: Progress
    saved: Progress  # of the newest checkpoint, even one that is still being written
    writing: bool
    overdue: bool  # `checkpoint.interval` has passed, and there is something to save
    has_state: bool  # some worker holds the run's state, and so do the keepers
    grouped: bool  # the group is whole, and is the one that is wanted
    enough: bool  # actors of every role are ready, to train with
    served: bool  # enough services are, to evaluate with
    suspect: range  # steps to take one at a time, to pin down a fault that may repeat
    stop: Stop | None
    exported: bool


def decide(view: View) -> Decision:
    timetable, progress = view.timetable, view.progress
    if timetable is None or not view.has_state:
        if view.writing:
            return Wait()
        if view.stop:
            return End(view.stop)
        return Restore() if view.enough else Wait(for_workers=True)
    if not view.grouped:
        return Regroup()

    step = progress.step
    finished = progress.stopped or step >= timetable.last
    scoring = timetable.evaluations
    unscored = scoring and progress.evaluated != step and (finished or scoring.due(step))
    if unscored and view.served and not view.stop:
        return Evaluate()

    halting = finished or view.stop or not view.enough
    is_best = progress.best is not None and progress.best["step"] == step
    due = halting or is_best or view.overdue or timetable.checkpoints.due(step)
    if due and progress != view.saved:
        return Wait() if view.writing else Save()

    if (finished or view.stop) and view.writing:
        return Wait()
    if finished and not unscored:
        return End("succeeded") if view.exported else Export()
    if view.stop:
        return End(view.stop)
    return (
        Train(_next_stop(step, timetable, view.suspect)) if view.enough else Wait(for_workers=True)
    )


def should_interrupt(doing: Decision, view: View) -> bool:
    """Is there a reason to have the workers stop early, at a step that they agree on?"""
    if isinstance(doing, Train):
        return bool(view.stop) or not view.grouped or (view.overdue and not view.writing)
    return isinstance(doing, Evaluate) and bool(view.stop)


def _next_stop(step: int, timetable: Timetable, suspect: range) -> int:
    if step in suspect:
        return step + 1
    periods = filter(None, [timetable.evaluations, timetable.checkpoints])
    stops = [timetable.last, suspect.start, *(every.after(step) for every in periods)]
    return min(stop for stop in stops if stop > step)
