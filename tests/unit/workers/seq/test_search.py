"""Decoding, against oracles that run the whole model on whole outputs."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from orchestrator.spec import models
from workers.models import lstm, transformer
from workers.seq import search
from workers.seq.decoder import Decoder
from workers.seq.model import Problems, Recomputing, SequenceModel
from workers.seq.vocabulary import END

TAG, LETTERS, LIMIT = 3, (4, 5, 6), 4
SOURCES = np.array([[TAG, 4, 5, 6, END], [TAG, 6, END, 0, 0], [TAG, 5, 5, END, 0]], np.int32)
ALLOWED = np.isin(np.arange(7), [END, *LETTERS])


@pytest.fixture(
    scope="module", params=itertools.product(["transformer", "lstm"], [True, False]), ids=str
)
def model(request):
    """Untrained, and with large weights, so that it has strong and varied opinions."""
    (name, has_source), _ = request.param, keras.utils.set_random_seed(1)
    hparams = models.MODELS[name](width=8, layers=2, initializer_gain=2.5).model_dump()
    data = Problems(7, ["p"], has_source, 9)
    built = {"transformer": transformer, "lstm": lstm}[name].build(hparams | {"heads": 2}, data)
    model = SequenceModel(built, data)
    model.decoder = Decoder(model.incremental, None, {})
    return model


def rules(prefixes=([], [], []), limit=LIMIT):
    return search.Rules(TAG, ALLOWED, prefixes, np.full(3, limit))


def log_probs(model, row, outputs):
    """[outputs, 1 + their length, vocabulary], with no padding and no cache."""
    source = np.tile(np.trim_zeros(SOURCES[row]), (len(outputs), 1))
    target = np.array([[TAG, *output] for output in outputs], np.int32)
    return tf.nn.log_softmax(model.logits(tf.constant(source), tf.constant(target), False)).numpy()


@pytest.fixture(scope="module")
def every(model):
    """For each source, the log-probability of every output."""
    found = [{}, {}, {}]
    longest = list(itertools.product(LETTERS, repeat=LIMIT))
    for row in range(3):
        for output, scored in zip(longest, log_probs(model, row, longest), strict=True):
            for n in range(LIMIT + 1):
                found[row][output[:n]] = scored[np.arange(n + 1), [*output[:n], END]].sum()
    return found


@pytest.mark.parametrize("strength", [0, 0.6, 3])
def test_a_wide_beam_equals_exhaustive_search(model, every, strength):
    found = search.beam_search(model.decoder.start_decoding(SOURCES), rules(), 4 * 27, strength, 5)
    for beams, outputs in zip(found, every, strict=True):
        scores = {o: total / ((5 + len(o) + 1) / 6) ** strength for o, total in outputs.items()}
        best = sorted(scores, key=scores.get, reverse=True)[:5]
        assert [tuple(tokens) for tokens, _ in beams] == best
        assert [score for _, score in beams] == pytest.approx([scores[o] for o in best], abs=1e-3)


def test_a_beam_of_one_and_a_temperature_of_zero_equal_greedy(model):
    greedy = [[], [], []]
    for row, output in enumerate(greedy):
        while len(output) < 8:
            token = np.where(ALLOWED, log_probs(model, row, [output])[0, -1], -np.inf).argmax()
            if token == END:
                break
            output.append(token)
    beams = search.beam_search(model.decoder.start_decoding(SOURCES), rules(limit=8), 1, 2.0, 1)
    draws = [np.random.default_rng(0)] * 3
    cold = search.sample(model.decoder.start_decoding(SOURCES), rules(limit=8), 0, draws)
    assert [each[0][0] for each in beams] == [each[0][0] for each in cold] == greedy


def test_cached_equals_uncached_and_a_token_costs_one_position(model):
    given = rules(([], [5, 4], [6]), limit=9)
    cached, uncached = (
        search.beam_search(decoder.start_decoding(SOURCES), given, 3, 2.0, 3)
        for decoder in (model.decoder, Decoder(Recomputing(model), None, {}))
    )
    for ours, theirs, prefix in zip(cached, uncached, given.prefixes, strict=True):
        assert [tokens for tokens, _ in ours] == [tokens for tokens, _ in theirs]
        assert [s for _, s in ours] == pytest.approx([s for _, s in theirs], abs=1e-3)
        assert len(ours) == 3 and all(tokens[: len(prefix)] == prefix for tokens, _ in ours)
    state, token = model.incremental.start(tf.constant(SOURCES)), tf.fill((3, 1), TAG)
    for position in range(3):
        logits, state = model.incremental.step(token, token * 0 + position, state)
        assert logits.shape == (3, 1, 7)


@pytest.mark.parametrize("temperature, share", [(1, 0.75), (0.5, 0.9)])
def test_samples_follow_the_model_at_their_temperature(temperature, share):
    def advance(parents, tokens):
        return np.tile(np.log([1e-9, 1e-9, 0.2, 1e-9, 0.6, 0.2, 1e-9]), (len(parents), 1))

    draws = [np.random.default_rng(seed) for seed in range(3000)]
    found = search.sample(
        advance, search.Rules(TAG, ALLOWED, [[]] * 3000, np.ones(3000)), temperature, draws
    )
    assert np.mean([each[0][0] == [4] for each in found]) == pytest.approx(share, abs=0.025)


def test_a_class_is_chosen_by_its_own_chance_whatever_the_end_token_gets():
    """After the likelier class 3, the model doesn't expect the end. After class 4, it does."""

    def advance(parents, tokens):
        after = {2: [0, 0.5, 0, 0.3, 0.2], 3: [0, 0.1, 0, 0.9, 0], 4: [0, 1, 0, 0, 0]}
        return np.log([np.add(after[token], 1e-9) for token in tokens.tolist()])

    allowed = np.array([False, True, False, True, True])
    rules = search.Rules(2, allowed, [[]], np.array([1]), is_class=True)
    (found,) = search.beam_search(advance, rules, size=4, strength=0, keep=4)
    assert [ids for ids, _ in found] == [[3], [4]]
    assert found[0][1] == pytest.approx(np.log(0.3))
