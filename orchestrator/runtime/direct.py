"""Calls from a worker to a service, over a connection of their own.

A step or a round makes several such calls, and through Ray those cost more than all the rest of it.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

from orchestrator.channel import Channel, Endpoint, Server
from orchestrator.errors import ActorLost


def serve(host: str, call: Callable[..., Any]) -> Endpoint:
    """Answer each `DirectActor` that has the endpoint. `call` returns any expected error."""

    def answer(channel: Channel) -> None:
        while True:
            channel.send(call(*channel.receive()))

    return Server(host, secrets.token_bytes(32), answer).endpoint


class DirectActor:
    """Its calls run in order, on a thread, so that the caller can give up on a dead link.

    A call's arguments must not change until it has ended.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._thread = ThreadPoolExecutor(1, "direct")

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._thread.submit(self._exchange, (method, *arguments))

    def kill(self) -> None:
        raise NotImplementedError("only the driver ends actors")

    @cached_property
    def _channel(self) -> Channel:
        return Channel.connect(self._endpoint)

    def _exchange(self, request: tuple[Any, ...]) -> Any:
        try:
            self._channel.send(request)
            outcome = self._channel.receive()
        except OSError as error:
            place = f"{self._endpoint.host}:{self._endpoint.port}"
            raise ActorLost(f"a worker could not reach it at {place} ({error})") from None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome
