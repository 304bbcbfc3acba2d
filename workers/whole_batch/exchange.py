"""Holding the meetings that follow a segment, between the shards of all workers.

A sum goes through the tree that gradients do, and a gather is in the order of the shards. So the
result of a meeting has the same bits on any number of workers.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from workers.backend.graphs import Tensors, tensor_view, to_tensor
from workers.backend.memory import on_host
from workers.comm.communicator import Communicator, Partial
from workers.whole_batch.segments import Meeting

T = TypeVar("T")
Agenda = list[list[Meeting]]  # for each segment, the meetings that follow it


def common_agenda(ours: list[Agenda], group: Communicator) -> Agenda:
    """A worker whose shards have no rows has no graph, and learns of the meetings from others."""
    agendas = _all_gather(ours, group)
    kinds = [[[meeting.kind for meeting in each] for each in agenda] for agenda in agendas]
    if any(each != kinds[0] for each in kinds):
        raise _unlike_shards("their shapes lead to different graphs")
    return agendas[0]


def meet(meetings: list[Meeting], parts: list[Tensors | None], group: Communicator) -> Tensors:
    """`parts` has, for each shard that this worker holds, a tensor for each meeting."""
    results = {}
    for index, meeting in enumerate(meetings):
        if meeting.kind == "sum":
            total = group.reduce(map(Partial, terms(meetings, parts, index)))
            results[index] = tensor_view(total.dense)
    if gathers := [index for index in range(len(meetings)) if index not in results]:
        ours = [[on_host(each[index]) for index in gathers] for each in parts if each]
        by_meeting = zip(*_all_gather(ours, group), strict=True)
        results |= dict(zip(gathers, map(_joined, by_meeting), strict=True))
    return [results[index] for index in range(len(meetings))]


def terms(meetings: list[Meeting], parts: list[Tensors | None], index: int) -> Iterator[Any]:
    """The terms of one of those meetings' sums. A shard with no rows adds zeros."""
    meeting = meetings[index]
    for each in parts:
        yield each[index] if each else np.zeros(meeting.length or 0, meeting.dtype)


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
