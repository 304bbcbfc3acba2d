"""The task of a job with `data`: a Keras model, and rows that may have labels."""

from __future__ import annotations

import json
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from typing import Any, Protocol

import keras
import numpy as np

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError
from orchestrator.formats import pretrained
from orchestrator.formats.arrays import Array
from orchestrator.formats.pretrained import Pretrained
from orchestrator.protocols import ExportTarget, Files, Metrics, Score, Setup, TaskInfo
from workers.backend import gpu
from workers.backend.weights import parameters
from workers.checks import coupling, probes, whole_batch
from workers.comm.communicator import ALONE, Communicator
from workers.data.binding.binding import overrides
from workers.data.blocks import Columns
from workers.data.feed import Batch, RowFeed, prefetched
from workers.features.evaluation import Evaluation
from workers.features.export import exported, unsavable
from workers.features.prediction import Predictor
from workers.features.schedules import Schedules
from workers.programs.compiled import CompiledProgram
from workers.programs.forward import Forward, Scoring
from workers.programs.own_step import OwnStepProgram
from workers.programs.several_steps import SeveralSteps, can_take_several
from workers.programs.traced_step import OwnStepScorer
from workers.programs.variables import KerasWeights
from workers.programs.xla import Compiler
from workers.protocols import ExportedModel, Feed, Program, Updater
from workers.state_file import StateFile
from workers.tasks.base import Task
from workers.tasks.programs import program_class
from workers.tasks.supervised_data import SupervisedData
from workers.tasks.supervised_model import SupervisedModel
from workers.tasks.supervised_probes import CouplingProbe

_WHOLE_SCORES = "scores_whole_batches.json"  # a run's summary has it, if rows are coupled


class Scorer(Protocol):
    size: int  # how many sums it has

    def score(self, batches: Sequence[Batch]) -> Iterable[Array]: ...

    def results(self, sums: Array) -> Metrics: ...


