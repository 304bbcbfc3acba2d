"""This process's membership of a Horovod group, which it can leave and join without restarting."""

from __future__ import annotations

import ctypes
import math
import os
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil

from orchestrator.errors import GroupBroken, OrchError
from orchestrator.formats.arrays import Array
from orchestrator.protocols import RankAssignment
from workers.backend.memory import on_host
from workers.comm import build, nccl
from workers.comm.mesh import Mesh
from workers.comm.shared_memory import Messages, SharedMemoryTransport


class Group:
    """A Horovod group. Only `abort` and `waited` may be used from another thread."""

    def __init__(self) -> None:
        self.rank = 0
        self.size = 1
        self.with_nccl = False  # which build of Horovod to load
        self._hvd: Any = None
        self._lock = threading.Lock()
        self._generation = 0
        self._aborted_generation = 0  # the latest generation that was aborted
        self._waiting_since = math.inf  # when the current collective began
        self._received = 0  # bytes
        self._received_at = 0.0  # when `_received` was last seen to grow
        self.spent = 0.0  # seconds in collectives
        self.moving = 0.0  # the part of `spent` that was transfer, and not waiting for peers
        self._last_seconds = 0.0  # the duration of the previous collective
        self._transport: SharedMemoryTransport | None = None

    @property
    def waited(self) -> float:
        """Seconds for which the current collective has received nothing."""
        now = time.monotonic()
        if self._waiting_since == math.inf:
            return 0.0
        received = self._library.horovod_bytes_received()
        if received != self._received:
            self._received = received
            self._received_at = now
        return max(0.0, now - max(self._waiting_since, self._received_at))

    @property
    def hosts(self) -> list[range]:
        assert self._transport is not None
        return self._transport.hosts

    def load(self, note: Callable[[str], None]) -> None:
        """Import Horovod, building it first if this machine hasn't."""
        if self._hvd is None:
            sys.path.insert(0, str(build.ensure(note, self.with_nccl)))
            if self.with_nccl:
                nccl.preload()
            import horovod.tensorflow

            self._hvd = horovod.tensorflow
            self._library.horovod_bytes_received.restype = ctypes.c_uint64

    def abort(self, generation: int) -> None:
        """Fail that generation's collectives, even before it is joined. Later ones are safe."""
        with self._lock:
            self._aborted_generation = max(self._aborted_generation, generation)
            if self._generation <= generation:
                self._abort()

    def raise_if_aborted(self) -> None:
        """Call this during long work between collectives, so that an abort is noticed early."""
        if self.size > 1 and self._generation <= self._aborted_generation:
            raise GroupBroken("the group was aborted")

    def join(self, assignment: RankAssignment) -> None:
        with self._lock:
            self._abort()  # a graceful shutdown would wait for every old peer
            self._generation = assignment.generation
            self.rank = assignment.rank
            self.size = assignment.size
        self._transport = None
        if self._hvd is not None:
            with self._waiting():  # NCCL may hang here, and the driver then replaces this worker
                self._hvd.shutdown()  # this clears the abort flag, so look for a missed one below
        if assignment.size == 1:
            return
        self.load(print)
        if assignment.generation <= self._aborted_generation:
            raise GroupBroken("the group was aborted before this worker joined it")
        os.environ.update(_settings(assignment, self.with_nccl))
        with self._waiting(), Mesh(assignment, self.raise_if_aborted) as mesh:
            self._start_horovod(mesh.connect())
        with self._waiting():
            self._transport = SharedMemoryTransport(
                assignment.rank, assignment.size, self._send_recv_over_network
            )

    def self_test(self, array: Array, on_gpu: bool = False) -> Array:
        """Send an array through a group of one, which needs no rendezvous."""
        import tensorflow as tf

        self.load(print)
        os.environ["HOROVOD_GLOO_IFACE"] = "lo"
        self._hvd.init()
        try:
            if on_gpu:
                with tf.device("/GPU:0"):
                    array = self._hvd.allgather(self._hvd.alltoall(array)).numpy()
            return self.broadcast(array, 0)
        finally:
            self._hvd.shutdown()

    def send_recv(
        self, sends: Messages, receives: Messages, is_prompt: bool = False
    ) -> list[Array]:
        assert self._transport is not None
        start = time.perf_counter()
        with self._waiting():
            received = self._transport.send_recv(sends, receives)
        self._record_time(time.perf_counter() - start, is_prompt)
        return received

    def broadcast(self, array: Array, root: int) -> Array:
        import tensorflow as tf

        with tf.device("/CPU:0"), self.calling() as horovod:
            received: Array = on_host(horovod.broadcast(array, root_rank=root))
        return received

    @contextmanager
    def calling(self, is_prompt: bool = False) -> Iterator[Any]:
        """Yield Horovod's module for one collective. Time it, and raise GroupBroken if it fails."""
        import tensorflow as tf

        start = time.perf_counter()
        try:
            with self._waiting():
                yield self._hvd
        except (tf.errors.UnknownError, tf.errors.AbortedError) as error:
            nccl_failure = re.search(r"nccl\w+ failed.*", str(error))
            cause = f": {nccl_failure[0]}" if nccl_failure else ""
            raise GroupBroken(f"a peer was lost during a collective{cause}") from error
        self._record_time(time.perf_counter() - start, is_prompt)

    def _start_horovod(self, peers: dict[int, socket.socket]) -> None:
        """Horovod makes no connections of its own. It keeps copies of these."""
        descriptors = [
            -1 if rank == self.rank else peers[rank].fileno() for rank in range(self.size)
        ]
        os.environ["HOROVOD_GLOO_SOCKETS"] = " ".join(map(str, descriptors))
        try:
            self._hvd.init()
        except ValueError as error:
            raise GroupBroken("the workers could not connect to each other") from error

    def _send_recv_over_network(self, sends: Messages, receives: Messages) -> None:
        """Use Horovod's connections directly. Its collectives would add negotiation and copies."""
        rows = [(peer, array.ctypes.data, array.nbytes) for peer, array in (*receives, *sends)]
        table = np.array(rows, np.int64)
        if self._library.horovod_trade(table.ctypes, len(receives), len(table)):
            raise GroupBroken("a peer was lost during an exchange")

    def _record_time(self, seconds: float, is_prompt: bool) -> None:
        self.spent += seconds
        if is_prompt:
            # This collective directly follows one that moved as many bytes, so it includes no
            # waiting. Use its time as the transfer time of both.
            self.moving += seconds + min(seconds, self._last_seconds)
        self._last_seconds = seconds

    @property
    def _library(self) -> Any:
        return self._hvd.mpi_ops._basics.MPI_LIB_CTYPES

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waiting_since = math.inf

    def _abort(self) -> None:
        if self._hvd is not None:
            self._library.horovod_abort()


