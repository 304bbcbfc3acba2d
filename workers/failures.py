"""Turning an actor's exceptions into errors that the driver can unpickle and show to the user."""

from __future__ import annotations

import functools
import re
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

from orchestrator.errors import GroupBroken, JobError, OrchError, RunFailed
from orchestrator.user_code import is_own_code, is_user_code

ALLOW_NONDETERMINISM = (
    "Set this to false to allow it. The weights then differ slightly from run to run."
)

Method = TypeVar("Method", bound=Callable[..., Any])


def reports_errors(method: Method) -> Method:
    """Make a method raise only orch's errors, which unpickle without the user's modules."""

    @functools.wraps(method)
    def call(role: Any, *arguments: Any) -> Any:
        try:
            return method(role, *arguments)
        except GroupBroken as error:
            plain: Exception = GroupBroken(str(error), role.step, error.lost)
        except JobError as error:
            plain = JobError(str(error), error.key)
        except OrchError as error:
            plain = RunFailed(str(error))
        except (Exception, SystemExit) as error:
            plain = _refused_kernel(error) or RunFailed(user_traceback(error))
        raise plain

    return cast(Method, call)


def _refused_kernel(error: BaseException) -> JobError | None:
    """TensorFlow's refusal of a GPU kernel that is not deterministic, with the fix."""
    sentence = re.search(r"[A-Z][\w ,-]*eterminis[\w ,-]*", str(error))
    if type(error).__name__ != "UnimplementedError" or not sentence:
        return None
    message = f'TensorFlow says: "{sentence[0]}." {ALLOW_NONDETERMINISM}'
    return JobError(message, "train.deterministic")


def user_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on, or all of it if there is no such frame."""
    report = traceback.TracebackException.from_exception(error)
    names = [frame.filename for frame in report.stack]
    first = next((i for i, name in enumerate(names) if is_user_code(name)), None)
    if first is not None:
        report.stack[:] = [f for f in report.stack[first:] if not is_own_code(f.filename)]
    elif hasattr(error, "node_def"):
        return _graph_error(error)
    return re.sub(r"\x1b\[[\d;]*m", "", "".join(report.format())).rstrip()


def _graph_error(error: BaseException) -> str:
    """Describe an error in a graph. It has no Python stack, but the op's path names the layer."""
    node = re.search(r"\{\{node (.*?)\}\}", str(error))
    message = re.sub(r"\{\{function_node .*?\}\}|\[\[.*\]\]|\[Op:.*\]", "", str(error)).strip()
    place = f" in {node[1]}" if node else ""
    return f"{type(error).__name__}{place}: {message}"
