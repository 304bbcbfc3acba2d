"""The transformer of Vaswani et al. (2017), with layer normalisation before each sublayer.

One embedding table serves the source, the target and the output logits. The same methods build the
Keras model from symbolic tensors, and decode real tensors with a cache.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from orchestrator.spec.sections import Values
from workers.models.parts import Media, dense, tokens
from workers.seq.model import Problems

Tensor = Any  # a tensor, or a symbolic KerasTensor
FeedForward = Callable[[Tensor, Tensor], Tensor]  # from vectors, and their tokens' ids
_MASKED = -1e4  # added to a masked attention score. It fits in float16.


def build(hparams: Values, data: Problems) -> keras.Model:
    net = Transformer(hparams, data, dense_feed_forward)
    return net.compiled(*net.symbolic(), "transformer")


def dense_feed_forward(hparams: Values, name: str, depth: int) -> FeedForward:
    first = dense(hparams, hparams["filter_width"], f"{name}_filter_in", activation="relu")
    second = dense(hparams, hparams["width"], f"{name}_filter_out")
    return lambda x, ids: second(first(x))


class Transformer:
    def __init__(
        self,
        hparams: Values,
        data: Problems,
        feed_forward: Callable[[Values, str, int], FeedForward],
    ) -> None:
        """`feed_forward` makes that part of a layer, given the layer's name and its depth."""

        def layer(side: str, depth: int, reads_source: bool) -> _Layer:
            name = f"{side}_{depth}"
            return _Layer(hparams, name, reads_source, lambda: feed_forward(hparams, name, depth))

        self._data = data
        self._rate = float(hparams["lr"])
        self._width = hparams["width"]
        self._heads = hparams["heads"]
        start = keras.initializers.RandomNormal(0, hparams["initializer_gain"] * self._width**-0.5)
        self._table = layers.ReversibleEmbedding(
            data.vocab_size, self._width, embeddings_initializer=start, name="tokens"
        )
        self._dropout = layers.Dropout(hparams["dropout"])
        depth = range(hparams["layers"])
        self._encoder = [layer("encoder", i, False) for i in depth if data.has_source]
        self._decoder = [layer("decoder", i, data.has_source) for i in depth]
        self._encoder_norm = _norm("encoder")
        self._decoder_norm = _norm("decoder")
        self._media = Media(hparams, data)

    def symbolic(self) -> tuple[dict[str, Tensor], Tensor]:
        """The Keras model's inputs, and its logits."""
        data = self._data
        inputs = {"target": tokens("target")}
        memory = []
        if data.has_source:
            inputs["source"] = tokens("source")
            inputs |= (vectors := self._media.inputs())
            memory = self.encode(inputs["source"], vectors, data.is_packed)
        target = inputs["target"]
        if data.is_packed and memory:  # an example's target reads only its own source
            is_apart = self._is_apart(target, inputs["source"])
            memory[0] = _bias(ops.logical_or(is_apart, _is_padding(inputs["source"])), memory[1])
        is_apart = self._is_apart(target, target) if data.is_packed else None
        logits, _ = self.decode(target, _positions(target, is_apart), memory, None, is_apart)
        return inputs, logits

    def compiled(self, inputs: dict[str, Tensor], outputs: Any, name: str) -> keras.Model:
        model = keras.Model(inputs, outputs, name=name)
        model.compile(keras.optimizers.Adam(self._rate))
        model.incremental = self
        return model

    def encode(self, source: Tensor, vectors: dict[str, Tensor], is_packed: bool) -> list[Tensor]:
        """Return the source's padding bias, and then each decoder layer's keys and values."""
        is_apart = self._is_apart(source, source) if is_packed else None
        x = self._embed(source, _positions(source, is_apart), vectors)
        mask_bias = _bias(_either(_is_padding(source), is_apart), x)
        for layer in self._encoder:
            x, _ = layer(x, source, mask_bias, None, [])
        x = self._encoder_norm(x)
        return [
            mask_bias,
            *(each for layer in self._decoder for each in layer.source.keys_values(x)),
        ]

    def decode(
        self,
        target: Tensor,
        positions: Tensor,
        memory: list[Tensor],
        cache: list[Tensor] | None,
        is_apart: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Return logits, and each layer's keys and values. `cache` has those of earlier tokens."""
        x = self._embed(target, positions, {})
        new_cache = []
        is_later = ops.less(positions[:, None, :, None], positions[:, None, None, :])
        mask_bias = None if cache else _bias(_either(is_later, is_apart), x)
        for index, layer in enumerate(self._decoder):
            own = slice(2 * index, 2 * index + 2)
            layer_cache = cache[own] if cache else None
            layer_memory = memory[1:][own] + memory[:1]  # its keys and values, and the padding bias
            x, keys_values = layer(x, target, mask_bias, layer_cache, layer_memory)
            new_cache += keys_values
        return self._table(self._decoder_norm(x), reverse=True), new_cache

    def start(self, source: Tensor, **vectors: Tensor) -> list[Tensor]:
        shape = ops.shape(source)[0], self._heads, 0, self._width // self._heads
        cache = [ops.zeros(shape, self._table.compute_dtype)] * 2 * len(self._decoder)
        return cache + (self.encode(source, vectors, False) if self._data.has_source else [])

    def step(
        self, tokens: Tensor, positions: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        cache = state[: 2 * len(self._decoder)]
        memory = state[2 * len(self._decoder) :]
        logits, cache = self.decode(tokens, positions, memory, cache)
        return logits, cache + memory

    def _is_apart(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Whether two packed tokens are of different examples: [rows, 1, queries, keys]."""

        def example_numbers(ids: Tensor) -> Tensor:
            tags = self._data.tags  # each example begins with one
            is_tag = ops.logical_and(ops.greater_equal(ids, tags.start), ops.less(ids, tags.stop))
            return ops.cumsum(ops.cast(is_tag, "int32"), 1)

        return ops.not_equal(
            example_numbers(queries)[:, None, :, None], example_numbers(keys)[:, None, None, :]
        )

    def _embed(self, ids: Tensor, positions: Tensor, vectors: dict[str, Tensor]) -> Tensor:
        """Embed the tokens, and add the position encoding: half sines, and half cosines."""
        frequencies = np.tile(1e4 ** -np.linspace(0, 1, self._width // 2, endpoint=False), 2)
        phases = np.repeat([0, np.pi / 2], self._width // 2)
        angles = ops.cast(positions, "float32")[:, :, None] * np.float32(frequencies)
        angles = angles + np.float32(phases)
        x = self._media.added(self._table(ids) * self._width**0.5, vectors)
        return self._dropout(x + ops.cast(ops.sin(angles), x.dtype))


class _Layer:
    def __init__(
        self,
        hparams: Values,
        name: str,
        reads_source: bool,
        feed_forward: Callable[[], FeedForward],
    ) -> None:
        self._self_attention = _Attention(hparams, f"{name}_self")
        if reads_source:
            self.source = _Attention(hparams, f"{name}_source")
        self._norm = _norm(f"{name}_filter")
        self._dropout = layers.Dropout(hparams["dropout"])
        self._feed_forward = feed_forward()  # made last, which fixes the order of the seeds

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        mask_bias: Tensor,
        cache: list[Tensor] | None,
        memory: list[Tensor],
    ) -> tuple[Tensor, list[Tensor]]:
        normed = self._self_attention.norm(x)
        keys_values = self._self_attention.keys_values(normed)
        if cache:
            keys_values = [
                ops.concatenate(pair, 2) for pair in zip(cache, keys_values, strict=True)
            ]
        x += self._dropout(self._self_attention(normed, keys_values[0], keys_values[1], mask_bias))
        if memory:
            keys, values, padding = memory
            x += self._dropout(self.source(self.source.norm(x), keys, values, padding))
        return x + self._dropout(self._feed_forward(self._norm(x), ids)), keys_values


class _Attention:
    def __init__(self, hparams: Values, name: str) -> None:
        width, heads = hparams["width"], hparams["heads"]
        self.norm = _norm(name)
        self._scale = (width // heads) ** -0.5
        self._query, self._key, self._value, self._out = (
            dense(hparams, width, f"{name}_{part}", use_bias=False)
            for part in ("query", "key", "value", "out")
        )
        self._split_heads = layers.Reshape((-1, heads, width // heads))
        self._merge_heads = layers.Reshape((-1, width))
        self._dropout = layers.Dropout(hparams["attention_dropout"])

    def keys_values(self, x: Tensor) -> list[Tensor]:
        """Keys and values, of [rows, heads, length, width of a head]."""
        return [self._heads(self._key(x)), self._heads(self._value(x))]

    def __call__(self, x: Tensor, keys: Tensor, values: Tensor, mask_bias: Tensor) -> Tensor:
        scores = ops.einsum("bhtd,bhsd->bhts", self._heads(self._query(x)), keys) * self._scale
        weights = self._dropout(ops.softmax(scores if mask_bias is None else scores + mask_bias))
        return self._out(
            self._merge_heads(ops.transpose(ops.matmul(weights, values), (0, 2, 1, 3)))
        )

    def _heads(self, x: Tensor) -> Tensor:
        return ops.transpose(self._split_heads(x), (0, 2, 1, 3))


def _positions(ids: Tensor, is_apart: Tensor | None) -> Tensor:
    """In a packed row, they start from 0 again in each example."""
    places = ops.cumsum(ops.ones_like(ids), 1) - 1
    if is_apart is None:
        return places
    is_before = ops.less(places[:, None, :], places[:, :, None])
    of_earlier_examples = ops.logical_and(is_apart[:, 0], is_before)
    return places - ops.sum(ops.cast(of_earlier_examples, "int32"), -1)


def _is_padding(ids: Tensor) -> Tensor:
    return ops.equal(ids, 0)[:, None, None, :]


def _either(is_masked: Tensor, is_apart: Tensor | None) -> Tensor:
    return is_masked if is_apart is None else ops.logical_or(is_masked, is_apart)


def _bias(is_masked: Tensor, like: Tensor) -> Tensor:
    return ops.cast(is_masked, like.dtype) * _MASKED


def _norm(name: str) -> layers.Layer:
    return layers.LayerNormalization(epsilon=1e-6, name=f"{name}_norm")
