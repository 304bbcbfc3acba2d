"""Embedding layers with no table: their rows are given to the graph from outside.

Each layer keeps a stub variable of one row. So the model's variables are in the same order as with
whole tables, and the tape gives a lookup's gradient as the stub's, in the form (ids, rows).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Embedding

from orchestrator.errors import JobError
from workers.backend import keras_private
from workers.backend.keras_private import get_stateless_scope, in_stateless_scope
from workers.programs.intercept import ShadowScope, TableStub

_EXACT = {"float16": 2**11, "bfloat16": 2**8, "float32": 2**24}  # the largest exact integer
_READ_WHOLE = "the model reads it whole, as tied weights or a penalty do. Use only its lookups."
_GIVEN = "it is given weights in code. Drop them, or load them with init_from."


def refusal(table: str, why: str) -> JobError:
    return JobError(
        f"the table {table!r} can't move to the parameter servers: {why} Or keep it on the "
        "workers, by naming only the others in ps.tables.",
        "ps",
    )


@dataclass
class Lookups:
    """The lookups of one pass through a model, in order. If no rows are given, each gets zeros."""

    active: ClassVar[Lookups | None] = None  # only the thread that traces ever calls a model
    given: list[tf.Tensor] = field(default_factory=list)  # a row for each id of each lookup
    made: list[tuple[RemoteEmbedding, tf.Tensor]] = field(default_factory=list)  # with their ids

    def __enter__(self) -> Lookups:
        Lookups.active = self
        self.graph = tf.compat.v1.get_default_graph()
        return self

    def __exit__(self, *_: object) -> None:
        Lookups.active = None

    def rows(self, layer: RemoteEmbedding, ids: tf.Tensor) -> tf.Tensor | None:
        if tf.compat.v1.get_default_graph() is not self.graph:
            raise refusal(
                layer.name, "it is looked up inside a loop or a branch. Look it up before that."
            )
        self.made.append((layer, ids))
        return self.given[len(self.made) - 1] if self.given else None


class MadeUpLookups(Lookups):
    """For checks that run without the servers: each id gets a fixed row of its own."""

    def rows(self, layer: RemoteEmbedding, ids: tf.Tensor) -> tf.Tensor:
        angles = tf.cast(ids[:, None] + 1, tf.float64) * np.sqrt(2 + np.arange(layer.output_dim))
        return tf.cast(tf.sin(angles), tf.float32) / layer.output_dim**0.5


class _Stub(TableStub):
    """The stub of a table. User code that treats it as the whole table gets an error."""

    locked: ClassVar[bool] = False  # while the model is built
    hidden: ClassVar[bool] = False  # while a callback runs

    @property
    def _layer_name(self) -> str:
        return str(self.path.split("/")[-2])

    @property
    def value(self) -> Any:
        _refuse_if_hidden(self._layer_name)
        if Lookups.active and in_stateless_scope():
            raise refusal(self._layer_name, _READ_WHOLE)
        return super().value

    def assign(self, value: Any) -> Any:
        _refuse_if_hidden(self._layer_name)
        if _Stub.locked:
            raise refusal(self._layer_name, _GIVEN)
        return super().assign(value)


class RemoteEmbedding(Embedding):
    _pull: Callable[[tf.Tensor], tf.Tensor] | None = None

    def pull_with(self, pull: Callable[[tf.Tensor], tf.Tensor]) -> None:
        """Have each lookup get its ids' rows from that function. See `on_demand.py`."""
        self._pull = pull

    @property
    def stub(self) -> keras.Variable:
        return keras_private.embedding_table(self)

    @property
    def embeddings(self) -> NoReturn:
        raise refusal(self.name, _READ_WHOLE)

    def set_weights(self, weights: Any) -> NoReturn:
        raise refusal(self.name, _GIVEN)

    load_own_variables = set_weights

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        _refuse_if_hidden(self.name)
        scope = get_stateless_scope()
        if isinstance(scope, ShadowScope) and any(
            update.has_remote_tables for update in scope.updates
        ):
            why = "train_step looks it up after its update. Make every lookup before that."
            raise refusal(self.name, why)
        if self.input_dim - 1 > _EXACT.get(inputs.dtype.name, self.input_dim):
            raise JobError(
                f"{self.name!r} is given its ids as {inputs.dtype.name}, which can't tell "
                f'{self.input_dim:,} apart. Use keras.Input(..., dtype="int64").',
                "model",
            )
        ids = tf.reshape(tf.cast(inputs, tf.int64), [-1])
        shape = tf.concat([tf.shape(inputs), [self.output_dim]], 0)
        if Lookups.active:
            given = Lookups.active.rows(self, ids)
        else:
            given = self._pull(ids) if self._pull else None

        @tf.custom_gradient
        def looked_up(stub: tf.Tensor) -> tuple[tf.Tensor, Any]:
            def gradient(upstream: tf.Tensor) -> tf.IndexedSlices:
                return tf.IndexedSlices(
                    tf.reshape(upstream, [-1, self.output_dim]), ids, tf.shape(stub)
                )

            return tf.zeros(shape) if given is None else tf.reshape(given, shape), gradient

        # The value is None until the end of a stateless scope that built the layer.
        stub = keras_private.stored_value(self.stub)
        rows = looked_up(tf.convert_to_tensor(0.0 if stub is None else stub))
        return tf.cast(tf.ensure_shape(rows, [*inputs.shape, self.output_dim]), self.compute_dtype)


@contextmanager
def remote_embeddings(names: list[str] | None) -> Iterator[None]:
    """Inside, the named `Embedding` layers become `RemoteEmbedding`s as they are built.

    With no `names`, all of them do, except for subclasses.
    """
    original_build = Embedding.build

    def build(layer: Embedding, input_shape: Any = None) -> None:
        is_plain = type(layer) in (Embedding, RemoteEmbedding)  # a clone is of its original's type
        if layer.built or not (layer.name in names if names else is_plain):
            original_build(layer, input_shape)
            return
        if not is_plain:
            raise refusal(layer.name, "it is a subclass, with code of its own.")
        if why := _why_not_remote(layer):
            raise refusal(layer.name, why)
        stub = layer.add_weight((1, layer.output_dim), "zeros", name="embeddings")
        keras_private.set_embedding_table(layer, stub)
        layer.built = True
        layer.__class__ = RemoteEmbedding
        stub.__class__ = _Stub

    Embedding.build = build
    _Stub.locked = True
    try:
        yield
    finally:
        Embedding.build = original_build
        _Stub.locked = False


@contextmanager
def tables_hidden() -> Iterator[None]:
    """Inside, any use of a remote table is an error. It would otherwise see a stub of zeros."""
    _Stub.hidden = True
    try:
        yield
    finally:
        _Stub.hidden = False


def _refuse_if_hidden(table: str) -> None:
    if _Stub.hidden:
        raise JobError(
            f"a callback uses the table {table!r}, which is on the parameter servers. A callback "
            "can't call, save or restore the whole model. To keep the best weights, use "
            "checkpoint.best, or train.early_stopping with restore_best.",
            "train.callbacks",
        )


def remote_layers(model: keras.Model) -> list[RemoteEmbedding]:
    return [x for x in keras_private.all_layers(model) if isinstance(x, RemoteEmbedding)]


def _why_not_remote(layer: Embedding) -> str | None:
    if layer.embeddings_regularizer:
        return "its regularizer reads every row. Use activity_regularizer, or weight_decay."
    if layer.embeddings_constraint or layer.lora_rank or layer.quantization_mode:
        return "it has a constraint, LoRA or quantization. Drop that."
    return None if layer.variable_dtype == "float32" else "they keep only float32."
