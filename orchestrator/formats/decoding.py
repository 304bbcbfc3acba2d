"""Decoding the bytes of a text file into lines, with errors that name the line."""

from __future__ import annotations

import codecs
import io
import re
from collections import deque
from collections.abc import Iterator
from functools import partial

from orchestrator.errors import JobError
from orchestrator.formats.files import File
from orchestrator.text import encoding_of, is_utf8

HEAD_BYTES = 1 << 20
LONGEST_ROW = 64 << 20  # characters
_NON_ASCII_WORD = re.compile(rb"[A-Za-z]{0,15}[\x80-\xff][A-Za-z\x80-\xff]{0,15}")

# A decoder works ahead of the line that is being read, so its errors can't name the line. Instead
# it replaces a bad byte with a character that no valid text holds, and we raise on reaching that.
_BAD_BYTE = "\udfff"
_MARK_BAD_BYTES = "orch.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTE, error.end))


def head_of(file: File) -> bytes:
    with file.stream() as stream:
        return bytes(stream.read(HEAD_BYTES))


def encoding(file: File, head: bytes) -> str:
    """Return the encoding of a file that starts with `head`."""
    found = encoding_of(head, file.encoding)
    if file.run_format == 1 and found == "utf-8" and not is_utf8(head):
        return "cp1252"
    return found


class EncodingGuesses:
    """Warns once for a source, at the first file whose encoding is guessed to be Windows-1252."""

    def __init__(self) -> None:
        self._has_warned = False

    def warnings(self, file: File) -> list[str]:
        if self._has_warned or file.encoding or file.kind not in ("csv", "jsonl", None):
            return []
        head = head_of(file)
        self._has_warned = encoding(file, head) == "cp1252"
        return [_guess_warning(file.name, head)] if self._has_warned else []


def _guess_warning(name: str, head: bytes) -> str:
    """Show a decoded word, so that the user can check the guess.

    Text in other Latin code pages also decodes as Windows-1252, but into the wrong letters.
    """
    words = dict.fromkeys(_NON_ASCII_WORD.findall(head))
    readings = [[word.decode(codec, "replace") for codec in ("cp1252", "cp1250")] for word in words]
    western, central = next((pair for pair in readings if pair[0] != pair[1]), readings[0])
    other = f", where cp1250 (Central European) gives {central!r}" if central != western else ""
    return (
        f"{name} is not UTF-8, so it is read as Windows-1252. That gives {western!r}{other}. "
        "Set data.encoding to cp1252 if that is right, or else to the file's own encoding."
    )


def lines(file: File, longest: int = LONGEST_ROW, newline: str | None = None) -> Iterator[str]:
    """Yield each line with its line ending. `newline` means what it does for `open`."""
    codec = encoding(file, head_of(file))
    return lines_of(io.BufferedReader(file.stream()), codec, file.name, longest, newline)


def lines_of(
    stream: io.BufferedIOBase, codec: str, name: str, longest: int, newline: str | None = None
) -> Iterator[str]:
    with io.TextIOWrapper(stream, codec, _MARK_BAD_BYTES, newline) as text:  # type: ignore[type-var]
        for number, line in enumerate(iter(partial(text.readline, longest + 1), ""), 1):
            if len(line) > longest:
                raise JobError(f"{name}:{number}: a line is limited to {longest:,} characters.")
            if _BAD_BYTE in line:
                raise _decoding_error(f"{name}:{number}", line, codec)
            yield line


def check(file: File) -> None:
    """Decode the whole file, and raise a `JobError` at the first line that can't be decoded."""
    deque(lines(file), maxlen=0)


def _decoding_error(place: str, line: str, codec: str) -> JobError:
    if "\0" in line:
        return JobError(f"{place}: this is not text. Save it as UTF-8.")
    start = max(0, line.index(_BAD_BYTE) - 30)
    shown = line[start : start + 60].strip().replace(_BAD_BYTE, "\N{REPLACEMENT CHARACTER}")
    return JobError(
        f"{place}: this line is not valid {codec.upper().removesuffix('-SIG')}: {shown!r}. Fix "
        "it; or if the whole file has another encoding, name that in data.encoding, like cp1251."
    )
