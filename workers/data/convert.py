"""Converting Arrow tables to arrays, as `data.dtypes`, `data.missing` and the like say."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.errors import JobError
from orchestrator.formats import audio, media
from orchestrator.formats.arrays import Array, BadRow, gaps_in, ragged, single, to_arrow, to_numpy
from orchestrator.formats.cells import Hints
from orchestrator.formats.integers import EXACT_IN_FLOAT64
from orchestrator.formats.plain import (
    dense_vectors,
    is_permuted,
    is_spark_vector,
    leaf_type,
    map_leaves,
    plain,
    sparse_size,
)
from orchestrator.protocols import RUN_FORMAT
from orchestrator.spec.data import CATEGORIES, Data
from workers.data import pictures
from workers.data.blocks import Columns
from workers.data.media_files import MediaFile, files_in, on_threads
from workers.data.numbers import as_exact_integers, as_floats, as_integers, from_decimals, unit_of
from workers.data.selection import Selection

_CHUNK_BYTES = 32 << 20  # of images or sparse vectors, expanded at once
_AUDIO_BYTES = 256 << 10  # a guess at a decoded row


def text_columns(data: Data) -> list[str]:
    return [name for name, kind in (data.dtypes or {}).items() if kind in ("string", *CATEGORIES)]


def hints_of(selection: Selection) -> Hints:
    return Hints(as_text=text_columns(selection.data), known_text=selection.known_text)


def text_in(columns: Columns) -> list[str]:
    """The columns that hold text."""

    def is_text(cell: Any) -> bool:
        if isinstance(cell, np.ndarray):
            return cell.dtype.kind in "OU" and any(map(is_text, cell.flat))
        return isinstance(cell, str)

    return [name for name, array in columns.items() if is_text(array)]


def common_units(
    stamps: Mapping[str, Mapping[str, Any]], known: Mapping[str, str]
) -> dict[str, str]:
    """The unit of each column of times. Refuses files whose units differ, as ms and ns do."""
    units = dict(known)
    for origin, stamp in stamps.items():
        for name, unit in stamp.get("units", {}).items():
            if units.setdefault(name, unit) != unit:
                raise JobError(
                    f"{origin}: column {name!r} counts time in {unit}, but the first training rows "
                    f"count it in {units[name]}. Save it with one unit in all files."
                )
    return units


class Converter:
    """Converts the tables of one file or function. Errors name the source, row and column."""

    def __init__(
        self,
        data: Data,
        complete: Sequence[str] | None,
        may_drop: bool,
        origin: str,
        folders: Sequence[str] = (),
        run_format: int = RUN_FORMAT,
        keeps_structs: bool = False,
        known_text: Sequence[str] = (),
    ) -> None:
        """`complete` lists the columns to which `data.missing` applies. None means all of them.

        With `keeps_structs`, Spark's vectors stay dicts, for a transform that reads their fields.
        """
        self.dropped = 0  # rows
        self.media = hashlib.sha256()  # of the decoded images, and of the audio files
        self.warnings: list[str] = []
        self.units: dict[str, str] = {}  # of the columns of times that became numbers
        self._data = data
        self._complete = None if complete is None else frozenset(complete)
        self._may_drop = may_drop
        self._origin = origin
        self._folders = folders
        self._run_format = run_format
        self._keeps_structs = keeps_structs
        self._known_text = frozenset(known_text)
        self._rows_read = 0
        self._image_columns: list[str] | None = None
        self._audio_columns: list[str] = []

    def chunks(self, table: pa.Table) -> Iterator[Columns]:
        """Convert the source's next rows."""
        self._find_media(table)
        step = self._rows_at_once(table)
        for start in range(0, len(table), step or 1):
            part = table.slice(start, step)
            numbers = self._rows_read + 1 + np.arange(len(part))
            self._rows_read += len(part)
            if columns := self.undecoded(part, numbers):
                columns = pictures.decoded(columns, self._data.image, self._folders)
                for name, array in columns.items():
                    if name in (self._image_columns or []):
                        self.media.update(array.data)
                yield columns

    def undecoded(self, table: pa.Table, numbers: Array) -> Columns:
        """Convert the rows that have those numbers, but decode no image. Empty if none is kept."""
        self._find_media(table)
        pairs = zip(table.column_names, table.columns, strict=True)
        columns = {name: self._to_plain_arrow(name, column, numbers) for name, column in pairs}
        kept = self._rows_to_keep(columns, numbers)
        if not kept.any():
            return {}
        if not kept.all():
            columns = {name: values.filter(kept) for name, values in columns.items()}
            numbers = numbers[kept]
        return {name: self._array(name, values, numbers) for name, values in columns.items()}

    def _find_media(self, table: pa.Table) -> None:
        if self._image_columns is not None:
            return
        self._image_columns, self._audio_columns = media.columns_of(table, self._data)
        if self._data.image and not self._image_columns:
            raise self._no_media("images", "image")
        if self._data.audio and not self._audio_columns:
            raise self._no_media("WAV or FLAC files", "audio")

    def _no_media(self, files: str, section: str) -> JobError:
        return JobError(
            f"{self._origin} has no column of {files}, or of their paths. Name it in "
            f"data.{section}.columns.",
            f"data.{section}",
        )

    def _rows_at_once(self, table: pa.Table) -> int:
        image = self._data.image
        row_bytes = image.size[0] * image.size[1] * 4 if image else 0
        row_bytes += _AUDIO_BYTES * len(self._audio_columns)
        for name, column in zip(table.column_names, table.columns, strict=True):
            if self._is_vector(name, column.type):
                row_bytes += 8 * sparse_size(column)
        return max(1, _CHUNK_BYTES // row_bytes) if row_bytes > 0 else len(table)

    def _rows_to_keep(self, table: Mapping[str, pa.Array], numbers: Array) -> Array:
        kept = np.ones(len(numbers), bool)
        names = [n for n in table if self._complete is None or n in self._complete]
        rules = {name: self._data.missing_in(name) for name in names}
        for name, rule in rules.items():
            if rule == "drop" and self._may_drop:
                kept &= ~gaps_in(table[name], nan=True)
        for name, rule in rules.items():
            if rule not in ("error", "drop"):
                continue
            gaps = gaps_in(table[name], nan=rule == "drop") & kept
            if gaps.any():
                advice = "Fix the row, or set data.missing (drop, mean, zero or a number)"
                if rule == "drop":
                    advice = "Every row gets a prediction, so none can be dropped. Fix it"
                elif self._data.stream:  # it can't drop rows
                    advice = "Fix or remove the row"
                    if name not in self._data.targets:
                        advice += ", or set data.missing (mean, zero or a number)"
                elif name in self._data.targets:
                    advice = f"Fix the row, or set data.missing: {{{name}: drop}}"
                raise self._error(numbers[gaps.argmax()], name, f"has a missing value. {advice}")
        self.dropped += int((~kept).sum())
        return kept

    def _to_plain_arrow(self, name: str, column: pa.ChunkedArray, numbers: Array) -> pa.Array:
        if self._run_format == 1 and is_permuted(column.type):
            self._warn(
                f"the tensors in column {name!r} have a permutation, which this run ignores, as it "
                "did when it began. A new run gets their axes in the right order."
            )
        values = plain(single(column), permute=self._run_format > 1)
        if not self._is_vector(name, values.type):
            return values
        try:
            return dense_vectors(values)
        except BadRow as flaw:
            raise self._error(numbers[flaw.row], name, f"{flaw}. Fix the row") from None

    def _is_vector(self, name: str, kind: pa.DataType) -> bool:
        is_wanted = not self._keeps_structs or name in (self._data.dtypes or {})
        return is_spark_vector(kind) and self._run_format > 1 and is_wanted

    def _array(self, name: str, values: pa.Array, numbers: Array) -> Array:
        if name in (self._image_columns or []):
            return self._files(name, values, numbers, "image")
        if name in self._audio_columns:
            return self._audio(self._files(name, values, numbers, "audio"))
        kind = (self._data.dtypes or {}).get(name)
        is_text = name in self._known_text
        if kind in ("int", "float") and (unit := unit_of(leaf_type(values.type))):
            self.units[name] = unit
        try:
            if convert := self._conversion(name, values, "string" if is_text else kind):
                values = map_leaves(values, convert)
            array = to_numpy(values, EXACT_IN_FLOAT64 if self._run_format > 1 else math.inf)
            if pa.types.is_nested(leaf_type(values.type)):
                to_arrow(array)  # the blocks can't store every kind of struct or map
            return array
        except BadRow as flaw:
            raise self._error(numbers[flaw.row], name, f"{flaw}. Fix the row") from None
        except (pa.ArrowException, OverflowError, ValueError) as error:  # as for the year 52951
            if kind:
                message = f"{self._origin}: column {name!r} can't be {kind}: {error}"
                raise JobError(message, f"data.dtypes.{name}") from None
            raise JobError(
                f"{self._origin}: column {name!r} can't be read: {error}. Fix it, or leave it out "
                "with data.exclude."
            ) from None

    def _conversion(
        self, name: str, values: pa.Array, kind: str | None
    ) -> Callable[[pa.Array], pa.Array] | None:
        """The function that converts the column's values, inside any lists; or None."""
        leaf = leaf_type(values.type)
        if kind in ("string", *CATEGORIES):
            return lambda items: items.cast(pa.large_string())
        if kind == "float" or pa.types.is_null(leaf):  # nothing but gaps, or empty lists
            return as_floats
        if kind == "int":
            return as_exact_integers if self._run_format > 1 else as_integers
        if self._run_format == 1:
            return None
        if pa.types.is_decimal(leaf):
            return from_decimals
        if pa.types.is_boolean(leaf) and not self._transform_sees_gaps(name):
            return lambda items: items.cast(pa.float32()) if items.null_count else items
        return None

    def _transform_sees_gaps(self, name: str) -> bool:
        """Whether a transform gets this column with its gaps, which among booleans are None."""
        is_named = self._complete is None or name in self._complete
        is_kept = not is_named or self._data.missing_in(name) == "keep"
        return bool(self._data.transform) and is_kept

    def _files(self, name: str, values: pa.Array, numbers: Array, section: str) -> Array:
        advice = (
            f"Name another in data.{section}.columns; or if only some rows lack one, set "
            "data.missing to drop"
        )
        template = MediaFile(b"", self._origin, 0, name, is_audio=section == "audio")
        return files_in(values, template, numbers, advice, may_open=bool(self._folders))

    def _audio(self, files: Array) -> Array:
        wanted = self._data.audio
        assert wanted

        def decode(file: MediaFile) -> tuple[Any, Array]:
            file = file.loaded(self._folders)
            return file.content, file.decoded(lambda content: audio.decoded(content, wanted))

        contents, features = zip(*on_threads(decode, files), strict=True)
        for content in contents:
            self.media.update(content)
        return ragged(features)

    def _error(self, row: int, name: str, problem: str) -> JobError:
        return JobError(f"{self._origin}, row {row}: column {name!r} {problem}.")

    def _warn(self, problem: str) -> None:
        message = f"{self._origin}: {problem}"
        if message not in self.warnings:
            self.warnings.append(message)
