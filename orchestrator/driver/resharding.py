"""A new run's shards are chosen before its model is built. The model may then need fewer.

An objective that couples rows, and whose shards can't be given the whole batch, changes with the
number of shards. The machine's cores must never decide what a model learns.

Each shard also makes a whole gradient. With many parameters and few rows, writing and adding those
costs more than the shards gain, and one shard with all of the worker's cores is quicker.
"""

from __future__ import annotations

import math

from orchestrator.driver.plan import cores_per_worker, fewest_shards_per_worker
from orchestrator.errors import JobError
from orchestrator.protocols import TaskInfo
from orchestrator.runs.folder import ASKED_SPEC, RunFolder
from orchestrator.spec.job import Spec

# A gradient is large if it has this many parameters for each row of its shard. With about 30,000, a
# dense network is as quick in two shards as in one with two threads.
PARAMETERS_PER_ROW = 40_000


class NeedsFewerShards(Exception):
    """Raised before any step, with the actors ended."""

    def __init__(self, task_info: TaskInfo) -> None:
        self.task_info = task_info


def needs_fewer_shards(folder: RunFolder, spec: Spec, task_info: TaskInfo) -> bool:
    chosen = folder.about.get("chosen", [])
    is_chosen = "train.shards" in chosen
    if task_info.couples_rows:
        return is_chosen or spec.train.allows_whole_batch(folder.format)
    if not is_chosen:
        return False
    return "train.threads" in chosen and _has_several_large_gradients(spec, task_info)


def reshard(folder: RunFolder, spec: Spec, task_info: TaskInfo, embedded: bool) -> Spec:
    """Change the run's job, and return the new one."""
    if task_info.couples_rows:
        if spec.cluster.audit:
            message = (
                f"{task_info.couples_rows}, so the run can have only one worker. Leave this out."
            )
            raise JobError(message, "cluster.audit")
        spec = spec.replace("cluster", workers=1)
    spec = spec.replace("train", shards=_fewest_shards(spec))
    if "train.threads" in folder.about.get("chosen", []) and not spec.cluster.gpus_per_worker:
        spec = spec.replace("train", threads=cores_per_worker(spec, embedded))
    folder.write_spec(spec, ASKED_SPEC)
    folder.write_spec(spec)
    if cause := task_info.couples_rows:
        folder.amend(one_shard=cause)
        message = (
            f"{cause}. So that it sees the whole batch, as in `fit`, the run has one shard and one "
            "worker. To split the batch anyway, set train.shards, and train.whole_batch to false."
        )
        folder.record("warning", message=message)
    else:
        each = "one shard" if fewest_shards_per_worker(spec) == 1 else "two shards"
        message = (
            f"a model of this size is quicker with {each} for each worker, so the workers start "
            "again with that. To be able to add workers later, set train.shards."
        )
        folder.record("note", message=message)
    return spec


def _fewest_shards(spec: Spec) -> int:
    return fewest_shards_per_worker(spec) * spec.cluster.most


def _has_several_large_gradients(spec: Spec, task_info: TaskInfo) -> bool:
    shards = spec.train.shards or 1
    if shards <= _fewest_shards(spec) or spec.problems:  # a sequence uses each weight many times
        return False
    dense = [each for each in task_info.parameters if not each.is_embedding]
    parameters = sum(math.prod(each.shape) for each in dense)
    return parameters >= PARAMETERS_PER_ROW * spec.train.batch_size / shards
