"""Telling the frames of the user's own code from those of orch and of libraries."""

from __future__ import annotations

import os
import sysconfig
from pathlib import Path
from traceback import TracebackException

_ROOT = Path(__file__).parents[1]
_OWN = tuple(f"{_ROOT / package}{os.sep}" for package in ("orchestrator", "workers"))
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")


def is_own_code(filename: str) -> bool:
    return filename.startswith(_OWN)


def is_user_code(filename: str) -> bool:
    is_library = filename.startswith(_LIBRARIES) or filename.endswith((".pyx", ".pxi"))
    return not (is_library or is_own_code(filename))


def without_own_frames(error: BaseException) -> TracebackException:
    """The traceback that Python would have given, had the user's code run without orch."""
    report = TracebackException.from_exception(error)
    chain: TracebackException | None = report
    while chain:
        chain.stack[:] = [frame for frame in chain.stack if not _is_plumbing(frame.filename)]
        chain = chain.__cause__ or chain.__context__
    return report


def _is_plumbing(filename: str) -> bool:
    is_wrapper = filename.startswith("<frozen") or filename.endswith("/contextlib.py")
    return is_wrapper or is_own_code(filename)
