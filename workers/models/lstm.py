"""A bidirectional LSTM encoder, and a decoder with attention (Luong et al., 2015)."""

from __future__ import annotations

from typing import Any

import keras
from keras import layers, ops

from orchestrator.spec.sections import Values
from workers.models.parts import Media, dense, initializer, tokens
from workers.seq.model import Problems

Tensor = Any  # a tensor, or a symbolic KerasTensor


def build(hparams: Values, data: Problems) -> keras.Model:
    net = EncoderDecoder(hparams, data)
    inputs = {"target": tokens("target")}
    state = []
    if data.has_source:
        inputs["source"] = tokens("source")
        inputs |= (vectors := net.media.inputs())
        state = net.start(inputs["source"], **vectors)
    model = keras.Model(inputs, net.step(inputs["target"], None, state)[0], name="lstm")
    model.compile(keras.optimizers.Adam(float(hparams["lr"])))
    model.incremental = net
    return model


class EncoderDecoder:
    """The state is each decoder layer's h and c, then the encoded source and its padding bias."""

    def __init__(self, hparams: Values, data: Problems) -> None:
        def lstm(name: str) -> layers.LSTM:
            start = initializer(hparams)
            return layers.LSTM(
                width, kernel_initializer=start, return_sequences=True, return_state=True, name=name
            )

        self._width = width = hparams["width"]
        self._has_source = data.has_source
        depth = range(hparams["layers"])
        start = keras.initializers.RandomNormal(0, hparams["initializer_gain"])
        self._table = layers.Embedding(data.vocab_size, width, start, name="tokens")
        self._dropout = layers.Dropout(hparams["dropout"])
        self._encoder = [
            layers.Bidirectional(lstm("forward"), "sum", name=f"encoder_{i}") for i in depth
        ]
        self._decoder = [lstm(f"decoder_{i}") for i in depth]
        self._query = dense(hparams, width, "query", use_bias=False)
        self._mixed = dense(hparams, width, "mixed", activation="tanh")
        self._logits = dense(hparams, data.vocab_size, "logits")
        self.media = Media(hparams, data)

    def start(self, source: Tensor, **vectors: Tensor) -> list[Tensor]:
        if not self._has_source:
            zeros = ops.zeros((ops.shape(source)[0], self._width), self._table.compute_dtype)
            return [zeros] * 2 * len(self._decoder)
        x = self.media.added(self._table(source), vectors)
        is_token = ops.not_equal(source, 0)
        state = []
        for layer in self._encoder:
            x, *final_states = layer(self._dropout(x), mask=is_token)
            state += [final_states[0] + final_states[2], final_states[1] + final_states[3]]
        return [*state, x, ops.cast(ops.equal(source, 0)[:, None, :], x.dtype) * -1e4]

    def step(
        self, tokens: Tensor, positions: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Run the decoder on any number of tokens. Returns the logits and the new state."""
        x = self._table(tokens)
        new_state = []
        memory = state[2 * len(self._decoder) :]
        for index, layer in enumerate(self._decoder):
            x, *final_states = layer(
                self._dropout(x), initial_state=state[2 * index : 2 * index + 2] or None
            )
            new_state += final_states
        if memory:
            encoded, padding_bias = memory
            weights = ops.softmax(
                ops.einsum("btd,bsd->bts", self._query(x), encoded) + padding_bias
            )
            x = ops.concatenate([x, ops.matmul(weights, encoded)], -1)
        return self._logits(self._dropout(self._mixed(x))), new_state + memory
