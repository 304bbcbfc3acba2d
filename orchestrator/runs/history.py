"""The state of a run, computed by replaying its events."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

from orchestrator.protocols import Metrics
from orchestrator.runs.events import Event

ENDED = ("succeeded", "failed", "paused", "cancelled")
# The reason shown for a run whose processes all died before they could record one.
KILLED = "its processes were killed. `orch resume` goes on from its checkpoint."

Trial = dict[str, Any]  # the fields of a trial's last event


class ValueHistory:
    """The past values of one quantity, by step, kept so that a rollback can restore them."""

    def __init__(self) -> None:
        self._points: list[tuple[int, Any]] = []
        self._settled = 0  # this many leading points are each the last before a checkpoint

    def add(self, step: int, value: Any) -> None:
        self._points.append((step, value))

    def settle(self, step: int) -> None:
        """Keep only the last point up to a checkpoint, since rollbacks only go to checkpoints."""
        end = bisect_right(self._points, step, self._settled, key=itemgetter(0))
        if end > self._settled:
            del self._points[self._settled : end - 1]
            self._settled += 1

    def roll_back(self, step: int) -> tuple[int, Any]:
        """Drop the points after `step`. Return the last remaining point, or (0, None)."""
        while self._points and self._points[-1][0] > step:
            self._points.pop()
        self._settled = min(self._settled, len(self._points))
        return self._points[-1] if self._points else (0, None)


@dataclass
class History:
    state: str = "pending"
    reason: str | None = None
    refused: bool = False  # it failed because the job is bad
    step: int = 0
    logged: int = 0  # the last step that has a `step` event
    evaluated: int = 0  # the step of the last `eval` event
    ran: float = 0.0  # seconds in the state `running`
    attempts: int = 0
    faults: int = 0
    recoveries: int = 0  # the faults that it has survived
    workers: int = 0
    plan: Event = field(default_factory=dict)
    metrics: dict[str, Metrics] = field(default_factory=lambda: {"train": {}, "eval": {}})
    best: dict[str, Any] | None = None
    caveats: list[str] = field(default_factory=list)
    actors: dict[tuple[str, int], dict[str, Any]] = field(default_factory=dict)
    stragglers: dict[int, dict[str, Any]] = field(default_factory=dict)  # by the worker's index
    trials: dict[int, Trial] = field(default_factory=dict)  # only a sweep has trials
    out_of_time: str = ""  # a caveat that train.max_time ended the run, cleared when it resumes
    peaks: dict[str, int] = field(default_factory=dict)  # a worker's peak use of memory
    _seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    _timed_steps: int = 0
    _last_event_time: float = 0.0
    _pending_faults: int = 0  # faults that the run has not yet recovered from
    _fault_step: int = 0  # the step of the latest fault
    _faults_at_step: int = 0  # faults whose step the run has not yet got past
    _exported_sha256: str | None = None
    _trails: dict[str, ValueHistory] = field(
        default_factory=lambda: defaultdict(ValueHistory), compare=False
    )

    def snapshot(self) -> History:
        """Return a copy for reading, which later events don't change."""
        return copy.deepcopy(replace(self, _trails={}))

    @property
    def weights_sha256(self) -> str | None:
        return self._exported_sha256 if self.state == "succeeded" else None

    @property
    def step_time(self) -> dict[str, float]:
        """The mean seconds that a step spends in each of its parts."""
        return {part: seconds / self._timed_steps for part, seconds in self._seconds.copy().items()}

    @property
    def ranked(self) -> list[Trial]:
        """A sweep's trials: first those that succeeded, from the best, and then the rest."""
        sign = -1 if self.plan.get("mode") == "max" else 1
        return sorted(
            self.trials.values(),
            key=lambda t: (t["state"] != "succeeded", t["value"] is None, sign * (t["value"] or 0)),
        )

    @property
    def best_trial(self) -> Trial | None:
        return next((trial for trial in self.ranked if trial["state"] == "succeeded"), None)

    def add(self, event: Event) -> None:
        if event["event"] in ("step", "eval") and not isinstance(event["metrics"], dict):
            raise TypeError("metrics have names")
        if event["event"] in ("step", "eval", "regroup", "checkpoint"):
            self.step = max(self.step, event["step"])
        if event["event"] in ("step", "eval", "checkpoint") and event["step"] > self._fault_step:
            self._faults_at_step = 0
        if self.state == "running" and event["event"] != "attempt" and not event.get("submitted"):
            self.ran += max(0, event["time"] - self._last_event_time)
        self._last_event_time = max(self._last_event_time, event["time"])
        match event["event"]:
            case "state":
                self._change_state(event)
            case "attempt":
                self.attempts += 1
                self.actors.clear()
                self.stragglers.clear()
            case "plan":
                self.plan = event
            case "step":
                self.metrics["train"] = event["metrics"]
                self.logged = event["step"]
                self._trails["train"].add(event["step"], event["metrics"])
            case "eval":
                self.metrics["eval"] = event["metrics"]
                self.evaluated = event["step"]
                self._trails["eval"].add(event["step"], event["metrics"])
            case "timing":
                self._add_timing(event)
            case "out_of_time":
                self.out_of_time = f"train.max_time ended it, at step {event['step']}."
            case "checkpoint" | "restore":
                self._add_checkpoint(event)
            case "rollback":
                self._roll_back(event["step"])
            case "regroup":
                self.workers = event["workers"]
            case "export":
                self._exported_sha256 = event["weights_sha256"]
                self.metrics["eval"] = event.get("metrics") or self.metrics["eval"]
            case "trial":
                self._add_trial(event)
            case "irreproducible":
                self.caveats.append(event["reason"])
            case "actor":
                actor = {key: event[key] for key in ("role", "index", "pid", "node")}
                self.actors[event["role"], event["index"]] = actor
            case "straggler":
                self._add_straggler(event)
            case "fault":
                self._add_fault(event)
                self._remove_actor(event)
            case "retire":
                self._remove_actor(event)
        # A fault is recorded before the change of state that it causes.
        if self.state in ("running", "succeeded") and event["event"] != "fault":
            self.recoveries += self._pending_faults
            self._pending_faults = 0

    def _add_fault(self, event: Event) -> None:
        step = event.get("step")
        if step is None:  # older runs have none
            step = self.step
        elif step > self._fault_step:
            self._faults_at_step = 0
        self._fault_step = step
        self._faults_at_step += 1
        self._pending_faults += 1
        self.faults += 1

    def _add_straggler(self, event: Event) -> None:
        self.stragglers.pop(event["index"], None)
        if event["slowness"] is not None:
            fields = {key: event[key] for key in ("index", "node", "slowness")}
            self.stragglers[event["index"]] = fields

    def _remove_actor(self, event: Event) -> None:
        if event.get("is_replaced"):  # the event is about an earlier actor with that index
            return
        self.actors.pop((event["role"], event["index"]), None)
        if event["role"] == "worker":
            self.stragglers.pop(event["index"], None)

    def _add_trial(self, event: Event) -> None:
        fields = {key: value for key, value in event.items() if key not in ("time", "event")}
        self.trials[event["trial"]] = fields
        # A sweep's step is the number of trials that have ended.
        self.step = sum(trial["state"] != "running" for trial in self.trials.values())
        if best := self.best_trial:
            self.metrics["eval"] = best["metrics"]
            self._exported_sha256 = best["weights_sha256"]

    def _add_checkpoint(self, event: Event) -> None:
        self.best = event["best"]
        self._trails["best"].add(event["step"], self.best)
        for trail in self._trails.values():
            trail.settle(event["step"])

    def _roll_back(self, step: int) -> None:
        self.step = step
        self.logged = min(self.logged, step)
        _, train = self._trails["train"].roll_back(step)
        self.evaluated, scores = self._trails["eval"].roll_back(step)
        _, self.best = self._trails["best"].roll_back(step)
        self.metrics = {"train": train or {}, "eval": scores or {}}

    def _add_timing(self, event: Event) -> None:
        self._timed_steps += event["steps"]
        for part, seconds in event["seconds"].items():
            self._seconds[part] += seconds
        for key in "peak_memory", "peak_gpu_memory":
            self.peaks[key] = max(self.peaks.get(key, 0), event[key])

    def _change_state(self, event: Event) -> None:
        if event.get("submitted"):
            self.out_of_time = ""
        self.state = event["state"]
        self.reason = event.get("reason")
        self.refused = event.get("refused", False)
        # A driver may have died between writing a checkpoint and recording it.
        self.step = max(self.step, event.get("step", 0))
        if self.state == "failed":
            # A run that regrouped, only to fail at the same step, did not survive those faults.
            self.recoveries -= max(0, self._faults_at_step - self._pending_faults)
            self._faults_at_step = 0
            self._pending_faults = 0
        elif self.state == "succeeded":
            self._faults_at_step = 0
