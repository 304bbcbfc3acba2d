"""Which settings may change when a run resumes, and which make it a different job."""

from __future__ import annotations

import warnings
from typing import Any

from orchestrator.api import rate_changes
from orchestrator.api.job_bundle import JobBundle
from orchestrator.errors import JobError
from orchestrator.mappings import flattened
from orchestrator.protocols import Pace
from orchestrator.references import IN_RUN, is_function
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.history import History
from orchestrator.runs.stamps import check_unchanged
from orchestrator.spec.job import Spec
from orchestrator.spec.jobfile import Overrides, Settings, parse_overrides
from orchestrator.spec.sections import Values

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
    given = parse_overrides(overrides)
    if isinstance(given.get("train.optimizer"), dict):  # its learning rate may be all that is new
        given |= flattened(given.pop("train.optimizer"), "train.optimizer.")
    of_the_rate = rate_changes.rate_overrides(given, stored)
    others = {key: value for key, value in given.items() if key not in of_the_rate}
    spec = _checked(Settings(stored.values()).override(others))
    if stored.sweep and (fixed := [*of_the_rate, *_changed(stored, spec)]):
        raise JobError(
            f"{fixed[0]} can't change when a sweep resumes, or its trials couldn't be compared. "
            "Only cluster.*, tracking.*, sweep.trials and sweep.parallel can."
        )
    if fixed := [key for key in _changed(stored, spec) if key not in _LENGTH]:
        raise JobError(
            f"{fixed[0]} can't change when a run resumes, or its weights would depend on when it "
            f"stopped. Only {_changeable(spec)} can."
        )
    length = spec.length(history.plan.get("steps_per_epoch", 1))
    last = Pace(**history.plan.get("pace", {})).reaching(length)
    if last < (saved := folder.checkpoints.newest_step()):
        raise JobError(f"the run is at step {saved}, so it can't be cut to {last} steps.")
    extended = history.state == "succeeded" and last != history.plan.get("steps")
    if extended and (end := folder.checkpoints.latest(lambda *_: None)) and end.progress["stopped"]:
        raise JobError(
            f"the run stopped at step {end.step}, by rl.stop_at_return, train.early_stopping or a "
            "callback, and a longer one would too. Submit it anew, without that."
        )
    spec = _with_new_rate(folder, history, spec, of_the_rate)
    rate = spec.train.rate_at(length).schedule
    is_new = any(key.startswith(rate_changes.SCHEDULE) for key in of_the_rate)
    ends_at_0 = rate and (rate.steps or rate.epochs) and not rate.end
    if ends_at_0 and not is_new and spec.length(1) != stored.length(1):
        warnings.warn(
            "train.schedule keeps the length that the run began with, and then stays at 0. Steps "
            "beyond that learn nothing, unless you set train.schedule too.",
            stacklevel=3,
        )
    _check_files(folder, spec)
    return spec


def _with_new_rate(folder: RunFolder, history: History, spec: Spec, overrides: Values) -> Spec:
    try:
        return Spec.parse(rate_changes.with_change(folder, history, spec, overrides).values())
    except JobError as error:
        raise error.located({}) from None


def _changeable(spec: Spec) -> str:
    keys = ["cluster.*", "tracking.*", rate_changes.RATE, rate_changes.SCHEDULE]
    if spec.data.stream:
        keys.append("data.cache_limit")
    if spec.ps:
        keys.append("ps.shards")
    if spec.interim_seconds:
        keys.append("checkpoint.interim")
    keys.append("train.max_time")
    keys += ["rl.steps"] if spec.rl else ["train.epochs", "train.steps"]
    return f"{', '.join(keys[:-1])} and {keys[-1]}"


def _checked(settings: Settings) -> Spec:
    try:
        return Spec.parse(settings.values)
    except JobError as error:
        raise error.located(settings.places) from None


def _changed(before: Spec, after: Spec) -> list[str]:
    """The keys that differ, leaving out `cluster` and the others that may change."""
    free = {"cluster": None, "tracking": None}
    old, new = (flattened(spec.values() | free) for spec in (before, after))
    return [
        key
        for key in {**old, **new}
        if key not in _FREE and repr(old.get(key)) != repr(new.get(key))
    ]


def _check_files(folder: RunFolder, spec: Spec) -> None:
    """The workers check again, functions too. Checking here leaves a refused run as it was."""
    from orchestrator.formats import first_format
    from orchestrator.formats.discovery import expand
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
