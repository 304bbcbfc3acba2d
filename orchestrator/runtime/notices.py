"""An actor's watch for a notice that its node is going away."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

from orchestrator.errors import OrchError
from orchestrator.runtime.spot import Cloud, NoAnswer

DRAINING = "its node is being drained"
_PERIOD = 1.0  # seconds between two looks


class Node(Protocol):
    """The Ray node that the actor is on."""

    def is_draining(self) -> bool: ...

    def drain(self, reason: str, seconds: float) -> None: ...


class NoticeWatch:
    def __init__(self, node: Node, cloud: Cloud | None) -> None:
        self._node = node
        self._cloud = cloud
        self._has_warned = False  # that the cloud does not answer

    def start(self, on_notice: Callable[[str], None]) -> None:
        """Watch on a thread, which ends at the first notice, and gives `on_notice` its reason."""

        def watch() -> None:
            while not (reason := self.look()):
                time.sleep(_PERIOD)
            on_notice(reason)

        threading.Thread(target=watch, name="notices", daemon=True).start()

    def look(self) -> str:
        """The reason why the actor must leave, or an empty string.

        The cloud is asked last, so that its reason wins if another actor has drained the node.
        """
        is_draining = self._node.is_draining()
        if self._cloud and self._has_notice(self._cloud):
            if not is_draining:
                self._drain(self._cloud)
            return self._cloud.reason
        return DRAINING if is_draining else ""

    def _has_notice(self, cloud: Cloud) -> bool:
        try:
            has_notice = cloud.has_given_notice()
        except NoAnswer as error:
            if not self._has_warned:
                _warn(
                    f"a spot notice would be missed, since {error}. It is asked again each second"
                )
            self._has_warned = True
            return False
        self._has_warned = False
        return has_notice

    def _drain(self, cloud: Cloud) -> None:
        """This comes before the driver hears, or it could place the replacement on this node."""
        try:
            self._node.drain(cloud.reason, cloud.warning_seconds)
        except OrchError as error:  # the actor must leave all the same
            _warn(str(error))


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr, flush=True)
