"""Bringing one MLflow run up to date with a run's folder.

Nothing about MLflow is stored in the folder. The MLflow run is found by a tag, and another tag says
how many points it has. So any process can go on from where another stopped, however that ended.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from orchestrator.mappings import flattened
from orchestrator.runs.events import Event, Tail
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.history import ENDED, History
from orchestrator.tracking.mlflow_server import (
    MOST_POINTS,
    MlflowServer,
    Point,
    TrackedRun,
    valid_key,
    valid_value,
)

PARENT = "parent"  # in a trial's run.json: the `key_of` its sweep
_KEY = "orch.key"
_POINTS = "orch.points"
_PARENT_ID = "mlflow.parentRunId"
_STATUSES = {"succeeded": "FINISHED", "failed": "FAILED", "paused": "KILLED", "cancelled": "KILLED"}


def key_of(folder: RunFolder) -> str:
    """What identifies a run wherever its folder moves. An id alone is too short for that."""
    about = folder.about
    return hashlib.sha256(f"{about['id']} {about['created']}".encode()).hexdigest()[:32]


class Mirror:
    def __init__(self, folder: RunFolder, url: str, experiment: str) -> None:
        self._folder = folder
        self._server = MlflowServer(url)
        self._experiment_name = experiment
        self._experiment = ""  # its id
        self._run: TrackedRun | None = None  # as the server has it
        self._status = ""  # as this process last set it
        self._tail = Tail(folder.store)
        self._history = History()
        self._ended_at: int | None = None
        self._settings: dict[str, str] = {}
        self._points: list[Point] = []  # the last ones of the run, which may not have been sent
        self._count = 0  # of all the run's points
        self._values: dict[tuple[str, int], float | str] = {}  # of the steps that may come again

    def update(self) -> None:
        """Send whatever the server lacks. After a `TrackerError`, this can be called again."""
        self._tail.replay(self._add)
        run = self._run or self._find_or_create()
        self._run = None  # after an error, only the server knows what it has
        self._send_settings(run)
        self._send_points(run)
        self._send_state(run)
        self._run = run

    # Reading the run

    def _add(self, event: Event) -> None:
        self._history.add(event)
        match event:
            case {"event": "step", "step": step, "metrics": metrics}:
                self._add_points("", metrics, step, event["time"])
            case {"event": "eval", "step": step, "metrics": metrics}:
                self._add_points("val_", metrics, step, event["time"])
            case {"event": "trial", "trial": number, "metrics": metrics}:
                self._add_points("trial_", metrics, number, event["time"])
            case {"event": "checkpoint", "step": step}:
                self._values = {key: v for key, v in self._values.items() if key[1] > step}
            case {"event": "state", "state": state}:
                self._ended_at = _milliseconds(event["time"]) if state in ENDED else None
        if event["event"] in ("plan", "settings", "state") and self._is_job_settled:
            self._settings = {}  # they are read again

    @property
    def _is_job_settled(self) -> bool:
        """Until a worker has built the model, the job's number of shards may change."""
        return bool(self._history.plan) or self._history.state in ENDED

    def _add_points(self, prefix: str, metrics: Mapping[str, Any], step: int, when: float) -> None:
        """A step that is taken again after a fault has the same values, which are sent once."""
        for name, value in metrics.items():
            if isinstance(value, list):
                continue
            number = "NaN" if value is None else value
            point = Point(valid_key(prefix + name), number, _milliseconds(when), step)
            if self._values.get((point.key, step)) != number:
                self._values[point.key, step] = number
                self._points.append(point)
                self._count += 1

    # Writing to the server

    def _find_or_create(self) -> TrackedRun:
        self._experiment = self._server.experiment(self._experiment_name)
        about, key = self._folder.about, key_of(self._folder)
        if found := self._server.find_run(self._experiment, _KEY, key):
            return found
        started = _milliseconds(about["created"])
        return self._server.create_run(self._experiment, about["id"], started, {_KEY: key})

    def _send_settings(self, run: TrackedRun) -> None:
        """MLflow never changes a parameter, so a setting that has changed becomes a tag."""
        if self._is_job_settled and not self._settings:
            self._settings = _as_params(self._folder.settings())
        new = {key: value for key, value in self._settings.items() if key not in run.params}
        self._server.log_params(run.id, new)
        run.params.update(new)
        for key, value in self._settings.items():
            if value != run.tags.get(f"now.{key}", run.params[key]):
                self._set_tags(run, {f"now.{key}": value})

    def _send_points(self, run: TrackedRun) -> None:
        sent = int(run.tags.get(_POINTS, 0))
        del self._points[: max(0, len(self._points) - (self._count - sent))]
        while batch := self._points[:MOST_POINTS]:
            tags = {_POINTS: str(self._count - len(self._points) + len(batch))}
            self._server.log(run.id, batch, tags)
            run.tags.update(tags)
            del self._points[: len(batch)]

    def _send_state(self, run: TrackedRun) -> None:
        history = self._history
        tags = {
            "orch.id": self._folder.about["id"],
            "orch.folder": self._folder.location.partition("?")[0],  # its options may be private
            "orch.state": history.state,
            "orch.recoveries": str(history.recoveries),
        }
        if history.weights_sha256:
            tags["orch.weights_sha256"] = history.weights_sha256
        if best := history.best_trial:
            tags["orch.best_trial"] = str(best["trial"])
        parent_key = None if _PARENT_ID in run.tags else self._folder.about.get(PARENT)
        if parent_key and (parent := self._server.find_run(self._experiment, _KEY, parent_key)):
            tags[_PARENT_ID] = parent.id
        self._set_tags(run, tags)
        status = _STATUSES.get(history.state, "RUNNING")
        if status != self._status:
            self._server.set_status(run.id, status, self._ended_at)
            self._status = status

    def _set_tags(self, run: TrackedRun, tags: Mapping[str, str]) -> None:
        if changed := {key: value for key, value in tags.items() if run.tags.get(key) != value}:
            self._server.log(run.id, [], changed)
            run.tags.update(changed)


def _milliseconds(seconds: float) -> int:
    return round(1000 * seconds)


def _as_params(settings: Mapping[str, Any]) -> dict[str, str]:
    params = {}
    for key, value in flattened(settings).items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        params[valid_key(key)] = valid_value(text)
    return params
