"""One worker and its services, in this process. A call has ended by the time it returns."""

from __future__ import annotations

import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from orchestrator.protocols import RoleSpec
from orchestrator.runtime.classes import named
from orchestrator.runtime.redactor import Redactor


class InlineActor:
    def __init__(self, role: str) -> None:
        self._role = named(role)()
        self._redactor = Redactor()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        call: Future[Any] = Future()
        if method in ("scan", "prepare"):
            (setup,) = arguments
            self._redactor = Redactor(setup.spec.environment.secrets, [setup.code.base])
        try:
            call.set_result(getattr(self._role, method)(*arguments))
        except Exception as error:
            call.set_exception(self._redactor(error))
        return call

    def kill(self) -> None:
        self._role.close()


class InlineCluster:
    def __init__(self) -> None:
        self._actors: list[InlineActor] = []

    def launch(self, role: RoleSpec, index: int) -> InlineActor:
        assert index == 0 or role.count, "one process holds one worker"
        self._actors.append(InlineActor(role.name))
        return self._actors[-1]

    def release(self, role: RoleSpec, index: int) -> None:
        pass

    def relocate(self, role: RoleSpec, index: int) -> None:
        pass

    def rendezvous(self) -> tuple[str, int]:
        return "127.0.0.1", 0  # a group of one needs no rendezvous

    def shortage(self, role: RoleSpec) -> str:
        return "it is starting"

    def take_printed(self) -> list[str]:
        return []  # it went straight to this process's own streams

    def wait(self, calls: Iterable[Future[Any]], seconds: float) -> None:
        if not any(call.done() for call in calls):
            time.sleep(min(seconds, 0.005))

    def close(self) -> None:
        for actor in reversed(self._actors):  # each undoes what it did to the process
            actor.kill()
