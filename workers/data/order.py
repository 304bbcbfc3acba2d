"""The order of the rows in each epoch. It comes from the seed, so a worker can start anywhere."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import accumulate

import numpy as np

from orchestrator.formats.arrays import Array

Window = tuple[int, ...]  # blocks that are in memory together, in rising order


class Stream(IntEnum):
    """Each use of randomness has its own stream, so that no two uses are correlated.

    The numbers are part of the seeds, so changing one would change every run that uses it.
    """

    BLOCKS = 1
    ROWS = 2
    SPLIT = 3
    TRANSFORM = 4
    SCORING = 5
    LAYERS = 6
    SAMPLE = 7
    EPISODES = 8
    TRIALS = 9
    ACTIONS = 10
    MINIBATCHES = 11
    NOISE = 12
    POPULATION = 13
    GENERATIONS = 14
    TABLES = 15
    PROBLEMS = 16
    BUCKETS = 17
    DECODING = 18
    GRADIENTS = 19
    CAP = 20
    CLASSES = 21
    LAPS = 22
    MIXING = 23
    ROW_GROUPS = 24
    SHARED_ROW_GROUP = 25
    SHARD_WINDOWS = 26


def generator(seed: int, stream: Stream, first: int = 0, second: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, stream, first, second])


def layer_key(seed: int, step: int, shard: int) -> Array:
    """The int64[2] key that seeds a shard's random layers at one step."""
    key = np.random.SeedSequence([seed, Stream.LAYERS, step, shard]).generate_state(2) >> 2
    return key.astype(np.int64)


def dealt(count: int, hands: int, random: np.random.Generator) -> list[list[int]]:
    """Deal `range(count)` into hands that each span the whole range, as cards are dealt.

    Each round gives the next items to the hands in a new random order, so that no period in the
    data can line up with a hand.
    """
    rounds = np.arange(-(-count // hands) * hands).reshape(-1, hands)
    return [hand[hand < count].tolist() for hand in random.permuted(rounds, axis=1).T]


class Order:
    """Each epoch deals the blocks at random into windows, and shuffles the rows of each window.

    Data that fits in one window is shuffled whole. With no seed, rows keep their order.
    """

    def __init__(self, counts: Sequence[int], window_blocks: int, seed: int | None) -> None:
        self._counts = counts
        self._seed = seed
        self._window_count = -(-len(counts) // window_blocks)
        self._windows = lru_cache(2)(self._deal_windows)
        self._rows = lru_cache(2)(self._shuffle)

    def locate(self, epoch: int, positions: range) -> Iterator[tuple[Window, Array]]:
        """The rows at those positions of an epoch: each window, and the indices within it."""
        windows, bounds = self._windows(epoch)
        first = int(np.searchsorted(bounds, positions.start, side="right")) - 1
        for index in range(first, len(windows)):
            start, stop = bounds[index : index + 2]
            if start >= positions.stop:
                return
            if start < stop:
                rows = self._rows(epoch, index, int(stop - start))
                yield windows[index], rows[max(positions.start - start, 0) : positions.stop - start]

    def positions_in(self, epoch: int, window: Window) -> Array:
        """The position in the epoch of each of a window's rows."""
        windows, bounds = self._windows(epoch)
        index = windows.index(window)
        start, stop = bounds[index : index + 2]
        positions = np.empty(stop - start, np.int64)
        positions[self._rows(epoch, index, int(stop - start))] = np.arange(start, stop)
        return positions

    def _deal_windows(self, epoch: int) -> tuple[list[Window], Array]:
        blocks = np.arange(len(self._counts))
        if self._seed is not None:
            generator(self._seed, Stream.BLOCKS, epoch).shuffle(blocks)
        windows = [tuple(sorted(w.tolist())) for w in np.array_split(blocks, self._window_count)]
        sizes = (sum(self._counts[block] for block in window) for window in windows)
        return windows, np.array([0, *accumulate(sizes)])

    def _shuffle(self, epoch: int, window: int, rows: int) -> Array:
        if self._seed is None:
            return np.arange(rows)
        return generator(self._seed, Stream.ROWS, epoch, window).permutation(rows)
