"""The dashboard's HTTP server."""

from __future__ import annotations

import os
import secrets
import socket
from urllib.parse import urlencode

import uvicorn

from orchestrator.dashboard import app
from orchestrator.dashboard.catalog import RunCatalog
from orchestrator.dashboard.guard import is_loopback
from orchestrator.errors import JobError

TOKEN = "ORCH_DASHBOARD_TOKEN"


class Server:
    """Listens as soon as it is constructed, so `url` can be opened before `run` is called."""

    def __init__(self, location: str, host: str = "127.0.0.1", port: int = 0) -> None:
        catalog = RunCatalog(location)
        self._socket = _listen(host, port)
        address, port = self._socket.getsockname()[:2]
        token = token_for(address)
        if address in ("0.0.0.0", "::"):
            address = socket.gethostname()
        if ":" in address:  # IPv6
            address = f"[{address}]"
        self.url = f"http://{address}:{port}/"
        if token:
            self.url += f"?{urlencode({'token': token})}"
        config = uvicorn.Config(
            app.create(catalog, token), log_level="warning", ws="none", timeout_graceful_shutdown=1
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        """Serve until a signal arrives, or `stop` is called."""
        self._uvicorn.run([self._socket])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def token_for(address: str) -> str | None:
    """Return the token that requests must carry. Only a loopback address may have none."""
    token = os.environ.get(TOKEN, "")
    if not token.isprintable():
        raise JobError(f"{TOKEN} has a control character, or is not UTF-8. Choose another token.")
    return token or (None if is_loopback(address) else secrets.token_urlsafe(24))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise JobError(
            f"can't listen on {host}, port {port}: {cause}. Try another --host, or --port 0."
        ) from None
