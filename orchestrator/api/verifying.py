"""`orch verify`: taking a run's steps again on this machine, and comparing the two trails.

The replay is an ordinary run with one worker, in a temporary folder. It starts from one of the
run's checkpoints, and is cancelled at the first difference, or once it has passed the last step.
"""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator.api import launch
from orchestrator.api.addresses import Location
from orchestrator.api.finding import get_run
from orchestrator.api.run import Run
from orchestrator.driver.progress import Progress
from orchestrator.errors import JobError, JobRefused, RunFailed
from orchestrator.remote.copying import Copier
from orchestrator.runs import events, trail
from orchestrator.runs.folder import REPLAYED_SAVES, RunFolder
from orchestrator.runs.trail import Comparison, Trail
from orchestrator.spec.job import Spec

_FOLDERS = ("code", "data", "summary")
_SHIPMENT = ("shipped.json", "shipped.tar")


def verify(
    run: Run | Location,
    first: int | None = None,
    last: int | None = None,
    *,
    say: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """Compute a run's steps after `first`, up to `last`, again on this machine, and compare.

    The result's `matches` says whether they do, and its `first_difference` is a step or None.
    `say` is told what is about to be done.
    """
    folder = (run if isinstance(run, Run) else get_run(run)).folder
    _check_replayable(folder)
    recorded = Trail()
    events.Tail(folder.store).replay(recorded.add)
    first, last = _checked_stretch(recorded, first, last)
    stretches = _stretches(folder, recorded, first, last)
    if folder.spec().train.callbacks:
        say("The job's callbacks run again, except ModelCheckpoint and Keras's loggers.")

    caveats = folder.history().caveats
    compared = []
    for steps in stretches:
        start = steps.start - 1
        origin = f"its checkpoint of step {start}" if start else "its start"
        say(f"Replaying {folder.about['id']} from {origin} to step {steps[-1]}.")
        with _replaying(folder, start, recorded.steps_with(trail.STATE)) as replay:
            found = _follow(replay, recorded, steps)
            caveats += replay.folder.history().caveats
        compared.append([start, found.differs[0] if found.differs else found.reached])
        if found.differs:
            break
    step, kind = found.differs or (None, None)
    return {
        "matches": step is None,
        "stretches": compared,
        "first_difference": step,
        "differs_in": kind,
        "same_weights_at": found.same_weights,
        "caveats": list(dict.fromkeys(caveats)),
    }


def _stretches(folder: RunFolder, recorded: Trail, first: int, last: int) -> list[range]:
    """The steps of each replay. Each starts from a checkpoint, or from the run's start.

    Callbacks may change the model as a run ends, and a replay would pass that step without ending.
    So where such a run was extended, another replay starts from the next checkpoint that is left.
    """
    saved = folder.checkpoints.steps()
    start = max((step for step in saved if step <= first), default=0)
    ends = recorded.finishes if folder.spec().train.callbacks else []
    stretches = []
    for end in sorted({*(end for end in ends if end < last), last}):
        if start < end:
            stretches.append(range(start + 1, end + 1))
            start = min((step for step in saved if step >= end), default=last)
    logged = {step for step, _ in recorded.marks}
    stretches = [steps for steps in stretches if steps[-1] > first and logged.intersection(steps)]
    if not stretches:
        raise JobError(f"the run has nothing to compare from step {first + 1} to {last}.")
    return stretches


def _check_replayable(folder: RunFolder) -> None:
    spec = folder.spec()
    if folder.is_sweep:
        raise JobError(f"a sweep takes no steps. Name a trial, such as {folder.trial(0).location}.")
    if spec.script:
        raise JobError(
            "only the script can make its batches, so orch can't replay its steps. Run it again "
            "with another --output, and compare the two runs' weights."
        )
    if "async" in (spec.ps and spec.ps.mode, spec.rl and spec.rl.mode):
        raise JobError("in async mode, what is learned depends on timing, so no replay matches.")


def _checked_stretch(recorded: Trail, first: int | None, last: int | None) -> tuple[int, int]:
    end = max((step for step, _ in recorded.marks), default=0)
    if not end:
        raise JobError("the run has logged no step yet, so there is nothing to verify.")
    for step in first, last:
        if step is not None and (type(step) is not int or not 0 <= step <= end):
            raise JobError(f"the run has logged the steps from 0 to {end}, and not {step!r}.")
    first, last = first or 0, end if last is None else last
    if first >= last:
        raise JobError(f"there is no step after {first} and up to {last}.")
    return first, last


def _follow(replay: Run, recorded: Trail, steps: range) -> Comparison:
    replayed = Trail()
    for new_events in replay.follow():
        for event in new_events:
            replayed.add(event)
        if new_events:
            found = recorded.compare(replayed, steps)
            if found.differs or replayed.covers(recorded, steps):
                return found
    try:
        replay.wait()
    except RunFailed as error:
        kind = JobError if isinstance(error, JobRefused) else RunFailed
        raise kind(f"the replay failed: {error}") from None
    return recorded.compare(replayed, steps).ended_before(recorded.last_in(steps))


@contextmanager
def _replaying(folder: RunFolder, start: int, saves: list[int]) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="orch-verify-") as scratch:
        copy, spec = RunFolder(scratch), _on_one_worker(folder.spec())
        _copy_job(folder, copy, saves)
        copy.write_spec(spec)
        if start:
            _copy_checkpoints(folder, copy, start)
        with launch.leased(copy):
            replay = launch.start(copy, spec, address=None, detach=False)
        try:
            yield replay
        finally:
            copy.ask("stop", "cancelled")
            copy.ask("now", True)
            for _ in replay.follow():
                pass


def _on_one_worker(spec: Spec) -> Spec:
    """None of these settings changes a bit."""
    unsized = dict.fromkeys(("audit", "cpus_per_worker", "cpus_per_simulator", "memory_per_worker"))
    spec = spec.replace("cluster", workers=1, spares=0, **unsized)
    spec = spec.replace("train", max_time=None).replace("checkpoint", keep=1)
    return spec.model_copy(update={"profile": None, "tracking": None})


def _copy_job(source: RunFolder, copy: RunFolder, saves: list[int]) -> None:
    """The replay saves where the run did, since a checkpoint has a digest of the whole state."""
    names = [name for folder in _FOLDERS for name in source.store.files(folder)]
    if source.shipment and not source.remote:
        names += _SHIPMENT
    copier = Copier(source.store, copy.location)
    for name in names:
        if not copier.copy(name):
            raise JobError(f"{source.location}/{name} is missing, so the run can't be replayed.")
    copier.finish()
    copy.store.write("run.json", json.dumps(source.about | {REPLAYED_SAVES: saves}).encode())
    events.write(copy.store, [source.history().plan])


def _copy_checkpoints(source: RunFolder, copy: RunFolder, start: int) -> None:
    """Besides that one, the replay may need the best so far, or one that has yet to be scored."""
    first = source.checkpoints.at(start)
    needed = Progress(**first.progress).protected.intersection(source.checkpoints.steps())
    for checkpoint in first, *map(source.checkpoints.at, needed - {start}):
        for checksum in checkpoint.shared_files:
            copy.checkpoints.write_segments({checksum: source.checkpoints.segment(checksum)})
        copy.checkpoints.write(checkpoint)
