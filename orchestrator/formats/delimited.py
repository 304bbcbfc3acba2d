"""Reading CSV and TSV files, as programs and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import io
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from orchestrator.errors import JobError
from orchestrator.formats import cells, decoding, escapes
from orchestrator.formats.cells import Chunk, ColumnTypes, Hints
from orchestrator.formats.columns import spellings
from orchestrator.formats.files import File

_BLOCK_BYTES = 2 << 20  # the longest row; Arrow reads 32 such blocks ahead
_DELIMITERS = ",\t;|"
_TOTAL = r"(?i)^(grand )?totals?:?$"


@dataclass(frozen=True)
class _Layout:
    encoding: str
    delimiter: str
    names: list[str]
    first_line: int  # the number of lines before the first row


class Delimited:
    """Reads a CSV or TSV file. It detects the encoding, delimiter, header row and column types."""

    def __init__(self, file: File, chunk_bytes: int, prose: Sequence[str] = ()) -> None:
        """`prose` names the columns of a text problem, whose cells are sentences."""
        self._file = file
        self._chunk_bytes = chunk_bytes
        self._is_prose = bool(prose)
        self._layout = _sniff(file, prose)

    def names(self) -> list[str]:
        # A column with no name is a saved index or an empty margin.
        return [name for name in self._layout.names if name]

    def chunks(self, columns: Sequence[str], hints: Hints) -> Iterator[pa.Table]:
        """Read the file twice: first to infer the types, which the last row may still change."""
        typed = [name for name in columns if not hints.is_text(name)]
        kinds = dict.fromkeys(columns, "text")
        if typed:
            kinds |= self._infer_kinds(typed, hints)
        for chunk in self._read_cells(columns, hints):
            yield pa.table(cells.convert_chunk(chunk, kinds))

    def _infer_kinds(self, columns: Sequence[str], hints: Hints) -> dict[str, str]:
        types = ColumnTypes(columns, hints)
        for chunk in self._read_cells(columns, hints):
            types.narrow(chunk)
        chosen = {name: types.kind(name) for name in columns}

        # 1,234 is read as a decimal only if semicolons or other columns suggest decimal commas.
        # 1.234 is read as a decimal unless other columns have decimal commas.
        has_decimal_commas = bool({"decimal comma", "1.234,5"} & {*chosen.values()})
        is_ambiguous = {
            "1,234": self._layout.delimiter != ";" and not has_decimal_commas,
            "1.234": has_decimal_commas,
        }
        for name, kind in chosen.items():
            if is_ambiguous.get(kind):
                raise JobError(
                    f"{self._file.name}: in column {name!r}, the mark in numbers like {kind} may "
                    "be for thousands or decimals. Save them with no thousands separator."
                )
            if kind == "over 64 bits":
                raise self._too_large_error(name, hints)
        return chosen

    def _too_large_error(self, name: str, hints: Hints) -> JobError:
        chunks = (cells.integers(chunk[name]) for chunk in self._read_cells([name], hints))
        row, value = cells.first_too_large(enumerate(chain.from_iterable(chunks), 1))
        return cells.too_large(f"{self._file.name}, row {row}", name, value)

    def _read_cells(self, columns: Sequence[str], hints: Hints) -> Iterator[Chunk]:
        """Yield the columns as trimmed text, with no empty rows, and nulls for missing values."""
        layout = self._layout
        ragged = []  # rows with the wrong number of cells

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f'{layout.delimiter} \t"\x1a'):
                return "skip"
            ragged.append(row)
            return "error"

        # A spreadsheet may end in a row of totals, which shows in the first column.
        totals = 0
        last = ""
        numbers = [str(number) for number in range(len(layout.names))]
        try:
            quote = False if self._quoting == "none" else '"'
            blocks = pyarrow.csv.open_csv(
                self._open_standardized(),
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
            while batches := list(islice(blocks, max(1, self._chunk_bytes // _BLOCK_BYTES))):
                batch = pa.concat_batches(batches)
                first_cells = pc.utf8_trim_whitespace(batch[0])
                first_cells = first_cells.filter(pc.not_equal(first_cells, ""))
                if len(first_cells):
                    totals += pc.sum(pc.match_substring_regex(first_cells, _TOTAL)).as_py()
                    last = first_cells[-1].as_py()
                by_name = dict(zip(layout.names, _without_blank_rows(batch).columns, strict=True))
                yield cells.tidy({name: by_name[name] for name in columns}, hints)
        except UnicodeError:
            decoding.check(self._file)
            raise
        except pa.ArrowInvalid as error:
            if "Empty CSV file" in str(error):
                return
            if "straddl" in str(error):
                raise JobError(
                    f"{self._file.name} has a row of over {_BLOCK_BYTES >> 20} MiB. Close any "
                    "quote that is left open, or save rows this long as Parquet."
                ) from None
            if not ragged:
                decoding.check(self._file)
                raise
            row = ragged[0]
            raise JobError(
                f"{self._file.name}:{row.number}: this row has {row.actual_columns} values, but "
                f"the header has {row.expected_columns}: {row.text!r:.80}"
            ) from None
        if totals == 1 and re.match(_TOTAL, last) and not self._is_prose:
            raise JobError(
                f"{self._file.name}: the last row starts with {last!r}, so it looks like a row of "
                "totals. Delete it. If it is an ordinary row, move it up."
            )

    def _open_standardized(self) -> pa.NativeFile:
        """Open the file as UTF-8 with doubled quotes, converting it to a temporary file if needed.

        The conversion can't be streamed. Arrow reads ahead in its own thread, even after its reader
        is dropped. If that thread ran Python code while the interpreter exits, the process would
        abort.
        """
        source = self._file.stream()
        encoding = self._layout.encoding
        if encoding == "utf-8-sig":
            source.read(len(codecs.BOM_UTF8))
            encoding = "utf-8"
        if encoding == "utf-8" and not self.has_backslashes:
            return source
        source = pa.transcoding_input_stream(source, encoding, "utf-8")
        if self.has_backslashes:
            source = pa.TransformInputStream(source, escapes.Rewriter())
        with tempfile.NamedTemporaryFile(prefix="orch-") as converted:
            shutil.copyfileobj(source, converted)
            converted.flush()
            return pa.OSFile(converted.name)  # an open file stays readable after it is deleted

    @property
    def has_backslashes(self) -> bool:
        return self._quoting == "backslash"

    @cached_property
    def _quoting(self) -> Literal["standard", "backslash", "none"]:
        """How the file escapes a quote in a quoted cell. Finding out may read the whole file.

        Sentences are often saved with no quoting. A line may then open a quote that never closes,
        and a reader that honoured the quote would swallow the lines below.
        """
        file = self._file
        delimiter = self._layout.delimiter
        if escapes.uses_backslashes(file, delimiter):
            return "backslash"
        if self._is_prose and not escapes.is_standard(decoding.lines(file, newline=""), delimiter):
            return "none"
        return "standard"


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Drop the rows whose cells are all blank."""

    def is_filled(column: pa.Array) -> Any:
        return pc.not_equal(pc.utf8_trim_whitespace(column), "").to_numpy(zero_copy_only=False)

    keep = is_filled(batch[0])
    if keep.all():
        return batch
    doubtful = batch.filter(~keep)
    by_column = is_filled(pa.concat_arrays(doubtful.columns)).reshape(batch.num_columns, -1)
    keep[~keep] = by_column.any(axis=0)
    return batch if keep.all() else batch.filter(keep)


