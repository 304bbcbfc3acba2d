"""Decoding text, images or audio with a sequence model, by beam search or by sampling."""

from __future__ import annotations

import base64
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from orchestrator.formats.media import vectors_of
from orchestrator.protocols import Decoded, Search
from orchestrator.spec.problems import ProblemView
from workers.backend.graphs import Graph, Tensors
from workers.backend.memory import on_host
from workers.backend.scope import ShardScope
from workers.data.order import Stream, generator
from workers.seq import search as searching
from workers.seq.corpus import Ragged, source_arrays
from workers.seq.model import Incremental
from workers.seq.vocabulary import Vocabulary

BEAM_SIZE = 4
LENGTH_PENALTY = 0.6
EXTRA_LENGTH = 50  # or more, if the training rows had longer targets


class Decoder:
    def __init__(self, model: Incremental, vocabulary: Vocabulary, media: dict[str, int]) -> None:
        self._model = model
        self._media = media
        self._vocabulary = vocabulary

    def decode(
        self, view: ProblemView, lines: dict[int, str], search: Search, longest: int
    ) -> list[Decoded]:
        """Decode each line: a source, a file in base64, or for a language model a prompt."""
        vocabulary = self._vocabulary
        kind = view.kind(view.target)
        encoded = self._encode(view, list(lines.values()))
        given = [items[: view.max_length] for items in encoded]
        empty: list[Any] = [[] for _ in encoded]
        sources, prefixes = (given, empty) if view.source else (empty, given)

        lengths = np.array([len(items) for items in given])
        tag = vocabulary.tags[view.name]
        if view.predicts_class:
            limits = np.ones_like(lengths)
        elif search.extra_length is None:
            limits = np.maximum(lengths + EXTRA_LENGTH, longest)
        else:
            limits = lengths + search.extra_length
        rules = searching.Rules(
            tag, vocabulary.allowed(kind), prefixes, limits, view.predicts_class
        )
        ragged = Ragged.of_vectors(sources) if view.origin.medium else Ragged.of(sources)
        rows = np.arange(len(given))
        advance = self.start_decoding(*source_arrays(ragged, rows, tag, view, self._media))

        if search.temperature is None and (view.source or search.beam_size):
            size = search.beam_size or BEAM_SIZE
            strength = LENGTH_PENALTY if search.length_penalty is None else search.length_penalty
            if view.predicts_class:  # its score is then its log-probability
                strength = 0
            keep = size if search.all_beams else 1
            found = searching.beam_search(advance, rules, size, strength, keep)
        else:
            draws = [generator(search.seed or 0, Stream.DECODING, number) for number in lines]
            temperature = 1.0 if search.temperature is None else search.temperature
            found = searching.sample(advance, rules, temperature, draws)

        decoded = []
        for line, line_ids, prefix, beams in zip(
            lines.values(), encoded, prefixes, found, strict=True
        ):
            was_truncated = len(line_ids) > view.max_length
            start = vocabulary.decode(kind, prefix)
            # A prefix stays as it was written, even where the model read an unknown token.
            written = line if prefix and not was_truncated else start
            texts = [(written + vocabulary.decode(kind, ids)[len(start) :], s) for ids, s in beams]
            decoded.append(Decoded(texts, was_truncated))
        return decoded

    def _encode(self, view: ProblemView, lines: list[str]) -> list[Any]:
        """Each line's ids, or its vectors."""
        if medium := view.origin.medium:
            return [vectors_of(base64.b64decode(line), medium) for line in lines]
        return self._vocabulary.encode(view.kind(view.source or view.target), lines)

    def start_decoding(self, source: Array, *vectors: Array) -> searching.Advance:
        """Encode `source`, and return the function that takes a decoding step.

        The state stays in TensorFlow, which reorders it as the hypotheses change.
        """
        state = self._start(source, *vectors)
        position = 0

        def advance(parents: Array, tokens: Array) -> Array:
            nonlocal state, position
            given = [np.asarray(each, np.int32) for each in (parents, tokens, position)]
            log_probs, *state = self._step(*given, *state)
            position += 1
            return np.asarray(on_host(log_probs), np.float64)

        return advance

    @cached_property
    def _start(self) -> Graph:
        def start(source: tf.Tensor, *vectors: tf.Tensor) -> Tensors:
            with _scope():
                state = list(
                    self._model.start(source, **dict(zip(self._media, vectors, strict=True)))
                )
            # An axis that starts empty is one that grows.
            self._specs = [
                tf.TensorSpec([None, *(n or None for n in s.shape[1:])], s.dtype) for s in state
            ]
            return state

        of_media = [tf.TensorSpec([None, None, width]) for width in self._media.values()]
        return Graph(start, [tf.TensorSpec([None, None], tf.int32), *of_media])

    @cached_property
    def _step(self) -> Graph:
        def step(
            parents: tf.Tensor, tokens: tf.Tensor, position: tf.Tensor, *state: Any
        ) -> Tensors:
            tokens = tokens[:, None]
            chosen = [tf.gather(each, parents) for each in state]
            with _scope():
                logits, after = self._model.step(tokens, tf.zeros_like(tokens) + position, chosen)
            return [tf.nn.log_softmax(tf.cast(logits[:, 0], tf.float32)), *after]

        vector = tf.TensorSpec([None], tf.int32)
        return Graph(step, [vector, vector, tf.TensorSpec([], tf.int32), *self._specs])


def _scope() -> ShardScope:
    return ShardScope(tf.zeros(2, tf.int64), [])
