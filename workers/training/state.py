"""The variables of a model and its optimizer, as named arrays."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import keras
import numpy as np

from orchestrator.core.errors import JobError
from orchestrator.core.tables.arrays import Array
from workers.task import Arrays
from workers.training.optimizers import unwrapped


class ModelState:
    """Variables are named by position: their paths change from build to build, and can repeat."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        groups = {"model": model.variables, "optimizer": model.optimizer.variables}
        self._variables = {
            f"{group}.{index}": variable
            for group, variables in groups.items()
            for index, variable in enumerate(variables)
        }

    def get(self) -> Arrays:
        return {name: _stored(variable) for name, variable in self._variables.items()}

    def set(self, arrays: Arrays) -> None:
        wanted = {name: tuple(variable.shape) for name, variable in self._variables.items()}
        if wanted != {name: array.shape for name, array in arrays.items()}:
            raise JobError(
                "the model that the function builds now has other variables than the run's. "
                "It must build the same model each time.",
                "model",
            )
        for name, variable in self._variables.items():
            variable.assign(arrays[name].view(variable.dtype))

    def not_finite(self, arrays: Arrays) -> str | None:
        """A trainable weight that holds NaN or infinity in `arrays`."""
        for name, variable in self._variables.items():
            is_weight = name.startswith("model.") and variable.trainable
            if is_weight and not np.isfinite(arrays[name].view(variable.dtype)).all():
                return str(variable.path)
        return None

    @contextmanager
    def finalized(self) -> Iterator[None]:
        """For a while, the weights that `fit` would end on: with `use_ema`, their averages."""
        optimizer, weights = self._model.optimizer, self._model.trainable_weights
        if not unwrapped(optimizer).use_ema:
            yield
            return
        before = [weight.numpy() for weight in weights]
        optimizer.finalize_variable_values(weights)
        try:
            yield
        finally:
            for weight, value in zip(weights, before, strict=True):
                weight.assign(value)


def _stored(variable: keras.Variable) -> Array:
    """safetensors needs C order, and its NumPy side has no bfloat16: that goes as its bits."""
    array = np.asarray(variable.numpy(), order="C")
    return array.view(np.uint16) if variable.dtype == "bfloat16" else array
