"""Whether a cluster has, or can ever have, room for a job."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from orchestrator.errors import JobError
from orchestrator.protocols import RoleSpec
from orchestrator.text import gib

Resources = Mapping[str, float]
Nodes = Sequence[tuple[Resources, float]]  # each kind of node, and the most that there can be of it
_KEYS = {"GPU": "gpus_per_", "memory": "memory_per_", "CPU": "cpus_per_"}


def bundle(role: RoleSpec) -> dict[str, float]:
    asked = {"GPU": role.gpus, "memory": role.memory, "CPU": role.cpus or 1}
    return {name: amount for name, amount in asked.items() if amount}


def check_room(each: Resources, workers: int, nodes: Nodes, role: str = "worker") -> None:
    """Refuse that many actors, with `each` for every one, if the nodes can never hold them."""

    def room(asked: Resources) -> float:
        """How many such actors the nodes hold."""
        fits = ((min(has.get(k, 0) / v for k, v in asked.items()), most) for has, most in nodes)
        return sum(math.floor(fit + 1e-9) * most for fit, most in fits if fit + 1e-9 >= 1)

    if room(each) >= workers:
        return
    scarce = next((name for name in each if room({name: each[name]}) < workers), None)
    asked = {scarce: each[scarce]} if scarce else each
    total = {k: sum(has[k] * most for has, most in nodes if has.get(k)) for k in asked}
    largest = {k: max((has.get(k, 0) for has, _ in nodes), default=0) for k in asked}
    key = f"{_KEYS[scarce]}{role}" if scarce else f"{role}s"
    raise JobError(
        f"asked for {describe({k: v * workers for k, v in asked.items()})} "
        f"({workers} x {describe(asked)}), but available are {describe(total)}"
        + (f", at most {describe(largest)} on one node" if largest != total else "")
        + ". Ask for less, or use a larger cluster.",
        {"replay": "cluster.replay_shards", "ps": "ps.shards"}.get(role, f"cluster.{key}"),
    )


def check_together(bundles: Mapping[RoleSpec, Resources], nodes: Nodes) -> None:
    """Roles that each fit may not fit side by side."""
    for name in "CPU", "GPU":
        by_role = {role: each.get(name, 0) * role.at_start for role, each in bundles.items()}
        asked = sum(by_role.values())
        total = sum(has[name] * most for has, most in nodes if has.get(name))
        if asked > total + 1e-9:
            parts = ", ".join(f"{n:g} for {role.plural}" for role, n in by_role.items() if n)
            raise JobError(
                f"asked for {asked:g} {name} to start with ({parts}), but available are "
                f"{total:g}. Ask for less, or use a larger cluster.",
                "cluster",
            )


def describe(resources: Resources) -> str:
    return " and ".join(
        f"{gib(amount)} of memory" if name == "memory" else f"{amount:g} {name}"
        for name, amount in resources.items()
    )
