"""Which settings may change when a run resumes, and which make it a different job."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from orchestrator.api.job_bundle import JobBundle
from orchestrator.errors import JobError
from orchestrator.protocols import Pace
from orchestrator.references import IN_RUN, is_function
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.stamps import check_unchanged
from orchestrator.spec.job import Spec
from orchestrator.spec.jobfile import Overrides, Settings

_LENGTH = ("train.epochs", "train.steps", "rl.steps")
_FREE = ("checkpoint.interim", "data.cache_limit", "ps.shards", "train.max_time", "sweep.trials",
         "sweep.parallel")  # fmt: skip


def resubmitted(folder: RunFolder, job: JobBundle) -> Spec:
    """The settings with which a job goes on in a folder that holds the same job."""
    stored, train = folder.spec(), job.spec.train
    chosen = {
        key: getattr(train, key) or getattr(stored.train, key) for key in ("shards", "threads")
    }
    spec = job.spec.replace("train", **chosen)
    if folder.about.get("one_shard"):  # the run was limited to that when it began
        spec = spec.replace("cluster", workers=1).replace("train", shards=1)
    files, code, shipped = folder.code().files, job.code, job.shipment(folder)
    names = list({**files, **code.files})
    if folder.format == 1 and stored.code and stored.code.exclude:
        # Its patterns were matched by other rules. It goes on with the files that it has.
        names = [name for name in names if name in files and name in code.files]
    differences = [
        *_changed(stored, spec),
        *(name for name in names if files.get(name) != code.files.get(name)),
        *(name for name, data in job.tables.items() if folder.store.read(name) != data),
    ]
    if shipped and folder.shipment and shipped.sha256 != folder.shipment.sha256:
        differences.append("its data")
    if differences:
        raise JobError(
            f"{folder.location} holds another job: {differences[0]} differs. Choose another "
            "output, or go on with that job by `orch resume`, which can also extend it."
        )
    _check_files(folder, spec)
    return _checked(Settings(spec.values(), job.places))


def resumed(folder: RunFolder, overrides: Overrides) -> Spec:
    stored, history = folder.spec(), folder.history()
    spec = _checked(Settings(stored.values()).override(overrides))
    if stored.sweep and (fixed := _changed(stored, spec)):
        raise JobError(
            f"{fixed[0]} can't change when a sweep resumes, or its trials couldn't be compared. "
            "Only cluster.*, sweep.trials and sweep.parallel can."
        )
    if fixed := [key for key in _changed(stored, spec) if key not in _LENGTH]:
        free = " and rl.steps" if spec.rl else ", train.epochs and train.steps"
        others = ", data.cache_limit" * bool(spec.data.stream) + ", ps.shards" * bool(spec.ps)
        others += ", checkpoint.interim" * bool(spec.interim_seconds)
        raise JobError(
            f"{fixed[0]} can't change when a run resumes, or its weights would depend on when it "
            f"stopped. Only cluster.*{others}, train.max_time{free} can."
        )
    pace = Pace(**history.plan.get("pace", {}))
    last = pace.reaching(spec.length(history.plan.get("steps_per_epoch", 1)))
    if last < (saved := folder.checkpoints.newest_step()):
        raise JobError(f"the run is at step {saved}, so it can't be cut to {last} steps.")
    extended = history.state == "succeeded" and last != history.plan.get("steps")
    if extended and (end := folder.checkpoints.latest(lambda *_: None)) and end.progress["stopped"]:
        raise JobError(
            f"the run stopped at step {end.step}, by rl.stop_at_return, train.early_stopping or a "
            "callback, and a longer one would too. Submit it anew, without that."
        )
    rate = spec.train.schedule
    if rate and (rate.steps or rate.epochs) and not rate.end and spec.length(1) != stored.length(1):
        warnings.warn(
            "train.schedule keeps the length that the run began with, and then stays at 0. Steps "
            "beyond that learn nothing.",
            stacklevel=3,
        )
    _check_files(folder, spec)
    return spec


def _checked(settings: Settings) -> Spec:
    try:
        return Spec.parse(settings.values)
    except JobError as error:
        raise error.located(settings.places) from None


def _changed(before: Spec, after: Spec) -> list[str]:
    """The keys that differ, leaving out `cluster` and the others that may change."""
    old, new = (dict(_flat(spec.values() | {"cluster": None})) for spec in (before, after))
    return [
        key
        for key in {**old, **new}
        if key not in _FREE and repr(old.get(key)) != repr(new.get(key))
    ]


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _check_files(folder: RunFolder, spec: Spec) -> None:
    """The workers check again, functions too. Checking here leaves a refused run as it was."""
    from orchestrator.formats import first_format
    from orchestrator.formats.files import expand
    from orchestrator.formats.row_groups import files as streamed

    def is_file(source: str) -> bool:
        return not is_function(source) and not source.startswith(IN_RUN)

    if not folder.shipment and (stamps := folder.history().plan.get("sources")):
        sources = list(filter(is_file, spec.sources().values()))
        now: dict[str, Any] = {}
        for source in sources:
            files = expand([source], spec.may_be_text(source), spec.data.encoding, folder.format)
            files = [file for file in files if file.kind or file.name in stamps]
            known = [stamps[file.name] for file in files if file.name in stamps]
            if spec.data.stream and all(stamp.get("is_streamed") for stamp in known):
                now |= {each.name: streamed.stamp(each) for each in streamed.versions(files)[0]}
            else:
                now |= {file.name: file.stamp(stamps.get(file.name)) for file in files}
        check_unchanged({name: stamp for name, stamp in stamps.items() if is_file(name)}, now)
        for source in sources if folder.format == 1 else []:
            if misreading := first_format.misreading(source, any_kind=bool(spec.problems)):
                warnings.warn(misreading, stacklevel=4)
