"""Starting the process of `inference.py`, asking it, and starting it again if it is killed.

With that work in a process of its own, the caller neither imports TensorFlow and Ray nor sees what
those print. What the user's code has printed is shown when the process ends.
"""

from __future__ import annotations

import json
import shutil
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.errors import JobError, RunFailed
from orchestrator.runs.folder import RunFolder
from orchestrator.runtime import processes

T = TypeVar("T")
Request = dict[str, Any]  # as `api/inference.py` builds it
Answer = dict[str, Any]

ANSWER_FILE = "answer.json"  # in the request's scratch folder
PRINTED_FILE = "printed.txt"  # beside it
EXPORT_TO_RUN: Request = {"purpose": "export", "output": None, "workers": 1, "address": None}


class _Killed(RunFailed):
    """A signal ended the process, so another try may succeed."""


def send(**request: Any) -> Answer:
    """Carry out a request in a process of its own, and return the answer."""

    def attempt() -> Answer:
        with _spawned(request) as wait_for_answer:
            return wait_for_answer()

    return _with_restarts(attempt, request["location"])


@contextmanager
def converse(**request: Any) -> Iterator[Callable[..., Any]]:
    """Keep a model loaded. Yields `ask(name, *arguments)`, for what `inference._serve` answers."""
    with ExitStack() as stack:
        ask_process: Callable[..., Any] | None = None

        def attempt(*question: Any) -> Any:
            nonlocal ask_process
            try:
                if ask_process is None:
                    ask_process = stack.enter_context(_serving(request))
                    step, _ = ask_process("about")
                    request["checkpoint"] = str(step)  # a restart must not load a newer one
                return ask_process(*question)
            except _Killed:
                ask_process = None
                stack.close()
                raise

        yield lambda *question: _with_restarts(lambda: attempt(*question), request["location"])


def export_checkpoint(folder: RunFolder, step: int) -> Answer:
    """Write the run's model from the checkpoint of that step."""
    return send(**EXPORT_TO_RUN, location=folder.location, checkpoint=str(step))


def _with_restarts(attempt: Callable[[], T], location: str) -> T:
    """A lone worker shares its process with the driver, which then can't recover from its death."""
    tries = count(1)
    while True:
        try:
            return attempt()
        except _Killed as death:
            max_tries = RunFolder(location).spec().cluster.max_tries
            if next(tries) >= max_tries:
                raise RunFailed(f"gave up after {max_tries} tries: {death}") from None


@contextmanager
def _serving(request: Request) -> Iterator[Callable[..., Any]]:
    ours, theirs = Pipe()
    request = request | {"pipe": theirs.fileno()}
    with ours, theirs, _spawned(request, inherit=[theirs.fileno()]) as wait_for_answer:
        theirs.close()

        def ask(*question: Any) -> Any:
            with suppress(EOFError, OSError):
                ours.send(question)
                return ours.recv()
            return wait_for_answer()  # the process has ended, and this raises the reason

        yield ask


@contextmanager
def _spawned(request: Request, inherit: Sequence[int] = ()) -> Iterator[Callable[[], Answer]]:
    """Start the process. Yields a function that waits for its answer, or raises its error."""
    with processes.scratch() as scratch:
        log = Path(scratch, "inference.log")
        answer_file = Path(scratch, ANSWER_FILE)

        def wait_for_answer() -> Answer:
            status = child.wait()
            if not answer_file.exists():
                ending = f"The end of its log:\n{processes.last_lines(log)}"
                if status < 0:
                    _remove_draft(request.get("output"), child.pid)
                    raise _Killed(f"the process died ({signal.strsignal(-status)}). {ending}")
                raise RunFailed(f"the process died. {ending}")
            answer: Answer = json.loads(answer_file.read_text())
            if "error" in answer:
                error_type = JobError if answer["refused"] else RunFailed
                raise error_type(answer["error"])
            return answer

        request = request | {"scratch": scratch}
        with (
            _showing_afterwards(Path(scratch, PRINTED_FILE)),
            log.open("wb") as file,
            processes.spawn("runtime.inference", request, file, inherit) as child,
        ):
            yield wait_for_answer


@contextmanager
def _showing_afterwards(printed: Path) -> Iterator[None]:
    printed.touch()
    with printed.open(encoding="utf-8", errors="replace") as file:
        try:
            yield
        finally:
            shutil.copyfileobj(file, sys.stderr)


def _remove_draft(output: str | None, pid: int) -> None:
    """A killed process leaves behind the unfinished file of `writers.drafted`."""
    if output:
        with suppress(OSError):
            Path(output).with_name(f".{pid}.{Path(output).name}").unlink()
