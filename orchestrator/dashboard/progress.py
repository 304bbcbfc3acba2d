"""How fast a run goes, how long it has left, and whether it has stopped advancing."""

from __future__ import annotations

from typing import Any

from orchestrator.dashboard.journal import Journal

# A run has stalled once it has not advanced for this many seconds, and for this many steps' time.
STALL_SECONDS = 60
_STALL_STEPS = 5


class ProgressWatch:
    """Remembers when the step last changed, because only some steps have an event."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._step: int | None = None
        self._step_changed = 0.0

    def measure(self, state: str, step: int, now: float) -> dict[str, Any]:
        """Return the seconds that the run `ran`, has `left` and has `stalled`, and its `pace`."""
        journal = self._journal
        history = journal.history
        if self._step not in (None, step):
            self._step_changed = now
        self._step = step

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
        waited = now - self._last_advance(step, pace)
        if waited > self._patience(pace):
            return figures | {"pace": None, "stalled": waited}
        return figures | {"left": left}

    def _last_advance(self, step: int, pace: float | None) -> float:
        journal = self._journal
        times = [self._step_changed, journal.state_changed]
        times += [float(series.time[-1]) for series in journal.series.values() if len(series)]
        logged = journal.series["step"]
        if pace and not self._step_changed:  # estimate when the unlogged steps ended
            times.append(float(logged.time[-1] + (step - logged.step[-1]) / pace))
        return max(times)

    def _patience(self, pace: float | None) -> float:
        steps_at_once = (self._journal.history.plan.get("pace") or {}).get("steps", 1)  # in RL
        return max(STALL_SECONDS, _STALL_STEPS * steps_at_once / pace if pace else 0)
