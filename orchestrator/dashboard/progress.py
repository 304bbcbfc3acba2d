"""How fast a run goes, how long it has left, and whether it has stopped advancing."""

from __future__ import annotations

from typing import Any

from orchestrator.dashboard.journal import Journal

# A run has stalled once it has not advanced for this many seconds, and for this many steps' time.
_STALL_SECONDS = 60
_STALL_STEPS = 5
_CLOSE_WATCH = 15  # seconds; a run is read only while a page is open, so reads may be hours apart


class ProgressWatch:
    """Remembers when the step last changed, because only some steps have an event."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._step: int | None = None
        self._step_changed = 0.0
        self._measured = 0.0

    def measure(self, state: str, step: int, now: float) -> dict[str, Any]:
        """Return the seconds that the run `ran`, has `left` and has `stalled`, and its `pace`."""
        journal = self._journal
        history = journal.history
        if step != self._step:
            was_watching = now - self._measured < _CLOSE_WATCH
            self._step_changed = now if was_watching else min(now, self._estimated_time_of(step))
        self._step = step
        self._measured = now

        pace = journal.pace
        figures = {"ran": history.ran, "pace": pace, "left": None, "stalled": None}
        if state != "running":
            return figures
        since_last_event = max(0, now - (journal.updated or now))
        figures["ran"] = history.ran + since_last_event
        steps = history.plan.get("steps")
        if not steps:  # a script's own run takes no steps
            return figures

        left = max(0, steps - step) / pace if pace else None
        if "metric" in history.plan:  # a sweep
            running = sum(trial["state"] == "running" for trial in history.trials.values())
            if left and pace:  # the running trials are partly done, but an overrun earns nothing
                left -= min(since_last_event, running / pace)
            return figures | {"left": left or None}
        waited = now - self._last_advance()
        if waited > self._patience(pace):
            return figures | {"pace": None, "stalled": waited}
        return figures | {"left": left}

    def _estimated_time_of(self, step: int) -> float:
        logged = self._journal.series["step"]
        pace = self._journal.pace
        if not pace or not len(logged):
            return 0
        return float(logged.time[-1] + (step - logged.step[-1]) / pace)

    def _last_advance(self) -> float:
        journal = self._journal
        points = [float(series.time[-1]) for series in journal.series.values() if len(series)]
        return max(self._step_changed, journal.state_changed, *points)

    def _patience(self, pace: float | None) -> float:
        steps_at_once = (self._journal.history.plan.get("pace") or {}).get("steps", 1)  # in RL
        return max(_STALL_SECONDS, _STALL_STEPS * steps_at_once / pace if pace else 0)
