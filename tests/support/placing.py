"""Stories of `RayCluster`, each for a process of its own: `python -m tests.support.placing NAME`.

Their actors are parameter servers, which start quickly since they have no TensorFlow.
"""

import os
import signal
import sys
import time
from pathlib import Path

from orchestrator.errors import ActorLost
from orchestrator.protocols import RoleSpec
from orchestrator.runtime import connect, ray_private
from orchestrator.runtime.notices import DRAINING
from tests.support.autoscaling import ADDRESS


class Job:
    def __init__(self, cluster, size):
        self.cluster = cluster
        self.role = RoleSpec("ps", size, count=size)
        self.actors = {}
        self.first_answers = {}
        for index in range(size):
            self.launch(index)

    def launch(self, index):
        self.actors[index] = self.cluster.launch(self.role, index)
        self.first_answers[index] = self.actors[index].call("poll", 0)

    def replace(self, index):
        self.actors[index].kill()
        self.launch(index)

    def terminate(self, index):
        os.kill(self.report(index).pid, signal.SIGTERM)
        until(lambda: self.report(index).leaving == "it was told to terminate", self)

    def answering(self):
        return sum(call.done() and bool(call.result()) for call in self.first_answers.values())

    def report(self, index):
        return self.actors[index].call("poll", 0).result(30)

    def node(self, index):
        return self.cluster._first_answers["ps", index].result(30)[0]


def until(condition, *jobs):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        for job in jobs:
            job.cluster.wait([], 0.03)


def joined(name):
    from orchestrator.runtime.cluster import RayCluster  # Ray reads its settings on import

    return RayCluster(name, False, Path("/nowhere"), {})


def worker_nodes():
    import ray

    return {node["NodeID"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]}


def drain(node):
    assert ray_private.GcsClient(ADDRESS).drain(node, "a test", 60) is None


def a_local_run():
    with connect.connect("local", None, Path(os.environ["TMPDIR"]), Path("/nowhere")) as cluster:
        job = Job(cluster, 1)
        job.terminate(0)
        cluster.relocate(job.role, 0)
        job.replace(0)
        assert not job.report(0).leaving


def two_jobs_then_notices():
    connect.join(ADDRESS)  # on the autoscaling host

    # Each job needs two of the three nodes that there can be.
    jobs = [Job(joined("a"), 2), Job(joined("b"), 2)]
    until(lambda: any(job.answering() == 2 for job in jobs), *jobs)
    waiting, first = sorted(jobs, key=Job.answering)
    until(lambda: "at their limit" in waiting.cluster.shortage(waiting.role), *jobs)
    assert waiting.answering() == 0

    # One actor's place is given back, which leaves room for the other job.
    first.actors[1].kill()
    first.cluster.release(first.role, 1)
    until(lambda: waiting.answering() == 2, *jobs)
    assert not first.report(0).leaving

    # On the full cluster, the replacement of a terminated actor gets its room, though others wait.
    rival = Job(joined("c"), 1)
    node = first.node(0)
    first.terminate(0)
    first.cluster.relocate(first.role, 0)
    first.replace(0)
    until(first.first_answers[0].done, first, rival)
    assert first.node(0) == node and rival.answering() == 0
    rival.cluster.close()
    first.cluster.close()
    until(lambda: node not in worker_nodes(), waiting)  # it is idle

    # A node drains. Another comes while the actor is still there, and then takes its replacement.
    job = waiting
    old, other = job.node(0), job.node(1)
    drain(old)
    until(lambda: job.report(0).leaving == DRAINING, job)
    job.cluster.relocate(job.role, 0)
    until(lambda: len(worker_nodes()) == 3, job)
    assert job.report(0).leaving and not job.report(1).leaving
    job.replace(0)
    until(job.first_answers[0].done, job)
    assert job.node(0) not in (old, other)
    until(lambda: old not in worker_nodes(), job)

    # A node starts to drain between the choice of a place on it, and the start of the actor.
    job.actors[1].kill()
    drain(other)
    until(lambda: other in ray_private.draining_nodes(), job)
    scheduler = job.cluster._placement._scheduler
    scheduler.draining_nodes = set
    job.launch(1)
    del scheduler.draining_nodes
    until(job.first_answers[1].done, job)
    assert isinstance(job.first_answers[1].exception(), ActorLost)
    job.launch(1)
    until(lambda: other not in worker_nodes(), job)
    job.cluster.close()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
