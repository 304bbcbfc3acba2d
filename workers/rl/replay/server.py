"""The replay server: an actor that stores the replay rings of some of the environments.

The learners choose what to sample. Every change has a number, its turn, so a round that is repeated
after a fault changes nothing twice. For each ring, a checkpoint gets segments with the slots added
since the last checkpoint, and one segment with the priorities.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors import numpy as safetensors

from orchestrator.errors import GroupBroken
from orchestrator.formats.arrays import Array
from orchestrator.protocols import Setup, TaskInfo
from orchestrator.spec.algorithms import hparams_of
from workers.failures import reports_errors
from workers.protocols import Arrays
from workers.rl.replay.buffer import NStepSettings, RingBuffers
from workers.stateful_actor import BaseStatefulActor, Segment, with_checksum

SEGMENT_BYTES = 64 << 20  # at most, before compression


@dataclass
class _EnvRecord:
    """What the server tracks for one environment, besides its ring."""

    turn: int = 0  # the number of the next change to accept
    stored: list[tuple[int, str]] = field(default_factory=list)  # each segment's end and checksum


class ReplayServer(BaseStatefulActor):
    @reports_errors
    def prepare(self, setup: Setup) -> TaskInfo:
        self._setup = setup
        rl = setup.spec.rl
        assert rl
        hparams = hparams_of(rl.algorithm, setup.spec.hparams)
        self._servers = setup.spec.cluster.replay_shards or 1
        self._envs = rl.envs
        self._capacity = -(-hparams.replay_size // rl.envs)
        self._settings = NStepSettings(rl.history, hparams.n_step, hparams.gamma)
        self.clear()
        return TaskInfo()

    # For learners

    @reports_errors
    def advance(
        self, turn: int, rollouts: dict[int, list[Array]], feedback: Array, priority: float
    ) -> dict[int, tuple[float, int]]:
        """Set the last round's priorities, and add the rollouts of this server's environments.

        Returns each environment's total priority and number of slots.
        """
        records = {env: self._records.setdefault(env, _EnvRecord()) for env in rollouts}
        if any(record.turn < turn for record in records.values()):
            raise GroupBroken("replay has gone back to a checkpoint")
        due = [env for env, record in records.items() if record.turn == turn]
        new = [(env // self._servers, slots) for env in due for slots in rollouts[env]]
        for env in due:
            records[env].turn += 1
        if not new and self._rings is None:
            return dict.fromkeys(rollouts, (0.0, 0))
        rings = self._rings or self._allocate(new[0][1].dtype)
        if feedback.size:
            envs, places, priorities = feedback[:, np.isin(feedback[0], due)]
            rings.priorities.set(envs.astype(int) // self._servers, places.astype(int), priorities)
        rings.add(new, priority)
        totals = rings.priorities.totals
        sizes = np.minimum(rings.heads, rings.capacity)
        return {
            env: (totals[env // self._servers], sizes[env // self._servers]) for env in rollouts
        }

    @reports_errors
    def sample(self, envs: Array, offsets: Array) -> Arrays:
        assert self._rings
        return self._rings.sample(envs // self._servers, offsets)

    # For the driver; see `StatefulActor`

    def clear(self) -> None:
        self._rings: RingBuffers | None = None
        self._records: dict[int, _EnvRecord] = {}

    @reports_errors
    def take(self, unit: int, segment: bytes) -> None:
        """Restore one checkpoint segment of the environment `unit`: slots, or priorities."""
        arrays = safetensors.load(pa.input_stream(pa.py_buffer(segment), compression="zstd").read())
        record = self._records.setdefault(unit, _EnvRecord())
        ring = unit // self._servers
        if "turn" not in arrays:
            slots = _arrays_to_slots(arrays)
            rings = self._rings or self._allocate(slots.dtype)
            rings.write(ring, int(arrays["end"]) - len(slots), slots)
            record.stored.append((int(arrays["end"]), with_checksum(unit, segment)[1]))
            return
        record.turn = int(arrays["turn"])
        priorities = arrays["priorities"]
        if self._rings:
            places = np.arange(len(priorities))
            self._rings.priorities.set(np.full_like(places, ring), places, priorities)

    def _snapshot(self) -> Iterator[Segment]:
        return self._pieces({env: self._copy(env, each) for env, each in self._records.items()})

    def _pieces(self, copies: dict[int, list[Arrays]]) -> Iterator[Segment]:
        """For each environment: the stored segments still in use, the new ones, the priorities."""
        for env in sorted(copies):
            *new_slots, tail = copies.pop(env)
            record = self._records[env]
            oldest = int(tail["head"]) - self._capacity
            record.stored = [(end, checksum) for end, checksum in record.stored if end > oldest]
            yield from [(env, checksum, None) for _, checksum in record.stored]
            for arrays in new_slots:
                new = with_checksum(env, _encode_segment(arrays))
                yield new
                record.stored.append((int(arrays["end"]), new[1]))
            yield with_checksum(env, _encode_segment(tail))

    def _copy(self, env: int, record: _EnvRecord) -> list[Arrays]:
        """Copy the slots that no checkpoint has yet, and then the turn and the priorities."""
        pieces = []
        head = 0
        priorities = np.zeros(0)
        if rings := self._rings:
            ring = env // self._servers
            head = int(rings.heads[ring])
            start = max(head - rings.capacity, *(end for end, _ in record.stored), 0)
            slots = rings.read(ring, start)
            per_segment = max(1, SEGMENT_BYTES // rings.slots.itemsize)
            for at in range(0, len(slots), per_segment):
                part = slots[at : at + per_segment]
                pieces.append(_slots_to_arrays(part, start + at + len(part)))
            priorities = rings.priorities.get(ring, np.arange(min(head, rings.capacity)))
        tail = {"turn": np.array(record.turn), "head": np.array(head), "priorities": priorities}
        return [*pieces, tail]

    def _allocate(self, slot: np.dtype[Any]) -> RingBuffers:
        self._rings = RingBuffers(
            -(-self._envs // self._servers), self._capacity, slot, self._settings
        )
        return self._rings


def _slots_to_arrays(slots: Array, end: int) -> Arrays:
    names = slots.dtype.names or ()
    fields = np.frombuffer(json.dumps(names).encode(), np.uint8)  # safetensors keeps no order
    return {"fields": fields, "end": np.array(end), **{name: slots[name] for name in names}}


def _arrays_to_slots(arrays: Arrays) -> Array:
    columns = {name: arrays[name] for name in json.loads(arrays["fields"].tobytes())}
    slots = np.zeros(len(columns["age"]), [(n, a.dtype, a.shape[1:]) for n, a in columns.items()])
    for name, column in columns.items():
        slots[name] = column
    return slots


def _encode_segment(arrays: Arrays) -> bytes:
    plain = safetensors.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    return bytes(pa.compress(plain, "zstd", asbytes=True))
