"""The few calls of MLflow's REST API that orch makes. They need no MLflow package on any node."""

from __future__ import annotations

import json
import re
import ssl
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode

from orchestrator.tracking import credentials

MOST_POINTS = 900  # in one request. MLflow takes 1,000 metrics, parameters and tags together.
_MOST_PARAMS = 100
_LONGEST_VALUE = 500  # characters, which every version of the server takes
_TIMEOUT = 10  # seconds


class TrackerError(Exception):
    def __init__(self, message: str, code: str = "") -> None:
        """`code` is MLflow's name for the error, if the server has answered with one."""
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Point:
    key: str
    value: float | str  # JSON has no NaN, so MLflow takes it as text
    timestamp: int  # milliseconds
    step: int


@dataclass(frozen=True)
class TrackedRun:
    id: str
    tags: dict[str, str]
    params: dict[str, str]


def valid_key(name: str) -> str:
    """MLflow allows few characters in a key, and only a key that is also a plain relative path."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:250].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def valid_value(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


class MlflowServer:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._credentials = credentials.Credentials()
        self._tls: ssl.SSLContext | None = None

    def experiment(self, name: str) -> str:
        """The id of the experiment of that name, which is created if need be."""
        try:
            found = self._call(f"experiments/get-by-name?{urlencode({'experiment_name': name})}")
        except TrackerError as error:
            if error.code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return str(self._call("experiments/create", {"name": name})["experiment_id"])
        return str(found["experiment"]["experiment_id"])

    def find_run(self, experiment: str, tag: str, value: str) -> TrackedRun | None:
        query = {"experiment_ids": [experiment], "filter": f"tags.`{tag}` = '{value}'"}
        runs = self._call("runs/search", query).get("runs", [])
        return _as_run(runs[0]) if runs else None

    def create_run(
        self, experiment: str, name: str, started: int, tags: Mapping[str, str]
    ) -> TrackedRun:
        fields = {"experiment_id": experiment, "run_name": name, "start_time": started}
        return _as_run(self._call("runs/create", fields | {"tags": _as_pairs(tags)})["run"])

    def log_params(self, run: str, params: Mapping[str, str]) -> None:
        pairs = _as_pairs(params)
        for start in range(0, len(pairs), _MOST_PARAMS):
            batch = pairs[start : start + _MOST_PARAMS]
            self._call("runs/log-batch", {"run_id": run, "params": batch})

    def log(self, run: str, points: Sequence[Point], tags: Mapping[str, str]) -> None:
        metrics = list(map(asdict, points))
        self._call("runs/log-batch", {"run_id": run, "metrics": metrics, "tags": _as_pairs(tags)})

    def set_status(self, run: str, status: str, ended: int | None) -> None:
        self._call("runs/update", {"run_id": run, "status": status, "end_time": ended})

    def _call(self, route: str, body: Mapping[str, Any] | None = None) -> dict[str, Any]:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/api/2.0/mlflow/{route}", data, headers)
        try:
            for name, value in self._credentials.headers().items():
                request.add_unredirected_header(name, value)
            if request.type == "https" and not self._tls:
                self._tls = credentials.tls_context()
            with urllib.request.urlopen(request, timeout=_TIMEOUT, context=self._tls) as response:
                return dict(json.load(response))
        except credentials.CredentialsError as error:
            raise TrackerError(str(error)) from None
        except HTTPError as error:
            raise _refusal(error, request.has_header("Authorization")) from None
        except (OSError, HTTPException) as error:
            raise TrackerError(str(getattr(error, "reason", error))) from None
        except (ValueError, TypeError):
            raise TrackerError("its answer is not that of an MLflow server") from None


def _refusal(error: HTTPError, has_credentials: bool) -> TrackerError:
    """An answer about credentials is not quoted, because it may repeat them."""
    variables = f"{credentials.USERNAME} and {credentials.PASSWORD}, or {credentials.TOKEN}"
    if error.code == HTTPStatus.UNAUTHORIZED and has_credentials:
        return TrackerError(f"it rejected the credentials (401). Check {variables}")
    if error.code == HTTPStatus.UNAUTHORIZED:
        return TrackerError(f"it asks for credentials (401). Set {variables}")
    if error.code == HTTPStatus.FORBIDDEN:
        return TrackerError(
            "it denied access (403). Check that this user may edit the experiment, "
            "and that the server's --allowed-hosts has the URL's host"
        )
    try:
        answer = json.load(error)
        return TrackerError(f"{answer['message']:.300}", answer["error_code"])
    except (OSError, HTTPException, ValueError, LookupError, TypeError):
        return TrackerError(f"it answered {error.code} {error.reason}")


def _as_pairs(values: Mapping[str, str]) -> list[dict[str, str]]:
    return [{"key": key, "value": value} for key, value in values.items()]


def _as_run(run: dict[str, Any]) -> TrackedRun:
    def by_key(kind: str) -> dict[str, str]:
        return {each["key"]: each.get("value", "") for each in run["data"].get(kind, [])}

    return TrackedRun(run["info"]["run_id"], by_key("tags"), by_key("params"))
