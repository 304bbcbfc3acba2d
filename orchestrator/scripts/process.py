"""Executing a script as `python SCRIPT` would, with `fit` replaced, and recording how it ends."""

from __future__ import annotations

import builtins
import os
import signal
import sys
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.bundle.code import Code
from orchestrator.errors import JobError, OrchError, RunFailed
from orchestrator.runs.folder import ASKED_SPEC, RunFolder
from orchestrator.runtime import classes, processes
from orchestrator.scripts.console import say
from orchestrator.scripts.session import ScriptSession
from orchestrator.spec.job import Spec
from orchestrator.user_code import without_own_frames


def main(request: dict[str, Any]) -> None:
    folder = RunFolder(request["location"])
    folder.lease.inherit(request["lease"])
    spec = folder.spec(ASKED_SPEC)
    assert spec.script and spec.script.path
    # The paths of a script that was sent to a cluster are within its run's folder.
    path = os.path.join(folder.location, spec.script.path)
    session = ScriptSession(folder, spec, request["address"], script=path)
    signal.signal(signal.SIGTERM, session.on_terminate)
    if request["pauses_with_parent"]:
        processes.when_orphaned(folder.pause)
    try:
        with session.running(), ExitStack() as cleanup:
            os.chdir(os.path.join(folder.location, spec.script.folder))
            _prepare_environment(spec, cleanup)
            # TensorFlow reads this as it loads, which is before the script could set it. At a
            # lower level it logs a false error whenever it makes a pipeline deterministic.
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
            cleanup.enter_context(classes.named("distributing")(session, seeds_all=True))
            _execute(path, spec.script.name or path, spec.script.args)
    except KeyboardInterrupt as error:
        _print_traceback(error)
        sys.exit(128 + signal.SIGINT)
    except OrchError as error:
        _print_traceback(error)
        say(f"error: {error}")
        if not isinstance(error, JobError):  # a refusal names its own fix
            session.say_what_is_kept()
        sys.exit(error.exit_code)
    except Exception as error:
        _print_traceback(error)
        session.say_what_is_kept()
        sys.exit(RunFailed.exit_code)


def _prepare_environment(spec: Spec, cleanup: ExitStack) -> None:
    environment = spec.environment
    if missing := [name for name in environment.secrets if name not in os.environ]:
        raise JobError(
            f"{missing[0]} is in environment.secrets, but is not set where the script runs."
        )
    os.environ.update(environment.variables)
    if environment.pip:
        here = os.getcwd()
        wheels = {line: Path(line).read_bytes() for line in environment.pip if os.path.isfile(line)}
        installed = classes.named("installed")
        cleanup.enter_context(installed(environment.pip, Code(here, here, wheels, []), say))


def _execute(path: str, name: str, arguments: list[str]) -> None:
    module = ModuleType("__main__")
    module.__file__ = path
    module.__loader__ = loader = SourceFileLoader("__main__", path)
    vars(module)["__builtins__"] = builtins
    sys.modules["__main__"] = module
    sys.argv[:] = [name, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))


def _print_traceback(error: BaseException) -> None:
    """Print it as Python would have, without orch's own frames.

    Of an `OrchError`, only the script's lines that led to it are printed.
    """
    report = without_own_frames(error)
    if not isinstance(error, OrchError):
        sys.stderr.writelines(report.format())
    elif report.stack:
        sys.stderr.writelines(["Traceback (most recent call last):\n", *report.stack.format()])
