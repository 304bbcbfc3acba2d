"""A run has one writer: the lease, and what the supervisor does when it can't keep it."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from orchestrator.errors import JobError
from orchestrator.runs.folder import RunFolder
from orchestrator.runtime import processes
from orchestrator.runtime.supervisor import Supervisor
from orchestrator.storage import object_store, timed_lease
from orchestrator.storage.object_store import ObjectStore
from orchestrator.sweeps import sweeper
from tests.support.commands import eventually
from tests.support.stores import LOSE_ANSWER

pytest_plugins = ["tests.support.stores"]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(timed_lease, "_RENEWAL", 0)
    monkeypatch.setattr(timed_lease, "_SETTLING", 0)
    monkeypatch.setattr(object_store, "_FIRST_PAUSE", 0.01)
    monkeypatch.setattr(ObjectStore, "pace", 0.02)


def leave_lease(folder, age):
    """As the first release writes it, on another machine."""
    holder = {"token": "theirs", "machine": "another", "pid": 7, "born": "1234"}
    folder.store.write("lease", json.dumps(holder | {"time": time.time() - age}).encode())


def test_a_lease_has_one_holder(location):
    first, second = (RunFolder(location).lease for _ in range(2))
    assert first.acquire() and second.is_held() and not second.acquire()
    first.release()
    assert not second.is_held() and second.acquire()
    second.release()


@pytest.mark.parametrize("before", ["absent", "released", "stale"])
def test_of_two_that_find_the_lease_free_one_gets_it(server, uri, before):
    early, late = RunFolder(uri), RunFolder(uri)
    if before == "stale":
        leave_lease(early, timed_lease.STALE + 1)
    elif before == "released":
        assert early.lease.acquire()
        early.lease.release()

    def overtake(request):
        if request.is_write:  # the late one's write is on its way for as long as the other needs
            server.reset()
            outcomes.append(early.lease.acquire())

    outcomes, server.meddle = [], overtake
    outcomes.append(late.lease.acquire())
    assert outcomes == [True, False]
    assert early.lease.renew()


def test_another_machines_lease_goes_stale_and_its_holder_learns_that(uri):
    theirs, ours = RunFolder(uri), RunFolder(uri)
    assert theirs.lease.acquire()
    lease = json.loads(ours.store.read("lease")) | {"machine": "another"}
    for age, held in (0, True), (timed_lease.STALE + 1, False):
        ours.store.write("lease", json.dumps(lease | {"time": time.time() - age}).encode())
        assert ours.lease.is_held() == held
    assert ours.lease.acquire() and not theirs.lease.renew()


@pytest.mark.parametrize("act", ["renew", "release"])
def test_a_holder_that_is_replaced_as_it_writes_leaves_the_new_lease_alone(server, uri, act):
    folder = RunFolder(uri)
    assert folder.lease.acquire()

    def take_over(request):
        if request.is_write:
            server.reset()
            leave_lease(folder, age=0)

    server.meddle = take_over
    assert not getattr(folder.lease, act)()
    assert json.loads(folder.store.read("lease"))["token"] == "theirs"
    assert not RunFolder(uri).lease.acquire()


def test_a_write_whose_answer_is_lost_does_not_cost_the_lease(server, uri):
    lease = RunFolder(uri).lease
    for act in lease.acquire, lease.renew:
        server.fail(1, LOSE_ANSWER, when=lambda request: request.is_write)
        assert act()
    server.reset()
    assert lease.renew() and len(server.requests) == 1


def test_a_child_keeps_the_lease_in_whichever_order_it_and_its_parent_write(uri):
    parent, child = RunFolder(uri).lease, RunFolder(uri).lease
    assert parent.acquire()
    child.inherit(parent.share_with_child()[0])
    assert child.renew()
    parent.hand_over(os.getpid())
    parent.release()
    assert child.is_held() and child.renew()
    child.release()
    assert not parent.is_held()


def test_a_server_with_no_conditional_writes_still_works_with_a_warning(server, uri):
    server.checks_conditions = False
    folder = RunFolder(uri)
    with pytest.warns(match="no conditional writes"):
        assert folder.lease.acquire()
    assert folder.lease.renew() and not RunFolder(uri).lease.acquire()
    leave_lease(folder, age=0)
    assert not folder.lease.renew()


def test_a_damaged_lease_is_named(gcs):
    (folder := RunFolder(gcs.uri("damaged"))).store.write("lease", b'{"token": 1')
    with pytest.raises(JobError, match="damaged/lease is damaged"):
        folder.lease.acquire()
    folder.store.delete("lease")
    assert folder.lease.acquire()


@pytest.fixture
def supervised(gcs, tmp_path, monkeypatch):
    """A supervisor on a thread. Its drivers print a line, and exit with an error when told to."""
    drivers, folder = [], RunFolder(gcs.uri(tmp_path.name))

    def spawn(module, request, log, descriptors):
        command = [
            sys.executable,
            "-uS",
            "-c",
            "print('up'); input()",
        ]
        drivers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log))
        return drivers[-1]

    monkeypatch.setattr(processes, "spawn", spawn)
    monkeypatch.setattr(processes, "end_descendants", lambda: None)  # they are the tests' too
    assert folder.lease.acquire()
    folder.begin()
    with ThreadPoolExecutor(1) as pool:
        ended = pool.submit(Supervisor(folder, None, tmp_path).run)
        eventually(lambda: folder.store.read_appended("logs/driver.log"))
        yield folder, drivers, ended
        gcs.reset()
        leave_lease(folder, age=0)


def test_a_driver_that_exits_with_an_error_is_restarted_and_can_be_stopped_at_once(supervised):
    folder, drivers, ended = supervised
    drivers[0].stdin.close()
    eventually(lambda: folder.store.read_appended("logs/driver.log") == b"up\nup\n")
    folder.pause()
    folder.ask("now", True)
    ended.result(60)
    assert (folder.history().state, folder.history().attempts) == ("paused", 2)
    assert folder.store.read("logs/driver.log") == b"up\nup\n"


def test_a_supervisor_that_is_replaced_stops_its_driver_and_writes_no_more(supervised):
    folder, drivers, ended = supervised
    events = folder.store.read_appended("events.jsonl")
    leave_lease(folder, age=0)
    ended.result(60)
    assert [driver.poll() for driver in drivers] == [-9]
    assert folder.store.read_appended("events.jsonl") == events


def test_a_driver_is_stopped_before_its_lease_goes_stale(supervised, gcs, monkeypatch):
    folder, drivers, _ = supervised
    mended = threading.Event()
    gcs.meddle = lambda _: mended.wait() and None
    monkeypatch.setattr(timed_lease, "_LAPSE", 0.1)
    eventually(lambda: drivers[0].poll(), 10)  # sooner than a request times out
    monkeypatch.setattr(timed_lease, "_LAPSE", 50)
    mended.set()
    eventually(lambda: len(drivers) == 2)
    assert b"did not renew the run's lease" in folder.store.read_appended("events.jsonl")


def test_a_sweeper_that_is_replaced_leaves_the_events_to_its_successor(uri, monkeypatch):
    folder = RunFolder(uri)
    assert folder.lease.acquire()
    folder.begin()
    replaced = SimpleNamespace(attend=lambda: leave_lease(folder, age=0))
    monkeypatch.setattr(sweeper, "Sweeper", lambda *_: replaced)
    monkeypatch.setattr(sweeper.signal, "signal", lambda *_: None)
    before = folder.store.versions("")
    token, _ = folder.lease.share_with_child()
    sweeper.main(
        {"location": uri, "lease": token, "detach": True, "address": None, "tracking": None}
    )
    assert folder.store.versions("").keys() == before.keys()
