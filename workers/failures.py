"""Turning whatever a worker raises into what the driver, and then the user, should see."""

from __future__ import annotations

import functools
import os
import re
import sysconfig
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

import orchestrator
from orchestrator.core.errors import GroupBroken, JobError, OrchError, RunFailed

_PACKAGES = (os.path.dirname(__file__), os.path.dirname(orchestrator.__file__))
_OURS = tuple(package + os.sep for package in _PACKAGES)
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")

Method = TypeVar("Method", bound=Callable[..., Any])


def explained(method: Method) -> Method:
    """Raise only plain errors, which the driver can unpickle with none of the user's modules."""

    @functools.wraps(method)
    def call(worker: Any, *arguments: Any) -> Any:
        try:
            return method(worker, *arguments)
        except GroupBroken as error:
            plain: Exception = GroupBroken(str(error), worker.step)
        except JobError as error:
            plain = JobError(str(error), error.key)
        except OrchError as error:
            plain = RunFailed(str(error))
        except (Exception, SystemExit) as error:
            plain = RunFailed(user_traceback(error))
        raise plain

    return cast(Method, call)


def user_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on. With no such frame, all of it."""
    report = traceback.TracebackException.from_exception(error)
    if hasattr(error, "node_def") and "Detected at node" in str(error):
        return _graph_error(error)
    names = [frame.filename for frame in report.stack]
    first = next((i for i, name in enumerate(names) if _is_users(name)), None)
    if first is not None:
        report.stack[:] = [f for f in report.stack[first:] if not f.filename.startswith(_OURS)]
    return re.sub(r"\x1b\[[\d;]*m", "", "".join(report.format())).rstrip()


def _graph_error(error: BaseException) -> str:
    """TensorFlow puts the whole stack at which an operation was traced before the message."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    frames = [(line, re.match(r'\s*File "(.*?)"', line)) for line in lines]
    theirs = [line for line, match in frames if match and _is_users(match[1])]
    message = [line for line, match in frames[2:] if not match and "[[" not in line]
    place = ["Traceback (where the failing operation was made):", *theirs] if theirs else []
    return "\n".join([*place, f"{type(error).__name__}: " + "\n".join(dict.fromkeys(message))])


def _is_users(filename: str) -> bool:
    return not filename.startswith(_OURS + _LIBRARIES) and not filename.endswith((".pyx", ".pxi"))
