"""The figures by which runs are ranked: each metric's last and best value, with its step."""

from __future__ import annotations

from typing import Any

from orchestrator.dashboard.journal import Journal
from orchestrator.dashboard.series import Series
from orchestrator.driver.progress import direction
from orchestrator.errors import JobError
from orchestrator.runs.history import History

Scores = dict[str, dict[str, Any]]  # by the metric's name


def scores(journal: Journal) -> dict[str, Scores]:
    """Return the last training values, and the last and the best at evaluation."""
    history = journal.history
    if "metric" in history.plan:
        return {"train": {}, "eval": {}, "best": _of_best_trial(history)}
    evaluations = journal.series["eval"]
    return {
        "train": journal.series["step"].last_points(),
        "eval": evaluations.last_points(),
        "best": _best(evaluations, history.best),
    }


def _of_best_trial(history: History) -> Scores:
    trial = history.best_trial
    if not trial:
        return {}
    score = {"value": trial["value"], "trial": trial["trial"], "mode": history.plan.get("mode")}
    return {history.plan["metric"]: score}


def _best(evaluations: Series, best_checkpoint: dict[str, Any] | None) -> Scores:
    """A metric is left out if nothing tells whether more of it is better."""
    best = {}
    for name, extremes in evaluations.extremes().items():
        mode = _mode_by_name(name)
        if best_checkpoint and best_checkpoint.get("metric") == name:
            # The job's own `checkpoint.mode` shows in which extreme it has kept.
            value = best_checkpoint.get("value")
            kept = [each for each, point in extremes.items() if point["value"] == value]
            if len(kept) == 1:
                mode = kept[0]
            best[name] = {"value": value, "step": best_checkpoint.get("step"), "mode": None}
        if mode:
            best[name] = extremes[mode] | {"mode": mode}
    return best


def _mode_by_name(metric: str) -> str | None:
    try:
        return direction(metric.rpartition("/")[2], None, "")
    except JobError:
        return None
