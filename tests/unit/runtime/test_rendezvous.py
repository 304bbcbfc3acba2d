"""How a group forms: the server, the workers' connections, and Horovod on top of them."""

import json
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from orchestrator.errors import GroupBroken
from orchestrator.protocols import RankAssignment
from orchestrator.runtime.rendezvous import Rendezvous
from workers.comm.mesh import Mesh

HOST = "127.0.0.1"
TIMEOUT = 30


class CountingRendezvous(Rendezvous):
    def __init__(self):
        self.connections = 0
        self.bytes = 0
        self.requests = queue.Queue()
        super().__init__(HOST)

    def _hang_up(self, client):
        self.connections += 1
        super()._hang_up(client)

    def _answer(self, request):
        answer = super()._answer(request)
        self.bytes += len(request) + len(answer)
        self.requests.put(request)
        return answer


class Workers(ExitStack):
    """Threads that each make one worker's connections."""

    def __init__(self, server):
        super().__init__()
        self.aborted = threading.Event()
        self.abort_checks = threading.Semaphore(0)
        self._server = server
        self._meshes = self.enter_context(ExitStack())
        self.threads = self.enter_context(ThreadPoolExecutor(32))
        self.callback(self.aborted.set)

    def mesh(self, rank, size, generation=1):
        assignment = RankAssignment(generation, rank, size, self._server.address, HOST, True)
        return self._meshes.enter_context(Mesh(assignment, self._raise_if_aborted))

    def start(self, rank, size, generation=1):
        return self.threads.submit(self.mesh(rank, size, generation).connect)

    def _raise_if_aborted(self):
        self.abort_checks.release()
        if self.aborted.is_set():
            raise GroupBroken("aborted")


@pytest.fixture
def server():
    with closing(CountingRendezvous()) as server:
        yield server


@pytest.fixture
def workers(server):
    with Workers(server) as workers:
        yield workers


def ask(server, request):
    with socket.create_connection(server.address, TIMEOUT) as client:
        client.sendall(request)
        return client.makefile("rb").read()


def address_of(listener):
    return "{}:{}".format(*listener.getsockname())


def assert_fully_connected(joins):
    """`joins` are by rank. Each connection must lead to the right peer, with nothing unread."""
    meshes = [join.result(TIMEOUT) for join in joins]
    for rank, peers in enumerate(meshes):
        assert sorted(peers) == [peer for peer in range(len(meshes)) if peer != rank]
        for peer, connection in peers.items():
            connection.settimeout(TIMEOUT)
            connection.send(bytes([rank, peer]))
    for rank, peers in enumerate(meshes):
        for peer, connection in peers.items():
            assert connection.recv(100) == bytes([peer, rank])


def test_each_worker_is_told_of_the_one_before_it_in_its_own_group(server):
    assert ask(server, b"ours a\n") == b"\n"
    assert ask(server, b"theirs b\n") == b"\n"
    assert ask(server, b"ours c\n") == b"a\n"
    assert ask(server, b"ours d\n") == b"c\n"


def test_the_server_binds_only_the_address_that_it_is_given():
    with closing(Rendezvous("127.0.0.2")) as server, socket.socket() as other:
        assert ask(server, b"ours a\n") == b"\n"
        other.bind(("127.0.0.3", server.address[1]))  # fails if the server has every address


def test_no_frozen_dead_or_endless_client_holds_up_the_others(server):
    with (
        socket.create_connection(server.address),  # it never says anything
        socket.create_connection(server.address, TIMEOUT) as frozen,
    ):
        frozen.sendall(b"ours fro")
        with socket.create_connection(server.address) as dead:
            dead.sendall(b"ours dea")
        assert ask(server, b"x" * 256) == b""
        assert ask(server, b"ours a\n") == b"\n"
        frozen.sendall(b"zen\n")
        assert frozen.recv(100) == b"a\n"
    assert ask(server, b"ours b\n") == b"frozen\n"


def test_a_closed_server_hangs_up_on_its_clients(server):
    with socket.create_connection(server.address, TIMEOUT) as client:
        ask(server, b"ours a\n")  # so the earlier connection has been accepted too
        server.close()
        assert client.recv(1) == b""


@pytest.mark.parametrize("size", [2, 3, 8, 24])
def test_a_group_of_any_size_costs_one_short_request_for_each_worker(server, workers, size):
    assert_fully_connected([workers.start(rank, size) for rank in range(size)])
    assert server.requests.qsize() == size
    assert server.connections <= size  # the last may not be counted yet
    assert server.bytes < 50 * size


def test_workers_ask_nothing_more_while_they_wait_for_a_late_one(server, workers):
    joins = {rank: workers.start(rank, 4) for rank in (3, 1, 2)}
    for _ in joins:
        server.requests.get(timeout=TIMEOUT)
    for _ in range(60):  # about 20 checks get them connected, and the rest are idle
        assert workers.abort_checks.acquire(timeout=TIMEOUT)
    assert server.requests.empty()
    assert server.connections <= 3
    assert not any(join.done() for join in joins.values())
    joins[0] = workers.start(0, 4)
    assert_fully_connected([joins[rank] for rank in range(4)])


def test_an_abort_ends_the_wait_for_a_late_worker(server, workers):
    meshes = [workers.mesh(rank, 3) for rank in range(2)]
    joins = [workers.threads.submit(mesh.connect) for mesh in meshes]
    # If one were aborted sooner, it would stop listening, and the other might be refused instead.
    while not all(mesh._peers for mesh in meshes):
        assert workers.abort_checks.acquire(timeout=TIMEOUT)
    workers.aborted.set()
    for join in joins:
        with pytest.raises(GroupBroken, match="aborted"):
            join.result(TIMEOUT)


