"""HTTP requests to a cluster's head, with a one-line error for each way that they can fail.

Ray's own client is not used, because importing it takes longer than all of `orch status`.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Callable
from http.client import HTTPConnection, HTTPException, HTTPSConnection, IncompleteRead
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from orchestrator.errors import JobError, OrchError, Unreachable
from orchestrator.references import is_url
from orchestrator.remote.tunnel import Tunnel

_CONNECT_TIMEOUT = 10  # seconds
_ANSWER_TIMEOUT = 60  # seconds
_RETRY_AFTER = 10  # seconds for which requests fail at once, after the cluster was unreachable
_TOKEN_FILE = "~/.ray/auth_token"
_BLOCK = 1 << 20  # bytes

Sink = Callable[[bytes], None]  # it takes a body as it comes, a block at a time


class Link:
    def __init__(self, name: str) -> None:
        """`name` is a URL, or the absolute path of a file for `ray up`."""
        self.name = name
        self._tunnel = None if is_url(name) else Tunnel(name)
        self._failure: tuple[float, Unreachable] | None = None  # (when to retry, the error)

    def json(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """Send a request, and return its parsed answer, or None for a 404."""
        sent = None if body is None else json.dumps(body).encode()
        status, data = self.request(method, path, sent, **query)
        if status == 404:
            return None
        try:
            return json.loads(self.accepted(status, data))
        except ValueError:
            raise self._not_ray_error() from None

    def request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        sink: Sink | None = None,
        **query: Any,
    ) -> tuple[int, bytes]:
        """With a `sink`, the body of a success goes there, and is not returned."""
        if self._failure and time.monotonic() < self._failure[0]:
            raise self._failure[1]
        target = f"{path}?{urlencode(query)}" if query else path
        try:
            status, data = self._send_with_retry(method, target, body, sink)
        except Unreachable as error:
            self._failure = time.monotonic() + _RETRY_AFTER, error
            raise
        if status in (401, 403):
            raise self._auth_error()
        return status, data

    def accepted(self, status: int, data: bytes) -> bytes:
        """Return a response's body, or raise if its status is not 200."""
        if status != 200:
            last = (data.decode(errors="replace").strip().splitlines() or [""])[-1]
            raise OrchError(f"{self.name} answered with the status {status}: {last:.300}")
        return data

    def ray_version(self) -> str:
        found = self.json("GET", "/api/version")
        if not isinstance(found, dict) or "ray_version" not in found:
            raise self._not_ray_error()
        return str(found["ray_version"])

    def _send_with_retry(
        self, method: str, target: str, body: bytes | None, sink: Sink | None
    ) -> tuple[int, bytes]:
        """Retry once if the connection has died, as it may while a laptop sleeps.

        A POST is not idempotent, so it is never retried. Nor is a request with a sink, which may
        have taken a part of the body.
        """
        try:
            try:
                return self._send(method, target, body, sink)
            except (ConnectionResetError, BrokenPipeError, HTTPException):
                if method == "POST" or sink:
                    raise
                return self._send(method, target, body, sink)
        except (OSError, HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error).strip() or "no answer"
            advice = (
                "ssh reaches the head, but Ray is not running there. `ray up` starts it."
                if self._tunnel
                else f"{cause:.100}. Is it up, and is that its dashboard's port (usually 8265)?"
            )
            raise Unreachable(f"no Ray cluster answers at {self.name}: {advice}") from None

    def _send(
        self, method: str, target: str, body: bytes | None, sink: Sink | None
    ) -> tuple[int, bytes]:
        url = urlsplit("http://127.0.0.1" if self._tunnel else self.name)
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        connection = kind(url.netloc, timeout=_CONNECT_TIMEOUT)
        token = self._token()
        headers = {"Authorization": f"Bearer {token[0]}"} if token else {}
        try:
            if self._tunnel:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.connect(self._tunnel.socket())
            else:
                connection.connect()
            connection.sock.settimeout(_ANSWER_TIMEOUT)
            connection.request(method, url.path + target, body, headers)
            response = connection.getresponse()
            if sink is None or response.status != 200:
                return response.status, response.read()
            while block := response.read(_BLOCK):
                sink(block)
            if response.length:  # `read` only raises for a chunked body that ends early
                raise IncompleteRead(b"", response.length)
            return response.status, b""
        finally:
            connection.close()

    def _auth_error(self) -> JobError:
        advice = f"Put its own in RAY_AUTH_TOKEN, or in {_TOKEN_FILE}, where `ray up` leaves it"
        if not (token := self._token()):
            return JobError(f"the cluster at {self.name} needs a token. {advice}.")
        return JobError(
            f"the cluster at {self.name} refused the token in {token[1]}. {advice}; or if it has "
            "none, set RAY_AUTH_MODE=disabled."
        )

    def _token(self) -> tuple[str, str] | None:
        """Return the token to send and its source. A cluster without a token refuses any token."""
        is_off = os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled"
        needs_token = self._tunnel.takes_token if self._tunnel else not is_off
        return _find_token() if needs_token else None

    def _not_ray_error(self) -> JobError:
        return JobError(f"what answers at {self.name} is not Ray's API, which is usually on 8265.")


def _find_token() -> tuple[str, str] | None:
    """Look for a token in the places where Ray does. Return it, and where it was found."""
    place = "RAY_AUTH_TOKEN"
    token = os.environ.get(place, "")
    if not token.strip():
        place = os.environ.get("RAY_AUTH_TOKEN_PATH") or _TOKEN_FILE
        try:
            token = Path(place).expanduser().read_text("utf-8-sig", "replace")
        except OSError as error:
            if place != _TOKEN_FILE:
                raise JobError(
                    f"can't read RAY_AUTH_TOKEN_PATH, {place}: {error.strerror}."
                ) from None
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise JobError(f"{place} should hold a token alone, on one line.")
    return (token, place) if token else None
