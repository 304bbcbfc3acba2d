"""The task of a job with `problems`: one model that learns several problems."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError, listed
from orchestrator.formats import pretrained
from orchestrator.formats.arrays import Array
from orchestrator.formats.pretrained import Pretrained
from orchestrator.protocols import (
    Decoded,
    ExportTarget,
    Files,
    Metrics,
    Score,
    Search,
    Setup,
    TaskInfo,
)
from orchestrator.spec import problems
from orchestrator.spec.problems import ProblemView
from orchestrator.spec.sections import Values
from workers.backend.memory import on_host
from workers.backend.weights import parameters
from workers.checks import coupling, probes, whole_batch
from workers.comm.communicator import ALONE, Communicator
from workers.data.order import layer_key
from workers.data.prepare import Preparer
from workers.features.evaluation import Evaluation
from workers.features.export import exported, unsavable
from workers.features.schedules import Schedules
from workers.models.building import built, seeded_call
from workers.programs.compiled import CompiledProgram
from workers.programs.forward import summed
from workers.programs.sharded import ShardThreads
from workers.programs.variables import KerasWeights
from workers.programs.xla import Compiler
from workers.protocols import Arrays, ExportedModel
from workers.seq.buckets import Batches, padded
from workers.seq.corpus import Corpus
from workers.seq.decoder import Decoder
from workers.seq.feed import ProblemStats, TokenBatch, TokenFeed
from workers.seq.metrics import TokenMetrics
from workers.seq.model import Problems, SequenceModel
from workers.seq.passes import TokenPasses
from workers.seq.texts import Texts, TextSources
from workers.seq.vocabulary import SUBWORDS, TOKENS, UNKNOWN, Vocabulary
from workers.state_file import StateFile
from workers.tasks.base import Task
from workers.tasks.programs import program_class

_MEASURES = "problems.json"  # what is known of the training rows, for when they are gone
_AT_ONCE = 16  # evaluation batches, between two looks for an interrupt


class SequenceTask(Task):
    def __init__(self, setup: Setup, load: Load, note: Callable[[str], None]) -> None:
        super().__init__(setup, load)
        self.places = lambda _, shard: self.feed.places(shard)
        spec = setup.spec
        self._views = problems.views(spec.problems)
        call = partial(seeded_call, spec, load)
        preparer = Preparer(call, setup.attempt, note, setup.code.folder, setup.run_format)
        self._library = TextSources(preparer, spec.seed, spec.data.encoding)
        stored = setup.summary or {}
        measures = stored.get(_MEASURES)
        self._vocabulary = self._find_vocabulary(stored, note)

        names = [view.name for view in self._views]
        self._media = problems.media_of(spec.problems)
        self._problem_stats = ProblemStats.initial(len(names), len(self._vocabulary.tokens))
        self._measures = json.loads(measures) if measures else self._measured()

        note("building the model")
        self.steps_per_epoch = self._measures["steps_per_epoch"]
        self.schedules = Schedules(spec, load, self.steps_per_epoch)
        self._model = self._built_to_train()
        self._metric_sums = TokenMetrics(names, self._model.reports_balance)
        self.metric_count = self._metric_sums.size
        self.schedules.drive(self._model.keras.optimizer)
        self.weights = self._variables = KerasWeights(self._model.keras)
        self.state_parts["problems"] = self._problem_stats
        self._threads = ShardThreads.of(setup)

    def info(self) -> TaskInfo:
        if self._setup.purpose != "train":
            return TaskInfo()
        warnings = []
        for view, corpus in zip(self._views, self._corpora, strict=True):
            warnings += _left_out(view, corpus, "training")
        # The rows come first: reading a source function seeds the generators that this watches.
        draws_globally = probes.draws_globally(lambda: self.program)
        for problem, corpus in self._held_out.items():
            warnings += _left_out(self._views[problem], corpus, "evaluation")
        for stamp in self._library.stamps.values():
            warnings += stamp.get("warnings", [])
        # Sums of 1 for each problem that has evaluation rows give the names of the scores.
        scored = np.zeros((len(self._views), (self.metric_count - 1) // len(self._views)))
        scored[list(self._held_out)] = 1
        return TaskInfo(
            steps_per_epoch=self.feed.steps_per_epoch,
            rows=sum(len(corpus.rows) for corpus in self._corpora),
            metrics=list(self._metric_sums.metrics(np.append(1, scored))),
            sources=self._library.stamps,
            summary=self._vocabulary.files | {_MEASURES: json.dumps(self._measures).encode()},
            caveats=[probes.GLOBAL_DRAWS] if draws_globally else [],
            warnings=[*warnings, *unsavable(self._model.keras).values()],
            parameters=parameters(self._model.keras),
            couples_rows=self._choice.unresolved,
            notes=[self._choice.note] if self._choice.note else [],
            platform=self._choice.platform(),
        )

    # Training

    @cached_property
    def feed(self) -> TokenFeed:
        return TokenFeed(self._corpora, self._spec, self._problem_stats, self._losses_in)

    @cached_property
    def program(self) -> CompiledProgram:
        """Both of its graphs have run once, so that the first real step is as quick as any."""
        (first,) = self.feed.batches(0, [(self._spec.train.shards or 1) - 1])
        passes = partial(self._passes, True, self._spec.train.weight_noise, plan=self._choice.plan)
        compiler = Compiler(self._spec, self._setup.run_format)
        program = program_class(self._spec)(self._model.keras, self._spec, passes, first, compiler)
        self.schedules.check_read()
        before = StateFile.of(self._variables.get())
        program.warm_up(self._as_applied(program.layout, program.take_example()))
        self._variables.set(before)
        return program

    def _passes(self, *arguments: Any, **options: Any) -> TokenPasses:
        return TokenPasses(
            self._model, self.schedules.hparams, self._threads, *arguments, **options
        )

    def _losses_in(self, sums: Array) -> dict[int, float]:
        """The feed is made before the model, on which the sums' layout depends."""
        return self._metric_sums.losses(sums)

    @cached_property
    def _choice(self) -> whole_batch.Choice:
        """The loss is a mean over tokens, so only batch norm may couple rows."""
        spec, model = self._spec, self._model.keras
        if (spec.train.shards or 1) == 1:
            return whole_batch.Choice()
        found = coupling.Coupling(batch_norms=coupling.batch_norms_of(model))
        # A shard's rows differ from batch to batch, and each has many tokens. So none has too few.
        shard_rows = whole_batch.FEW_ROWS
        if not spec.train.allows_whole_batch(self._setup.run_format):
            return whole_batch.without_whole_batch(found, shard_rows)
        return whole_batch.choose(found, spec, shard_rows, model, None)

    def untracked_variables(self) -> list[Any]:
        return self._variables.untracked(self.program.variables())

    def finish_warm_start(self, source: Pretrained) -> list[str]:
        warnings = []
        for view, corpus in zip(self._views, self._corpora, strict=True):
            if unknown := corpus.count_of(UNKNOWN):
                warnings.append(
                    f"{view.name}: {unknown:,} of the training tokens are not in the vocabulary of "
                    "the run that init_from names, so the model reads them as <unk>."
                )
        return warnings

    def metrics(self, sums: Array) -> Metrics:
        found, problem_stats = self._metric_sums.metrics(sums), self._problem_stats
        for view, taken, loss in zip(
            self._views, problem_stats.taken, problem_stats.losses, strict=True
        ):
            found[f"{view.name}/loss_average"] = float(loss)
            found[f"{view.name}/frequency"] = float(taken / problem_stats.taken.sum())
        return found

    # Using the model

    def evaluate(self, communicator: Communicator, evaluation: Evaluation) -> Score | None:
        spec, held_out = self._spec, self._held_out
        tokens = spec.train.batch_tokens or 1
        batches = {p: Batches(corpus.lengths, tokens, None) for p, corpus in held_out.items()}
        every = [(p, number) for p in batches for number in range(batches[p].per_epoch)]

        def batch(index: int) -> TokenBatch:
            problem, number = every[index]
            rows, key = batches[problem].rows(number), layer_key(spec.seed, index, 0)
            arrays = held_out[problem].arrays(rows)
            return TokenBatch(arrays, len(rows), len(rows), key, (), problem, 1)

        def sums_of(indices: range) -> Iterator[Array]:
            outputs = self._scoring.map(list(map(batch, indices)), ALONE)
            yield from (on_host(each[0]) for each in outputs if each)

        def score(indices: range) -> Generator[tuple[int, Iterable[Array]], None, None]:
            for start in range(0, len(indices), _AT_ONCE):
                stretch = indices[start : start + _AT_ONCE]
                yield len(stretch), sums_of(stretch)

        shards = spec.train.shards or 1
        with self._variables.finalized():
            sums = evaluation.total(communicator, shards, len(every), self.metric_count, score)
        if sums is None:
            return None
        rows = sum(len(corpus.rows) for corpus in held_out.values())
        return Score(rows, self._metric_sums.metrics(sums))

    def decode(self, lines: dict[int, str], search: Search) -> list[Decoded]:
        view = problems.chosen(self._spec.problems, search.problem)
        with self._variables.finalized():
            return self._decoder.decode(view, lines, search, self._measures["longest"][view.name])

    def examples(self, problem: str | None) -> list[tuple[str, str]]:
        """For a problem with no source, the input is the first half of the reference's tokens."""
        view = problems.chosen(self._spec.problems, problem)
        texts, kind = self._library.evaluation(view.origin), view.kind(view.target)
        inputs = [line for lines in texts.side(view.source or view.target) for line in lines]
        targets = [line for lines in texts.side(view.target) for line in lines]
        if view.origin.medium:
            inputs = [base64.b64encode(content).decode() for content in inputs]
        elif not view.source:
            inputs = [self._vocabulary.first_half(kind, line) for line in targets]
        return list(zip(inputs, targets, strict=True))

    def predict(self, start: int, stop: int) -> Arrays:
        raise JobError("a sequence model writes text. Use `orch decode`.")

    def export(self, target: ExportTarget) -> ExportedModel:
        def anew() -> keras.Model:
            return self._built(self.schedules.plain).keras

        saved = exported(self._variables, target, anew if self._spec.train.schedules else None)
        return self._with_vocabulary(saved)

    def _with_vocabulary(self, saved: ExportedModel) -> ExportedModel:
        beside = {f"assets.extra/{name}": data for name, data in self._vocabulary.files.items()}
        return saved.beside(beside)

    @cached_property
    def _scoring(self) -> TokenPasses:
        return self._passes(False, None, summed)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._model.incremental, self._vocabulary, self._media)

    def _built_to_train(self) -> SequenceModel:
        return self._built(self.schedules.hparams)

    def _built(self, hparams: Values) -> SequenceModel:
        keras.backend.clear_session(free_memory=False)  # so that layers get the same names
        views = self._views
        data = Problems(
            vocab_size=len(self._vocabulary.tokens),
            problems=[view.name for view in views],
            has_source=any(view.source for view in views),
            max_length=padded(2 + max(view.max_length for view in views)),
            media=self._media,
            tags=self._vocabulary.tag_ids,
            is_packed=bool(self._spec.train.pack),
        )
        return SequenceModel(built(self._spec, self._load, hparams, data), data)

    # Rows

    @cached_property
    def _corpora(self) -> list[Corpus]:
        return [
            self._corpus(view, self._library.train(view.origin), "training") for view in self._views
        ]

    @cached_property
    def _held_out(self) -> dict[int, Corpus]:
        return {
            problem: self._corpus(view, self._evaluation_texts(view), "evaluation")
            for problem, view in enumerate(self._views)
            if view.origin.has_eval
        }

    def _evaluation_texts(self, view: ProblemView) -> Texts:
        texts = self._library.evaluation(view.origin)
        most, seed = self._spec.eval.max_rows, self._spec.seed
        if not most or self._setup.rows:  # rows that are given to `orch eval` are all scored
            return texts
        return Texts(texts.blocks.capped(most, seed), [texts.identity, most, seed])

    def _find_vocabulary(self, summary: Files, note: Callable[[str], None]) -> Vocabulary:
        """A run keeps the vocabulary that it began with. `init_from` brings its own."""
        if not summary and self._spec.init_from:
            summary = pretrained.of_run(self._setup.folder).summary
            _check_stored_vocabulary(summary, self._views)
        if not summary:
            return Vocabulary.learned(self._views, self._library, note)
        return Vocabulary({name: summary[name] for name in summary if name in (TOKENS, SUBWORDS)})

    def _corpus(self, view: ProblemView, texts: Any, use: str) -> Corpus:
        corpus = Corpus(view, texts, self._vocabulary, self._media)
        if not len(corpus.rows):
            why = " ".join(_left_out(view, corpus, use)) or f"{view.name}: all are blank."
            raise JobError(f"no {use} row is left. {why}", "problems")
        return corpus

    def _measured(self) -> Values:
        longest = {
            v.name: c.longest_target for v, c in zip(self._views, self._corpora, strict=True)
        }
        return {"steps_per_epoch": self.feed.steps_per_epoch, "longest": longest}