class SupervisedTask(Task):
    """The model learns by its compiled loss, by its own train_step, or by the job's objective."""

    _model_class = SupervisedModel

    def __init__(self, setup: Setup, load: Load, note: Callable[[str], None]) -> None:
        super().__init__(setup, load)
        self._shards = range(setup.spec.train.shards or 1)
        keras.backend.clear_session(free_memory=False)  # so layers and metrics get the same names
        self._data = SupervisedData(setup, load, note)
        self.steps_per_epoch = self._data.steps_per_epoch
        self.places = lambda step, shard: self.feed.places(step, shard)

        note("building the model")
        self.schedules = Schedules(self._spec, load, self.steps_per_epoch)
        self._built = self._model_class(setup, load, self._data, self.schedules)
        self._model, self._binding = self._built.model, self._built.binding
        self._objective, self._own_step = self._built.objective, self._built.own_step
        self.metric_count = self._built.metric_sums.size
        self.schedules.drive(self._model.optimizer)
        optimizers = self._own_step.optimizers if self._own_step else []
        self.weights = self._variables = KerasWeights(self._model, optimizers)
        if self._objective:
            self.state_parts["objective"] = self._objective

    def info(self) -> TaskInfo:
        if self._setup.purpose == "predict":
            return TaskInfo(rows=self._unlabelled.rows)
        if self._setup.purpose != "train":
            return TaskInfo()
        choice = self._choice
        scored: Metrics = {}
        for name, feed in self._held_out.items() if self._spec.data.has_eval else []:
            feed.examples().batches(0)  # so that bad rows are refused now
            scored |= self._results(name, np.zeros(self._scorer.size))
        board = self._spec.tensorboard
        if board and board.images and not self._pictures(self._first_batch()):
            raise JobError("no input or output of the model is an image.", "tensorboard.images")
        return TaskInfo(
            steps_per_epoch=self.feed.steps_per_epoch,
            rows=self.feed.rows,
            metrics=[name for name, value in scored.items() if not isinstance(value, list)],
            sources=self._data.stamps,
            summary=self._data.summary.to_files() | self._about_scoring(),
            caveats=self._initial_caveats(),
            warnings=self._warnings(),
            couples_rows=choice.unresolved,
            notes=[*self._data.notes(), *filter(None, [choice.note, choice.own_norms])],
            platform=choice.platform(),
            parameters=parameters(self._model),
        )

    # Training

    @cached_property
    def feed(self) -> RowFeed:
        encode = partial(self._built.encode, training=True)
        return self._data.training(self._binding.encoding, encode)

    @cached_property
    def program(self) -> Program[Sequence[Batch]]:
        """Its graphs have run once, so that the first real step is as quick as any."""
        if self._objective:
            return self._objective
        first = self._first_batch()
        before = StateFile.of(self._variables.get())
        program: OwnStepProgram | CompiledProgram
        plan = self._choice.plan
        compiler = Compiler(self._spec, self._setup.run_format, self._model.run_eagerly)
        if compiler.is_on_gpu:
            self.feed.copy_to_device = gpu.copied
        if self._own_step:
            program = OwnStepProgram(self._own_step, len(self._shards), compiler, plan)
            program.prepare(first)
            for stage in program.stages(0, [first], ALONE):
                total = ALONE.reduce(stage.compute(stage.inputs, ALONE))
                stage.apply(self._as_applied(stage.layout, total))
        else:
            noise = self._spec.train.weight_noise
            passes = partial(
                Forward, self._built.compiled, True, noise, is_on_gpu=compiler.is_on_gpu, plan=plan
            )
            program = program_class(self._spec)(
                self._model, self._spec, passes, first, compiler, self._built.keeps_sparse_gradients
            )
            program.warm_up(self._as_applied(program.layout, program.take_example()))
        self._variables.set(before)
        return program

    def feed_and_updater(self) -> tuple[Feed[Any], Updater]:
        _, updater = super().feed_and_updater()
        return self._data.renewing(self.feed), updater

    def in_turns(self, feed: Feed[Any]) -> tuple[Feed[Any], Program[Any]]:
        program = self.program
        if not (isinstance(feed, RowFeed) and isinstance(program, CompiledProgram)):
            return feed, program
        if not can_take_several(self._spec, program):
            return feed, program
        several = SeveralSteps(feed, program, self._variables, self._spec)
        return several, several

    @property
    def feed_seconds(self) -> float:
        return self.feed.seconds

    def metrics(self, sums: Array) -> Metrics:
        return self._built.metric_sums.results(sums)

    def caveats(self) -> list[str]:
        own = self._objective.caveats() if self._objective else []
        return [*own, *(self._data.renewed.caveats if self._data.renewed else [])]

    def warnings(self) -> dict[str, str]:
        return self._data.late_warnings()

    def close(self) -> None:
        self._data.close()

    def _first_batch(self) -> Batch:
        return self._examples.batch(0, self.feed.shards - 1)

    # For the features

    def call_user_function(self, reference: str) -> Any:
        return self._built.call_user_function(reference, {})

    def untracked_variables(self) -> list[Any]:
        return self._variables.untracked(self.program.variables())

    def finish_warm_start(self, source: Pretrained) -> list[str]:
        """Ids are learned from each run's data, so the same value may have had another id."""
        if pretrained.COLUMNS not in source.summary:
            return []
        stored = json.loads(source.summary[pretrained.COLUMNS])["vocabularies"]
        encoding = self._binding.encoding
        return [
            f"column {name!r} has other values than in the run that init_from names, so its ids "
            "differ, and stored weights now stand for other values. Number them in the data, or "
            "leave their layer out with init_from.skip."
            for name, values in self._data.summary.vocabularies.items()
            if name in encoding.ids and name in stored and list(stored[name]) != list(values)
        ]

    def pictures(self, step: int) -> Columns:
        batch = self.feed.batch(step, 0)
        return self._pictures(batch if batch.rows else self._first_batch())

    def _pictures(self, batch: Batch) -> Columns:
        wanted = self._spec.tensorboard
        found = self._predictor.pictures(batch)
        return {name: array[: wanted and wanted.images] for name, array in found.items()}

    # Using the model

    def evaluate(self, communicator: Communicator, evaluation: Evaluation) -> Score | None:
        feeds = self._held_out
        scorer = self._scorer

        def sums_of(batches: list[Batch]) -> Iterator[Array]:
            yield from scorer.score(batches)

        def score(
            feed: RowFeed, steps: range
        ) -> Generator[tuple[int, Iterable[Array]], None, None]:
            with closing(prefetched(feed.batches, steps)) as coming:
                for batches in coming:
                    yield 1, sums_of(batches)

        shards = len(self._shards)
        metrics: Metrics = {}
        with self._variables.finalized():
            for index, (name, feed) in enumerate(feeds.items()):
                batches = feed.steps_per_epoch
                sums = evaluation.total(
                    communicator, shards, batches, scorer.size, partial(score, feed), index
                )
                if sums is None:
                    return None
                metrics |= self._results(name, sums)
        return Score(sum(feed.rows for feed in feeds.values()), metrics)

    def _results(self, set_name: str, sums: Array) -> Metrics:
        prefix = f"{set_name}/" if set_name else ""
        return {prefix + name: value for name, value in self._scorer.results(sums).items()}

    def predict(self, start: int, stop: int) -> Columns:
        """`start` is a multiple of the batch size."""
        size = self._spec.train.batch_size
        steps = range(start // size, -(-stop // size))
        with self._variables.finalized():
            return self._predictor.columns(
                [b for step in steps for b in self._unlabelled.batches(step)]
            )

    def export(self, target: ExportTarget) -> ExportedModel:
        anew = self._built.anew if self._spec.train.schedules else None
        if target.format != "keras" and not target.part and not self._binding.output_names:
            raise JobError(
                "the model can't be called on its rows, as a served model is. Name a .keras file, "
                "or one of its sub-models with --part."
            )
        return self._with_columns(exported(self._variables, target, anew, self._binding.standalone))

    def _with_columns(self, model: ExportedModel) -> ExportedModel:
        return model.beside(self._data.described(self._binding.encoding))

    @cached_property
    def _scorer(self) -> Scorer:
        model = self._model
        if self._objective:
            if not self._objective.scoring:
                raise JobError("the objective has no method evaluate.", "train.objective")
            return self._objective.scoring
        bound = self._built.bound
        if self._scores_whole_batches:
            bound = bound.for_whole_batches()
        if overrides(model, "test_step"):
            return OwnStepScorer(bound)
        if not self._own_step:
            return Scoring(self._built.compiled.fed_by(bound))
        if not (self._binding.output_names and (model.loss or overrides(model, "compute_loss"))):
            raise JobError(
                "to be evaluated, the model needs its own test_step, or a compiled loss.", "model"
            )
        return OwnStepScorer(bound)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._built.bound)

    # Rows

    @cached_property
    def _examples(self) -> RowFeed:
        return self.feed.examples()

    @cached_property
    def _held_out(self) -> dict[str, RowFeed]:
        encode = partial(self._built.encode, training=False)
        return self._data.held_out(self._binding.encoding, encode, self._scores_whole_batches)

    @cached_property
    def _unlabelled(self) -> RowFeed:
        return self._data.unlabelled(self._binding.encoding, self._binding.encode_inputs)

    # What to tell the user

    def _initial_caveats(self) -> list[str]:
        is_repeatable = probes.is_repeatable(self._first_batch)
        draws_globally = probes.draws_globally(lambda: self.program)
        self.schedules.check_read()
        if not is_repeatable:
            return ["data.transform has randomness of its own. Draw from the rng it is given."]
        return [probes.GLOBAL_DRAWS] if draws_globally else []

    def _warnings(self) -> list[str]:
        return [
            *self._data.warnings(),
            *unsavable(self._model).values(),
            *probes.unmasked(self._built.bound),
            *probes.augmented_at_inference(self._built.bound),
            *probes.skipped_by_orch(self._model, self._binding.preprocessing is not None),
            *self._choice.warnings,
        ]

    # Rows that are coupled

    @cached_property
    def _choice(self) -> whole_batch.Choice:
        return self._choose_whole_batch() if len(self._shards) > 1 else whole_batch.Choice()

    def _choose_whole_batch(self) -> whole_batch.Choice:
        spec = self._spec
        shard_rows = max(1, self._probe.batch_rows // len(self._shards))
        if self._objective:
            found = self._probe.of_objective(self._objective, self._variables)
            return whole_batch.without_whole_batch(found, shard_rows)
        found, step = self._probe_step()
        if not spec.train.allows_whole_batch(self._setup.run_format):
            return whole_batch.without_whole_batch(found, shard_rows)
        return whole_batch.choose(found, spec, shard_rows, self._model, step)

    def _probe_step(self) -> tuple[coupling.Coupling, whole_batch.SplittableStep]:
        return self._probe.of_step(self._own_step or self._built.compiled)

    @cached_property
    def _probe(self) -> CouplingProbe:
        encode = partial(self._built.encode, training=True)
        built = self._built
        return CouplingProbe(self._spec, self._data, built.bound, encode, built.fails_on_few_rows)

    @property
    def _scores_whole_batches(self) -> bool:
        """A worker that only uses a checkpoint has no training rows to probe, so the run tells."""
        if self._setup.summary is not None:
            return _WHOLE_SCORES in self._setup.summary
        return self._choice.scores_whole_batches

    def _about_scoring(self) -> Files:
        return {_WHOLE_SCORES: b"true\n"} if self._scores_whole_batches else {}
