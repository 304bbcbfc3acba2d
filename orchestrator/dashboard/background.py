"""Reading that may be slow, done where no request has to wait for it to end."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable

from orchestrator.core.errors import OrchError


class Refresher:
    """Calls `read` on demand, once at a time, in a thread that won't hold up an exit."""

    def __init__(self, read: Callable[[], None]) -> None:
        self.problem: str | None = None  # why the last call failed
        self._read, self._ended = read, -math.inf
        self._lock, self._idle = threading.Lock(), threading.Event()
        self._idle.set()

    def start(self, max_age: float) -> None:
        """Unless a call is under way, or one ended less than `max_age` seconds ago."""
        with self._lock:
            if self._idle.is_set() and time.monotonic() - self._ended >= max_age:
                self._idle.clear()
                threading.Thread(target=self._call, daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Whether it ended in time."""
        return self._idle.wait(max(0, seconds))

    def _call(self) -> None:
        try:
            self._read()
            self.problem = None
        except OrchError as error:
            self.problem = str(error)
        except Exception as error:  # a damaged folder can raise anything, and is only one of many
            self.problem = f"it can't be read ({type(error).__name__}: {error})."
        finally:
            self._ended = time.monotonic()
            self._idle.set()
