"""Probing a `data` job's step on some of its rows, to find whether it couples them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from orchestrator.formats.arrays import Array
from orchestrator.spec.job import Spec
from workers.checks import coupling, objectives
from workers.checks.whole_batch import SplittableStep
from workers.data.blocks import Columns
from workers.data.summary import EXAMPLE_ROWS
from workers.programs.fed_model import BoundModel, CompiledModel
from workers.programs.own_objective import OwnObjective
from workers.programs.traced_step import TracedStep
from workers.programs.variables import KerasWeights
from workers.tasks.supervised_data import SupervisedData


@dataclass(frozen=True)
class CouplingProbe:
    spec: Spec
    data: SupervisedData
    bound: BoundModel
    encode: Callable[[Columns], Columns]  # as for training
    fails_on_few_rows: bool  # if so, the step was built on a whole batch, which no probe can cut

    @property
    def batch_rows(self) -> int:
        return min(self.spec.train.batch_size, self.data.summary.rows)

    def of_step(self, step: TracedStep | CompiledModel) -> tuple[coupling.Coupling, SplittableStep]:
        splittable = objectives.of_step(step, self._rows())
        return self._find(splittable), splittable

    def of_objective(self, objective: OwnObjective, weights: KerasWeights) -> coupling.Coupling:
        # No scope keeps an objective's `compute` from moving the model's seeds.
        before = weights.get() | objective.get()
        sums = objectives.ObjectiveSums(objective, self._rows(), self.spec.data.targets)
        found = self._find(sums)
        weights.set(before)
        objective.set(before)
        return found

    def _find(self, objective: coupling.ProbedObjective) -> coupling.Coupling:
        def sample(count: int) -> list[Array]:
            return list(self._rows(count).values())

        model = self.bound.model
        return coupling.find(objective, model, sample, self.batch_rows, self.fails_on_few_rows)

    def _rows(self, count: int = EXAMPLE_ROWS) -> Columns:
        binding = self.bound.binding
        if self.fails_on_few_rows:
            return self.encode(binding.example)
        with self.data.locating():
            return self.encode(self.data.varied(binding.encoding, count))
