"""Real workers on a real Ray, shared between tests because each takes seconds to start."""

import itertools
import os
import uuid
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from safetensors import numpy as safetensors

from orchestrator.core.roles import RoleSpec, Seat, Setup
from orchestrator.runtime import processes
from orchestrator.runtime.connect import connect


class Pool:
    def __init__(self, cluster, size):
        self.cluster = cluster
        self.actors = [cluster.launch(RoleSpec("worker", size), index) for index in range(size)]
        self.group = []
        self._numbers = itertools.count(1)

    def start(self, job, workers, files=None):
        """Build the job on that many workers, and seat them."""
        self.group = self.actors[:workers]
        self.facts = self.all("prepare", setup_of(job))[0]
        self.all("load", files)
        return self.seat(self.group)

    def seat(self, group):
        self.group, generation, address = group, next(self._numbers), self.cluster.rendezvous()
        seats = [
            Seat(generation, r, len(group), address, "127.0.0.1", True) for r in range(len(group))
        ]
        for call in [actor.call("assign", seat) for actor, seat in zip(group, seats, strict=True)]:
            call.result(120)
        return self

    def all(self, method, *arguments):
        return [call.result(300) for call in [a.call(method, *arguments) for a in self.group]]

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
        path.write_bytes(self.group[0].call("export", False).result(120).files["model.keras"])
        return path


def setup_of(job):
    return Setup(job.spec.replace("train", threads=1), job.validate(), uuid.uuid4().hex, cores=1)


@contextmanager
def pool_of(size):
    with mock.patch.dict(os.environ), processes.scratch() as scratch:
        try:
            with connect(None, Path(scratch), Path(scratch)) as cluster:
                yield Pool(cluster, size)
        finally:
            import ray

            ray.shutdown()
