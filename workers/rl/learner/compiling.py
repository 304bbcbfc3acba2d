"""Whether an agent's steps go through XLA. That decides the bits, so no timing has a part in it.

On a CPU, XLA saves the cost of starting each operation, but runs on one thread. So it wins on a
small network, and loses on a large one, whose products TensorFlow runs side by side. A change to
the rule needs a new run format.
"""

from __future__ import annotations

from workers.rl.agents import Agent

_MOST_WORK = 4_000_000  # weights times a shard's rows
_MOST_RECURRENT_WORK = 40_000_000  # an unrolled cell has many more operations for its weights
_MOST_UNROLLED_STEPS = 64  # more would take too long to compile


def uses_xla(agent: Agent) -> bool:
    """`auto` leaves users' code alone, since XLA lacks some operations, and drops some checks."""
    blueprint = agent.blueprint
    spec = blueprint.spec
    if isinstance(spec.train.xla, bool):
        return spec.train.xla
    is_built_in = not (blueprint.rl.network or blueprint.rl.agent)
    if not is_built_in or blueprint.observations.has_image:
        return False
    if blueprint.run_format == 1 or spec.cluster.gpus_per_worker:
        return False
    rows = spec.train.batch_size / (spec.train.shards or 1)
    work = rows * sum(agent.networks[name].size for name in agent.goals)
    if blueprint.rl.recurrent:
        return work <= _MOST_RECURRENT_WORK and agent.sequence_steps <= _MOST_UNROLLED_STEPS
    return work <= _MOST_WORK
