"""Running a worker's shards a segment at a time, and holding their meetings in between.

A sum goes through the tree that gradients do, and a gather is in the order of the shards. So the
result of a meeting has the same bits on any number of workers.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from workers.backend import tf_private
from workers.backend.graphs import Tensors, tensor_view, to_tensor
from workers.backend.memory import on_host
from workers.comm.communicator import Communicator, Partial
from workers.whole_batch.segments import Meeting, Segments

T = TypeVar("T")
Agenda = list[list[Meeting]]  # for each segment, the meetings that follow it
RunAll = Callable[[Sequence[Callable[[], Tensors]]], Iterable[Tensors]]  # runs calls side by side


def place_of(start: int, rows: int, step_rows: int) -> Array:
    """The argument that a graph with meetings takes before all others."""
    return np.array([start, rows, step_rows], np.int64)


class LoadedSegments:
    def __init__(self, segments: Segments, captured: Tensors) -> None:
        for function in segments.functions:
            tf_private.add_function(function)
        self.segments = segments.segments
        self.outputs = segments.outputs
        self.captured = captured
        self.agenda: Agenda = [segment.meetings for segment in self.segments]


class ShardRun:
    """One shard on its way through its segments. It holds the tensors that are still needed."""

    def __init__(self, graph: LoadedSegments, place: Array, inputs: Sequence[Any]) -> None:
        self.agenda = graph.agenda
        self.is_whole_batch = bool(place[1] == place[2])
        self._graph = graph
        self._tensors = dict(enumerate([*map(to_tensor, [place, *inputs]), *graph.captured]))
        self._remaining = iter(graph.segments)
        self._awaited: list[int] = []

    def advance(self) -> Tensors:
        """Run the next segment, and return this shard's part in each meeting that follows it."""
        segment, tensors = next(self._remaining), self._tensors
        inputs = [tensors[number] for number in segment.inputs]
        for number in segment.freed:
            del tensors[number]
        outputs = tf_private.run_by_name(segment.name, inputs, len(segment.outputs))
        tensors.update(zip(segment.outputs, outputs, strict=True))
        self._awaited = segment.outputs[: len(segment.meetings)]
        return outputs[: len(segment.meetings)]

    def receive(self, results: Tensors) -> None:
        self._tensors.update(zip(self._awaited, results, strict=True))

    def outputs(self) -> Tensors:
        return [self._tensors[number] for number in self._graph.outputs]


def run_together(
    shards: Sequence[ShardRun | None], group: Communicator, run_all: RunAll
) -> list[Tensors | None]:
    """The outputs of each shard that this worker holds. A shard with no rows is None.

    Given one shard and no group, it rehearses: copies of that shard stand in for the others.
    """
    running = [each for each in shards if each]
    is_rehearsal = group.size == len(shards) == 1 and not running[0].is_whole_batch
    for meetings in _common_agenda(running, group):
        computed = iter(list(run_all([each.advance for each in running])))
        parts = [next(computed) if each else None for each in shards]
        results = _meet(meetings, parts, group)
        if is_rehearsal:
            results = list(map(_repeated, meetings, results))
        for each in running:
            each.receive(results)
    return [each.outputs() if each else None for each in shards]


def _common_agenda(running: list[ShardRun], group: Communicator) -> Agenda:
    """A worker whose shards have no rows has no graph, and learns of the meetings from others."""
    agendas = _all_gather([each.agenda for each in running], group)
    kinds = [[[meeting.kind for meeting in each] for each in agenda] for agenda in agendas]
    if any(each != kinds[0] for each in kinds):
        raise _unlike_shards("their shapes lead to different graphs")
    return agendas[0]


def _meet(meetings: list[Meeting], parts: list[Tensors | None], group: Communicator) -> Tensors:
    results = {}
    for index, meeting in enumerate(meetings):
        if meeting.kind == "sum":
            terms = (each[index] if each else _zeros(meeting) for each in parts)
            results[index] = tensor_view(group.reduce(map(Partial, terms)).dense)
    if gathers := [index for index in range(len(meetings)) if index not in results]:
        ours = [[on_host(each[index]) for index in gathers] for each in parts if each]
        by_meeting = zip(*_all_gather(ours, group), strict=True)
        results |= dict(zip(gathers, map(_joined, by_meeting), strict=True))
    return [results[index] for index in range(len(meetings))]


def _all_gather(ours: list[T], group: Communicator) -> list[T]:
    """Every worker's list, joined. Its arrays may be of any type, strings too."""
    if group.size == 1:
        return ours
    stream = io.BytesIO(group.all_gather_rows(np.frombuffer(pickle.dumps(ours), np.uint8)).data)
    return [each for _ in range(group.size) for each in pickle.load(stream)]


def _zeros(meeting: Meeting) -> Array:
    return np.zeros(meeting.length or 0, meeting.dtype)


def _joined(parts: Sequence[Array]) -> tf.Tensor:
    if len(shapes := sorted({part.shape[1:] for part in parts})) > 1:
        raise _unlike_shards(f"one has rows of the shape {shapes[0]}, and another {shapes[1]}")
    return to_tensor(np.concatenate(parts))


def _repeated(meeting: Meeting, part: tf.Tensor) -> tf.Tensor:
    if meeting.kind == "sum" or meeting.length is None:
        return part
    return tf.gather(part, np.arange(meeting.length) % len(part))


def _unlike_shards(how: str) -> JobError:
    return JobError(
        f"the step needs the whole batch, but its shards can't be joined: {how}. Pad all rows to "
        "one length, or set this to 1.",
        "train.shards",
    )
