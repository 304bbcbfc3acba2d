"""The worker: one loop for every kind of job. See `Role` for what each method promises."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import ExitStack, chdir, closing
from dataclasses import replace

import numpy as np
from safetensors import numpy as safetensors

from orchestrator.core.errors import JobError, RunFailed
from orchestrator.core.roles import Facts, Files, Logged, Report, Saved, Score, Seat, Setup
from workers.collective.exchange import Exchange, GroupExchange, LocalExchange
from workers.collective.group import Group
from workers.data.feed import Batch, prefetched
from workers.failures import explained
from workers.task import Arrays, Task, digest
from workers.training import device

STATE = "state.safetensors"


class Worker:
    def __init__(self) -> None:
        self.step = 0
        self._group = Group()
        self._activity = ""
        self._interrupted = 0
        self._logged: deque[Logged] = deque()
        self._copy: Arrays = {}
        self._cleanup = ExitStack()
        self._task: Task
        self._exchange: Exchange

    @explained
    def run(self, until: int, ticket: int) -> Report:
        objective, exchange = self._task.objective, self._exchange
        with closing(prefetched(self._batches, range(self.step, until))) as coming:
            for batches in coming:
                partials = objective.compute(batches, exchange.gather)
                total = exchange.reduce(partials, interrupt=ticket <= self._interrupted)
                # No collective follows, so on this worker the step happens whole or not at all.
                self._sums += objective.apply(self.step, total)
                self._advance()
                if total.interrupted:
                    break
        return self._report()

    def _batches(self, step: int) -> list[Batch]:
        return [self._task.feed.batch(step, shard) for shard in self._exchange.held]

    def _advance(self) -> None:
        step = self.step + 1
        if step % self._setup.spec.train.log_every == 0 or step == self._last_step:
            self._logged.append(Logged(step, time.time(), self._task.metrics(self._sums)))
            self._sums[:] = 0
        self.step = step

    # Getting ready

    @explained
    def prepare(self, setup: Setup) -> Facts:
        self.close()
        self._setup, spec = setup, setup.spec
        self._enter_environment()
        self._note("loading TensorFlow")
        device.configure(setup)
        from workers.training.supervised import SupervisedTask  # only now that TensorFlow is set up

        load = self._cleanup.enter_context(setup.code.imported())
        self._task = SupervisedTask(setup, load, self._note)
        self.step, self._sums = 0, np.zeros(self._task.sums)
        facts = self._task.facts()
        if setup.has_peers:
            self._group.load(self._note)
        self._last_step = spec.train.length(facts.steps_per_epoch)
        self._exchange = LocalExchange(spec.train.shards or 1)
        self._note("")
        state = digest(self._task.state.get().values())
        return replace(facts, platform=device.platform(), initial_state=state)

    def _enter_environment(self) -> None:
        environment, code = self._setup.spec.environment, self._setup.code
        if missing := [name for name in environment.secrets if name not in os.environ]:
            message = f"{missing[0]} is not set on the node {os.uname().nodename}. Export it there."
            raise JobError(message, "environment.secrets")
        os.environ.update(environment.variables)
        if os.path.isdir(code.folder):
            self._cleanup.enter_context(chdir(code.folder))

    def _note(self, activity: str) -> None:
        self._activity = activity

    def close(self) -> None:
        self._cleanup.close()
        self._logged.clear()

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
        self.step, self._sums = step, sums

    # Using the model

    @explained
    def evaluate(self, ticket: int) -> Score | None:
        return self._task.evaluate(self._exchange, lambda: ticket <= self._interrupted)

    @explained
    def predict(self, start: int, stop: int) -> Arrays:
        return self._task.predict(start, stop)

    @explained
    def export(self, saved_model: bool) -> Saved:
        return self._task.export(saved_model)

    # Called from the control thread, while the others are busy

    def poll(self, cursor: int) -> Report:
        while self._logged and self._logged[0].step <= cursor:
            self._logged.popleft()
        return self._report()

    def _report(self) -> Report:
        return Report(
            os.getpid(), self.step, self._activity, list(self._logged), self._group.waited
        )

    def interrupt(self, ticket: int) -> None:
        self._interrupted = max(self._interrupted, ticket)

    def abort(self, generation: int) -> None:
        self._group.abort(generation)

    def stacks(self) -> str:
        frames, ours = sys._current_frames(), os.path.dirname(__file__)
        stacks = {thread.name: frames.get(thread.ident or 0) for thread in threading.enumerate()}
        texts = {name: "".join(traceback.format_stack(f)) for name, f in stacks.items() if f}
        del texts[threading.current_thread().name]
        return "".join(f"thread {name}:\n{text}" for name, text in texts.items() if ours in text)
