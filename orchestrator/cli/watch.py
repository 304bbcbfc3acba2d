"""Watching a run to its end: a progress bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli.output import describe_status, describe_trials, say, show, show_json
from orchestrator.errors import OrchError, Unreachable
from orchestrator.runs.events import Event, describe, format_metrics
from orchestrator.runs.history import ENDED, History
from orchestrator.text import printable, short

if TYPE_CHECKING:
    from orchestrator.api.run import Run


class Signals:
    """Ctrl-C or SIGTERM pauses the run. A second Ctrl-C doesn't wait for the checkpoint."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._handled = 0
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda received, _: self._received.append(received))

    def act(self, run: Run) -> str | None:
        """Pause the run if a new signal has arrived, and return a message for the user."""
        if len(self._received) == self._handled:
            return None
        self._handled = len(self._received)
        now = self._received[1:].count(signal.SIGINT) > 0
        with suppress(OrchError):  # the run has just ended
            run.pause(now)
        return (
            "stopping now" if now else "pausing at a checkpoint (Ctrl-C again to stop without one)"
        )


def watch(run: Run, as_json: bool, signals: Signals | None = None) -> None:
    """Show progress and then the outcome, and exit with the run's status."""
    try:
        _follow(run, signals)
    except (KeyboardInterrupt, Unreachable):
        say(f"The run is left as it is. Watch it again with: orch wait {short(run.output)}")
        raise
    report_outcome(run, as_json)


def _follow(run: Run, signals: Signals | None) -> None:
    history = History()
    rate = _StepRate()
    is_first_batch = True
    with _bar() if sys.stderr.isatty() else _lines() as display:
        for events in run.follow():
            # The first batch holds the run's past too. Show only what follows the latest start.
            show_from = _latest_start(events) if is_first_batch else 0
            for index, event in enumerate(events):
                history.add(event)
                if index >= show_from and event.get("state") not in ENDED:
                    display.event(event, rate)
            is_first_batch = False
            if history.state == "running":
                rate.update(max(history.step, run.folder.step()), history.plan)
            display.refresh(history, rate)
            if signals and (message := signals.act(run)):
                display.event({"event": "note", "message": message}, rate)


def _latest_start(events: list[Event]) -> int:
    """Return the index of the event with which the run was last submitted or resumed."""
    return max((index for index, event in enumerate(events) if event.get("submitted")), default=0)


def report_outcome(run: Run, as_json: bool) -> None:
    status = run.status()
    if as_json:
        show_json(status)
    elif status.get("trials"):
        show(describe_trials(status))
    run.wait()  # raises if it failed
    say(describe_status(status))
    if status["state"] != "succeeded":
        say(f"Go on with: orch resume {short(run.output)}")
        raise click.exceptions.Exit(3)


class _StepRate:
    """Measures steps per second over the last 30 seconds, and estimates the time left."""

    def __init__(self) -> None:
        self.step = 0
        self.text = ""
        self._points: deque[tuple[float, int]] = deque()

    def update(self, step: int, plan: Event) -> None:
        now = time.monotonic()
        if step < self.step:  # the run was rolled back
            self._points.clear()
        if step == self.step and self._points:
            return
        self.step = step
        self._points.append((now, step))
        while len(self._points) > 3 and now - self._points[0][0] > 30:
            self._points.popleft()
        first_time, first_step = self._points[0]
        if step > first_step and plan.get("steps"):  # a script may not know its length
            rate = (step - first_step) / (now - first_time)
            left = timedelta(seconds=round((plan["steps"] - step) / rate))
            is_sweep = "metric" in plan  # its steps are trials
            self.text = f"{left} left" if is_sweep else f"{rate:.3g} steps/s, {left} left"


class _Lines:
    """Shows progress as plain lines, for when stderr is not a terminal."""

    def event(self, event: Event, rate: _StepRate) -> None:
        if (line := describe(event)) is not None:
            say(f"{line}  ({rate.text})" if event["event"] == "step" and rate.text else line)

    def refresh(self, history: History, rate: _StepRate) -> None:
        pass


class _Bar:
    """Shows progress as a bar, and prints notable events above it."""

    def __init__(self, progress: Any) -> None:
        self._progress = progress
        self._task = progress.add_task("pending", total=None, text="")

    def event(self, event: Event, rate: _StepRate) -> None:
        if event["event"] not in ("step", "state") and (line := describe(event)):
            self._progress.console.print(printable(line), markup=False, highlight=False)

    def refresh(self, history: History, rate: _StepRate) -> None:
        total = history.plan.get("steps")
        parts = [
            f"{rate.step:,}/{total or 0:,}",
            rate.text,
            format_metrics(history.metrics["train"]),
        ]
        text = "  ".join(parts) if history.state == "running" else history.reason or ""
        self._progress.update(
            self._task, description=history.state, total=total, completed=rate.step,
            text=printable(text.partition("\n")[0]), refresh=True,
        )  # fmt: skip


@contextmanager
def _lines() -> Iterator[_Lines | _Bar]:
    yield _Lines()


@contextmanager
def _bar() -> Iterator[_Lines | _Bar]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn
    from rich.table import Column

    text = TextColumn(
        "{task.fields[text]}", markup=False, table_column=Column(no_wrap=True, ratio=1)
    )
    columns = TextColumn("{task.description}"), BarColumn(16), text
    console = Console(stderr=True)
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, expand=True
    ) as bar:
        yield _Bar(bar)
