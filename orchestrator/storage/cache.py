"""A node's cache of data and packages. When processes ask for the same entry, one writes it."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from orchestrator import machine
from orchestrator.storage.store import cannot_write

FORMAT = 5
_KEEP_FILES = 14 * 24 * 3600  # seconds since an entry was last used
_KEEP_FUNCTIONS = 24 * 3600  # a data function's entry only serves one attempt of one run

T = TypeVar("T")


def cached(
    described: Any,
    write: Callable[[Path], object],
    read: Callable[[Path], T],
    attempt: str | None = None,
) -> T:
    """Return `read(folder)` for a cache entry, calling `write(folder)` first if it is missing.

    `described` is the key: everything that decides the entry's content, as JSON. With `attempt`,
    the entry is private to that attempt of a run, and expires sooner.
    """
    key = hashlib.sha256(json.dumps([FORMAT, described, attempt]).encode()).hexdigest()[:32]
    folder = machine.cache("data") / f"{'function' if attempt else 'files'}-{key}"
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(f"{folder}.lock"))
            is_written = folder.exists()
            if is_written:
                os.utime(folder)  # mark it as recently used
            else:
                _evict(folder.parent)
        except OSError as error:
            raise machine.unwritable_cache(folder.parent, error) from None
        if not is_written:
            _write_entry(folder, write)
        return read(folder)


def _write_entry(folder: Path, write: Callable[[Path], object]) -> None:
    draft = folder.with_suffix(".draft")
    try:
        shutil.rmtree(draft, ignore_errors=True)  # left by a writer that was killed
        draft.mkdir()
        write(draft)
        draft.rename(folder)
    except OSError as error:
        if error.filename is not None and not str(error.filename).startswith(str(draft)):
            raise  # the error is about some other file, so it comes from the user's function
        raise cannot_write(f"the data cache, {folder.parent} (set by ORCH_CACHE)", error) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _evict(cache: Path) -> None:
    """Delete the entries that have gone unused for too long."""
    for download in cache.glob("*.download"):  # left by a writer that was killed
        with suppress(FileNotFoundError):
            if time.time() - download.stat().st_mtime > _KEEP_FUNCTIONS:
                shutil.rmtree(download, ignore_errors=True)
    for lock in cache.glob("*.lock"):
        entry = lock.with_suffix("")
        max_age = _KEEP_FUNCTIONS if entry.name.startswith("function") else _KEEP_FILES
        try:
            last_used = (entry if entry.exists() else lock).stat().st_mtime
            if time.time() - last_used > max_age:
                with FileLock(lock, timeout=0):
                    for folder in entry, entry.with_suffix(".draft"):
                        shutil.rmtree(folder, ignore_errors=True)
                    lock.unlink()
        except (Timeout, FileNotFoundError):
            continue  # another process is using it, or has just removed it
