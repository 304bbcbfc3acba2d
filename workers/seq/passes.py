"""One shard's pass through a sequence model: its loss per token, and its metrics."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from orchestrator.spec.models import BALANCE_WEIGHT
from orchestrator.spec.sections import Values
from workers.backend.graphs import Shape, Tensors
from workers.backend.scope import ShardScope
from workers.backend.weights import kernels
from workers.comm.communicator import Communicator
from workers.data.feed import Batch
from workers.programs.forward import Finish, Pass
from workers.programs.losses import LossTerm
from workers.programs.sharded import ShardFunction, ShardMapper, ShardThreads
from workers.programs.split_function import SplitFunction
from workers.seq.feed import TokenBatch
from workers.seq.metrics import sum_names
from workers.seq.model import SequenceModel
from workers.seq.vocabulary import END, PAD
from workers.whole_batch.plan import SplitPlan
from workers.whole_batch.tracing import SplitGraphs

# K-FAC finds the curvature of `token_losses` from the Keras loss that it equals.
_LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def token_losses(
    logits: tf.Tensor, labels: tf.Tensor, smoothing: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """The smoothed and the plain loss of each token. `logits` is [rows, length, vocabulary].

    Smoothing moves that share of a label's probability to all tokens alike, as Keras does.
    """
    plain = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    if not smoothing:
        return plain, plain
    right = tf.gather(logits, labels, batch_dims=2)
    return plain + smoothing * (right - tf.reduce_mean(logits, -1)), plain


class TokenPasses:
    """Batches of every length go through one graph."""

    def __init__(
        self,
        model: SequenceModel,
        hparams: Values,
        threads: ShardThreads,
        training: bool,
        weight_noise: float | None,
        finish: Finish,
        plan: SplitPlan | None = None,
    ) -> None:
        self._model = model
        self._smoothing = hparams.get("label_smoothing", 0)
        self._balance_weight = hparams.get("balance_weight", BALANCE_WEIGHT)
        self._training = training
        self._noise = weight_noise

        def function(*inputs: tf.Tensor) -> Tensors:
            return finish(self._run(*inputs))

        usual: list[Shape] = [(0, 0)] * 3  # no batch has these shapes
        usual += [(0, 0, width) for width in model.data.media.values()]
        self.outputs: ShardMapper
        if plan:
            self.outputs = SplitFunction(SplitGraphs(function, plan, usual, 0))
        else:
            self.outputs = ShardFunction(function, usual, threads, model.keras.run_eagerly)

    def map(self, batches: Sequence[TokenBatch], group: Communicator) -> Iterator[Tensors | None]:
        return self.outputs.map(batches, self._extras, group)

    def _extras(self, batch: Batch) -> list[Array]:
        tokens = cast(TokenBatch, batch)
        is_problem = np.arange(len(self._model.data.problems)) == tokens.problem
        return [
            tokens.key,
            np.array([tokens.rows / tokens.step_rows, tokens.step_tokens]),
            is_problem,
        ]

    def _run(
        self,
        key: tf.Tensor,
        totals: tf.Tensor,
        is_problem: tf.Tensor,
        source: tf.Tensor,
        target: tf.Tensor,
        labels: tf.Tensor,
        *vectors: tf.Tensor,
    ) -> Pass:
        model = self._model.keras
        counted = tf.not_equal(labels, PAD)
        with (
            ShardScope(key, []) as scope,
            tf.GradientTape(watch_accessed_variables=self._training) as tape,
        ):
            if self._noise:
                scope.perturb(kernels(model), self._noise)
            logits, balance = self._model.outputs(source, target, self._training, vectors)
            mask = tf.cast(counted, logits.dtype)
            losses, plain = token_losses(logits, labels, self._smoothing)
            penalty = sum(tf.cast(tf.reduce_sum(each), logits.dtype) for each in model.losses)
            if balance is not None:
                penalty += keras.ops.cast(self._balance_weight, logits.dtype) * balance
            loss = tf.reduce_sum((losses + penalty) * mask)
            scaled = model.optimizer.scale_loss(loss / tf.cast(totals[1], loss.dtype))

        def sums(dtype: str) -> Tensors:
            is_right = tf.equal(tf.argmax(logits, -1, tf.int32), labels)
            right = tf.gather(logits, labels, batch_dims=2)
            rank = tf.reduce_sum(tf.cast(logits > right[..., None], tf.int32), -1)
            given = [source, target] if self._model.data.has_source else [target]
            is_padding = tf.equal(tf.concat(given, 1), PAD)
            found = {
                "loss": loss,
                "surprise": plain * mask,
                "tokens": counted,
                "right": is_right & counted,
                "top5": (rank < 5) & counted,
                "rows": tf.equal(labels, END),
                "right_rows": _are_examples_right(labels, counted & ~is_right),
                "padding": is_padding,
                "places": tf.size(is_padding),
            }
            if balance is not None:
                found["balance"] = balance * mask
            names = sum_names(balance is not None)
            values = tf.stack([tf.reduce_sum(tf.cast(found[name], dtype)) for name in names])
            return [values[:1], tf.where(is_problem[:, None], values, 0)]

        return Pass(scope, totals[0], scaled, tape, sums, terms=[LossTerm(_LOSS, logits, losses)])


def _are_examples_right(labels: tf.Tensor, is_wrong: tf.Tensor) -> tf.Tensor:
    """Whether each example has no wrong token. A packed row has several, which END tells apart."""
    wrong_so_far = tf.cumsum(tf.cast(tf.reshape(is_wrong, [-1]), tf.int32))
    at_ends = tf.boolean_mask(wrong_so_far, tf.reshape(tf.equal(labels, END), [-1]))
    return tf.equal(at_ends, tf.pad(at_ends[:-1], [[1, 0]]))