@pytest.mark.parametrize("backlog_is_full", [False, True])
def test_an_abort_ends_the_wait_for_a_frozen_worker(server, workers, backlog_is_full):
    """With a full backlog, the connection itself hangs, as it does on a dead link."""
    with socket.create_server((HOST, 0), backlog=0) as frozen, socket.socket() as filler:
        if backlog_is_full:
            filler.connect(frozen.getsockname())
        workers.mesh(0, 2).announce(f"0:{address_of(frozen)}")
        join = workers.start(1, 2)
        for _ in range(15):  # more than it takes to reach that wait
            assert workers.abort_checks.acquire(timeout=TIMEOUT)
        workers.aborted.set()
        with pytest.raises(GroupBroken, match="aborted"):
            join.result(TIMEOUT)


def test_a_worker_that_died_after_its_request_breaks_the_group(workers):
    with socket.socket() as dead:
        dead.bind((HOST, 0))
        workers.mesh(0, 2).announce(f"0:{address_of(dead)}")
        with pytest.raises(GroupBroken, match=f"refused at {address_of(dead)}"):
            workers.start(1, 2).result(TIMEOUT)


def test_a_worker_that_dies_before_it_passes_on_the_list_breaks_the_group(workers):
    with socket.create_server((HOST, 0)) as dying:
        workers.mesh(0, 2).announce(f"0:{address_of(dying)}")
        join = workers.start(1, 2)
        dying.settimeout(TIMEOUT)
        with dying.accept()[0] as connection:
            connection.recv(100)
        with pytest.raises(GroupBroken, match="closed its connection"):
            join.result(TIMEOUT)


def test_a_worker_of_another_generation_is_never_taken_for_a_peer(server, workers):
    join = workers.start(0, 2, generation=2)
    _, entry = server.requests.get(timeout=TIMEOUT).decode().split()
    workers.mesh(0, 2, generation=1).announce(entry)  # as if the port had been used again
    workers.start(1, 2, generation=1)
    with pytest.raises(GroupBroken, match="not from a worker of this group"):
        join.result(TIMEOUT)


@pytest.mark.parametrize("stray_does", ["nothing", "half a line", "a long line", "hang up"])
def test_a_stray_connection_holds_up_no_join(server, workers, stray_does):
    first = workers.start(0, 2)
    _, host, port = server.requests.get(timeout=TIMEOUT).decode().split()[1].split(":")
    with socket.create_connection((host, int(port)), TIMEOUT) as stray:
        stray.sendall({"half a line": b"GET /", "a long line": b"x" * 999}.get(stray_does, b""))
        if stray_does == "hang up":
            stray.close()
        assert_fully_connected([first, workers.start(1, 2)])


# Four real workers form a group four times. The last rank misses the second. In the third it makes
# its connections but never starts Horovod. Both times, the others wait until they are aborted.
REAL_GROUP = """
import json, multiprocessing, select, threading
import numpy as np, psutil
from orchestrator.errors import GroupBroken
from orchestrator.protocols import RankAssignment
from orchestrator.runtime.rendezvous import Rendezvous
from workers.comm.group import Group
from workers.comm.mesh import Mesh

class Server(Rendezvous):
    def _answer(self, request):
        requests.release()
        return super()._answer(request)

def work(rank):
    def assignment(generation):
        return RankAssignment(generation, rank, 4, server.address, "127.0.0.1", True)
    def join(generation):
        group.join(assignment(generation))
        sent = group.broadcast(np.array([10 * generation + rank]), root=2)
        ours = [each for each in psutil.Process().net_connections() if each.laddr != server.address]
        sockets = [each.status for each in ours]
        together.wait()
        return [int(sent[0]), sockets]
    def abort(generation):
        together.wait()
        group.abort(generation)

    seen = [join(1)]
    if rank == 3:
        for _ in range(4 + 3):
            assert requests.acquire(timeout=60)
        together.wait()
        with Mesh(assignment(3), lambda: None) as mesh:
            ready, _, _ = select.select(mesh.connect().values(), [], [], 60)
            assert ready, "no peer has started Horovod"
            together.wait()
            together.wait()
    else:
        for generation in 2, 3:
            threading.Thread(target=abort, args=(generation,)).start()
            try:
                group.join(assignment(generation))
            except GroupBroken:
                seen.append("broken")
        together.wait()
    results.put([*seen, join(4)])
    threading.Event().wait()

(group := Group()).load(print)
fork = multiprocessing.get_context("fork")
together, results, requests = fork.Barrier(4, timeout=60), fork.Queue(), fork.Semaphore(0)
server = Server("127.0.0.1")
for rank in range(4):
    fork.Process(target=work, args=(rank,), daemon=True).start()
print(json.dumps([results.get(timeout=60) for _ in range(4)]))
"""


@pytest.mark.slow
def test_horovod_holds_one_socket_for_each_peer_and_regroups_after_an_aborted_join(horovod):
    done = subprocess.run([sys.executable, "-c", REAL_GROUP], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    first, last = [[sent, ["ESTABLISHED"] * 3] for sent in (12, 42)]
    seen = sorted(json.loads(done.stdout.splitlines()[-1]), key=len)
    assert seen == [[first, last], *[[first, "broken", "broken", last]] * 3]
