"""Plain text: detecting a file's encoding, and formatting tables and sizes."""

import codecs
import json
import os
import re
from collections.abc import Sequence

# Western text seldom has three non-ASCII bytes in a row, and other scripts seldom have fewer.
_DENSE_WORD = re.compile(rb"[A-Za-z]{0,20}[\x80-\xff]{3,}[A-Za-z]*")


def encoding_of(head: bytes, declared: str | None = None) -> str:
    """Detect the encoding of a file that starts with `head`.

    `declared` applies unless the file is clearly Unicode. If no encoding fits, the answer is UTF-8,
    so that decoding fails at the first bad byte.
    """
    marked = json.detect_encoding(head)  # goes by a byte-order mark, or by where the zero bytes are
    if marked != "utf-8":
        return marked
    if head.isascii():
        return declared or "utf-8"
    if is_utf8(head):
        return "utf-8"
    if declared:
        return declared
    return "cp1252" if _is_western(head) else "utf-8"


def is_utf8(head: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True


def _is_western(head: bytes) -> bool:
    """Is this Windows-1252, rather than another code page or damaged UTF-8?"""
    from charset_normalizer import from_bytes

    text = head.decode("utf-8", "replace")
    invalid = text.count("\N{REPLACEMENT CHARACTER}")
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if 4 * valid >= invalid:  # damaged UTF-8: a code page seldom gives valid UTF-8 by chance
        return False
    # Show the library only the dense words. Given a whole table, it misses foreign words among the
    # numbers, and takes a column of short French words for noise.
    words = b" ".join(word for word in _DENSE_WORD.findall(head) if len(set(word)) > 1)
    return from_bytes(words, cp_isolation=["cp1252"]).best() is not None


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Format rows as a table with left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def gib(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"


def size(count: float) -> str:
    """Format a number of bytes as a job would give it."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def printable(text: str) -> str:
    """Remove colour codes and mask control characters, so that text can't control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", re.sub(r"\x1b\[[\d;]*m", "", text))


def short(path: str) -> str:
    """Return a path relative to the working directory, if it is inside it."""
    return path.removeprefix(os.getcwd() + "/")  # from the root, a path stays whole
