"""`eval`, `predict`, `decode` and `export` on the run's cluster, with this machine's files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from orchestrator.bundle import shipment
from orchestrator.formats import inventory
from orchestrator.protocols import Decoded, Search
from orchestrator.remote import wire
from orchestrator.remote.folder import RemoteFolder
from orchestrator.storage.store import cannot_write


def send(folder: RemoteFolder, **request: Any) -> dict[str, Any]:
    """Upload the request's local input, have the gateway carry it out, and download its output."""
    code_folder = folder.about["code"]["folder"]
    paths = {
        path
        for source in filter(inventory.is_local, request.get("rows") or [])
        for path in inventory.files_of(source, folder.spec(), code_folder)
    }
    wire.check_size({path: os.path.getsize(path) for path in paths})
    files = {wire.INPUT: shipment.pack(paths, {})}
    with folder.cluster.start_call(wire.INFER, files, **_for_gateway(folder, request)) as call:
        answer: dict[str, Any] = call.answer()
        if written := request.get("output") or request.get("gif"):
            try:
                shipment.unpack(call.output(), Path(written).parent)
            except OSError as error:
                raise cannot_write(written, error) from error
    return answer


@contextmanager
def converse(folder: RemoteFolder, **request: Any) -> Iterator[Callable[..., Any]]:
    """Keep a model loaded on the cluster. Yields a function that asks it a question."""
    with folder.cluster.start_call("converse", **_for_gateway(folder, request)) as call:

        def ask(*question: Any) -> Any:
            call.tell([asdict(part) if isinstance(part, Search) else part for part in question])
            answer = call.answer()
            if question[0] == "decode":
                return {int(number): Decoded(**each) for number, each in answer.items()}
            return answer

        call.answer()  # the gateway is ready for questions
        yield ask
        call.tell(None)


def _for_gateway(folder: RemoteFolder, request: dict[str, Any]) -> dict[str, Any]:
    del request["location"], request["address"]
    return request | {"location": folder.there, "versions": {"orch": version("orch")}}
