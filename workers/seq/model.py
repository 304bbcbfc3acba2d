"""The interface of sequence models: token ids in, logits out, and an optional decoding cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError, listed
from orchestrator.formats.arrays import Array
from workers.backend import keras_private
from workers.backend.graphs import Tensors
from workers.backend.weights import dtype_of
from workers.data.binding.binding import training_flag
from workers.seq.vocabulary import END

LOGITS = "logits"  # the keys of a model that returns a dict
BALANCE = "balance_loss"


@dataclass(frozen=True)
class Problems:
    """The `data` that a sequence model's `build` function may take."""

    vocab_size: int
    problems: list[str]
    has_source: bool  # whether any problem has a source
    max_length: int  # of a training row, including its tag and its end token
    # If sources are images or audio: the names of the inputs for their vectors, and their widths.
    media: dict[str, int] = field(default_factory=dict)
    tags: range = range(0)  # the ids of the problems' tags
    is_packed: bool = False  # a row may hold several examples, each of which begins with its tag


class Incremental(Protocol):
    """Cached decoding, which a model may offer in its attribute `incremental`.

    The first axis of every tensor is the rows.
    """

    def start(self, source: tf.Tensor, **vectors: tf.Tensor) -> Tensors:
        """The state before the first token."""

    def step(
        self, tokens: tf.Tensor, positions: tf.Tensor, state: Tensors
    ) -> tuple[tf.Tensor, Tensors]:
        """Take tokens and positions of [rows, 1]. Return logits of [rows, 1, vocab], and state."""


class SequenceModel:
    def __init__(self, model: keras.Model, data: Problems) -> None:
        self.keras = model
        self.data = data
        self._inputs = keras_private.input_structure(model)
        self.reports_balance = False
        self._check()
        if data.is_packed:
            self._check_packing()
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_weights)

    def outputs(
        self,
        source: tf.Tensor,
        target: tf.Tensor,
        training: bool,
        vectors: Sequence[tf.Tensor] = (),
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The logits; and for a model with experts, its load-balancing loss."""
        inputs = self._pack_inputs(source, target, vectors)
        found = self.keras(inputs, **training_flag(self.keras, training))
        dtype = dtype_of(self.keras)
        if isinstance(found, dict) and found.keys() >= {LOGITS, BALANCE}:
            self.reports_balance = True
            return tf.cast(found[LOGITS], dtype), tf.reduce_mean(tf.cast(found[BALANCE], dtype))
        return tf.cast(keras.tree.flatten(found)[0], dtype), None

    def logits(
        self,
        source: tf.Tensor,
        target: tf.Tensor,
        training: bool,
        vectors: Sequence[tf.Tensor] = (),
    ) -> tf.Tensor:
        return self.outputs(source, target, training, vectors)[0]

    @property
    def incremental(self) -> Incremental:
        return getattr(self.keras, "incremental", None) or Recomputing(self)

    def _pack_inputs(
        self, source: tf.Tensor, target: tf.Tensor, vectors: Sequence[tf.Tensor]
    ) -> Any:
        """Arrange the source and the target as the model's inputs expect them."""
        given = {"source": source, "target": target}
        given |= dict(zip(self.data.media, vectors, strict=True))
        if not self.data.has_source and len(keras.tree.flatten(self._inputs)) == 1:
            return keras.tree.map_structure(lambda _: target, self._inputs)
        if self._inputs is None:
            return given
        if isinstance(self._inputs, dict):
            names = list(self._inputs)
        else:
            names = [x.name for x in keras.tree.flatten(self._inputs)]
        if sorted(names) != sorted(given):
            media = [
                f", and keras.Input((None, {n}), name={x!r})" for x, n in self.data.media.items()
            ]
            raise JobError(
                f"the model's inputs are {listed(names)}, but must be source and target, as in "
                f"keras.Input((None,), dtype='int32', name='source'){''.join(media)}.",
                "model",
            )
        return given if isinstance(self._inputs, dict) else [given[name] for name in names]

    def _check(self) -> None:
        """Check that the model is causal and returns logits. This also builds an unbuilt model."""
        size = self.data.vocab_size
        inputs = keras.tree.flatten(self._inputs)
        fixed = [
            x.name
            for x in inputs
            if x is not None and x.name not in self.data.media and x.shape[1:] != (None,)
        ]
        if fixed:
            raise JobError(f"rows differ in length, so give {fixed[0]} the shape (None,).", "model")
        source = tf.constant([[size - 1, size - 2, size - 1, END]] * 2)
        target = tf.constant([[size - 1, size - 2, last] for last in (size - 1, size - 2)])
        with keras.StatelessScope():
            self._try(source, target, training=True)
        logits = self._try(source, target, training=False)
        if logits.shape != (2, 3, size):
            raise JobError(
                f"for targets of shape (2, 3) the model must give logits of shape (2, 3, {size}), "
                f"where the last is data.vocab_size; but it returned {logits.shape}.",
                "model",
            )
        if logits.min() >= 0 and np.allclose(logits.sum(-1), 1, atol=1e-2):
            raise JobError("the model must return logits. Leave its softmax out.", "model")
        if self._differ(logits[0, :2], logits[1, :2], logits):
            raise JobError(
                "the model sees later target tokens, so it would learn to copy them, and then fail "
                "to decode. Mask its attention (use_causal_mask=True), or read left to right.",
                "model",
            )

    def _check_packing(self) -> None:
        """An example must get the same logits after another in its row as it gets alone."""
        tag, last = self.data.tags.start, self.data.vocab_size - 1
        source, target = [tag, last, END], [tag, last, last]
        alone = self._try(tf.constant([source]), tf.constant([target]), training=False)
        sources, targets = [tag, last - 1, last, END, *source], [tag, last - 1, *target]
        packed = self._try(tf.constant([sources]), tf.constant([targets]), training=False)
        if self._differ(alone, packed[:, -len(target) :], alone):
            raise JobError(
                "the model gives an example other logits when it follows another in its row. Start "
                "positions afresh at each tag, and mask attention across tags; or leave this out.",
                "train.pack",
            )

    def _try(self, source: tf.Tensor, target: tf.Tensor, training: bool) -> Array:
        vectors = [tf.ones((*source.shape, width)) for width in self.data.media.values()]
        return np.asarray(self.logits(source, target, training, vectors))

    def _differ(self, first: Array, second: Array, scale: Array) -> bool:
        tolerance = 1e-4 if self.keras.compute_dtype in ("float32", "float64") else 5e-2
        return bool(np.abs(first - second).max() > tolerance * np.abs(scale).max())


class Recomputing:
    """Decoding for a model with no cache: each token runs the whole prefix again."""

    def __init__(self, model: SequenceModel) -> None:
        self._model = model

    def start(self, source: tf.Tensor, **vectors: tf.Tensor) -> Tensors:
        return [source, source[:, :0], *vectors.values()]

    def step(
        self, tokens: tf.Tensor, positions: tf.Tensor, state: Tensors
    ) -> tuple[tf.Tensor, Tensors]:
        source, before, *vectors = state
        target = tf.concat([before, tokens], 1)
        logits = self._model.logits(source, target, False, vectors)
        return logits[:, -1:], [source, target, *vectors]
