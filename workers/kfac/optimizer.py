"""K-FAC's update of the weights, and its state in checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.spec.kfac import KEY, Kfac
from workers.backend import optimizers
from workers.backend.fused import fused_adam
from workers.backend.weights import dtype_of
from workers.kfac.blocks import Block
from workers.kfac.curvature import Factors, preconditioned
from workers.programs.variables import copy_on_write
from workers.protocols import Arrays, SavedArrays


class KfacOptimizer:
    """Hands the blocks' natural gradients to the model's own optimizer, which is Keras's SGD.

    So schedules and callbacks find the learning rate where they expect it, and `model.keras` loads
    without orch. A second Keras optimizer updates the weights that are in no block.
    """

    def __init__(self, model: keras.Model, blocks: Sequence[Block], settings: Kfac) -> None:
        self._sgd = model.optimizer
        self._blocks = blocks
        self._settings = settings
        self._dtype = dtype = dtype_of(model)
        self.shapes = [shape for block in blocks for shape in block.factor_shapes]
        self.factors = Factors(0, 0.0, [np.zeros(shape, dtype) for shape in self.shapes])
        self._inverses = [tf.Variable(tf.zeros(shape, dtype), False) for shape in self.shapes]
        self._bound = tf.Variable(tf.zeros((), dtype), False)

        in_blocks = {id(weight) for block in blocks for weight in block.weights}
        self._other_weights = [w for w in model.trainable_weights if id(w) not in in_blocks]
        self.others = self._optimizer_of_others()
        self.others.build(self._other_weights)

    def set_inverses(self, inverses: Sequence[Array]) -> None:
        for variable, inverse in zip(self._inverses, inverses, strict=True):
            variable.assign(inverse)

    def set_factors(self, factors: Factors) -> None:
        self.factors = factors
        self._bound.assign(self._settings.max_step_norm * factors.loss**0.5)

    def apply(self, gradients: dict[int, Any]) -> None:
        """This is traced. `gradients` are by the ids of their weights."""
        weights, directions, squared_norms = [], [], []
        for block, of_inputs, of_outputs in zip(
            self._blocks, self._inverses[::2], self._inverses[1::2], strict=True
        ):
            gradient = block.as_matrix([self._dense(gradients, each) for each in block.weights])
            natural = preconditioned(gradient, of_inputs, of_outputs)
            shortening = self._within(tf.norm(natural), self._longest_change(block))
            natural *= shortening
            squared_norms.append(shortening * tf.reduce_sum(natural * gradient))
            weights += block.weights
            directions += block.as_weights(natural)
        fisher_norm = tf.sqrt(tf.maximum(tf.add_n(squared_norms), 0))
        scale = self._within(fisher_norm, self._bound)
        self._sgd.apply([scale * direction for direction in directions], weights)

        if reached := [weight for weight in self._other_weights if id(weight) in gradients]:
            with fused_adam(self.others):
                self.others.apply([gradients[id(weight)] for weight in reached], reached)

    def _within(self, norm: tf.Tensor, bound: Any) -> tf.Tensor:
        """The scale that keeps a step within a bound, given the norm of its direction.

        The step is taken at the job's own learning rate, so a schedule scales bounded steps too.
        """
        length = self._settings.learning_rate * norm
        return tf.where(length > bound, bound / length, 1)

    def _longest_change(self, block: Block) -> tf.Tensor:
        """A layer that hardly affects the outputs has little curvature, and would otherwise leap.

        Weights of zero must be able to move, so they count as if each unit's had a norm of 1.
        """
        kernel = tf.cast(block.layer.kernel, self._dtype)
        return self._settings.max_layer_change * tf.maximum(
            tf.norm(kernel), kernel.shape[-1] ** 0.5
        )

    # The state

    @property
    def variables(self) -> dict[str, tf.Variable]:
        named = {"kfac.bound": self._bound}
        named |= {f"kfac.inverse.{i}": each for i, each in enumerate(self._inverses)}
        return named | {f"kfac.others.{i}": v.value for i, v in enumerate(self.others.variables)}

    def get(self) -> Arrays:
        factors = self.factors
        arrays = {"kfac.batches": np.array(factors.batches), "kfac.loss": np.array(factors.loss)}
        arrays |= {f"kfac.factor.{i}": each for i, each in enumerate(factors.arrays)}
        return arrays | {name: copy_on_write(each) for name, each in self.variables.items()}

    def set(self, arrays: SavedArrays) -> None:
        factors = [np.array(arrays[f"kfac.factor.{i}"]) for i in range(len(self.shapes))]
        self.factors = Factors(int(arrays["kfac.batches"]), float(arrays["kfac.loss"]), factors)
        for name, variable in self.variables.items():
            variable.assign(arrays[name])

    def _dense(self, gradients: dict[int, Any], weight: keras.Variable) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(gradients[id(weight)]), self._dtype)

    def _optimizer_of_others(self) -> keras.Optimizer:
        """The optimizer of the weights in no block. Its rate follows K-FAC's, at a fixed ratio."""
        given, key = self._settings.others, f"{KEY}.others"
        if isinstance(given.get("learning_rate"), dict):
            raise JobError(
                "give a number. train.schedule moves both rates.", f"{key}.learning_rate"
            )
        ratio = float(optimizers.named(given, key).learning_rate) / self._settings.learning_rate
        following = {"learning_rate": lambda: ratio * self._sgd.learning_rate}
        return optimizers.named({"weight_decay": self._sgd.weight_decay} | given | following, key)
