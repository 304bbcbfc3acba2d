"""`train.objective`: a user's own way to learn, which needn't take gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.protocols import Metrics
from orchestrator.spec.job import Spec
from workers.attributes import Attributes
from workers.comm.communicator import Communicator, Partial
from workers.data.blocks import Columns
from workers.data.feed import Batch
from workers.protocols import Arrays, Program, SavedArrays, Stage, StepResult

_KEY = "train.objective"


class _Sums:
    """Where each named array lies in a flat vector of float64."""

    def __init__(self, method: str, first: Any) -> None:
        self._method = method
        self._shapes = {name: np.shape(value) for name, value in self._checked(first).items()}
        self.size = sum(map(math.prod, self._shapes.values()))

    def flat(self, given: Any) -> Array:
        if {name: np.shape(value) for name, value in self._checked(given).items()} != self._shapes:
            message = f"{self._method} must give sums, of the same names and shapes each time."
            raise JobError(message, _KEY)
        return np.concatenate(
            [np.ravel(np.asarray(given[name], np.float64)) for name in self._shapes]
        )

    def named(self, flat: Array) -> Arrays:
        parts = np.split(flat, np.cumsum(list(map(math.prod, self._shapes.values())))[:-1])
        return {
            name: part.reshape(shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def _checked(self, given: Any) -> Mapping[str, Any]:
        if not isinstance(given, Mapping) or not given:
            raise JobError(f"{self._method} must return a dict of arrays, not {given!r:.60}.", _KEY)
        return given


class OwnObjective(Program[Sequence[Batch]]):
    loss_name = "the objective's sums"
    divergence_advice = "Look for NaN in the data, or a division by zero in `compute`."
    size = 0  # no metric sums: it keeps its own metrics, whose names may change between steps

    def __init__(self, own: Any, model: keras.Model, spec: Spec, example: Columns) -> None:
        needed = ["compute", "apply", "evaluate"] if spec.has_eval else ["compute", "apply"]
        if lacking := [name for name in needed if not callable(getattr(own, name, None))]:
            raise JobError(
                f"{type(own).__name__} has no method {lacking[0]}. It needs: {', '.join(needed)}.",
                _KEY,
            )
        self._own = own
        self._names = list(example)
        self._every = spec.train.log_every
        self.window: dict[str, list[float]] = {}  # since the last log: each metric's sum and count
        self._attributes = [
            Attributes(own, "objective.", model),
            Attributes(self, "window.", model, ("_own", "_names", "_every")),
        ]
        self._sums = _Sums("compute", own.compute(dict(example), np.random.default_rng(0)))
        if any(array.size for array in self._attributes[0].get().values()):
            raise JobError(
                "compute changes the objective, but each shard runs it. Leave that to apply.", _KEY
            )
        self.scoring = _Scoring(own, example) if hasattr(own, "evaluate") else None

    def stages(
        self, step: int, batch: Sequence[Batch], communicator: Communicator
    ) -> Iterator[Stage]:
        yield Stage(
            inputs=batch,
            compute=lambda batches, _: map(self._compute, batches),
            metrics=lambda total: np.asarray(total.dense),
            apply=partial(self._apply, step),
        )

    def finish(self, step: int, batch: Sequence[Batch], metrics: Sequence[Array]) -> StepResult:
        return StepResult(1, np.zeros(0), interrupted=False)

    def _apply(self, step: int, total: Partial) -> None:
        logged = self._own.apply(step + 1, self._sums.named(np.array(total.dense))) or {}
        if step % self._every == 0:
            self.window = {}
        for name, value in logged.items():
            before, count = self.window.get(name, [0.0, 0])
            self.window[name] = [before + float(value), count + 1]

    def sums_of(self, arrays: Sequence[Array], generator: np.random.Generator) -> Arrays:
        """What `compute` gives for those rows."""
        columns = dict(zip(self._names, arrays, strict=True))
        return self._sums.named(self._sums.flat(self._own.compute(columns, generator)))

    def results(self, sums: Array) -> Metrics:
        return {name: total / count for name, (total, count) in self.window.items()}

    def get(self) -> Arrays:
        return {key: array for each in self._attributes for key, array in each.get().items()}

    def set(self, arrays: SavedArrays) -> None:
        for each in self._attributes:
            each.set(arrays)

    def caveats(self) -> list[str]:
        advice = "Keep state in the model's weights, or in numbers, arrays, lists and dicts."
        return [
            f"the objective's {name!r} changes, and no checkpoint can hold it. {advice}"
            for name in self._attributes[0].unsaved()
        ]

    def _compute(self, batch: Batch) -> Partial:
        if not batch.rows:
            return Partial(np.zeros(self._sums.size))
        columns = dict(zip(self._names, batch.arrays, strict=True))
        return Partial(
            self._sums.flat(self._own.compute(columns, np.random.default_rng(batch.key)))
        )


class _Scoring:
    def __init__(self, own: Any, example: Columns) -> None:
        self._own = own
        self._names = list(example)
        self._sums = _Sums("evaluate", own.evaluate(dict(example)))
        self.size = 1 + self._sums.size

    def score(self, batches: Sequence[Batch]) -> Iterable[Array]:
        for batch in (batch for batch in batches if batch.rows):
            sums = self._own.evaluate(dict(zip(self._names, batch.arrays, strict=True)))
            yield np.append(batch.rows, self._sums.flat(sums))

    def results(self, sums: Array) -> Metrics:
        return {
            name: mean.tolist()
            for name, mean in self._sums.named(sums[1:] / max(1, sums[0])).items()
        }
