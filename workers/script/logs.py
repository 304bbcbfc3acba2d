"""The logs that a script's `train_step` would return, from the sums that its workers send."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from orchestrator.protocols import Metrics
from workers.backend.graphs import Graph, Tensors
from workers.backend.memory import on_host
from workers.backend.patches import classes_defining, patched
from workers.programs.fed_model import CompiledModel
from workers.programs.intercept import flat_logs
from workers.programs.traced_step import TracedStep

Results = list[tuple[keras.Metric, Any]]  # each call of a metric's `result`, and what it returned


class StepLogs:
    def __init__(
        self, model: keras.Model, step: CompiledModel | TracedStep, results: Results
    ) -> None:
        """`results` are those of a model's own step, in the call that gave its `first_logs`."""
        self._model = model
        self._step = step
        first_logs = step.first_logs if isinstance(step, TracedStep) else {}
        own = {id(metric) for each in model.metrics for metric in _with_parts(each)}
        self._logged_metrics = {
            name: metric
            for name, value in first_logs.items()
            for metric, result in results
            if result is value and id(metric) in own
        }

    def of(self, last_step: Array, metric_sums: Array) -> Metrics:
        """What `train_step` would return, given the last step's sums and the metrics' own."""
        logs = self._step.means(last_step) if isinstance(self._step, TracedStep) else {}
        if self._metric_results:
            values = map(on_host, self._metric_results(metric_sums))
            logs |= dict(zip(self._metric_names, values, strict=True))
        return {name: float(v) if np.ndim(v) == 0 else np.array(v) for name, v in logs.items()}

    @cached_property
    def _metric_results(self) -> Graph | None:
        """From the metrics' sums to those logs that are their results, as in `_metric_names`."""
        metrics = self._step.metrics

        def results(sums: tf.Tensor) -> Tensors:
            with metrics.holding(sums):
                if isinstance(self._step, TracedStep):
                    found = {name: each.result() for name, each in self._logged_metrics.items()}
                else:
                    found = flat_logs(self._model.get_metrics_result())
            self._metric_names = list(found)
            return list(found.values())

        if isinstance(self._step, TracedStep) and not self._logged_metrics:
            return None
        return Graph(results, [tf.TensorSpec([metrics.size], tf.float64)])


@contextmanager
def recording_results() -> Iterator[Results]:
    """Note what each metric's `result` returns, to tell those from the other logs of a step."""
    results: Results = []

    def recording(usual: Callable[..., Any]) -> Callable[..., Any]:
        def result(metric: keras.Metric) -> Any:
            results.append((metric, usual(metric)))
            return results[-1][1]

        return result

    with ExitStack() as patches:
        for kind in classes_defining(keras.Metric, "result"):
            patches.enter_context(patched(kind, "result", recording(kind.result)))
        yield results


def _with_parts(metric: keras.Metric) -> list[keras.Metric]:
    """The metrics that `compile` was given lie inside one container."""
    return [metric, *getattr(metric, "metrics", [])]
