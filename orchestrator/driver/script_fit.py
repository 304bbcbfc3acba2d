"""A script's `fit`, as a workload of the driver.

The script holds the state, gives the workers their orders and writes the checkpoints. So all that
is left here is to keep a group of workers following it, and to record what it reports.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator.driver import policy
from orchestrator.driver.admission import compare_platform
from orchestrator.driver.driver import Driver
from orchestrator.driver.operation import Operation
from orchestrator.driver.pool import Member
from orchestrator.driver.recorder import Recorder
from orchestrator.driver.requests import RequestWatch
from orchestrator.driver.script_link import ScriptLink
from orchestrator.driver.stalls import StallDetector
from orchestrator.errors import OrchError
from orchestrator.protocols import (
    ENDLESS,
    Cluster,
    FitNews,
    Report,
    RoleSpec,
    Setup,
    TaskInfo,
)
from orchestrator.runs.folder import RunFolder

_STRETCH = 30  # seconds. Workers report their timings only at the end of a call.


class ScriptFit:
    group_may_grow = True

    def __init__(
        self,
        folder: RunFolder,
        cluster: Cluster,
        roles: list[RoleSpec],
        setup: Setup,
        script: ScriptLink,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._folder = folder
        self._script = script
        self._clock = clock
        self.recorder = Recorder(folder, clock)
        setup = replace(setup, script=script.for_workers)
        self.driver = Driver(self, cluster, roles, setup, self.recorder, clock)
        self._stalls = StallDetector(setup.spec.cluster.stall_warning, self.recorder, clock)
        self._requests = RequestWatch(self.recorder, self.driver.provisioner)
        self._news: FitNews | None = None  # the latest
        self._ending: dict[str, Any] | None = None
        self._platform: dict[str, str] = self.recorder.history.plan.get("platform", {})

    # What the driver asks

    @property
    def is_stopping(self) -> bool:
        return self._ending is not None

    def update(self) -> None:
        self._requests.tick()  # the script itself acts on a request to stop

        is_lost = self._script.is_lost
        for news in self._script.take_news():
            self._record(news)
        if is_lost and not self._ending:
            self._ending = {
                "state": self._requests.stop or "paused",
                "reason": "its script's process ended",
            }
        if self._ending and self._ending["state"] != "succeeded":
            self._end(self._ending)  # the workers hold nothing that is worth waiting for
        operation = self.driver.operation
        is_awaited = operation is not None and self._is_training
        self._stalls.watch(
            (self.recorder.step, is_awaited),
            list(operation.calls) if operation and is_awaited else [],
        )

    def start_next(self) -> None:
        driver = self.driver
        chosen = driver.chosen()
        if driver.ended:
            return
        if self._ending:
            self._end(self._ending)
        elif not driver.provisioner.is_enough(chosen):
            driver.provisioner.wait("The same command goes on from the last checkpoint.")
        elif not driver.is_grouped(chosen):
            driver.regroup(self._on_grouped)
        else:
            driver.train(policy.Train(ENDLESS), self.recorder.step, self._on_returned)

    def should_interrupt(self, operation: Operation[Any]) -> bool:
        driver = self.driver
        return isinstance(operation.decision, policy.Train) and (
            self.is_stopping
            or bool(operation.broken)  # a worker that waits for an order is in no collective
            or bool(driver.leavers())
            or not driver.is_grouped(driver.chosen())
            or self._clock() - operation.began > _STRETCH
        )

    def background_calls(self) -> list[Future[Any]]:
        return []

    def releasable(self, leavers: list[Member]) -> list[Member]:
        return leavers

    # Recording

    @property
    def _is_training(self) -> bool:
        return self._news is not None and self._news.is_training

    def _record(self, news: FitNews) -> None:
        if self._news is None:
            steps = [event["step"] for event in news.events if "step" in event]
            self.recorder.start_from(min([news.step, *steps]))
        self._news = news
        self._ending = news.end
        self.recorder.step = news.step
        for event in news.events:
            kind = event.pop("event")
            if kind == "plan":
                event["platform"] = self._platform
            self.recorder.record(kind, **event)

    def _on_grouped(self, position: int) -> None:
        self.recorder.record_group([member.index for member in self.driver.group])

    def _on_returned(self, reports: dict[Member, Report]) -> None:
        """A worker's own step is its position in the script's journal, which means nothing here."""
        step = self.recorder.step
        self.recorder.record_reports([replace(report, step=step) for report in reports.values()])

    def _end(self, ending: dict[str, Any]) -> None:
        if self.driver.ended:
            return
        self.recorder.start_from(max(self._folder.checkpoints.steps(), default=0))
        self.recorder.flush(now=True)
        self._folder.end(**ending, step=self.recorder.step)
        self.driver.ended = True

    # What the driver reports

    def on_report(self, member: Member, report: Report) -> None:
        pass

    def on_ready(self, member: Member, task_info: TaskInfo) -> None:
        self.recorder.caveats(*task_info.caveats)
        if not self._platform:
            for message in task_info.warnings:
                self.recorder.record("warning", message=message)
            self._platform = task_info.platform
            if plan := self.recorder.history.plan:
                fields = {key: plan[key] for key in plan.keys() - {"event", "time"}}
                self.recorder.record("plan", **fields | {"platform": self._platform})
        compare_platform(self._platform, task_info, self.recorder)

    def on_refused(self, error: OrchError) -> None:
        if not (self.is_stopping or self._script.is_lost):
            raise error

    def on_lost(self, member: Member) -> None:
        pass

    def on_broken(self, operation: Operation[Any]) -> None:
        if self.is_stopping:
            return
        self.recorder.enter("recovering")
        # A long validation may see several workers die, none of them because of the step.
        if self._is_training or not operation.lost:
            target = self.driver.provisioner.target
            self.driver.retries.count_broken(operation, self.recorder.step, target)

    def on_error(self, error: OrchError) -> None:
        self.driver.ended = True
        with suppress(OrchError):  # the first error is the one to report
            self.recorder.flush(now=True)
        self._folder.fail(error)
