"""What a run's events say of its state at each step, in a form that two runs can compare."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

from orchestrator.protocols import CHECKSUM_DIGITS, Metrics
from orchestrator.runs.events import Event

# The kinds of mark, from the one that a step makes first.
METRICS = "metrics"
LOGGED = "logged metrics"
WEIGHTS = "weights"
STATE = "checkpointed state"
MODEL = "final model"
ENDED = "ended"  # no mark: the replay stopped before the step
_ORDER = (METRICS, LOGGED, WEIGHTS, STATE, MODEL)


@dataclass(frozen=True)
class Comparison:
    reached: int  # the last step that was compared before any difference
    same_weights: int  # the last of those whose weights were compared too
    differs: tuple[int, str] | None = None  # the first step that differs, and the kind of mark

    def ended_before(self, step: int) -> Comparison:
        """A replay that stops early, where the run went on to that step, differs in that."""
        if self.differs or self.reached >= step:
            return self
        return replace(self, differs=(self.reached + 1, ENDED))


class Trail:
    def __init__(self) -> None:
        self.marks: dict[tuple[int, str], str] = {}  # by step and kind
        self.finishes: list[int] = []  # the steps at which the run has succeeded
        self._turn = 1  # steps
        self._is_out_of_time = False
        self._ends: set[int] = set()  # each step at which the run was once to end
        self._logged = 0
        self._model = ""  # the digest of the last export

    def add(self, event: Event) -> None:
        match event:
            case {"event": "plan", "steps": steps}:
                self._ends.add(steps)
                self._turn = event.get("pace", {}).get("steps", 1)
            case {"event": "rollback", "step": step}:
                self.marks = {key: mark for key, mark in self.marks.items() if key[0] <= step}
                self._logged = min(self._logged, step)
            case {"event": "settings", "step": step}:  # that checkpoint holds the old learning rate
                self.marks.pop((step, STATE), None)
            case {"event": "step"}:
                self._add_log(event)
            case {"event": "checkpoint", "step": step, "digest": digest}:
                self.marks[step, STATE] = digest
            case {"event": "state", "submitted": True}:
                self.marks = {key: mark for key, mark in self.marks.items() if key[1] != MODEL}
                self._is_out_of_time = False
            case {"event": "out_of_time"}:  # a replay has no clock to end it there
                self._is_out_of_time = True
            case {"event": "export", "weights_sha256": digest} if not self._is_out_of_time:
                self._model = digest
            case {"event": "state", "state": "succeeded", "step": step}:
                self.finishes.append(step)
                if not self._is_out_of_time:
                    self.marks[step, MODEL] = self._model

    def steps_with(self, kind: str) -> list[int]:
        return sorted(step for step, each in self.marks if each == kind)

    def last_in(self, steps: range) -> int:
        return max(step for step, _ in self.marks if step in steps)

    def covers(self, other: Trail, steps: range) -> bool:
        """Has this trail come as far as the other's marks of those steps, in each kind of mark?"""
        ours = {kind: step for step, kind in sorted(self.marks)}
        needed = {kind: step for step, kind in sorted(other.marks) if step in steps}
        return all(ours.get(kind, 0) >= step for kind, step in needed.items())

    def compare(self, other: Trail, steps: range) -> Comparison:
        """Compare the marks that both have, of those steps."""
        shared = [key for key in self.marks.keys() & other.marks.keys() if key[0] in steps]
        reached = same_weights = steps.start - 1
        for step, kind in sorted(shared, key=lambda key: (key[0], _ORDER.index(key[1]))):
            if self.marks[step, kind] != other.marks[step, kind]:
                return Comparison(reached, same_weights, (step, kind))
            reached = step
            if kind not in (METRICS, LOGGED):
                same_weights = step
        return Comparison(reached, same_weights)

    def _add_log(self, event: Event) -> None:
        step, checksums = event["step"], event.get("checksums", "")
        for turns_ago, end in enumerate(range(len(checksums), 0, -CHECKSUM_DIGITS)):
            checksum = checksums[end - CHECKSUM_DIGITS : end]
            self.marks[step - turns_ago * self._turn, METRICS] = checksum
        if "digest" in event:
            self.marks[step, WEIGHTS] = event["digest"]
        # These are means since the log before, and a run that was extended has one log more.
        if self._logged not in self._ends:
            self.marks[step, LOGGED] = json.dumps(_losses_among(event["metrics"]), sort_keys=True)
        self._logged = step


def _losses_among(metrics: Metrics) -> Metrics:
    """Another release may log other metrics, but it computes the same losses."""
    return {name: value for name, value in metrics.items() if name.endswith("loss")} or metrics
