"""Packed rows hold each example once, whole, and in the same order on both sides."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from workers.seq.corpus import Ragged
from workers.seq.packing import packed_rows
from workers.seq.vocabulary import END, PAD

TAG = 3
SIDE = st.lists(st.integers(4, 99), min_size=1, max_size=9)


def examples_in(row):
    assert row[0] == TAG
    return [part[1:].tolist() for part in np.split(row[row != PAD], np.flatnonzero(row == TAG))[1:]]


@given(st.lists(st.tuples(SIDE, SIDE), min_size=1, max_size=30), st.integers(1, 64))
def test_unpacking_gives_the_examples_back(examples, length):
    sources, targets = (Ragged.of(list(side)) for side in zip(*examples, strict=True))
    every = np.arange(len(examples))
    packed = packed_rows(sources.lengths + 2, targets.lengths + 1, length)
    source, target = (
        sources.framed(every, TAG, END, packed),
        targets.framed(every, TAG, None, packed),
    )
    found = [
        (given[:-1], wanted)
        for rows in zip(source, target, strict=True)
        for given, wanted in zip(*map(examples_in, rows), strict=True)
    ]
    assert sorted(found) == sorted(examples)
    assert max(source.shape[1], target.shape[1]) <= 2 * (length + 11)
    unpacked = sources.framed(every, TAG, END).size + targets.framed(every, TAG, None).size
    assert source.size + target.size <= unpacked
    labels = targets.framed(every, None, END, packed)
    is_next = target[:, 1:] > TAG
    assert np.array_equal(labels[:, :-1][is_next], target[:, 1:][is_next])
    assert (labels == END).sum() == len(examples)


def test_lopsided_examples_share_rows_evenly():
    sources, targets = np.array([8, 8, 2, 2]), np.array([2, 2, 8, 8])
    rows = packed_rows(sources, targets, 10)
    assert np.bincount(rows, sources).tolist() == np.bincount(rows, targets).tolist() == [10, 10]
