"""Running slow reads in the background, so that no request has to wait for them to finish."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from orchestrator.errors import OrchError


class Refresher:
    """Calls `read` on demand in a daemon thread, one call at a time."""

    def __init__(self, read: Callable[[], None]) -> None:
        self.problem: str | None = None  # why the last call failed
        self._read = read
        self._began = -math.inf  # when the latest call began
        self._ended = -math.inf  # when the latest finished call ended
        self._lock = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()

    @property
    def has_answered(self) -> bool:
        return self._ended > -math.inf

    @property
    def busy_seconds(self) -> float:
        """How long the call that is under way has taken so far."""
        return 0 if self._idle.is_set() else time.monotonic() - self._began

    def start(self, max_age: float) -> None:
        """Start a call, unless one is under way or ended less than `max_age` seconds ago."""
        with self._lock:
            if self._idle.is_set() and time.monotonic() - self._ended >= max_age:
                self._idle.clear()
                self._began = time.monotonic()
                threading.Thread(target=self._call, daemon=True).start()

    def wait(self, timeout: float) -> None:
        """Wait until the call ends, or until `timeout` seconds after it began.

        The time counts from the call's start, so a call that hangs delays only the first requests.
        """
        self._idle.wait(max(0, self._began + timeout - time.monotonic()))

    def _call(self) -> None:
        try:
            self._read()
            self.problem = None
        except OrchError as error:
            self.problem = str(error)
        except Exception as error:  # a damaged folder can raise anything, and must not hide others
            self.problem = f"it can't be read ({type(error).__name__}: {error})."
        finally:
            self._ended = time.monotonic()
            self._idle.set()
