"""From a job to its actors, their `Setup`, and its numbers of shards and threads."""

from __future__ import annotations

import math
import uuid
from dataclasses import replace
from typing import Any

from orchestrator import machine
from orchestrator.protocols import Purpose, RoleSpec, Setup
from orchestrator.runs.folder import REPLAYED_SAVES, RunFolder
from orchestrator.spec.job import Spec

EVALUATOR = "evaluator"
ROWS_PER_SHARD = 32  # with fewer, a shard's fixed costs show, and batch norm grows noisy
TOKENS_PER_SHARD = 256
_ELASTIC_SHARDS = 4  # for each worker, so that a step follows the number of workers closely
_FEWEST_ROWS = 8  # in a shard of an elastic job. With fewer, its rows cost less than it does.


def plan(spec: Spec, at_start: int, purpose: Purpose = "train") -> list[RoleSpec]:
    """The workers come first, and then the roles that serve them."""
    cluster = spec.cluster
    memory = cluster.memory_per_worker or 0
    roles = [RoleSpec("worker", at_start, cluster.cpus_per_worker, cluster.gpus_per_worker, memory)]
    if spec.ps and purpose != "export":
        servers = spec.ps.shards
        roles.append(
            RoleSpec("ps", servers, count=servers, keeps_state=True, is_called_directly=True)
        )
    if (shards := cluster.replay_shards) and purpose == "train":
        roles.append(
            RoleSpec("replay", shards, count=shards, keeps_state=True, is_called_directly=True)
        )
    if cluster.simulators and purpose != "export":
        # Training takes on simulators as they come. An evaluation is too short for that.
        required = 1 if purpose == "train" else cluster.simulators
        cpus = cluster.cpus_per_simulator
        roles.append(
            RoleSpec("simulator", required, cpus, count=cluster.simulators, is_called_directly=True)
        )
    if spec.eval.sidecar and purpose == "train":
        roles.append(replace(roles[0], name=EVALUATOR, at_start=1, count=1))
    return roles


def needs_collectives(purpose: Purpose) -> bool:
    """Whether the workers exchange anything. Otherwise each of them works by itself."""
    return purpose in ("train", "evaluate")


def setup_of(folder: RunFolder, spec: Spec, embedded: bool, **fields: Any) -> Setup:
    """`fields` are further fields of the `Setup`."""
    cores = cores_per_worker(spec, embedded)
    spec = spec.located(folder.locate)
    if spec.problems and "summary" not in fields and folder.history().plan:
        fields["summary"] = folder.summary()  # the vocabulary is learned once
    if spec.data.stream and not fields.get("rows"):
        fields["scan"] = folder.scan()
    fields["is_replay"] = REPLAYED_SAVES in folder.about
    code = folder.code().moved(folder.base)
    attempt = uuid.uuid4().hex
    return Setup(
        spec, code, attempt, cores, folder=folder.location, run_format=folder.format, **fields
    )


def cores_per_worker(spec: Spec, embedded: bool) -> int:
    """On the embedded Ray the workers share this machine. Elsewhere each has what it reserves."""
    cluster = spec.cluster
    fair_share = machine.cores() // cluster.most if embedded else 1
    return max(1, int(cluster.cpus_per_worker or fair_share))


def shards_side_by_side(setup: Setup) -> int:
    """How many shards a worker computes at once. An RL learner takes one after another."""
    spec = setup.spec
    if spec.cluster.gpus_per_worker or spec.rl:
        return 1
    return max(1, setup.cores // (spec.train.threads or 1))


def with_arithmetic(spec: Spec, embedded: bool) -> Spec:
    """Choose `train.shards` and `train.threads`, where the job leaves them out.

    Those two numbers fix the order of every sum, and so the bits of the weights.
    """
    train = spec.train
    workers = spec.cluster.most
    if spec.problem_choice == "distributed" and not train.shards:
        problems = len(spec.problems or [])
        shards_per_problem = math.ceil(workers / problems)
        train = spec.replace("train", shards=shards_per_problem * problems).train
    # An RL step runs several small networks side by side, which keeps cores busy without shards.
    if train.shards or spec.rl:
        return spec.replace("train", shards=train.shards or workers, threads=train.threads or 1)
    usual_shards = int(_usual_shards_per_worker(spec))
    cores = 1 if spec.cluster.gpus_per_worker else cores_per_worker(spec, embedded)
    per_worker = max(1, min(cores // (train.threads or 1), usual_shards))
    # A worker's shards share one pool of intra-op threads, so only a lone shard can use more.
    threads = train.threads or (cores if per_worker == 1 else 1)
    per_worker = max(per_worker, fewest_shards_per_worker(spec))
    if spec.cluster.is_elastic and not spec.cluster.gpus_per_worker:
        per_worker = max(per_worker, min(_ELASTIC_SHARDS, usual_shards))
    return spec.replace("train", shards=per_worker * workers, threads=threads)


def fewest_shards_per_worker(spec: Spec) -> int:
    """With one each, a worker less would double the step. So an elastic job has two, if it can."""
    has_room = _usual_shards_per_worker(spec) * ROWS_PER_SHARD >= 2 * _FEWEST_ROWS
    return 2 if spec.cluster.is_elastic and has_room else 1


def _usual_shards_per_worker(spec: Spec) -> float:
    """How many shards of the usual size each worker's part of a batch would fill."""
    train, workers = spec.train, spec.cluster.most
    if spec.problems:
        return (train.batch_tokens or 0) / TOKENS_PER_SHARD / workers
    return train.batch_size / ROWS_PER_SHARD / workers
