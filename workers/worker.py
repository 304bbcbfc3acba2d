"""The worker: one loop for every kind of job. See `Learner` for what each method promises."""

from __future__ import annotations

import time
from collections import deque
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import numpy as np
from safetensors import numpy as safetensors

from orchestrator.core.errors import RunFailed
from orchestrator.core.roles import (
    Decoded,
    Facts,
    Files,
    Logged,
    Report,
    Saved,
    Score,
    Search,
    Seat,
    Setup,
)
from workers.collective.exchange import Exchange, GroupExchange, LocalExchange
from workers.collective.group import Group
from workers.failures import explained
from workers.role import BaseRole
from workers.services import Services
from workers.task import Arrays, Assembling, Decoding, Stride, Task, digest
from workers.training import device

STATE = "state.safetensors"


class Worker(BaseRole):
    def __init__(self) -> None:
        super().__init__()
        self._group = Group()
        self._services = Services(self._note)
        self._interrupted = 0
        self._logged: deque[Logged] = deque()
        self._copy: Arrays = {}
        self._task: Task[Any]
        self._exchange: Exchange

    @explained
    def run(self, until: int, ticket: int) -> Report:
        feed, objective, exchange = self._task.feed, self._task.objective, self._exchange
        self._services.interrupted = lambda: ticket <= self._interrupted
        with closing(feed.stream(range(self.step, until), exchange)) as coming:
            for batches in coming:
                stride = objective.learn(self.step, batches, exchange, ticket <= self._interrupted)
                # No collective follows, so on this worker the stride happens whole or not at all.
                feed.commit(stride.feedback)
                self._advance(stride)
                if stride.interrupted:
                    break
        self._stand_at(self._task.settle(self.step))
        return self._report()

    def _advance(self, stride: Stride) -> None:
        step, every = self.step + stride.steps, self._setup.spec.train.log_every
        self._sums += stride.sums
        used = self._task.dials.now
        if stride.logged is not None:
            self._logged.extend(replace(e, metrics=e.metrics | used) for e in stride.logged)
        elif step // every > self.step // every or step == self._last_step:
            self._logged.append(Logged(step, time.time(), self._task.metrics(self._sums) | used))
            self._sums[:] = 0
        self._stand_at(step)

    def _stand_at(self, step: int) -> None:
        self.step = step
        self._task.dials.turn(self._pace.units_at(step))

    # Getting ready

    @explained
    def prepare(self, setup: Setup) -> Facts:
        load, spec = self._enter(setup), setup.spec
        self._note("loading TensorFlow")
        device.configure(setup)
        if spec.rl:  # imported only now that TensorFlow is set up
            from workers.rl.task import RlTask

            self._task = RlTask(setup, load, self._services, self._note)
        elif spec.problems:
            from workers.seq.task import SequenceTask

            self._task = SequenceTask(setup, load, self._note)
        elif spec.ps:
            from workers.ps.task import PsTask

            self._task = PsTask(setup, load, self._services, self._note)
        else:
            from workers.training.supervised import SupervisedTask

            self._task = SupervisedTask(setup, load, self._note)
        self.step, self._sums = 0, np.zeros(self._task.sums)
        facts = self._task.facts()
        if setup.has_peers:
            self._group.load(self._note)
        self._pace = facts.pace
        self._last_step = facts.pace.reaching(spec.length(facts.steps_per_epoch))
        self._exchange = LocalExchange(spec.train.shards or 1)
        self._note("")
        state = digest(self._task.state.get().values())
        return replace(facts, platform=device.platform(), initial_state=state)

    def close(self) -> None:
        self._services.leave()
        self._logged.clear()
        super().close()

    # State

    @explained
    def load(self, files: Files | None) -> int:
        if files is not None:
            self._restore(safetensors.load(files[STATE]))
        elif self.step:
            self.prepare(self._setup)
        return self.step

    @explained
    def assign(self, seat: Seat) -> int:
        shards = self._setup.spec.train.shards or 1
        self._services.join(seat)
        self._group.join(seat)
        self._exchange = (
            GroupExchange(shards, self._group) if seat.size > 1 else LocalExchange(shards)
        )
        steps = self._exchange.gather(np.array([self.step if seat.has_state else -1]))
        if steps.min() < steps.max():
            ahead = int(steps.argmax())
            ours = safetensors.save(self._snapshot()) if seat.rank == ahead else None
            theirs = self._exchange.spread(ours, ahead)  # it arrives whole or not at all
            if steps[seat.rank] < steps[ahead]:
                self._restore(safetensors.load(theirs))
        self._stand_at(self._task.settle(self.step))
        return self.step

    @explained
    def save(self) -> None:
        self._copy = self._snapshot()

    @explained
    def collect(self, with_files: bool) -> Saved:
        copy = self._copy
        if weight := self._task.state.not_finite(copy):
            raise RunFailed(
                f"the weight {weight} became NaN or infinite by step {copy['step']}. Lower the "
                "learning rate, or clip the gradients. Earlier checkpoints are kept."
            )
        return Saved(digest(copy.values()), {STATE: safetensors.save(copy)} if with_files else {})

    def _snapshot(self) -> Arrays:
        return {**self._task.state.get(), "step": np.array(self.step), "sums": self._sums.copy()}

    def _restore(self, arrays: Arrays) -> None:
        step, sums = int(arrays.pop("step")), arrays.pop("sums").copy()
        self._task.state.set(arrays)
        self._sums = sums
        self._stand_at(step)
        self._logged = deque(entry for entry in list(self._logged) if entry.step <= step)

    # Using the model

    @explained
    def evaluate(self, ticket: int) -> Score | None:
        return self._task.evaluate(self._exchange, lambda: ticket <= self._interrupted)

    @explained
    def predict(self, start: int, stop: int) -> Arrays:
        return self._task.predict(start, stop)

    @explained
    def decode(self, lines: dict[int, str], search: Search) -> list[Decoded]:
        return cast(Decoding, self._task).decode(lines, search)

    @explained
    def examples(self, problem: str | None) -> list[tuple[str, str]]:
        return cast(Decoding, self._task).examples(problem)

    @explained
    def take(self, unit: int, segment: bytes) -> None:
        cast(Assembling, self._task).take(unit, segment)

    @explained
    def export(self, saved_model: bool) -> Saved:
        return self._task.export(saved_model)

    # Called from the control thread, while the others are busy

    def poll(self, cursor: int) -> Report:
        logged = self._logged
        while logged and logged[0].step <= cursor:
            logged.popleft()
        return self._report()

    def _report(self) -> Report:
        logged, waited, caveats = list(self._logged), self._group.waited, self._services.caveats
        return replace(super()._report(), logged=logged, in_collective=waited, caveats=caveats)

    def interrupt(self, ticket: int) -> None:
        self._interrupted = max(self._interrupted, ticket)

    def abort(self, generation: int) -> None:
        self._group.abort(generation)
        self._services.abort(generation)
