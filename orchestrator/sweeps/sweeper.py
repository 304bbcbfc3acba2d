"""The process that holds a sweep's lease: it starts trials, and records how they end."""

from __future__ import annotations

import os
import signal
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator import machine
from orchestrator.api import launch
from orchestrator.api.job import parsed
from orchestrator.api.run import Run
from orchestrator.driver.plan import with_arithmetic
from orchestrator.driver.progress import direction
from orchestrator.errors import JobError, OrchError, RunFailed, nearest
from orchestrator.runs.events import Tail, event, write
from orchestrator.runs.folder import ASKED_SPEC, GIVEN, RunFolder
from orchestrator.runs.history import ENDED, History, Trial
from orchestrator.runtime import processes
from orchestrator.spec import jobfile
from orchestrator.spec.job import Spec
from orchestrator.spec.jobfile import Settings
from orchestrator.sweeps.gpus import GpuShares
from orchestrator.sweeps.search import SweepSearch
from orchestrator.tracking.mirror import PARENT, key_of
from orchestrator.tracking.tracker import tracked


class TrialWatcher:
    """Follows the events of a trial's run while that run has processes."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.history = History()
        self.scores: dict[int, dict[str, Any]] = {}  # the metrics of each evaluation, by step
        self._tail = Tail(folder.store)

    def is_live(self) -> bool:
        """Read the trial's new events, and return whether its lease is still held."""
        held = self.folder.lease.is_held()
        for each in self._tail.events():
            self.history.add(each)
            if each["event"] == "eval":
                self.scores[each["step"]] = each["metrics"]
        return held


