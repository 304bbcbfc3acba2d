"""Checking that a machine can be a worker: this one, or each node of a cluster."""

from __future__ import annotations

import platform
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from orchestrator.core import machine
from orchestrator.core.errors import OrchError
from orchestrator.runtime.classes import named
from orchestrator.runtime.connect import join

Checkup = dict[str, Any]  # `ok`, what was `found`, and any `problem`
_LONGEST = 3600  # seconds, for a build of Horovod
_DECISIVE = ("Python", "orch", "TensorFlow", "Keras")


def versions() -> dict[str, str]:
    packages = ("orch", "TensorFlow", "Keras", "Ray", "PyArrow")
    return {"Python": platform.python_version()} | {name: version(name) for name in packages}


def of_machine(note: Callable[[str], None] = print) -> Checkup:
    """This builds Horovod if it is missing."""
    found = versions() | {"cores": f"{machine.cores()}, {machine.processor()['model name']}"}
    try:
        found.update(named("check_machine")(note))
    except OrchError as error:
        return {"ok": False, "found": found, "problem": str(error)}
    return {"ok": True, "found": found, "problem": None}


def of_cluster(address: str) -> Checkup:
    """With each node's own under `nodes`, by its address."""
    join(address)
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On

    check, nodes = ray.remote(num_cpus=0, max_calls=1)(of_machine), {}
    alive = sorted((n["NodeManagerAddress"], n["NodeID"]) for n in ray.nodes() if n["Alive"])
    calls = {
        name: check.options(scheduling_strategy=On(id_, False)).remote() for name, id_ in alive
    }
    for name, call in calls.items():
        try:
            nodes[name] = ray.get(call, timeout=_LONGEST)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            nodes[name] = {
                "ok": False,
                "found": {},
                "problem": f"{cause}. Is orch installed there?",
            }
    problems = [f"on {name}, {node['problem']}" for name, node in nodes.items() if not node["ok"]]
    for package in _DECISIVE:
        if len(kinds := {node["found"].get(package) for node in nodes.values() if node["ok"]}) > 1:
            problems.append(f"the nodes differ in {package}: {' and '.join(sorted(kinds))}.")
    return {"ok": not problems, "nodes": nodes, "problem": next(iter(problems), None)}
