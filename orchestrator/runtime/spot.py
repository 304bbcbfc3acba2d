"""Asking a cloud whether it is about to take this spot machine back."""

from __future__ import annotations

from collections.abc import Mapping
from http.client import HTTPConnection, HTTPException
from typing import Protocol
from urllib.parse import urlsplit

from orchestrator.errors import JobError

SWITCH = "ORCH_SPOT_NOTICES"
_LINK_LOCAL = "169.254.169.254"  # where both clouds serve a machine's metadata
_TIMEOUT = 1  # seconds
_TOKEN_SECONDS = 6 * 3600  # the longest that AWS allows


class NoAnswer(Exception):
    """The metadata service did not say whether there is a notice."""


class Cloud(Protocol):
    reason: str  # it completes "worker 0 left: ..."
    warning_seconds: int  # from a notice to the machine's end

    def has_given_notice(self) -> bool: ...


def cloud_of(environment: Mapping[str, str]) -> Cloud | None:
    """The cloud that the node's variables say to ask. This makes no request."""
    name = environment.get(SWITCH, "")
    if not name:
        return None
    if name == "aws":
        endpoint = environment.get("AWS_EC2_METADATA_SERVICE_ENDPOINT") or f"http://{_LINK_LOCAL}"
        return Aws(MetadataService(endpoint))
    if name == "gcp":
        host = environment.get("GCE_METADATA_HOST") or _LINK_LOCAL
        return Gcp(MetadataService(f"http://{host}"))
    raise JobError(
        f"{SWITCH} is {name!r} where Ray was started. Set it to aws or gcp, or unset it."
    )


class MetadataService:
    """One connection that stays open, since AWS limits the packets that a machine may send there.

    `http.client` heeds no proxy variable and follows no redirect, so only this address is asked.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        try:
            parts = urlsplit(url)
            if parts.scheme != "http" or not parts.hostname:
                raise ValueError
            self._connection = HTTPConnection(parts.hostname, parts.port or 80, timeout=_TIMEOUT)
        except (ValueError, HTTPException):
            raise JobError(
                f"{url!r} is no address of a metadata service. Where Ray is started, write "
                "AWS_EC2_METADATA_SERVICE_ENDPOINT as http://HOST:PORT, and GCE_METADATA_HOST as "
                "HOST:PORT."
            ) from None

    def request(
        self, method: str, path: str, headers: dict[str, str], expected: tuple[int, ...] = (200,)
    ) -> tuple[int, str]:
        try:
            try:
                status, text = self._send(method, path, headers)
            except ConnectionError:  # the service may close a connection between two requests
                status, text = self._send(method, path, headers)
        except (OSError, HTTPException) as error:
            raise NoAnswer(f"{self._url} did not answer: {error}") from None
        if status not in expected:
            raise NoAnswer(f"{self._url} answered {path} with the status {status}")
        return status, text

    def _send(self, method: str, path: str, headers: dict[str, str]) -> tuple[int, str]:
        try:
            self._connection.request(method, path, headers=headers)
            response = self._connection.getresponse()
            return response.status, response.read().decode(errors="replace").strip()
        except (OSError, HTTPException):
            self._connection.close()  # the next request opens another
            raise


class Aws:
    """Version 2 of the instance metadata service, in which each request carries a token."""

    reason = "AWS is taking its spot instance back"
    warning_seconds = 120

    def __init__(self, service: MetadataService) -> None:
        self._service = service
        self._token = ""

    def has_given_notice(self) -> bool:
        path = "/latest/meta-data/spot/instance-action"  # it exists only once there is a notice
        if self._token:
            status, _ = self._service.request("GET", path, self._headers(), (200, 401, 404))
            if status != 401:  # which means that the token has expired
                return status == 200
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": str(_TOKEN_SECONDS)}
        _, self._token = self._service.request("PUT", "/latest/api/token", lifetime)
        status, _ = self._service.request("GET", path, self._headers(), (200, 404))
        return status == 200

    def _headers(self) -> dict[str, str]:
        return {"X-aws-ec2-metadata-token": self._token}


class Gcp:
    reason = "GCP is taking its Spot VM back"
    warning_seconds = 120  # which cluster/gcp.yaml asks for

    def __init__(self, service: MetadataService) -> None:
        self._service = service

    def has_given_notice(self) -> bool:
        path = "/computeMetadata/v1/instance/preempted"
        _, text = self._service.request("GET", path, {"Metadata-Flavor": "Google"})
        return text == "TRUE"
