"""Warning a run of format 1 that it misreads its files.

A run keeps the reading rules that it began with, so that it resumes with the same rows. The rules
of format 1 had flaws that later formats fix.
"""

from __future__ import annotations

import re

from orchestrator.errors import JobError
from orchestrator.formats import decoding
from orchestrator.formats.delimited import Delimited
from orchestrator.formats.discovery import expand
from orchestrator.formats.files import KINDS_SINCE_FORMAT_2, File
from orchestrator.formats.readers import CHUNK_BYTES
from orchestrator.formats.splits import check_one_split

_LONG_INTEGER = re.compile(rb"(?<![\w.])\d{19,}(?![\w.])")


def misreading(source: str, any_kind: bool) -> str | None:
    """Return a warning if a new run would read this source differently.

    Only the source's listing and the start of its first file are compared.
    """
    old_files = expand([source], any_kind, run_format=1)
    try:
        new_files = expand([source], any_kind)
        check_one_split(source, new_files)
        difference = _describe_difference(old_files, new_files)
    except JobError as error:
        difference = f"A new run would be refused: {error}"
    if difference is None:
        return None
    return f"the run goes on with the rows that an earlier orch read from {source}. {difference}"


def _describe_difference(old_files: list[File], new_files: list[File]) -> str | None:
    for file in new_files:
        if file.kind in KINDS_SINCE_FORMAT_2:
            return f"A new run would read {file.name} as {file.kind} data."
    if left_out := {file.name for file in old_files} - {file.name for file in new_files}:
        return f"A new run would leave out {min(left_out)}, which is not current data."
    first = new_files[0]
    if first.kind not in ("csv", "jsonl", None):
        return None
    head = decoding.head_of(first)
    if decoding.encoding(first, head) != decoding.encoding(old_files[0], head):
        return "Their text is garbled, since it is not in Windows-1252. A new run would say where."
    if first.kind == "csv" and b'\\"' in head and Delimited(first, CHUNK_BYTES).has_backslashes:
        return 'Cells with \\" in them are mangled. A new run would read them right.'
    if first.kind and _LONG_INTEGER.search(head):
        return "Integers of 19 digits or more may be rounded. A new run would keep them exact."
    return None
