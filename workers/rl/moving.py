"""An algorithm's hyperparameters, as they stand in this round."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from orchestrator.core.algorithms import hparams_of
from orchestrator.core.spec import Spec
from workers.training.dials import RATE, Dials


class Moving:
    """A scheduled one is a plain number to NumPy, and is read at each call by a graph."""

    def __init__(self, spec: Spec, dials: Dials) -> None:
        assert spec.rl
        self._fixed = spec.hparams | dict(hparams_of(spec.rl.algorithm, spec.hparams))
        self._dials = dials
        dials.add_rate(self._fixed.get("lr", 0))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._fixed:
            raise AttributeError(f"hparams has no {name!r}")
        if name == "lr" and RATE in self._dials.now:
            return self._dials.now[RATE]
        if name not in self._dials.now:
            return self._fixed[name]
        return self._dials.hparams[name] if tf.inside_function() else self._dials.now[name]
