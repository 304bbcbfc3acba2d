"""Where the driver reports what happens to its actors."""

from __future__ import annotations

from typing import Any, Protocol


class EventLog(Protocol):
    """Training gives the driver its `Recorder`, and inference gives it a `PrintLog`."""

    cursor: int  # the last step whose metrics are recorded, so that workers can forget them

    def record(self, kind: str, **fields: Any) -> None: ...

    def enter(self, state: str, reason: str | None = None) -> None: ...

    def flush(self) -> None: ...


class PrintLog:
    """Prints what the actors have printed, and drops the other events.

    It stores nothing, because another driver may be training the run and writing its events.
    """

    cursor = 0

    def record(self, kind: str, **fields: Any) -> None:
        if kind == "print":
            print(fields["text"])

    def enter(self, state: str, reason: str | None = None) -> None:
        pass

    def flush(self) -> None:
        pass
