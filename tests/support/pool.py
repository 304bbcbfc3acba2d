"""Real workers on a real Ray, shared between tests because each takes seconds to start."""

import itertools
import os
import sys
import uuid
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

from safetensors import numpy as safetensors

from orchestrator.driver.plan import plan
from orchestrator.protocols import ExportTarget, RankAssignment, RoleSpec, Setup
from orchestrator.runtime import processes
from orchestrator.runtime.connect import connect


class Pool:
    def __init__(self, cluster, size):
        self.cluster = cluster
        self.actors = [cluster.launch(RoleSpec("worker", size), index) for index in range(size)]
        self.group, self.services, self._launched = [], {}, {}
        self._numbers = itertools.count(1)

    def start(self, job, workers, files=None):
        """Build the job on that many workers, and seat them."""
        self.group, setup = self.actors[:workers], setup_of(job)
        self.services = {
            role.name: {index: self._service(role, index) for index in range(role.count)}
            for role in plan(job.spec, workers)[1:]
        }
        calls = [a.call("prepare", setup) for each in self.services.values() for a in each.values()]
        self.task_info = self.all("prepare", setup)[0]
        for call in calls:
            call.result(120)
        self.all("load", files)
        return self.seat(self.group)

    def seat(self, group):
        self.group, generation, address = group, next(self._numbers), self.cluster.rendezvous()
        self.generation = generation
        seats = [
            RankAssignment(generation, rank, len(group), address, "127.0.0.1", True, self.services)
            for rank in range(len(group))
        ]
        for call in [actor.call("assign", seat) for actor, seat in zip(group, seats, strict=True)]:
            call.result(120)
        return self

    def _service(self, role, index):
        if (role.name, index) not in self._launched:
            self._launched[role.name, index] = self.cluster.launch(replace(role, at_start=1), index)
        return self._launched[role.name, index]

    def all(self, method, *arguments):
        return [call.result(300) for call in [a.call(method, *arguments) for a in self.group]]

    def ticket(self):
        return next(self._numbers)

    def run(self, until):
        return self.all("run", until, next(self._numbers))[0]

    def evaluate(self):
        scores = self.all("evaluate", next(self._numbers))
        assert all(score == scores[0] for score in scores)
        return scores[0]

    def save(self):
        """The checkpoint's files, which every worker must agree on."""
        self.all("save")
        copies = self.all("collect", True)
        assert all(copy == copies[0] for copy in copies)
        return copies[0].files

    def state(self):
        return safetensors.load(self.save()["state.safetensors"])

    def export(self, path):
        path.write_bytes(
            self.group[0].call("export", ExportTarget()).result(120).files["model.keras"]
        )
        return path


def setup_of(job):
    spec = job.spec.replace("train", threads=1)
    return Setup(spec, job.validate(), uuid.uuid4().hex, cores=1, folder="/no/such/run")


def collected(keeper):
    """A keeper's checkpoint, as it comes from a node that doesn't see the run's folder."""
    files = {}
    while (saved := keeper.collect(True)).more:
        files |= saved.files
    return replace(saved, files=files)


@contextmanager
def pool_of(size):
    assert "ray" not in sys.modules, "Ray reads the settings that isolate it as it is imported"
    with mock.patch.dict(os.environ), processes.scratch() as scratch:
        try:
            with connect("pool", None, Path(scratch), Path(scratch)) as cluster:
                yield Pool(cluster, size)
        finally:
            import ray

            ray.shutdown()
