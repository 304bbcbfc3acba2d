"""A run's job and logs, which are read only when a page asks for them."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import Any

from orchestrator.runs.folder import RunFolder
from orchestrator.storage.store import Store

LOG_TAIL = 128 * 1024  # bytes


def job(folder: RunFolder) -> dict[str, Any]:
    """Return the resolved job's text, and its settings by dotted key."""
    text = (folder.store.read("job.yaml") or b"").decode(errors="replace")
    return {"text": text, "settings": dict(_dotted(folder.settings())) if text else {}}


def logs(store: Store) -> list[str]:
    """Return the logs' names, with worker 2 before worker 10."""
    return sorted(store.names("logs"), key=_with_padded_numbers)


def log(store: Store, name: str, offset: int) -> dict[str, Any] | None:
    """Return what was added to a log since `offset`, up to its last `LOG_TAIL` bytes."""
    if name not in logs(store):
        return None
    path = f"logs/{name}"
    size = store.size(path)
    start = max(offset if offset <= size else 0, size - LOG_TAIL)
    data = store.read_appended(path, start) if start < size else b""
    end = start + len(data)
    skipped = start != offset
    if skipped and start:  # drop the partial first line
        data = data[data.find(b"\n", 0, -1) + 1 :]
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = decoder.decode(data)
    unfinished, _ = decoder.getstate()  # the bytes of a split character, to be read again next time
    return {"text": text, "offset": end - len(unfinished), "skipped": skipped}


def _with_padded_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _dotted(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
