"""A transformer in which every `experts_every`th layer has a mixture of experts."""

from __future__ import annotations

from collections.abc import Callable

import keras

from orchestrator.spec.sections import Values
from workers.models.experts import Experts
from workers.models.parts import initializer, initializer_by_fans
from workers.models.transformer import FeedForward, Tensor, Transformer, dense_feed_forward
from workers.seq.model import BALANCE, LOGITS, Problems


def build(hparams: Values, data: Problems) -> keras.Model:
    balances: list[keras.KerasTensor] = []

    def feed_forward(hparams: Values, name: str, depth: int) -> FeedForward:
        if (depth + 1) % hparams["experts_every"]:
            return dense_feed_forward(hparams, name, depth)
        return _mixture(hparams, f"{name}_experts", balances.append)

    net = Transformer(hparams, data, feed_forward)
    inputs, logits = net.symbolic()
    outputs = {LOGITS: logits, BALANCE: sum(balances[1:], balances[0]) / len(balances)}
    return net.compiled(inputs, outputs, "transformer_moe")


def _mixture(hparams: Values, name: str, on_balance: Callable[[Tensor], None]) -> FeedForward:
    width, filter_width = hparams["width"], hparams["filter_width"]
    initializers = [
        initializer(hparams),
        initializer_by_fans(hparams, width, filter_width),
        initializer_by_fans(hparams, filter_width, width),
    ]
    experts = Experts(hparams["experts"], hparams["top_k"], filter_width, initializers, name=name)

    def call(x: Tensor, ids: Tensor) -> Tensor:
        mixed, balance = experts(x, keras.ops.not_equal(ids, 0))
        if isinstance(balance, keras.KerasTensor):  # otherwise this is decoding
            on_balance(balance)
        return mixed

    return call
