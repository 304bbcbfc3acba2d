"""Performing the collectives that follow a segment, between the shards of all workers.

A sum goes through the tree that gradients do, and a gather is in the order of the shards. So the
result of a collective has the same bits on any number of workers.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from workers.backend.graphs import Tensors, tensor_view, to_tensor
from workers.backend.memory import on_host
from workers.comm.communicator import Communicator, Partial
from workers.whole_batch.segments import Collective

T = TypeVar("T")
Schedule = list[list[Collective]]  # for each segment, the collectives that follow it


def common_schedule(ours: list[Schedule], group: Communicator) -> Schedule:
    """A worker whose shards have no rows has no graph, and takes the schedule of the others."""
    schedules = _all_gather(ours, group)
    kinds = [
        [[collective.kind for collective in each] for each in schedule] for schedule in schedules
    ]
    if any(each != kinds[0] for each in kinds):
        raise _unlike_shards("their shapes lead to different graphs")
    return schedules[0]


def perform(
    collectives: list[Collective], parts: list[Tensors | None], group: Communicator
) -> Tensors:
    """`parts` has, for each shard that this worker holds, a tensor for each collective."""
    results = {}
    if small := [index for index, each in enumerate(collectives) if each.is_small_sum]:
        ours = [each and [on_host(each[index]) for index in small] for each in parts]
        sums = small_sums([collectives[index] for index in small], ours, group)
        results = dict(zip(small, map(to_tensor, sums), strict=True))
    for index, collective in enumerate(collectives):
        if collective.kind == "sum" and index not in results:
            total = group.reduce(map(Partial, terms(collectives, parts, index)))
            results[index] = tensor_view(total.dense)
    if gathers := [index for index in range(len(collectives)) if index not in results]:
        rows = [[on_host(each[index]) for index in gathers] for each in parts if each]
        by_collective = zip(*_all_gather(rows, group), strict=True)
        results |= dict(zip(gathers, map(_joined, by_collective), strict=True))
    return [results[index] for index in range(len(collectives))]


def small_sums(
    collectives: list[Collective], parts: Sequence[list[Array] | None], group: Communicator
) -> list[Array]:
    """They share one exchange, and run no operation of TensorFlow's."""
    ends = list(accumulate(each.length or 0 for each in collectives))
    joined = [np.concatenate(each) if each else np.zeros(ends[-1]) for each in parts]
    return np.split(group.sum_small(joined), ends[:-1])


def terms(collectives: list[Collective], parts: list[Tensors | None], index: int) -> Iterator[Any]:
    """The terms of one of those collectives' sums. A shard with no rows adds zeros."""
    collective = collectives[index]
    for each in parts:
        yield each[index] if each else np.zeros(collective.length or 0, collective.dtype)


def _all_gather(ours: list[T], group: Communicator) -> list[T]:
    """Every worker's list, joined. Its arrays may be of any type, strings too."""
    if group.size == 1:
        return ours
    stream = io.BytesIO(group.all_gather_rows(np.frombuffer(pickle.dumps(ours), np.uint8)).data)
    return [each for _ in range(group.size) for each in pickle.load(stream)]


def _joined(parts: Sequence[Array]) -> tf.Tensor:
    if len(shapes := sorted({part.shape[1:] for part in parts})) > 1:
        raise _unlike_shards(f"one has rows of the shape {shapes[0]}, and another {shapes[1]}")
    return to_tensor(np.concatenate(parts))


def _unlike_shards(how: str) -> JobError:
    return JobError(
        f"the step needs the whole batch, but its shards can't be joined: {how}. Pad all rows to "
        "one length, or set this to 1.",
        "train.shards",
    )
