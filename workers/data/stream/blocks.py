"""A stream's rows. Its blocks are the row groups of its files."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array, is_ragged, ragged
from orchestrator.formats.integers import EXACT_IN_FLOAT64, Extent, converted
from orchestrator.formats.plain import taken
from orchestrator.formats.row_groups.files import stamp
from workers.data import pictures
from workers.data.batching import Batching
from workers.data.block_file import BlockFile
from workers.data.blocks import Blocks, Columns, Reader, joined_columns, shares_of
from workers.data.convert import Converter, common_units
from workers.data.selection import Selection
from workers.data.stream.background import Background
from workers.data.stream.fetching import Fetcher
from workers.data.stream.index import Scan
from workers.data.stream.reader import StreamReader

_LEAST_HELD_OUT_GROUPS = 64
_RECENT_GROUPS = 1024


class StreamedBlocks(Blocks):
    """The columns' types come from the sample. Rows of another kind are refused when read.

    A subset is a shallow copy with its own `counts` and mask. `whole_sample` is the scan's sample,
    which all subsets share, and `sample` is the part of it that lies in this one.
    """

    def __init__(
        self,
        scan: Scan,
        selection: Selection,
        fetcher: Fetcher,
        background: Background,
        keeps_structs: bool,
    ) -> None:
        self.index = scan.index
        self.background = background
        self.image = selection.data.image
        self.counts = [located.group.rows for located in fetcher.groups]
        self.sizes = [located.group.size for located in fetcher.groups]
        self.stamps = {file.stored.name: stamp(file.stored) for file in self.index.files}
        self.is_all_sampled = sum(map(len, scan.sample)) == self.rows
        self._selection = selection
        self._fetcher = fetcher
        self._keeps_structs = keeps_structs
        self._recent: deque[int] = deque(maxlen=_RECENT_GROUPS)  # that were read, the newest first
        self._image_columns: set[str] = set()
        self.whole_sample = BlockFile.in_memory(self._converted_sample(scan), self.stamps)
        self.dtypes = self.whole_sample.dtypes
        self.longest = self.whole_sample.longest
        self.extents = self.whole_sample.extents
        self._example = self.whole_sample.take(np.arange(1))
        self._units = common_units(self.stamps, {})
        uncut = [name for name in self.longest if not selection.data.max_length_of(name)]
        if uncut and selection.is_training and not self.is_all_sampled:
            raise _unknown_length(f"the lists in column {uncut[0]!r} differ in length", uncut[0])

    @property
    def sample(self) -> Blocks:
        """The sample's rows that are in this subset; or all of it, if there are none."""
        if not (mask := self._mask):
            return self.whole_sample
        ours = np.concatenate([mask(group)[rows] for group, rows in self.index.sampled.items()])
        if ours.all() or not ours.any():
            return self.whole_sample
        others_by_block = np.split(~ours, np.cumsum(self.whole_sample.counts)[:-1])
        kept, _ = self.whole_sample.split_by(others_by_block)
        return kept

    def undecoded(self, block: int, rows: Array | None = None) -> Columns:
        """Those of a block's rows, or all of them. Images are not yet decoded."""
        self._recent.appendleft(block)
        return self._columns(block, self.index.columns, rows)

    def load(
        self, blocks: Sequence[int], names: Sequence[str] | None = None, wanted: Array | None = None
    ) -> Columns:
        assert wanted is None, "a `StreamReader` asks for its rows through `undecoded`"
        parts = [self._columns(block, names or self.index.columns, None) for block in blocks]
        return pictures.decoded(joined_columns(parts), self.image)

    def reader(
        self,
        batching: Batching,
        seed: int | None,
        encode: Callable[[Columns], Columns],
        epochs: int,
    ) -> Reader:
        return StreamReader(self, batching, seed, encode, epochs)

    def _columns(self, block: int, names: Sequence[str], rows: Array | None) -> Columns:
        if self._mask:
            ours = np.flatnonzero(self._mask(block))
            rows = ours if rows is None else ours[rows]
        whole = self._fetcher.table(block, names)
        converter = self._converter(block, names)
        if rows is None:
            columns = converter.undecoded(whole, self._row_numbers(block, np.arange(len(whole))))
        else:
            columns = converter.undecoded(taken(whole, rows), self._row_numbers(block, rows))
        common_units({self._fetcher.origin(block): {"units": converter.units}}, self._units)
        return {name: self._like_sample(name, array, block) for name, array in columns.items()}

    def _converted_sample(self, scan: Scan) -> Iterator[tuple[str, Columns]]:
        for (block, rows), table in zip(self.index.sampled.items(), scan.sample, strict=True):
            origin = self._fetcher.origin(block)
            converter = self._converter(block, None)
            columns = converter.undecoded(table, self._row_numbers(block, np.array(rows)))
            self._image_columns |= {n for n in columns if pictures.holds_pictures(columns[n])}
            if converter.units:
                self.stamps[origin]["units"] = converter.units
            yield origin, pictures.decoded(columns, self.image)

    def _converter(self, block: int, names: Sequence[str] | None) -> Converter:
        data = self._selection.data
        if names and self._image_columns.isdisjoint(names):
            data = data.model_copy(update={"image": None})
        return Converter(
            data,
            self._selection.complete,
            may_drop=False,
            origin=self._fetcher.origin(block),
            keeps_structs=self._keeps_structs,
            known_text=self.index.text,
        )

    def _row_numbers(self, block: int, rows: Array) -> Array:
        return np.asarray(self._fetcher.groups[block].first_row + 1 + rows)

    def _like_sample(self, name: str, array: Array, block: int) -> Array:
        """Give a column the form that it has in the sample, as far as that loses nothing."""
        if pictures.holds_pictures(array):
            return array
        origin = self._fetcher.origin(block)
        example = self._example[name]
        dtype = self.dtypes[name]
        if self._may_vary(name) and (is_ragged(array) or array.ndim > 1):
            return ragged(_widened(row, dtype) for row in array)
        if is_ragged(array) or array.shape[1:] != example.shape[1:]:
            problem = f"{origin}: column {name!r} has another shape than in the first rows"
            raise _unknown_length(problem, name)
        if (array.dtype.kind in "biuf") != (dtype.kind in "biuf"):
            kinds = ("text", "numbers") if dtype.kind in "biuf" else ("numbers", "text")
            raise JobError(
                f"{origin}: column {name!r} holds {kinds[0]}, but the first rows hold {kinds[1]}."
            )
        return _widened(array, dtype)

    def _may_vary(self, name: str) -> bool:
        lengths = self._selection.data.max_length
        is_named = isinstance(lengths, dict) and name in lengths
        return is_named or name in self.longest or name in self._selection.known_lists

    # Finding a row to blame

    def first(self, name: str, is_it: Callable[[Any], bool]) -> str | None:
        tally = self.index.tallies.get(name)
        if tally is None or tally.values is None:
            return super().first(name, is_it)
        if not any(is_it(value) for value, _ in tally.values):
            return None
        return self._first_in(range(len(self.counts)), name, is_it)

    def _searched_blocks(self) -> Sequence[int]:
        """To search them all would be to download the whole stream."""
        return list(dict.fromkeys([*self._recent.copy(), *self.index.sampled]))

    def _cells(self, block: int, name: str) -> list[Any]:
        return [np.asarray(row).tolist() for row in self._unsplit().load([block], [name])[name]]

    def _place(self, block: int, row: int) -> str:
        return f"{self._fetcher.origin(block)}, row {self._row_numbers(block, np.array(row))}"

    def _counts_to_hold(self, fraction: float) -> list[int]:
        """Only some row groups, spread evenly, give up rows, so an evaluation needs only those.

        That would miss whole classes if the rows may be sorted. Only training rows are checked.
        """
        if self.index.sorted_by or not self._selection.is_training:
            return shares_of(self.counts, fraction)
        groups = np.flatnonzero(self.counts)
        count = max(_LEAST_HELD_OUT_GROUPS, math.ceil(2 * fraction * len(groups)))
        giving = np.zeros(len(self.counts), np.int64)
        chosen = spread(groups, count)
        giving[chosen] = np.array(self.counts)[chosen]
        share = fraction * self.rows / giving.sum()
        return shares_of(giving.tolist(), share) if share < 1 else shares_of(self.counts, fraction)


def spread(items: Array, count: int) -> Array:
    """The middle item of each of that many equal stretches; or all the items, if they are fewer."""
    count = min(count, len(items))
    return np.asarray(items[(2 * np.arange(count) + 1) * len(items) // (2 * count)])


def _widened(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype or not len(array):
        return array.astype(dtype, copy=False)
    if (
        array.dtype.kind not in "biuf"
        or dtype.kind not in "biuf"
        or not np.can_cast(array.dtype, dtype)
    ):
        return array
    would_round = dtype.kind == "f" and Extent.of(array).magnitude >= EXACT_IN_FLOAT64
    return array if would_round else converted(array, dtype)


def _unknown_length(problem: str, name: str) -> JobError:
    return JobError(
        f"{problem}, and a stream doesn't know its longest row. If they are lists to be padded, "
        f"set data.max_length: {{{name}: LENGTH}}.",
        "data.stream",
    )
