"""CSV and TSV, as programs and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from orchestrator.core.errors import JobError
from orchestrator.core.tables.files import File
from orchestrator.core.text import encoding_of

_HEAD_BYTES = 1 << 20
_BLOCK_BYTES = 2 << 20  # the longest row; Arrow reads 32 such blocks ahead
_DELIMITERS = ",\t;|"
_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL", "None"])
_PATTERNS = {  # the ways to read a column, from the narrowest
    "integer": r"^[+-]?\d{1,18}$",
    "1.234": r"^[+-]?(\d{1,3}|[1-9]\d{0,2}\.\d{3})$",
    "1,234": r"^[+-]?(\d{1,3}|[1-9]\d{0,2},\d{3})$",
    "float": r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[iI]nf(inity)?)$",
    "decimal comma": r"^[+-]?(\d+,?\d*|,\d+)([eE][+-]?\d+)?$",
    "1,234.5": r"^[+-]?(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?$",
    "1.234,5": r"^[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?$",
    "boolean": r"^(?i:true|false)$",
}
_THOUSANDS = {"1,234.5": ",", "1.234,5": "."}
_TOTAL = r"(?i)^(grand )?totals?:?$"
_ID = r"^(\+|0\d|\d{19})"


@dataclass(frozen=True)
class _Layout:
    encoding: str
    delimiter: str
    names: list[str]
    first_line: int  # the number of lines before the first row


class Delimited:
    def __init__(
        self,
        file: File,
        chunk_bytes: int,
        as_ids: bool = False,
        as_text: Sequence[str] = (),
        is_prose: bool = False,
        known_text: Sequence[str] = (),
    ) -> None:
        """Columns `as_text` stay as they are written. With `is_prose`, they are sentences. Those
        that are `known_text` do too, but for the words that mean a gap."""
        self._file, self._chunk_bytes, self._as_ids = file, chunk_bytes, as_ids
        self._as_text, self._is_prose, self._known_text = as_text, is_prose, known_text
        self._layout = _sniff(file, as_text if is_prose else [])

    def names(self) -> list[str]:
        return [name for name in self._layout.names if name]  # not a saved index, or a margin

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Two passes, because a column's type may only show in its last row."""
        typed = [name for name in columns if name not in (*self._as_text, *self._known_text)]
        kinds = dict.fromkeys(columns, "text") | (self._kinds(typed) if typed else {})
        for cells in self._cells(columns):
            yield pa.table({name: _convert(cells[name], kinds[name]) for name in columns})

    def _kinds(self, columns: Sequence[str]) -> dict[str, str]:
        possible = {name: list(_PATTERNS) for name in columns}
        for cells in self._cells(columns):
            for name, kinds in possible.items():
                if not kinds:
                    continue
                values = _plain(pc.unique(cells[name]))
                if self._as_ids and pc.any(pc.match_substring_regex(values, _ID)).as_py():
                    kinds.clear()
                kinds[:] = [kind for kind in kinds if _all_match(values, _PATTERNS[kind])]
        chosen = {name: kinds[0] if kinds else "text" for name, kinds in possible.items()}

        # 1,234 and 1.234 are only decimals where the file gives no reason to doubt that.
        has_commas = bool({"decimal comma", "1.234,5"} & {*chosen.values()})
        doubtful = {"1,234": self._layout.delimiter != ";" and not has_commas, "1.234": has_commas}
        for name, kind in chosen.items():
            if doubtful.get(kind):
                raise JobError(
                    f"{self._file.name}: in column {name!r}, the mark in numbers like {kind} may "
                    "be for thousands or decimals. Save them with no thousands separator."
                )
        return chosen

    def _cells(self, columns: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        """Those columns as trimmed text, with no empty rows, and nulls for missing values."""
        layout, ragged = self._layout, []
        quote = '"' if not self._is_prose or self._is_quoted() else False

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f'{layout.delimiter} \t"\x1a'):
                return "skip"
            ragged.append(row)
            return "error"

        totals, last = 0, ""  # in the first column
        numbers = [str(number) for number in range(len(layout.names))]
        source = pa.transcoding_input_stream(self._file.stream(), layout.encoding, "utf-8")
        try:
            blocks = pyarrow.csv.open_csv(
                source,
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=min(self._chunk_bytes, _BLOCK_BYTES),
                    skip_rows=layout.first_line, column_names=numbers,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=layout.delimiter, newlines_in_values=True, quote_char=quote,
                    invalid_row_handler=on_ragged,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
            )  # fmt: skip
            while some := list(islice(blocks, max(1, self._chunk_bytes // _BLOCK_BYTES))):
                batch = pa.concat_batches(some)
                firsts = pc.utf8_trim_whitespace(batch[0])
                if len(firsts := firsts.filter(pc.not_equal(firsts, ""))):
                    totals += pc.sum(pc.match_substring_regex(firsts, _TOTAL)).as_py()
                    last = firsts[-1].as_py()
                yield self._tidy(batch, columns)
        except pa.ArrowInvalid as error:
            if "Empty CSV file" in str(error):
                return
            if "straddl" in str(error):
                raise JobError(
                    f"{self._file.name} has a row of over {_BLOCK_BYTES >> 20} MiB. Close any "
                    "quote that is left open, or save rows this long as Parquet."
                ) from None
            if not ragged:
                raise
            row = ragged[0]
            raise JobError(
                f"{self._file.name}:{row.number}: this row has {row.actual_columns} values, but "
                f"the header has {row.expected_columns}: {row.text!r:.80}"
            ) from None
        if totals == 1 and re.match(_TOTAL, last) and not self._is_prose:
            raise JobError(
                f"{self._file.name}: the last row starts with {last!r}, as one that sums up the "
                "others does. Delete it; or if it is a row like the others, move it up."
            )

    def _is_quoted(self) -> bool:
        """Sentences are often saved with no quoting. Then a line may open a quote that never ends,
        and a reader that took it for one would swallow the lines below."""
        stream = io.TextIOWrapper(
            io.BufferedReader(self._file.stream()), self._layout.encoding, newline=""
        )
        with stream, _long_fields():
            try:
                deque(csv.reader(stream, delimiter=self._layout.delimiter, strict=True), maxlen=0)
            except csv.Error:
                return False
        return True

    def _tidy(self, batch: pa.RecordBatch, columns: Sequence[str]) -> dict[str, pa.Array]:
        trimmed = [pc.utf8_trim_whitespace(column) for column in batch.columns]
        filled = pc.not_equal(trimmed[0], "")
        for column in trimmed[1:]:
            if pc.all(filled).as_py():
                break
            filled = pc.or_(filled, pc.not_equal(column, ""))
        by_name = dict(zip(self._layout.names, trimmed, strict=True))
        cells = {name: by_name[name].filter(filled) for name in columns}
        gaps = {n: _MISSING[:1] if self._as_ids or n in self._as_text else _MISSING for n in cells}
        return {name: pc.if_else(pc.is_in(c, gaps[name]), None, c) for name, c in cells.items()}


def _all_match(values: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(values, pattern), min_count=0).as_py())


def _plain(cells: pa.Array) -> pa.Array:
    """Without a typeset minus, or the spaces and apostrophes that some group digits by."""
    if not pc.any(pc.match_substring_regex(cells, r"[^!-&(-~]")).as_py():
        return cells
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    mark = "[ '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}]"
    grouped = rf"^[+-]?[1-9]\d{{0,2}}({mark}\d{{3}})+([.,]\d+)?$"
    is_grouped = pc.match_substring_regex(cells, grouped)
    return pc.if_else(is_grouped, pc.replace_substring_regex(cells, mark, ""), cells)


def _convert(cells: pa.Array, kind: str) -> pa.Array:
    if kind == "text":
        return cells
    cells = _plain(cells)
    if kind in _THOUSANDS:
        cells = pc.replace_substring(cells, _THOUSANDS[kind], "")
    match kind:
        case "integer":
            return pc.ascii_ltrim(cells, "+").cast(pa.int64())
        case "boolean":
            return pc.equal(pc.ascii_lower(cells), "true")
    return pc.replace_substring(cells, ",", ".").cast(pa.float64())


def _sniff(file: File, wanted: Sequence[str]) -> _Layout:
    """Find the encoding, the delimiter and the header, past any title above it."""
    with file.stream() as stream:
        head = stream.read(_HEAD_BYTES)
    encoding = encoding_of(head)
    text = codecs.getincrementaldecoder(encoding)().decode(head)
    if len(head) == _HEAD_BYTES:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
    if "\0" in text:
        raise UnicodeError
    tried = {delimiter: _records(text, delimiter) for delimiter in _DELIMITERS}
    for delimiter in sorted(_DELIMITERS, key=lambda each: each != "\t") if wanted else []:
        for line, names in tried[delimiter]:  # sentences are full of commas, so go by the names
            if set(wanted) <= set(names):
                return _Layout(encoding, delimiter, names, line)
    delimiter = max(_DELIMITERS, key=lambda each: _fitness(tried[each]))
    if not (records := tried[delimiter]):
        raise JobError(f"{file.name} is empty.")
    line, names = records[_header(records)]
    return _Layout(encoding, delimiter, names, line)


_Records = list[tuple[int, list[str]]]  # the line on which each ends, and its cells


def _records(text: str, delimiter: str) -> _Records:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    stripped = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    with _long_fields():
        return list(islice(((line, cells) for line, cells in stripped if any(cells)), 50))


@contextmanager
def _long_fields() -> Iterator[None]:
    before = csv.field_size_limit(_HEAD_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _width(records: _Records) -> int:
    """The usual number of cells in a row. Of two that are as usual, the larger."""
    counts = Counter(len(cells) for _, cells in records)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _fitness(records: _Records) -> tuple[bool, bool, int]:
    """The right delimiter splits the rows, under a header of words, into equal parts."""
    width = _width(records)
    if width < 2:
        return False, False, 0
    header = records[_header(records)][1]
    in_words = len(header) > 1 and not any(cell[:1].isdigit() for cell in header)
    return len(header) > 1, in_words, sum(len(cells) == width for _, cells in records)


def _header(records: _Records) -> int:
    """The first record that is not a title: a short one, with more words below it."""
    width = _width(records)
    for index, ((_, cells), (_, below)) in enumerate(pairwise(records)):
        filled = sum(map(bool, cells))
        is_short = len(cells) != width or (filled < width and filled <= max(1, width // 2))
        if not is_short or all(cell.lstrip("+-.")[:1].isdigit() for cell in below):
            return index
    return 0
