"""Keeping a run's `Mirror` up to date on a thread of its own, so that training never waits."""

from __future__ import annotations

import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from orchestrator.errors import OrchError
from orchestrator.runs.folder import RunFolder
from orchestrator.tracking.mirror import Mirror
from orchestrator.tracking.mlflow_server import TrackerError

if TYPE_CHECKING:
    from orchestrator.spec.job import Spec

_PERIOD = 2.0  # seconds between two updates
_FIRST_WAIT = 1.0  # seconds for which a run that starts waits to hear whether the server is there
_LAST_WAIT = 20.0  # seconds for which a run that has ended waits for its last update


def destination(spec: Spec) -> tuple[str, str] | None:
    """The URL of the job's server, and the name of its experiment there."""
    return (spec.tracking.mlflow, spec.tracking.experiment or spec.name) if spec.tracking else None


@contextmanager
def tracked(folder: RunFolder, where: Sequence[str] | None) -> Iterator[None]:
    """Track a run while the block runs. `where` is its `destination`.

    The caller holds the lease. The run's events have one writer, which may be another process
    during the block. So a problem becomes a warning before or after it, and a line of log between.
    """
    if not where:
        yield
        return
    tracker = _Tracker(Mirror(folder, *where), max(_PERIOD, folder.store.pace))
    if problem := tracker.start():
        message = f"can't log to {where[0]}: {problem}. The run goes on, and keeps trying."
        folder.record("warning", message=message)
    try:
        yield
    finally:
        if (problem := tracker.finish()) and folder.lease.renew():
            folder.record("warning", message=_lacks(where[0], problem))
            folder.store.seal()


def catch_up(folder: RunFolder, where: tuple[str, str]) -> None:
    """Send what the server lacks of a run that has ended."""
    if problem := _problem_in_updating(Mirror(folder, *where)):
        warnings.warn(_lacks(where[0], problem), stacklevel=2)


def _problem_in_updating(mirror: Mirror) -> str:
    try:
        mirror.update()
    except (TrackerError, OrchError) as error:
        return str(error).rstrip(".")
    except (LookupError, TypeError, ValueError) as error:
        return f"its answer is not that of an MLflow server ({error!r})"
    return ""


def _lacks(url: str, problem: str) -> str:
    return f"{url} lacks some of this run's record: {problem}. `orch resume` sends the rest."


class _Tracker:
    def __init__(self, mirror: Mirror, period: float) -> None:
        self._mirror = mirror
        self._period = period
        self._problem = ""  # with the last update
        self._has_tried = threading.Event()
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tracker", daemon=True)

    def start(self) -> str:
        """Returns what was wrong with the first update, if that is known quickly."""
        self._thread.start()
        self._has_tried.wait(_FIRST_WAIT)
        return self._problem

    def finish(self) -> str:
        """Returns what was wrong with the last update."""
        self._is_over.set()
        self._thread.join(_LAST_WAIT)
        return f"it took over {_LAST_WAIT:g} s" if self._thread.is_alive() else self._problem

    def _run(self) -> None:
        self._update()
        self._has_tried.set()
        while not self._is_over.wait(self._period):
            self._update()
        self._update()

    def _update(self) -> None:
        problem = _problem_in_updating(self._mirror)
        if problem != self._problem:
            news = f"can't log: {problem}" if problem else "up to date again"
            print(f"{time.strftime('%F %T')} MLflow: {news}", file=sys.stderr, flush=True)
        self._problem = problem