def _settings(assignment: RankAssignment, with_nccl: bool) -> dict[str, str]:
    settings = {
        "RANK": assignment.rank, "SIZE": assignment.size,
        "CONTROLLER": "gloo", "CPU_OPERATIONS": "gloo",
        # No collective used here is hierarchical, and each level would need its own connections.
        "CROSS_RANK": 0, "CROSS_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_SIZE": 1,
        "GLOO_IFACE": _interface(assignment.node),
        # The driver decides which workers are alive, so Horovod must not fail a slow step.
        "GLOO_TIMEOUT_SECONDS": 7 * 24 * 3600, "STALL_CHECK_DISABLE": 1,
        # At 1 ms, Horovod's background loop takes much of a core. Without NCCL, only broadcasts
        # wait for that loop, so it can be slow.
        "CYCLE_TIME": os.environ.get("HOROVOD_CYCLE_TIME", 1 if with_nccl else 25),
    }  # fmt: skip
    variables = {f"HOROVOD_{key}": str(value) for key, value in settings.items()}
    if with_nccl:
        # NCCL would otherwise take any interface, such as Docker's. "=" asks for an exact match.
        interface = f"={_interface(assignment.node)}"
        variables["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", interface)
    return variables


def _interface(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    raise OrchError(
        f"no network interface of this node has its Ray address, {address}. "
        "Start Ray on it with --node-ip-address set to one of its own."
    )
