"""Getting a script's model ready to be traced, and finding out whether its batches can be split."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.spec.job import Spec
from workers.backend import keras_private
from workers.backend.changes import changes_to_variables
from workers.backend.graphs import Tensors
from workers.checks import coupling, objectives, whole_batch
from workers.data.binding.binding import overrides, training_flag
from workers.data.feed import Batch
from workers.data.summary import EXAMPLE_ROWS
from workers.programs.compiled import CompiledProgram
from workers.programs.fed_model import CompiledModel
from workers.programs.forward import Forward
from workers.programs.own_step import OwnStepProgram
from workers.programs.traced_step import TracedStep
from workers.programs.xla import Compiler
from workers.script import randomness
from workers.script.batches import BatchStructure, WholeBatch
from workers.script.logs import Results, StepLogs, recording_results
from workers.script.tracing import ShardTracer
from workers.whole_batch.plan import SplitPlan


def check_distributable(model: keras.Model) -> None:
    if model.run_eagerly:
        raise JobError(
            "the model is compiled with run_eagerly=True, but workers run a traced graph. Compile "
            "it without that."
        )
    if keras_private.has_strategy(model):
        raise JobError(
            "the model was built under a tf.distribute strategy, and orch takes the place of that. "
            "Build and compile it outside the strategy's scope."
        )
    for layer in keras_private.all_layers(model):
        if getattr(layer, "stateful", False):
            raise JobError(
                f"the layer {layer.name!r} has stateful=True, so it carries each row's state from "
                "batch to batch, which workers can't share. Set stateful=False and train on longer "
                "windows, or run this fit without orch."
            )


class ScriptModel:
    """The `FedModel` of a script. It computes nothing on shards, and only traces."""

    def __init__(self, model: keras.Model, binding: BatchStructure, example: list[Array]) -> None:
        self.model = model
        self.binding = binding
        self.example = [tf.convert_to_tensor(array) for array in example]
        self.usual = Batch([], 0, 0, np.zeros(2, np.int64))  # the first shard of the first batch

    def function(
        self, function: Callable[..., Tensors], plan: SplitPlan | None = None
    ) -> ShardTracer:
        return ShardTracer(function, self.usual, plan)


class BuiltStep:
    """A model's step, after a first eager pass. That creates its variables, and changes none."""

    def __init__(self, model: keras.Model, structure: BatchStructure, first: WholeBatch) -> None:
        self._model = model
        self._structure = structure
        self._obstacle = _why_unsplittable(structure, first)
        self._first = first
        self._fails_on_few_rows = False
        if self._obstacle or first.rows <= EXAMPLE_ROWS:
            self._build(first.arrays)
            return
        try:
            self._build([array[:EXAMPLE_ROWS] for array in first.arrays])
            return
        except Exception:  # if the whole batch fails too, that error is the script's to see
            self._fails_on_few_rows = True
        self._build(first.arrays)

    def choose(self, spec: Spec, shard_rows: int) -> whole_batch.Choice:
        """How shards of that many rows can compute the step. This changes no variable."""
        if self._obstacle:
            return whole_batch.Choice(unresolved=self._obstacle)
        model = self._model
        sample = self._varied(len(self._fed.example[0]))
        rows = {str(index): array for index, array in enumerate(sample)}
        with randomness.isolated(spec.seed), changes_to_variables(undo=True) as written:
            step = objectives.of_step(self._step, rows)
            batch_rows = self._first.rows
            found = coupling.find(step, model, self._varied, batch_rows, self._fails_on_few_rows)
        if found.failure:
            return whole_batch.Choice(
                unresolved=f"on a few test rows, the step raised {found.failure}"
            )
        if written:  # a stateless scope catches the writes to Keras's variables
            cause = f"the step writes to the tf.Variable {written[0].name!r}"
            return whole_batch.Choice(unresolved=cause)
        if spec.train.whole_batch is False:
            return whole_batch.without_whole_batch(found, shard_rows)
        with randomness.isolated(spec.seed), changes_to_variables(undo=True):
            return whole_batch.choose(found, spec, shard_rows, model, step)

    def trace(
        self, spec: Spec, first: Batch, compiler: Compiler, plan: SplitPlan | None
    ) -> CompiledProgram | OwnStepProgram:
        """`first` has the shapes that most shards will have."""
        self._fed.usual = first
        step = self._step
        if isinstance(step, TracedStep):
            return OwnStepProgram(step, spec.train.shards or 1, compiler, plan)
        with changes_to_variables(undo=True):  # `Forward` begins with an eager pass
            passes = partial(Forward, step, True, None, is_on_gpu=compiler.is_on_gpu, plan=plan)
            return CompiledProgram(
                self._model, spec, passes, first, compiler, finds_shared_lookups=True
            )

    @property
    def metric_variables(self) -> list[tuple[keras.Variable, Any]]:
        """Each with its value after a reset. Their sums end a step's sums."""
        return self._step.metrics.reset

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        own = self._step.optimizers if isinstance(self._step, TracedStep) else []
        return [each for each in (self._model.optimizer, *own) if each is not None]

    def _varied(self, count: int) -> list[Array]:
        """That many rows of the first batch, from those with the largest labels to the smallest."""
        first = self._first
        _, labels, _ = self._structure.pack(first.arrays)
        numeric = [
            a for a in keras.tree.flatten(labels) if a is not None and a.dtype.kind in "biuf"
        ]
        sums = [each.reshape(first.rows, -1).sum(1, float) for each in numeric]
        order = np.lexsort(sums) if sums else np.arange(first.rows)
        chosen = order[np.linspace(first.rows - 1, 0, count, dtype=int)]
        return [array[chosen] for array in first.arrays]

    def _build(self, example: list[Array]) -> None:
        model = self._model
        self._fed = fed = ScriptModel(model, self._structure, example)
        self._step: CompiledModel | TracedStep
        results: Results = []
        with changes_to_variables(undo=True):
            if not overrides(model, "train_step"):
                # Outside a stateless scope, so that what a layer assigns in its `build` holds, and
                # so that Keras's global seed generator gets a value, if training draws from it.
                model(self._structure.pack(fed.example)[0], **training_flag(model, True))
                self._step = CompiledModel(fed)
            else:
                with recording_results() as results:
                    self._step = TracedStep(fed, "train_step", True, randomness.own_generator())
        self.logs = StepLogs(model, self._step, results)


def _why_unsplittable(structure: BatchStructure, batch: WholeBatch) -> str:
    if not structure.is_dense:
        return "a batch holds ragged or sparse tensors"
    if not batch.has_rows_throughout:
        return "the parts of a batch have different numbers of rows"
    return "" if batch.rows > 1 else "a batch has only one row"
