"""A handle on an actor that is created later, once it has a place."""

from __future__ import annotations

from concurrent.futures import Future
from functools import partial
from typing import Any

from orchestrator.errors import ActorLost
from orchestrator.protocols import Actor


class DeferredActor:
    """It keeps the calls that are made before the actor exists, and then makes them in order."""

    def __init__(self) -> None:
        self._actor: Actor | None = None
        self._kept: list[tuple[Future[Any], str, tuple[Any, ...]]] = []
        self.is_killed = False

    def __reduce__(self) -> str | tuple[Any, ...]:
        assert self._actor, "only an actor that has answered is sent to another"
        return self._actor.__reduce__()

    def become(self, actor: Actor) -> None:
        self._actor = actor
        for answer, method, arguments in self._kept:
            actor.call(method, *arguments).add_done_callback(partial(_pass_on, answer))
        self._kept = []

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        if self._actor:
            return self._actor.call(method, *arguments)
        answer: Future[Any] = Future()
        self._kept.append((answer, method, arguments))
        if self.is_killed:
            self._fail_kept_calls()
        return answer

    def kill(self) -> None:
        self.is_killed = True
        if self._actor:
            self._actor.kill()
        self._fail_kept_calls()

    def _fail_kept_calls(self) -> None:
        while self._kept:
            answer, _, _ = self._kept.pop()
            answer.set_exception(ActorLost("it was ended before it had a place"))


def _pass_on(answer: Future[Any], call: Future[Any]) -> None:
    if error := call.exception():
        answer.set_exception(error)
    else:
        answer.set_result(call.result())
