"""One execution of a script: its fits, the user's requests to it, and how it ends."""

from __future__ import annotations

import hashlib
import os
import shlex
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from orchestrator.bundle import script_files
from orchestrator.errors import JobError, OrchError
from orchestrator.runs.fits import FitRun
from orchestrator.runs.folder import RunFolder, Stop
from orchestrator.runtime import processes
from orchestrator.runtime.classes import check_local_workers
from orchestrator.scripts.console import say
from orchestrator.scripts.fit_run import LiveFit, Stopped, completed
from orchestrator.spec.job import Spec
from orchestrator.storage.store import DiskStore
from orchestrator.text import short
from orchestrator.user_code import without_own_frames

_WATCH_SECONDS = 0.2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class ScriptSession:
    def __init__(
        self, folder: RunFolder, spec: Spec, address: str | None, script: str | None
    ) -> None:
        """The caller holds the folder's lease. `script` is its path, or None in a notebook."""
        self.spec = spec
        self._folder = folder
        self._address = address
        self._script = script
        self._name = short(folder.location)  # the script may change its working folder
        self._fit: LiveFit | None = None
        self._fits = 0
        self._finished: dict[str, str] = {}  # each finished fit's identity, by its folder
        self._stop: Stop | None = None
        self._workers: int | None = None  # as `orch scale` has asked
        self._was_interrupted = False  # by Ctrl-C
        self._said: set[str] = set()
        self._pid = os.getpid()
        self._is_over = threading.Event()
        os.register_at_fork(after_in_child=self._forget_in_child)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Wrap the user's code."""
        folder = self._folder
        folder.write_spec(self.spec)
        folder.record("state", state="running")
        folder.record("actor", role="script", index=0, pid=self._pid, node=os.uname().nodename)
        watcher = threading.Thread(target=self._watch, name="orch-watch", daemon=True)
        watcher.start()
        outcome: BaseException | None = None
        try:
            check_local_workers(self.spec, self._address)
            yield
        except BaseException as error:
            outcome = error
            raise
        finally:
            if os.getpid() == self._pid:  # and not a child that the script has forked
                self._is_over.set()
                watcher.join()
                self._end(outcome)

    @contextmanager
    def fit(self) -> Iterator[FitRun]:
        if self._stop:
            raise Stopped(self._stop)
        spec = self.spec.replace("cluster", workers=self._workers) if self._workers else self.spec
        code = _digest_of_sources(self._script) if self._script else ""
        self._fits += 1
        fit = self._fit = LiveFit(self._folder, self._fits, spec, self._address, code)
        try:
            with self._pausing_on_signals():
                yield fit
        except BaseException as error:
            if os.getpid() == self._pid:
                if fit.folder.exists():
                    _log_traceback(fit.folder, error)
                fit.end(**_ending(error))
            if isinstance(error, Stopped):
                self._stop = error.state
                if self._was_interrupted and not self._script:
                    raise KeyboardInterrupt from None
            raise
        else:
            if fit.weights_sha256:
                self._finished[fit.folder.location] = fit.identity
                self._folder.record("export", step=0, weights_sha256=fit.weights_sha256)
        finally:
            self._fits = fit.number
            self._fit = None

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)

    def say_what_is_kept(self) -> None:
        """Call this after the script's error has been shown."""
        with suppress(OrchError):  # a failing store may be that very error
            if any(fit.checkpoints.steps() for fit in self._folder.fits()):
                command = f"orch resume {shlex.quote(self._name)}"
                say(f"its training is kept. Once the cause is fixed, go on with: {command}")

    def on_terminate(self, *_: object) -> None:
        """Between two fits there is nothing to save, so the script is left at once."""
        if not self._is_over.is_set():
            raise Stopped(self._stop or "paused")

    def _end(self, outcome: BaseException | None) -> None:
        ending = _ending(outcome)
        _log_traceback(self._folder, outcome)
        script_files.note_unchanged(self._folder.store)
        self._folder.end(**ending)
        self._folder.store.seal()
        if ending["state"] == "succeeded":
            completed.update(self._finished)
        if ending["state"] in ("paused", "cancelled"):
            how = f"with: orch resume {shlex.quote(self._name)}"
            again = "by running the block again, with the output " + shlex.quote(self._name)
            say(f"{ending['state']}. Go on {how if self._script else again}")
        elif ending["state"] == "succeeded" and not self._fits:
            subject = "the script" if self._script else "the block"
            message = f"{subject} never called a Keras 3 model's fit, so nothing ran on workers."
            self._folder.record("warning", message=message)
            say(f"warning: {message}")

    # Requests

    @contextmanager
    def _pausing_on_signals(self) -> Iterator[None]:
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in _STOP_SIGNALS:
                    restore.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._was_interrupted:
            raise KeyboardInterrupt
        if number == signal.SIGINT:
            self._was_interrupted = True
            os.write(2, b"\norch: Ctrl-C again stops without a checkpoint.\n")  # safe in a handler
        self._stop = self._stop or "paused"

    def _watch(self) -> None:
        """Pass signals, and the requests that commands leave in the folder, on to the live fit."""
        folder = self._folder
        has_signalled = False
        while not self._is_over.wait(max(_WATCH_SECONDS, folder.store.pace)):
            with suppress(OrchError):  # a failing store shows when a checkpoint is written
                folder.lease.renew()
                wanted = folder.wanted()
                self._stop = self._stop or wanted.stop
                self._workers = wanted.workers
                if fit := self._fit:
                    fit.watch(self._stop, wanted.now)
                elif wanted.stop and self._script and not has_signalled:
                    has_signalled = True
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _forget_in_child(self) -> None:
        """A forked child, as of a `PyDataset`, must not keep the run live, nor pause it."""
        if self._is_over.is_set():
            return
        self._is_over.set()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._fit:
            processes.heed_only_parent()
        if isinstance(self._folder.store, DiskStore):
            self._folder.lease.release()


