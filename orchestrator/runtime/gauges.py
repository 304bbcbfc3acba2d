"""A run's figures, at the Prometheus endpoint of the driver's node."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ray.util.metrics import Gauge

from orchestrator.driver.recorder import Recorder
from orchestrator.runs.events import scalars

_PACE = 2  # seconds between updates
_COUNTS = {
    "step": "Optimizer steps taken.",
    "planned_steps": "Optimizer steps in the whole run.",
    "workers": "Workers in the group.",
    "recoveries": "Faults survived.",
}


@contextmanager
def published(run: str, recorder: Recorder) -> Iterator[None]:
    """Ray puts `ray_` before each name."""
    counts = {name: Gauge(f"orch_{name}", help_, ("run",)) for name, help_ in _COUNTS.items()}
    metric = Gauge("orch_metric", "The last value of a metric.", ("run", "split", "metric"))
    seconds = Gauge("orch_step_seconds", "Where a mean step's time goes.", ("run", "part"))
    ended = threading.Event()

    def publish() -> None:
        while not ended.is_set():
            history = recorder.history
            planned = history.plan.get("steps", 0)
            figures = recorder.step, planned, history.workers, history.recoveries
            for gauge, value in zip(counts.values(), figures, strict=True):
                gauge.set(value, {"run": run})
            for split, values in history.metrics.items():
                for name, value in scalars(values).items():
                    metric.set(value, {"run": run, "split": split, "metric": name})
            for part, value in history.step_time.items():
                seconds.set(value, {"run": run, "part": part})
            ended.wait(_PACE)

    threading.Thread(target=publish, name="gauges", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
