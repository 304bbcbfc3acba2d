"""An algorithm's hyperparameters, at their values for the current round."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from orchestrator.spec.algorithms import hparams_of
from orchestrator.spec.job import Spec
from workers.features.schedules import RATE, Schedules


class ScheduledHparams:
    """A scheduled value is a plain number in eager code, and a variable inside a graph."""

    def __init__(self, spec: Spec, schedules: Schedules) -> None:
        assert spec.rl
        self._fixed = spec.hparams | dict(hparams_of(spec.rl.algorithm, spec.hparams))
        self._schedules = schedules
        schedules.add_rate(self._fixed.get("lr", 0))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fixed:
            raise AttributeError(f"hparams has no {name!r}")
        if name == "lr" and RATE in self._schedules.now:
            return self._schedules.now[RATE]
        if name == "lr_end" and self._schedules.has_new_schedule:
            return 1.0  # as in a job that begins with one, it replaces the algorithm's annealing
        if name not in self._schedules.now:
            return self._fixed[name]
        return self._schedules.hparams[name] if tf.inside_function() else self._schedules.now[name]
