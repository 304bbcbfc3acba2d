"""Checking a worker that has got ready against the run's plan, its data and its platform."""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from typing import Any

from orchestrator.driver.progress import RunSchedule
from orchestrator.driver.recorder import Recorder
from orchestrator.protocols import Pace, Parameter, TaskInfo
from orchestrator.references import IN_RUN
from orchestrator.runs.folder import REPLAYED_SAVES, RunFolder
from orchestrator.runs.stamps import check_unchanged
from orchestrator.spec.job import Spec
from orchestrator.spec.train import RateChange
from orchestrator.text import aligned


def admit(task_info: TaskInfo, spec: Spec, folder: RunFolder, recorder: Recorder) -> RunSchedule:
    """Record what the run's first worker found, and compare every later worker with that."""
    timetable = RunSchedule.of(spec, task_info)
    changes = [_step_of(change, task_info.pace) for change in spec.train.rate_changes or []]
    saves = (*folder.about.get(REPLAYED_SAVES, ()), *changes)
    timetable = replace(timetable, extra_saves=saves)
    # Data inside the run's folder gets a name that stays the same if the run is moved.
    inside = f"{folder.location.partition('?')[0]}/"
    sources = {name.replace(inside, IN_RUN): stamp for name, stamp in task_info.sources.items()}
    own = {
        "sources": sources,
        "platform": task_info.platform,
        "initial_state": task_info.initial_state,
    }
    plan = recorder.history.plan
    if not plan:
        for name, data in task_info.summary.items():
            recorder.link.write(f"summary/{name}", data)
    expected = {key: plan.get(key, value) for key, value in own.items()}

    check_unchanged(expected["sources"], sources)
    if plan.get("steps") != timetable.last:
        rl_fields = {
            "env_steps": task_info.pace.units_at(timetable.last),
            "pace": asdict(task_info.pace),
        }
        batch = spec.train.model_dump(include={"batch_tokens" if spec.problems else "batch_size"})
        recorder.record(
            "plan", steps=timetable.last, steps_per_epoch=task_info.steps_per_epoch,
            rows=task_info.rows, **batch, shards=spec.train.shards, **expected,
            **(rl_fields if spec.rl else {}),
        )  # fmt: skip

    if not plan:
        table, totals = parameter_table(task_info.parameters)
        recorder.link.append("logs/parameters.log", f"{table}\n".encode())
        recorder.record("parameters", **totals)
        for note in task_info.notes:
            recorder.record("note", message=note)
        for name, (note, table) in task_info.reports.items():
            recorder.link.append(f"logs/{name}.log", f"{table}\n".encode())
            recorder.record("note", message=f"{note}. See logs/{name}.log")
    compare_platform(expected["platform"], task_info, recorder)
    is_same_platform = task_info.platform.items() >= expected["platform"].items()
    if task_info.initial_state != expected["initial_state"] and is_same_platform:
        recorder.caveats("the model's initial weights differ from build to build. Seed them.")
    return timetable


def _step_of(change: RateChange, pace: Pace) -> int:
    return pace.reaching(change.step) if change.step else 0


def accept_rate_change(stored: Spec, spec: Spec, task_info: TaskInfo, recorder: Recorder) -> Spec:
    """Add a new learning rate to the `stored` job, once a worker has taken it. Return that job."""
    changes = spec.train.rate_changes
    if not changes or changes == stored.train.rate_changes:
        return stored
    before, after = stored.train.rate_at(changes[-1].step), changes[-1]
    old_rate = task_info.first_rate if before.learning_rate is None else before.learning_rate
    differences: dict[str, dict[str, Any]] = {}
    if (after.learning_rate, after.lr_reductions) != (before.learning_rate, before.lr_reductions):
        differences["train.optimizer.learning_rate"] = {"from": old_rate, "to": after.learning_rate}
    if after.schedule != before.schedule:
        old, new = (each.model_dump(exclude_none=True).get("schedule") for each in (before, after))
        differences["train.schedule"] = {"from": old, "to": new}
    changed = stored.replace("train", rate_changes=changes)
    recorder.write_job(changed)
    recorder.record("settings", step=_step_of(after, task_info.pace), changes=differences)
    return changed


def compare_platform(expected: dict[str, str], task_info: TaskInfo, recorder: Recorder) -> None:
    for name, value in expected.items():
        if (other := task_info.platform.get(name)) != value:
            recorder.caveats(f"it began on {name} {value}, and went on with {other}.")


def parameter_table(parameters: list[Parameter]) -> tuple[str, dict[str, int]]:
    """A table of the trainable weights, and how many parameters there are of each kind."""
    totals = {"embedding": 0, "other": 0}
    rows = []
    for each in parameters:
        kind = "embedding" if each.is_embedding else "other"
        size = math.prod(each.shape)
        totals[kind] += size
        rows.append([each.name, " x ".join(map(str, each.shape)), kind, f"{size:,}"])
    rows += [["total", "", kind, f"{size:,}"] for kind, size in totals.items()]
    return aligned([["weight", "shape", "kind", "parameters"], *rows]), totals
