"""Whether a lone worker takes its steps in a `StepLoop`, and how many in each call.

Between the graphs of a short step, Python takes a fifth of the time or more. The loop avoids that
and changes no bit, so its use may depend on timings.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from workers.backend.memory import aligned, on_host
from workers.comm.communicator import Communicator
from workers.programs.step_loop import StepLoop
from workers.protocols import Stage, StatePart, digest

MOST_STEPS = 16  # in a turn
_TRIAL_SECONDS = 0.25  # of single steps, before the loop is worth tracing
_TRIAL_STEPS = 16
_LONGEST_TURN = 0.1  # seconds, since a request to stop waits for it. A longer step gains little.
_MOST_TURN_BYTES = 1 << 24  # of its batches
_MOST_STATE_BYTES = 1 << 26  # of the variables, which the check of the loop copies

Inputs = Sequence[Array]  # of all the shards of one step, in order


class Looping:
    def __init__(self, variables: StatePart, most_steps: int = MOST_STEPS) -> None:
        self.length = 1  # of a turn
        self._variables = variables
        self._most_steps = most_steps
        self._trial: list[float] | None = []  # the seconds of single steps, until it has decided
        self._loop: StepLoop | None = None
        self._shapes: list[Any] = []  # of the loop's inputs

    def stack(self, steps: Iterable[Inputs]) -> list[Array]:
        """The loop's arguments, for the first steps whose shapes fit it. Any thread may ask."""
        shapes = self._shapes
        if not shapes:
            return []
        fitting = takewhile(lambda inputs: _shapes_of(inputs) == shapes, steps)
        return [_stacked(arrays) for arrays in zip(*fitting, strict=True)]

    def take(self, stacked: list[Array]) -> Array | None:
        """Take some or all of those steps. Returns a row of metric sums for each, if any."""
        if not (stacked and self._loop):
            return None
        rows = self._loop(stacked)
        if len(rows) < len(stacked[0]):  # a metric may be NaN at every step, so give up
            self._loop = None
            self._shapes = []
            self.length = 1
        return rows

    @contextmanager
    def timing(self, group: Communicator) -> Iterator[None]:
        """Wrap each single step."""
        began = time.perf_counter()
        yield
        if self._trial is not None and group.size == 1:
            self._trial.append(time.perf_counter() - began)

    @property
    def is_trial_over(self) -> bool:
        """Have enough single steps been timed for `decide`?"""
        seconds = self._trial or []
        return len(seconds) >= _TRIAL_STEPS and sum(seconds) >= _TRIAL_SECONDS

    def decide(
        self,
        inputs: Inputs,
        make_loop: Callable[[Inputs], StepLoop | None],
        make_stage: Callable[[], Stage],
        alone: Communicator,
    ) -> None:
        """Trace the loop, and keep it if it has the bits of single steps. No variable changes.

        `make_stage` gives the ordinary step on the same `inputs`.
        """
        assert self._trial
        step_seconds = float(np.median(self._trial))
        self._trial = None
        before = self._variables.get()
        state_bytes = sum(array.nbytes for array in before.values())
        if step_seconds > _LONGEST_TURN or state_bytes > _MOST_STATE_BYTES:
            return
        twice = [_stacked([each, each]) for each in inputs]
        if (loop := make_loop(twice)) is None:
            return

        def outcome(total: Array) -> str:
            flushed = np.where(np.abs(total) < np.finfo(total.dtype).tiny, 0, total)
            found = digest([flushed, *self._variables.get().values()])
            self._variables.set(before)
            return found

        for _ in range(2):
            stage = make_stage()
            total = alone.reduce(stage.compute(stage.inputs, alone))
            stage.apply(total)
        if outcome(on_host(total.dense)) == outcome(loop.last_total(twice)):
            self._loop = loop
            self._shapes = _shapes_of(inputs)
            by_bytes = _MOST_TURN_BYTES // sum(each.nbytes for each in inputs)
            self.length = max(1, min(self._most_steps, by_bytes, int(_LONGEST_TURN / step_seconds)))


def _shapes_of(inputs: Inputs) -> list[Any]:
    return [(array.shape, array.dtype) for array in inputs]


def _stacked(arrays: Sequence[Array]) -> Array:
    """Numbers go to aligned memory, which TensorFlow uses without another copy."""
    first = arrays[0]
    if first.dtype == np.object_:
        return np.stack(arrays)
    return np.stack(arrays, out=aligned(np.broadcast_to(first, (len(arrays), *first.shape))))
