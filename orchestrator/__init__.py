"""Train any compiled Keras 3 model on Ray, with weights that don't depend on the cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from orchestrator.core.errors import JobError, OrchError, RunFailed

if TYPE_CHECKING:
    from orchestrator.api.job import Job
    from orchestrator.api.launch import resume, submit
    from orchestrator.api.run import Result, Run, get_run, list_runs

__all__ = [
    "Job", "JobError", "OrchError", "Result", "Run", "RunFailed",
    "get_run", "list_runs", "resume", "submit",
]  # fmt: skip

_MODULES = {
    "Job": "job", "resume": "launch", "submit": "launch",
    "Result": "run", "Run": "run", "get_run": "run", "list_runs": "run",
}  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import on first use, so that `orch status` pays for nothing that it doesn't need."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"orchestrator.api.{_MODULES[name]}"), name)
