"""Train any compiled Keras 3 model on Ray, with weights that don't depend on the cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from orchestrator import moved_names
from orchestrator.errors import JobError, OrchError, RunFailed

if TYPE_CHECKING:
    from orchestrator.api.finding import get_run, list_runs
    from orchestrator.api.job import Job
    from orchestrator.api.launch import resume, submit, sweep
    from orchestrator.api.run import Result, Run
    from orchestrator.api.verifying import verify
    from orchestrator.scripts.notebook import distribute
    from orchestrator.spec.registry import register

__all__ = [
    "Job", "JobError", "OrchError", "Result", "Run", "RunFailed",
    "distribute", "get_run", "list_runs", "register", "resume", "submit", "sweep", "verify",
]  # fmt: skip

_MODULES = {
    "Job": "api.job", "resume": "api.launch", "submit": "api.launch", "sweep": "api.launch",
    "Result": "api.run", "Run": "api.run", "get_run": "api.finding", "list_runs": "api.finding",
    "register": "spec.registry", "distribute": "scripts.notebook", "verify": "api.verifying",
}  # fmt: skip

moved_names.install()


def __getattr__(name: str) -> Any:
    """Import on first use, so that `orch status` pays for nothing that it doesn't need."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"orchestrator.{_MODULES[name]}"), name)
