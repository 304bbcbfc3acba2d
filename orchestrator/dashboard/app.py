"""The routes. All are GET, and all but the static files answer in JSON."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from orchestrator.dashboard import files
from orchestrator.dashboard.catalog import RunCatalog
from orchestrator.dashboard.guard import Guard
from orchestrator.dashboard.reader import RunReader
from orchestrator.dashboard.series import Zoom
from orchestrator.errors import OrchError
from orchestrator.runs.events import finite
from orchestrator.runs.history import Trial

STATIC = Path(__file__).with_name("static")


def create(catalog: RunCatalog, token: str | None) -> Starlette:
    def runs(request: Request) -> Response:
        summaries = [reader.summary() for reader in catalog.all()]
        where = catalog.location.partition("?")[0]
        problems = {"problem": catalog.problem, "damaged": catalog.damaged}
        return _json({"location": where, "runs": summaries} | problems)

    def run(request: Request) -> Response:
        cursor = _parameter(request, "cursor", r"\w+(\.\d{1,18})*")
        zoom = Zoom(_range(request, "steps"), _range(request, "seconds"))
        reader = find(request)
        catalog.refresh(reader)
        updates = reader.updates(cursor, zoom)
        if "script" in reader.about:
            updates["run"]["fits"] = [each.summary() for each in catalog.fits_of(reader)]
        if reader.script_id:
            updates["run"]["script"] = catalog.name_of(reader.script_id)
        if updates["run"].get("sweep"):
            updates["run"]["trials"] = _with_progress(catalog, reader, updates["run"])
        return _json(updates)

    def job(request: Request) -> Response:
        return _json(files.job(find(request).folder))

    def logs(request: Request) -> Response:
        return _json({"names": files.logs(find(request).folder.store)})

    def log(request: Request) -> Response:
        offset = int(_parameter(request, "offset", r"\d{1,18}") or 0)
        name = request.query_params.get("log", "")
        if new_text := files.log(find(request).folder.store, name, offset):
            return _json(new_text)
        raise HTTPException(404, "There is no such log.")

    def find(request: Request) -> RunReader:
        if reader := catalog.find(request.query_params.get("run", "")):
            return reader
        if catalog.problem:
            raise HTTPException(502, f"The runs can't be listed just now: {catalog.problem}")
        raise HTTPException(404, "There is no such run.")

    routes = [Route(f"/api/{each.__name__}", each) for each in (runs, run, job, logs, log)]
    return Starlette(
        routes=[*routes, Mount("/", StaticFiles(directory=STATIC, html=True))],
        middleware=[Middleware(Guard, token)],
        exception_handlers={OrchError: lambda _, error: PlainTextResponse(str(error), 502)},
    )


def _with_progress(catalog: RunCatalog, sweep: RunReader, run: dict[str, Any]) -> list[Trial]:
    """A sweep records a trial only when it starts and ends. In between, its own run knows more."""
    unfinished = [each["trial"] for each in run["trials"] if each["state"] in ("running", "paused")]
    progress = {
        number: {"run": reader.summary(), "scores": reader.evaluations(run["sweep"])}
        for number, reader in catalog.trials_of(sweep, unfinished).items()
    }
    return [trial | progress.get(trial["trial"], {}) for trial in run["trials"]]


def _range(request: Request, name: str) -> tuple[float, float] | None:
    number = r"\d{1,18}(\.\d{1,18})?"
    first, _, last = _parameter(request, name, f"{number}-{number}").partition("-")
    return (float(first), float(last)) if last else None


def _parameter(request: Request, name: str, pattern: str) -> str:
    if (value := request.query_params.get(name, "")) and not re.fullmatch(pattern, value):
        raise HTTPException(400, f"{name} must match {pattern}")
    return value


def _json(document: Any) -> Response:
    return Response(json.dumps(finite(document), default=str), media_type="application/json")
