"""The dashboard's access control and security headers."""

from __future__ import annotations

import ipaddress
import re
import secrets
from urllib.parse import quote, unquote

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"  # so the browser itself refuses to parse text as HTML
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache, private",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard(BaseHTTPMiddleware):
    """Requires the token if there is one, and otherwise a loopback name in the Host header.

    The Host check stops DNS rebinding: another site can point its own name at 127.0.0.1, but the
    browser then sends that name as the host.
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        super().__init__(app)
        self._token = token

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        early_response = self._check_token(request) if self._token else self._check_host(request)
        response = early_response or await call_next(request)
        response.headers.update(_HEADERS)
        return response

    def _check_host(self, request: Request) -> Response | None:
        host = re.sub(r":\d+$", "", request.headers.get("host", ""))  # a tunnel's port may differ
        if is_loopback(host.strip("[]")):
            return None
        return PlainTextResponse("This dashboard answers only to localhost.", 403)

    def _check_token(self, request: Request) -> Response | None:
        cookie = f"orch-{request.scope['server'][1]}"  # a host's ports all share their cookies
        given = request.query_params.get("token", "")
        if self._is_token(given.encode()):
            response = RedirectResponse("./", 303)  # to get it out of the address bar
            response.set_cookie(cookie, quote(given, safe=""), httponly=True, samesite="lax")
            return response
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        remembered = unquote(request.cookies.get(cookie, ""))
        # Starlette decodes headers as Latin-1. Clients encode them as that, or as UTF-8.
        offered = bearer.encode("latin-1"), bearer.encode(), remembered.encode()
        if any(map(self._is_token, offered)):
            return None
        return PlainTextResponse(
            "This dashboard needs its token. Open the whole URL that `orch dashboard` printed.",
            401,
            {"WWW-Authenticate": "Bearer"},
        )

    def _is_token(self, given: bytes) -> bool:
        return secrets.compare_digest(given, str(self._token).encode())
