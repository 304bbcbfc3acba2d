"""One run, as the pages see it. Each refresh reads only the events that are new."""

from __future__ import annotations

import threading
import time
from typing import Any

from orchestrator.dashboard.background import Refresher
from orchestrator.dashboard.journal import Journal
from orchestrator.dashboard.progress import ProgressWatch
from orchestrator.dashboard.scores import scores
from orchestrator.dashboard.series import Zoom
from orchestrator.errors import OrchError
from orchestrator.runs.events import EVENTS
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.history import ENDED, KILLED

_SLOW_READ = 10  # seconds after which a run that doesn't answer counts as unreachable


class RunReader:
    """Reports what `Run.status` would, but incrementally: that takes seconds for a long run."""

    def __init__(self, name: str, folder: RunFolder, about: dict[str, Any]) -> None:
        """`name` is that of the run's folder, or for a trial, "SWEEP/NUMBER"."""
        self.name = name
        self.folder = folder
        self.about = about
        self.refresher = Refresher(self._refresh)
        self._lock = threading.Lock()  # guards the journal; never held during a read of the folder
        self._journal = Journal()
        self._progress = ProgressWatch(self._journal)
        self._summary: dict[str, Any] = {"state": "loading"}
        self._details: dict[str, Any] = {}
        self._checkpoints: list[int] = []
        # The journal's `checkpoint_version` when `_checkpoints` was listed.
        self._listed_at: tuple[int, int] | None = None

    @property
    def source(self) -> object:
        """A value that changes if another run replaces this one, or if the run is moved."""
        return self.about, self.folder.location, type(self.folder.store)

    @property
    def script_id(self) -> str | None:
        """For a script's fit, the id of that script's run."""
        return str(self.about["id"]).rpartition("-fit-")[0] if "fit" in self.about else None

    @property
    def has_ended(self) -> bool:
        return self._summary["state"] in ENDED

    def summary(self) -> dict[str, Any]:
        """Return the run's row in the list, as of the last refresh. This never blocks."""
        known = {"name": self.name, "id": self.about["id"], "created": self.about["created"]}
        known |= {"is_script": "script" in self.about, "script_id": self.script_id}
        problem = self.refresher.problem
        if self.refresher.has_answered and self.refresher.busy_seconds > _SLOW_READ:
            problem = problem or "it is slow to answer."
        if not problem:
            return known | self._summary
        unknown = dict.fromkeys(["left", "pace", "stalled"])
        return known | self._summary | unknown | {"state": "unreachable", "reason": problem}

    def updates(self, cursor: str, zoom: Zoom) -> dict[str, Any]:
        """Return the run's details, and the events and points that are new since `cursor`."""
        with self._lock:
            run = self.summary() | self._details
            run["until"] = max(run.get("until") or 0, self._journal.updated or 0)
            return {"run": run} | self._journal.since(cursor, zoom)

    def evaluations(self, metric: str) -> list[float]:
        with self._lock:
            return self._journal.series["eval"].column(metric)

    def has_trial(self, number: int) -> bool:
        return number in self._journal.history.trials

    def _refresh(self) -> None:
        folder = self.folder
        journal = self._journal
        # Check the lease before the events, because a run records its end and then releases it.
        held = folder.lease.is_held()
        text = folder.store.read_appended(EVENTS, journal.offset)
        with self._lock:
            journal.add(text)
        state = journal.history.state
        reason = journal.history.reason
        step = journal.history.step
        if state not in ENDED and (held or folder.lease.is_held()):
            step = max(step, folder.step())
        elif state not in ENDED:
            if not folder.exists():
                raise OrchError("its folder is no longer where it ran.")
            state = "failed"
            reason = KILLED
        if self._listed_at != journal.checkpoint_version:
            self._checkpoints = folder.checkpoints.steps()
            self._listed_at = journal.checkpoint_version
        with self._lock:
            self._details = self._build_details(is_live=state not in ENDED)
            self._summary = self._build_summary(state, reason, step)

    def _build_summary(self, state: str, reason: str | None, step: int) -> dict[str, Any]:
        """Return the fields that the list of runs shows."""
        history = self._journal.history
        now = time.time()
        return {
            "state": state,
            "reason": reason,
            "step": step,
            "steps": history.plan.get("steps"),
            "rl_pace": history.plan.get("pace"),  # it converts steps to environment steps
            **self._progress.measure(state, step, now),
            "read_at": now,
            "metrics": self._journal.metrics,
            "scores": scores(self._journal),
            "faults": history.faults,
            "recoveries": history.recoveries,
            "sweep": history.plan.get("metric"),
        }

    def _build_details(self, is_live: bool) -> dict[str, Any]:
        """Return the fields that only the run's own page shows."""
        history = self._journal.history
        trials = [dict(trial) for trial in history.ranked]
        if not is_live:
            for trial in trials:
                if trial["state"] == "running":
                    trial["state"] = "paused"
        return {
            "output": self.folder.location.partition("?")[0],  # a URI's options may be private
            "until": time.time() if is_live else None,
            "workers": history.workers,
            "stragglers": list(history.stragglers.values()) if is_live else [],
            "audits": self._journal.audits.summary(),
            "best": history.best,
            "weights_sha256": history.weights_sha256,
            "caveats": [*history.caveats, *filter(None, [history.out_of_time])],
            "peak_memory": history.peaks.get("peak_memory"),
            "step_time": history.step_time,
            "checkpoints": [self._checkpoint(step) for step in self._checkpoints],
            "trials": trials,
        }

    def _checkpoint(self, step: int) -> dict[str, Any]:
        written, _ = self._journal.series["checkpoint"].at(step)
        _, metrics = self._journal.series["eval"].at(step)
        path = self.folder.checkpoints.folder(step)
        return {"step": step, "time": written, "metrics": metrics, "path": path}
