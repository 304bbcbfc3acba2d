"""The protocol between a client and the gateway on a cluster's head."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from typing import Any

from orchestrator.errors import JobError, OrchError, RunFailed

FORMAT = 1
LIMIT = 512 << 20  # bytes of data in one request
PIECE = 32 << 20  # bytes in one upload; Ray accepts at most 100 MiB

LINK = "orch"  # the symbolic link from Ray's log folder to orch's folder on the head

# Names in orch's folder on the head.
MARK = "README"  # a client that can read this file knows that the link is in place
RUNS = "runs"
CALLS = "calls"

# Names of the files of one call.
REQUEST = "request.json"
INPUT = "input"
OUTPUT = "output.tar"
FILE_PIECE = "piece"

# Names of the gateway's methods.
SEND_PIECES = "send_pieces"  # for the rest of a file
INFER = "errand"  # released gateways know it by this name


def piece(call: str, number: int) -> str:
    """Return the name of the Ray package that holds one piece of a call's request."""
    return f"{call}-piece-{number}"


def question(call: str, number: int) -> str:
    """Return the name of the Ray package that holds one of the client's questions."""
    return f"{call}-question-{number}"


def answer(call: str, number: int) -> str:
    """Return the path of one of the gateway's answers, within orch's folder on the head."""
    return f"{CALLS}/{call}/answer-{number}.json"


def sealed(outcome: Any, said: list[str]) -> bytes:
    """Encode an answer: a result or an `OrchError`, and the warnings (`said`) that preceded it."""
    if isinstance(outcome, OrchError):
        body = {"error": str(outcome), "refused": isinstance(outcome, JobError)}
    else:
        body = {"result": outcome}
    return json.dumps(body | {"warnings": said}).encode()


def opened(data: bytes) -> Any:
    """Decode an answer: issue its warnings, and then return its result or raise its error."""
    body = json.loads(data)
    for warning in body["warnings"]:
        warnings.warn(warning, stacklevel=2)
    if "error" in body:
        error_type = JobError if body["refused"] else RunFailed
        raise error_type(body["error"])
    return body["result"]


def check_size(sizes: Mapping[str, int]) -> None:
    """Refuse an upload that is too large. `sizes` has the bytes of each source, by name."""
    if (total := sum(sizes.values())) > LIMIT:
        raise JobError(
            f"{total >> 20:,} MiB of local data would be uploaded, and the limit is {LIMIT >> 20} "
            f"MiB. Put {max(sizes, key=sizes.__getitem__)} in an object store, and name it by its "
            "URI (s3:// or gs://); or by file://PATH, if every node has it."
        )


def check_versions(clients: Mapping[str, str], clusters: Mapping[str, str]) -> None:
    for name, version in clients.items():
        if not f"{clusters[name]}.".startswith(f"{version}."):
            raise JobError(mismatch(name, version, clusters[name]))


def mismatch(name: str, clients: str, clusters: str) -> str:
    return (
        f"this machine has {name} {clients}, but the cluster has {clusters}. Install the same on "
        "both; `ray up` runs a cluster's setup again."
    )