def _log_traceback(folder: RunFolder, outcome: BaseException | None) -> None:
    if isinstance(outcome, Exception) and not isinstance(outcome, OrchError):
        folder.log_failure("".join(without_own_frames(outcome).format()).rstrip())


def _ending(outcome: BaseException | None) -> dict[str, Any]:
    """The fields of the last event of a run whose code ended with that exception."""
    match outcome:
        case Stopped(state=state):
            return {"state": state, "exit_status": outcome.code}
        case None | SystemExit(code=None | 0):
            return {"state": "succeeded", "exit_status": 0}
        case SystemExit(code=code):
            status = code if isinstance(code, int) else 1
            return {
                "state": "failed",
                "reason": f"the script exited: {code}",
                "exit_status": status,
            }
        case KeyboardInterrupt():
            return {"state": "paused", "exit_status": 128 + signal.SIGINT}
        case OrchError():
            reason = str(outcome)
            is_refusal = isinstance(outcome, JobError)
            return {"state": "failed", "reason": reason, "refused": is_refusal,
                    "exit_status": outcome.exit_code}  # fmt: skip
    reason = "".join(traceback.format_exception_only(outcome)).strip()
    return {"state": "failed", "reason": f"the script raised {reason}", "exit_status": 1}


def _digest_of_sources(script: str) -> str:
    """A digest of the script, and of the modules beside it that it has imported."""
    folder = os.path.dirname(os.path.realpath(script)) + os.sep
    installed = tuple(prefix + os.sep for prefix in (sys.prefix, sys.base_prefix))
    files = (vars(module).get("__file__") for module in sys.modules.copy().values() if module)
    own = {f for f in files if isinstance(f, str) and f.startswith(folder)}
    paths = [script, *sorted(path for path in own - {script} if not path.startswith(installed))]
    hasher = hashlib.sha256()
    for path in filter(os.path.isfile, paths):
        hasher.update(Path(path).read_bytes())
    return hasher.hexdigest()