class Sweeper:
    def __init__(self, folder: RunFolder, address: str | None, pace: float) -> None:
        """`pace` is the number of seconds between polls of the trials."""
        self._folder = folder
        self._address = address
        self._pace = pace
        self._spec = folder.spec(ASKED_SPEC)
        assert self._spec.sweep and self._spec.sweep.metric
        self._sweep = self._spec.sweep
        self._metric = self._spec.sweep.metric
        self._mode = direction(self._metric, self._sweep.mode, "sweep.metric")
        self._search = SweepSearch(self._sweep, self._mode, self._spec.seed)
        self._history = folder.history()
        self._watchers: dict[int, TrialWatcher] = {}
        self._gpus = GpuShares([] if address else machine.gpus())

    def attend(self) -> None:
        """Run the sweep until it succeeds, fails or is stopped, and record the outcome."""
        try:
            self._run_trials()
        except OrchError as error:
            self._folder.fail(error)
        except Exception:
            self._folder.fail(RunFailed(traceback.format_exc()))

    def _run_trials(self) -> None:
        folder = self._folder
        planned = max(self._sweep.trials or 0, len(self._history.trials))
        folder.write_spec(self._spec)
        self._record("plan", steps=planned, metric=self._metric, mode=self._mode)
        self._record("state", state="running")
        while folder.lease.renew():
            wanted = folder.wanted()
            for number, watcher in list(self._watchers.items()):
                self._poll_trial(number, watcher)
                if wanted.stop:
                    with suppress(JobError):  # the trial has just ended
                        Run(watcher.folder).pause(wanted.now)
            waiting = [
                n for n in range(planned) if n not in self._watchers and self._is_unfinished(n)
            ]
            if not self._watchers and (wanted.stop or not waiting):
                return self._end(wanted.stop if waiting else None)
            if waiting and not wanted.stop and len(self._watchers) < self._sweep.parallel:
                self._start(waiting[0])
            else:
                time.sleep(self._pace)
        return None

    def _is_unfinished(self, number: int) -> bool:
        trial = self._history.trials.get(number)
        return trial is None or trial["state"] == "running"

    def _start(self, number: int) -> None:
        """Start a new trial, resume a paused one, or just watch one that is still live."""
        trials = self._history.trials
        folder = self._folder.trial(number)
        if number not in trials:
            params = self._search.propose(list(trials.values()))
            self._record(
                "trial", trial=number, state="running", params=params, value=None, scores=[]
            )
        try:
            if not folder.lease.is_held():
                with launch.leased(folder):
                    if not folder.exists():
                        self._create(folder, trials[number])
                    spec = folder.spec().model_copy(update={"tracking": self._spec.tracking})
                    variables = self._gpus.take(number, spec)
                    launch.start(folder, spec, self._address, detach=False, variables=variables)
        except JobError as error:
            self._gpus.give_back(number)
            self._update(trials[number], state="failed", reason=str(error.located({})))
        else:
            self._watchers[number] = TrialWatcher(folder)

    def _create(self, folder: RunFolder, trial: Trial) -> None:
        """Create a trial's folder from the sweep's stored job, which later edits don't reach."""
        sweep_folder = self._folder
        code = sweep_folder.code()
        values = jobfile.load(sweep_folder.read(GIVEN).decode())
        given = Settings(values, sweep_folder.about["places"])
        cluster = self._spec.cluster.model_dump(exclude_none=True)
        settings = given.override(
            {"sweep": None, **{f"cluster.{k}": v for k, v in cluster.items()}, **trial["params"]}
        )
        spec = with_arithmetic(
            parsed(settings.values, Path(code.folder)), embedded=not self._address
        )
        for name in sweep_folder.store.names("data"):
            folder.store.write(f"data/{name}", sweep_folder.read(f"data/{name}"))
        if sweep_folder.shipment:
            sweep_folder.shipment.write(folder.store)
        # Errors name where a key was set. The searched keys came from the sweep, not from --set.
        places = {
            key: "the sweep" if place == "--set" and key in trial["params"] else place
            for key, place in settings.places.items()
        }
        trial_id = f"{sweep_folder.about['id']}-{trial['trial']}"
        folder.create(trial_id, self._with_share_of_cores(spec), code, places)
        folder.amend(**{PARENT: key_of(sweep_folder)})

    def _with_share_of_cores(self, spec: Spec) -> Spec:
        """Divide this machine's cores among the trials that run on it in parallel."""
        if self._address or spec.cluster.cpus_per_worker or self._sweep.parallel == 1:
            return spec
        cores = machine.cores() // (self._sweep.parallel * spec.cluster.most)
        return spec.replace("cluster", cpus_per_worker=float(max(1, cores)))

    def _poll_trial(self, number: int, watcher: TrialWatcher) -> None:
        """Read a trial's new events. Record its outcome if it has ended, or prune it."""
        is_live = watcher.is_live()
        history = watcher.history
        if not is_live:
            del self._watchers[number]
            self._gpus.give_back(number)
        trial = self._history.trials[number]
        if trial["state"] != "running":
            return
        scores = [self._score(metrics) for _, metrics in sorted(watcher.scores.items())]
        has_new_score = len(scores) > len(trial["scores"])
        trial["scores"] = scores
        last = history.metrics["eval"]  # with restore_best, these are the best checkpoint's
        found = {"value": self._score(last) if scores else None, "metrics": last}

        if not is_live and history.state == "succeeded" and found["value"] is None:
            self._update(trial, state="failed", reason=f"its {self._metric} is not a number.")
        elif not is_live and history.state == "succeeded":
            self._update(trial, state="succeeded", weights_sha256=history.weights_sha256, **found)
        elif not is_live and history.state != "paused":
            reason = history.reason if history.state in ENDED else "its processes were killed."
            self._update(
                trial,
                state="cancelled" if history.state == "cancelled" else "failed",
                reason=reason,
            )
        elif has_new_score and self._should_prune(trial, watcher):
            self._update(trial, state="pruned", **found)
            watcher.folder.ask("stop", "cancelled")

    def _should_prune(self, trial: Trial, watcher: TrialWatcher) -> bool:
        others = [other for other in self._history.trials.values() if other is not trial]
        has_steps_left = max(watcher.scores) < watcher.history.plan["steps"]
        return self._sweep.prune and has_steps_left and self._search.should_prune(trial, others)

    def _score(self, metrics: dict[str, Any]) -> Any:
        known = [name for name, value in metrics.items() if not isinstance(value, list)]
        if self._metric not in known:
            message = (
                f"the model reports no metric {self._metric!r}. {nearest(self._metric, known)}"
            )
            raise JobError(message, "sweep.metric")
        return metrics[self._metric]

    def _end(self, stop: str | None) -> None:
        if not stop and not any(t["state"] == "succeeded" for t in self._history.trials.values()):
            why = self._history.trials[0].get("reason") or "it was cancelled."
            raise RunFailed(f"no trial succeeded. The first: {why}")
        self._folder.end(stop or "succeeded")

    def _update(self, trial: Trial, **changes: Any) -> None:
        self._record("trial", **trial | changes)

    def _record(self, kind: str, **fields: Any) -> None:
        new_event = event(kind, **fields)
        write(self._folder.store, [new_event])
        self._history.add(new_event)


def main(request: dict[str, Any]) -> None:
    folder = RunFolder(request["location"])
    folder.lease.inherit(request["lease"])
    signal.signal(signal.SIGTERM, lambda *_: folder.pause())
    if not request["detach"]:
        processes.when_orphaned(folder.pause)
    try:
        with tracked(folder, request["tracking"]):
            Sweeper(folder, request["address"], max(0.2, folder.store.pace)).attend()
    finally:
        launch.pause_all()
        if folder.lease.renew():  # otherwise its new holder is appending to the events
            folder.store.seal()
        folder.lease.release()


if __name__ == "__main__":
    main(processes.request())
    os._exit(0)  # exit at once: whoever waited for the lease assumes that this process is gone
