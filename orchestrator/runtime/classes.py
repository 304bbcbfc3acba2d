"""The one place where the orchestrator names what is in `workers`. It imports on first use."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.spec.job import Spec

_NAMES = {
    "worker": "workers.worker:Worker",
    "evaluator": "workers.worker:Worker",
    "ps": "workers.ps.server:ParameterServer",
    "simulator": "workers.rl.simulator.server:Simulator",
    "replay": "workers.rl.replay.server:ReplayServer",
    "preload": "workers.backend.device:preload",
    "check_environment": "workers.rl.environments:check",
    "check_machine": "workers.doctor:checks",
    "check_can_build": "workers.comm.build:check_can_build",
    "write_embeddings": "workers.ps.parquet:write",
    "survey": "workers.data.survey:survey",
    "call_source": "workers.models.building:seeded_call",
    "distributing": "workers.script.replacement:distributing",
    "installed": "workers.packages:installed",
    "convert_model": "workers.features.export:converted",
    "load_model": "workers.features.export:load_saved",
}


def named(name: str) -> Any:
    return resolve_name(_NAMES[name])


def can_preload(spec: Spec, address: str | None) -> bool:
    """May all actors be forked from one process, which has imported TensorFlow for the CPU?

    Services must not have TensorFlow. Variables and packages must be there before it is imported.
    """
    has_services = spec.ps or spec.rl
    has_settings = spec.environment.variables or spec.environment.pip
    return not (address or has_services or has_settings or spec.cluster.gpus_per_worker)


def check_local_workers(spec: Spec, address: str | None) -> None:
    """Refuse several workers on this machine if it can't give them Horovod.

    A job's own variables may name a compiler or a cache, so then only its workers can tell.
    """
    if spec.cluster.most > 1 and not address and not spec.environment.variables:
        named("check_can_build")(spec.cluster.has_nccl)