def _check_stored_vocabulary(summary: Files, views: list[ProblemView]) -> None:
    """Stored weights only mean something with the token ids that they were trained on."""
    if TOKENS not in summary:
        raise JobError(
            "a job with problems needs the vocabulary of the stored weights, which only the folder "
            "of a sequence run has. Name that folder.",
            "init_from",
        )
    stored = json.loads(summary[TOKENS])
    for view in views:
        if view.name not in stored["tags"]:
            raise JobError(
                f"the model tells problems apart by a token for each, and the stored run has none "
                f"for {view.name!r}. Name the problem after one of: {listed(stored['tags'])}.",
                "init_from",
            )
        for side in view.text_sides:
            if view.kind(side) not in stored["kinds"]:
                raise JobError(
                    f"{view.name!r} is cut into {view.kind(side)}, but the stored vocabulary has "
                    f"only {listed(stored['kinds'])}. Use the same `tokens` as that run.",
                    "init_from",
                )


def _left_out(view: ProblemView, corpus: Corpus, use: str) -> list[str]:
    unit = "vectors or tokens" if view.origin.medium else "tokens"
    reasons = {
        f"over {view.max_length} {unit} long. To keep them, raise max_length": corpus.too_long,
        "with an empty source or target": corpus.blank,
    }
    total = len(corpus.rows) + sum(reasons.values())
    return [
        f"{view.name}: left out {count:,} of {total:,} {use} rows, {why}."
        for why, count in reasons.items()
        if count
    ]
