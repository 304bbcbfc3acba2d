"""Taking up what `orch pause`, `orch cancel` and `orch scale` have asked of a run."""

from __future__ import annotations

from orchestrator.driver.provisioner import Provisioner
from orchestrator.driver.recorder import Recorder
from orchestrator.runs.folder import Stop, UserRequests


class RequestWatch:
    """It applies a new number of workers. Acting on `stop` is left to the workload."""

    def __init__(self, recorder: Recorder, provisioner: Provisioner) -> None:
        self._recorder = recorder
        self._provisioner = provisioner
        self._jobs_workers = provisioner.target
        self._wanted = UserRequests()

    @property
    def stop(self) -> Stop | None:
        return self._wanted.stop

    def tick(self) -> None:
        wanted = self._recorder.link.wanted()
        if wanted != self._wanted:
            self._wanted = wanted
            self._recorder.record("asked", stop=wanted.stop, workers=wanted.workers)
            self._provisioner.target = wanted.workers or self._jobs_workers