def _sniff(file: File, wanted: Sequence[str]) -> _Layout:
    """Detect the encoding, the delimiter and the header row, skipping any title above it."""
    head = decoding.head_of(file)
    encoding = decoding.encoding(file, head)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeError:
        decoding.check(file)
        raise
    if len(head) == decoding.HEAD_BYTES:
        text = text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise JobError(f"{file.name}:{number}: this is not text: it has a NUL. Save it as UTF-8.")
    records_by_delimiter = {delimiter: _records(text, delimiter) for delimiter in _DELIMITERS}
    if '\\"' in text and file.run_format > 1:
        rewritten = escapes.Rewriter()(text.encode()).decode()
        for delimiter in _DELIMITERS:
            if escapes.rewriting_helps(text, rewritten, delimiter):
                records_by_delimiter[delimiter] = _records(rewritten, delimiter)
    if wanted:
        # Sentences are full of commas, so look for a row with the wanted names, tabs first.
        for delimiter in sorted(_DELIMITERS, key=lambda each: each != "\t"):
            for line, names in records_by_delimiter[delimiter]:
                if len(spellings(wanted, names)) == len(set(wanted)):
                    return _Layout(encoding, delimiter, names, line)
    delimiter = max(_DELIMITERS, key=lambda each: _delimiter_score(records_by_delimiter[each]))
    records = records_by_delimiter[delimiter]
    if not records:
        raise JobError(f"{file.name} is empty.")
    line, names = records[_header_index(records)]
    return _Layout(encoding, delimiter, names, line)


_Records = list[tuple[int, list[str]]]  # for each row, its last line number and its cells


def _records(text: str, delimiter: str) -> _Records:
    """Parse the first 50 rows that are not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    stripped = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    with escapes.long_fields():
        return list(islice(((line, row) for line, row in stripped if any(row)), 50))


def _usual_width(records: _Records) -> int:
    """Return the most common number of cells in a row. The larger number wins a tie."""
    counts = Counter(len(row) for _, row in records)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _delimiter_score(records: _Records) -> tuple[bool, bool, int]:
    """Score a delimiter by the records that it gives.

    The right delimiter gives a header of several words, and splits the rows into equal parts.
    """
    width = _usual_width(records)
    if width < 2:
        return False, False, 0
    header = records[_header_index(records)][1]
    in_words = len(header) > 1 and not any(cell[:1].isdigit() for cell in header)
    return len(header) > 1, in_words, sum(len(row) == width for _, row in records)


def _header_index(records: _Records) -> int:
    """Return the index of the header: the first record that is not a title.

    A title is a short record whose next record has words, and not only numbers.
    """
    width = _usual_width(records)
    for index, ((_, row), (_, below)) in enumerate(pairwise(records)):
        filled = sum(map(bool, row))
        is_short = len(row) != width or (filled < width and filled <= max(1, width // 2))
        if not is_short or all(cell.lstrip("+-.")[:1].isdigit() for cell in below):
            return index
    return 0
