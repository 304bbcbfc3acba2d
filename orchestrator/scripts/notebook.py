"""`orchestrator.distribute`: what `orch run` does for a script, for one block of a program."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.api import scripts
from orchestrator.api.addresses import Location, find_joinable, find_remote
from orchestrator.api.run import Run
from orchestrator.errors import JobError
from orchestrator.runtime import classes
from orchestrator.scripts.session import ScriptSession
from orchestrator.spec.jobfile import Overrides
from orchestrator.spec.keys import Script


@contextmanager
def distribute(
    workers: int | None = None,
    output: Location | None = None,
    overrides: Overrides = (),
    *,
    address: str | None = None,
) -> Iterator[Run]:
    """In this block, each `fit` trains on workers. The Nth is the run `output/fit-N`.

    The same block with the same `output` resumes. `address` is a Ray cluster of which this machine
    is a node.
    """
    if find_remote(address, None):
        raise JobError(
            "workers must be able to reach this process, so it must run on one of the cluster's "
            "nodes. From elsewhere, put the code in a script, and use `orch run --address`."
        )
    spec = scripts.spec_of(Script(folder=os.getcwd()), "notebook", workers, overrides)
    for key in "code", "environment":
        if key in spec.model_fields_set and getattr(spec, key):
            raise JobError(f"{key}.* is for `orch run`. This process has already been set up.")
    joined = find_joinable(address)
    folder, id_ = scripts.folder_for(spec, output)
    with scripts.opened(folder, id_, spec):
        session = ScriptSession(folder, spec, joined, script=None)
        with session.running(), classes.named("distributing")(session, seeds_all=False):
            yield Run(folder)
