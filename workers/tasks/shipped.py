"""The task of a script's `fit`. The model stays in the script, which ships its traced step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import cast

from orchestrator.bundle.code import Load
from orchestrator.channel import Channel
from orchestrator.errors import RunFailed
from orchestrator.protocols import Setup, TaskInfo
from workers.comm.communicator import LocalCommunicator
from workers.features.schedules import Schedules
from workers.loop import take_step
from workers.programs import xla
from workers.programs.sharded import ShardThreads
from workers.services import Services
from workers.shipped.feed import JournalFeed, Turn
from workers.shipped.messages import Preparation, Prepare
from workers.shipped.program import ShippedProgram
from workers.state import Weights
from workers.tasks.base import Task
from workers.updaters.replicated import ReplicatedUpdate


class ShippedTask(Task):
    metric_count = 0  # the script adds up the metrics

    def __init__(
        self, setup: Setup, load: Load, services: Services, note: Callable[[str], None]
    ) -> None:
        super().__init__(setup, load)
        assert setup.script
        note("loading the script's step")
        try:
            with closing(Channel.connect(setup.script)) as channel:
                channel.send(Prepare())
                shipped: Preparation = channel.receive()
        except OSError as error:
            place = f"{setup.script.host}:{setup.script.port}"
            raise RunFailed(f"a worker can't reach the script at {place}: {error}") from None
        threads = ShardThreads.of(setup)
        self._program = ShippedProgram(shipped.step, shipped.graphs, setup.spec.seed, threads)
        self._feed = JournalFeed(
            setup.script,
            shipped.graphs,
            lambda: services.interrupted(),
            lambda: self._program.looping.length,
        )
        self._warnings: list[str] = []
        try:
            self._rehearse(shipped)
        except xla.COMPILE_ERRORS as error:
            if not self._program.compiled_parts():
                raise
            self._program.use_xla(False)
            self._rehearse(shipped)  # if the batch is at fault, this gives the true error
            self._warnings = [xla.warning_or_refusal(setup.spec, "step", xla.cause_of(error))]
        self.schedules = Schedules(setup.spec, load, 0)
        # The features, which need a Keras model of their `Weights`, all run in the script.
        self.weights = cast(Weights, self._program.resources)

    def info(self) -> TaskInfo:
        platform = xla.platform(self._program.compiled_parts())
        return TaskInfo(platform=platform, warnings=self._warnings)

    def _rehearse(self, shipped: Preparation) -> None:
        for order in shipped.rehearsal:
            take_step(self._program, ReplicatedUpdate(), 0, Turn(0, order), LocalCommunicator(1))

    @property
    def feed(self) -> JournalFeed:
        return self._feed

    @property
    def program(self) -> ShippedProgram:
        return self._program
