"""A problem's rows as token ids. They stay on disk: memory holds only a few numbers a row."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.spec.media import Frames, Patches
from orchestrator.spec.problems import ProblemView, Side
from orchestrator.storage.cache import cached
from workers.seq import buckets, packing
from workers.seq.texts import Texts
from workers.seq.vocabulary import END, PAD, UNKNOWN, Vocabulary


class Ragged:
    """Rows of different lengths, stored end to end. Their items are ids, or vectors."""

    def __init__(self, items: Array, lengths: Array) -> None:
        self.items = items
        self.lengths = lengths
        self._starts = np.cumsum(lengths, dtype=np.int64) - lengths

    @classmethod
    def of(cls, rows: list[list[int]]) -> Ragged:
        ids = np.fromiter(chain.from_iterable(rows), np.int32)
        return cls(ids, np.array([len(row) for row in rows], np.int32))

    @classmethod
    def of_vectors(cls, rows: Sequence[Array]) -> Ragged:
        return cls(np.concatenate(rows), np.array([len(row) for row in rows], np.int32))

    @property
    def has_vectors(self) -> bool:
        return self.items.ndim > 1

    def count_of(self, token: int) -> int:
        ids = self.items[: 0 if self.has_vectors else self.lengths.sum()]
        return int(np.count_nonzero(ids == token))

    def as_ids(self) -> Ragged:
        """Among the ids, the unknown token stands for each vector."""
        if not self.has_vectors:
            return self
        return Ragged(np.broadcast_to(np.int32(UNKNOWN), len(self.items)), self.lengths)

    def framed(
        self, rows: Array, first: int | None, last: int | None, packed: Array | None = None
    ) -> Array:
        """The rows between the tokens `first` and `last`, padded to a bucket's length.

        `packed` says in which row of the result each goes, and then they are padded no further.
        """
        lengths = self.lengths[rows]
        lead = int(first is not None)
        spans = lengths + lead + (last is not None)
        if packed is None:
            into, starts = np.arange(len(rows)), np.zeros_like(spans)
            width = buckets.padded(int(spans.max()))
        else:
            into, starts = packed, packing.starts_within(packed, spans)
            width = int((starts + spans).max())
        dtype = np.float32 if self.has_vectors else np.int32
        framed = np.full((into.max() + 1, width, *self.items.shape[1:]), PAD, dtype)
        row, place = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
        framed[into[row], starts[row] + lead + place] = self.items[self._starts[rows][row] + place]
        if first is not None:
            framed[into, starts] = first
        if last is not None:
            framed[into, starts + lead + lengths] = last
        return framed


def source_arrays(
    sources: Ragged,
    rows: Array,
    tag: int,
    view: ProblemView,
    media: Mapping[str, int],
    packed: Array | None = None,
) -> list[Array]:
    """The source's ids, and then the vectors of each of the job's `media`, given their widths.

    A vector lies at the place of the id that stands for it. All other places have zeros.
    """
    ids = sources.as_ids().framed(rows, tag, END, packed)
    vectors = [
        sources.framed(rows, PAD, PAD, packed)
        if name == view.origin.medium_name
        else np.zeros((*ids.shape, width), np.float32)
        for name, width in media.items()
    ]
    return [ids, *vectors]


class Corpus:
    """A source is `tag tokens end`. The decoder is given `tag tokens`, to predict `tokens end`."""

    def __init__(
        self, view: ProblemView, texts: Texts, vocabulary: Vocabulary, media: Mapping[str, int]
    ) -> None:
        """`media` has the width of the vectors of each medium that the job's model takes."""
        self._view = view
        self._media = media
        self._tag = vocabulary.tags[view.name]
        self._target = _encode_side(view, view.target, texts, vocabulary)
        sides = [self._target.lengths]
        if not view.source:
            self._source = Ragged(np.zeros(0, np.int32), np.zeros_like(self._target.lengths))
        elif view.origin.medium:
            self._source = _encode_media(view.origin.medium, texts)
        else:
            self._source = _encode_side(view, view.source, texts, vocabulary)
        if view.source:
            sides.append(self._source.lengths)
        longest = np.max(sides, 0)
        is_long = longest > view.max_length
        is_blank = np.min(sides, 0) == 0
        self.too_long = int(is_long.sum())
        # A row that is empty on every side is dropped without being counted.
        self.blank = int((is_blank & (longest > 0) & ~is_long).sum())
        self.rows = np.flatnonzero(~is_long & ~is_blank)  # the rows that are used
        self.lengths = np.maximum(self._source.lengths + 2, self._target.lengths + 1)[self.rows]

    @property
    def longest_target(self) -> int:
        return int(self._target.lengths[self.rows].max())

    def count_of(self, token: int) -> int:
        """How often that token occurs in the sources and the targets."""
        return self._source.count_of(token) + self._target.count_of(token)

    def tokens(self, places: Array) -> int:
        """The number of tokens to predict in some rows. `places` are indices into `self.rows`."""
        return int(self._target.lengths[self.rows[places]].sum()) + len(places)

    def packed(self, places: Array, row_length: int) -> Array:
        """For each of those examples, its row in a packed batch."""
        rows = self.rows[places]
        sources, targets = self._source.lengths[rows] + 2, self._target.lengths[rows] + 1
        return packing.packed_rows(sources, targets, row_length)

    def arrays(self, places: Array, row_length: int | None = None) -> list[Array]:
        """The source, the decoder's input, the labels, and the vectors of any media."""
        rows = self.rows[places]
        packed = self.packed(places, row_length) if row_length else None
        source, *vectors = source_arrays(
            self._source, rows, self._tag, self._view, self._media, packed
        )
        target = self._target.framed(rows, self._tag, None, packed)
        return [source, target, self._target.framed(rows, None, END, packed), *vectors]


def _encode_side(view: ProblemView, side: Side, texts: Texts, vocabulary: Vocabulary) -> Ragged:
    def blocks() -> Iterator[Ragged]:
        return (Ragged.of(vocabulary.encode(view.kind(side), lines)) for lines in texts.side(side))

    checksums = {
        name: hashlib.sha256(data).hexdigest() for name, data in sorted(vocabulary.files.items())
    }
    return _on_disk([texts.identity, side, view.kind(side), checksums], blocks(), np.int32)


def _encode_media(medium: Patches | Frames, texts: Texts) -> Ragged:
    blocks = map(Ragged.of_vectors, texts.vectors(medium))
    return _on_disk([texts.identity, medium.model_dump()], blocks, np.float16, medium.width)


def _on_disk(key: Any, blocks: Iterable[Ragged], dtype: Any, *width: int) -> Ragged:
    """Those rows, mapped from a file in the cache. `blocks` is only read if that is new."""

    def write(folder: Path) -> None:
        with (folder / "ids").open("wb") as items, (folder / "lengths").open("wb") as lengths:
            for block in blocks:
                items.write(block.items.tobytes())
                lengths.write(block.lengths.tobytes())
            items.write(np.zeros(width, dtype).tobytes())  # an empty file can't be mapped

    def read(folder: Path) -> Ragged:
        items = np.asarray(np.memmap(folder / "ids", dtype, "r")).reshape(-1, *width)
        return Ragged(items, np.fromfile(folder / "lengths", np.int32))

    return cached(key, write, read)
