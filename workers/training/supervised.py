"""The supervised task: a compiled Keras model, and rows with labels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.core.code import Load
from orchestrator.core.errors import listed
from orchestrator.core.models import builder
from orchestrator.core.roles import Facts, Metrics, Saved, Score, Setup
from orchestrator.core.tables.arrays import Array
from workers.collective.exchange import Exchange, Partial
from workers.collective.tree import on_host, share
from workers.data.blocks import Blocks, Columns
from workers.data.feed import Batch, RowFeed, prefetched
from workers.data.prepare import Preparer
from workers.data.sources import Sources
from workers.data.summary import Summary
from workers.task import Feed, Objective
from workers.training import probes
from workers.training.dials import Dials
from workers.training.forward import Compiled, Forward, first_pass, summed
from workers.training.graphs import Lanes, OverShards, Tensors
from workers.training.model import bound_model, seeded_call, takes_data
from workers.training.objective import KerasObjective
from workers.training.saving import exported, unsavable
from workers.training.scope import ShardScope
from workers.training.slots import NotNumbers
from workers.training.state import ModelState
from workers.training.weights import parameters


class SupervisedTask:
    def __init__(self, setup: Setup, load: Load, note: Callable[[str], None]) -> None:
        self._setup, self._spec, self._load = setup, setup.spec, load
        self._shards = range(setup.spec.train.shards or 1)
        keras.backend.clear_session(free_memory=False)  # so layers and metrics get the same names
        spec, build = setup.spec, load(builder(setup.spec.model))
        self._transform = load(spec.data.transform) if spec.data.transform else None

        self._sources = Sources(
            setup, Preparer(partial(seeded_call, spec, load), setup.attempt, note)
        )
        if setup.summary is not None:
            self._summary = Summary.from_files(setup.summary)
        elif takes_data(build):
            self._summary = Summary.full(self._sources.train, spec.data.label or [], spec.seed)
        else:
            self._summary = Summary.brief(self._sources.train)

        note("building the model")
        self.dials = Dials(spec, load, -(-self._summary.rows // spec.train.batch_size))
        self._compiled = self._compile(load)
        self._model = self._compiled.model
        self.dials.drive(self._model.optimizer)
        self.state = ModelState(self._model)
        self.sums = self._compiled.metrics.size

    def facts(self) -> Facts:
        if self._setup.purpose == "predict":
            return Facts(rows=self._unlabelled.rows)
        if self._setup.purpose != "train":
            return Facts()
        if self._spec.data.has_eval:
            self._shard_batches(self._held_out, 0)  # so that bad rows are refused now
        results = self.metrics(np.zeros(self.sums))
        return Facts(
            steps_per_epoch=self._rows.steps_per_epoch,
            rows=self._rows.rows,
            metrics=[name for name, value in results.items() if not isinstance(value, list)],
            sources=self._sources.stamps,
            summary=self._summary.to_files(),
            caveats=self._caveats(),
            warnings=self._warnings(),
            parameters=parameters(self._model),
        )

    # Training

    @property
    def feed(self) -> Feed[list[Batch]]:
        return self._rows

    @property
    def objective(self) -> Objective[list[Batch]]:
        return self._descent

    def settle(self, step: int) -> int:
        return step

    @cached_property
    def _rows(self) -> RowFeed:
        return self._feed(self._sources.train, self._compiled.binding.encode, training=True)

    @cached_property
    def _descent(self) -> KerasObjective:
        """Warm: both of its halves have run, so that the first real step is as quick as any."""
        passes = partial(Forward, self._compiled, True, self._spec.train.weight_noise)
        objective = KerasObjective(self._model, self._spec, passes, self._first())
        self.dials.check_read()
        before = self.state.get()
        self._warm(objective)
        self.state.set(before)
        return objective

    def _warm(self, objective: KerasObjective) -> None:
        objective.update(objective.example)

    def _first(self) -> Batch:
        return self._rows.batch(0, self._rows.shards - 1)

    def metrics(self, sums: Array) -> Metrics:
        return self._compiled.metrics.results(sums)

    # Using the model

    def evaluate(self, exchange: Exchange, interrupted: Callable[[], bool]) -> Score | None:
        """Each shard scores a fixed run of whole batches, so the sums ignore the worker count."""
        feed = self._held_out

        def score(shard: int) -> Partial:
            sums, steps = np.zeros(self.sums), share(feed.steps_per_epoch, shard, len(self._shards))
            with closing(prefetched(lambda step: self._shard_batches(feed, step), steps)) as coming:
                for batches in coming:
                    if interrupted():
                        break
                    for outputs in filter(None, self._scoring.map(batches, lambda counts: counts)):
                        sums += on_host(outputs[0])
            return Partial(sums)

        with self.state.finalized():
            partials = [score(shard) for shard in exchange.held]
        total = exchange.reduce(partials, interrupted())
        return None if total.interrupted else Score(feed.rows, self.metrics(total.dense))

    def predict(self, start: int, stop: int) -> Columns:
        """`start` is a multiple of the batch size."""
        size = self._spec.train.batch_size
        parts: list[Tensors] = []
        with self.state.finalized():
            for step in range(start // size, -(-stop // size)):
                batches = self._shard_batches(self._unlabelled, step)
                parts += filter(None, self._predicting.map(batches, lambda batch: [batch.key]))
        names = self._compiled.binding.output_names
        outputs = [np.concatenate([t.numpy() for t in each]) for each in zip(*parts, strict=True)]
        if len(names) != len(outputs):  # a model's own `predict_step` may return anything
            names = [f"output_{index}" for index in range(len(outputs))]
        return dict(zip(names if len(names) > 1 else ["prediction"], outputs, strict=True))

    def export(self, saved_model: bool) -> Saved:
        anew = self._built_anew if self._spec.train.schedules else None
        return exported(self._model, saved_model, anew)

    def _built_anew(self) -> keras.Model:
        """With plain numbers for the hyperparameters that follow a schedule."""
        keras.backend.clear_session(free_memory=False)
        model, binding, _ = bound_model(self._spec, self._load, self._summary, self.dials.plain)
        first_pass(model, *binding.pack(self._compiled.example))
        return model

    @cached_property
    def _scoring(self) -> Forward:
        return Forward(self._compiled, False, None, summed)

    @cached_property
    def _predicting(self) -> OverShards:
        def outputs(key: tf.Tensor, *arrays: tf.Tensor) -> Tensors:
            with ShardScope(key, []):
                predicted = self._model.predict_step((self._compiled.binding.pack(arrays)[0],))
            flat = keras.tree.flatten(predicted)
            halves = tf.float16, tf.bfloat16  # few file formats have them
            return [tf.cast(t, tf.float32) if t.dtype in halves else t for t in flat]

        return self._compiled.function(outputs)

    # Rows

    @cached_property
    def _held_out(self) -> RowFeed:
        rows = self._sources.evaluation(list(self._summary.sample))
        return self._feed(rows, self._compiled.binding.encode, training=False)

    @cached_property
    def _unlabelled(self) -> RowFeed:
        rows = self._sources.unlabelled(list(self._summary.sample))
        return self._feed(rows, self._compiled.binding.encode_inputs, training=False)

    def _feed(self, rows: Blocks, encode: Callable[[Columns], Columns], training: bool) -> RowFeed:
        def located(columns: Columns) -> Columns:
            with _locating(lambda: rows):
                return encode(columns)

        return RowFeed(rows, self._spec, self._transform and self._padded, located, training)

    def _padded(self, columns: Columns, random: np.random.Generator, training: bool) -> Any:
        """The transform always sees labels and weights. Those that a file lacks are zeros."""
        assert self._transform is not None
        rows, sample = len(next(iter(columns.values()))), self._summary.sample
        absent = {*self._spec.data.targets} - {*columns, *(self._spec.data.features or [])}
        zeros = {
            n: np.zeros((rows, *a.shape[1:]), a.dtype) for n, a in sample.items() if n in absent
        }
        batch = columns | zeros
        return self._transform({n: batch[n] for n in sample if n in batch}, random, training)

    def _shard_batches(self, feed: RowFeed, step: int) -> list[Batch]:
        return [feed.batch(step, shard) for shard in self._shards]

    def _compile(self, load: Load, kind: Callable[..., Compiled] = Compiled) -> Compiled:
        spec = self._spec
        with _locating(lambda: self._sources.train):
            model, binding, example = bound_model(spec, load, self._summary, self.dials.hparams)
            arrays = list(binding.encode(example).values())
        rows = -(-min(spec.train.batch_size, self._summary.rows) // len(self._shards))
        return kind(model, binding, arrays, rows, Lanes.of(self._setup))

    def _caveats(self) -> list[str]:
        found = []
        if not probes.is_repeatable(self._first):
            found.append("data.transform has randomness of its own. Draw from the rng it is given.")
        elif probes.draws_globally(lambda: self._descent):
            found.append(probes.GLOBAL_DRAWS)
        return found + self._descent.caveats()

    def _warnings(self) -> list[str]:
        found = list(unsavable(self._model).values())
        if self._shards[1:] and (names := probes.split_dependent(self._compiled, self._scoring)):
            found.append(
                f"{listed(names)}: not a mean over rows, and computed on each shard's rows alone. "
                "For the value that `fit` gives, set train.shards to 1."
            )
        return found + self._descent.warnings()


@contextmanager
def _locating(rows: Callable[[], Blocks]) -> Iterator[None]:
    """When a column turns out not to be numbers, find the row to blame."""
    try:
        yield
    except NotNumbers as error:
        blamed = rows().first_text(error.column) if error.column in rows().dtypes else None
        raise NotNumbers(error.column, blamed) from None
