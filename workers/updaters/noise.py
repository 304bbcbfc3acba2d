"""`train.gradient_noise`: Gaussian noise on the summed dense gradients, before they are clipped."""

from __future__ import annotations

from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from orchestrator.spec.job import Spec
from workers.backend.memory import on_host
from workers.comm.communicator import Partial
from workers.comm.layout import Layout
from workers.data.order import Stream, generator


class GradientNoise:
    def __init__(self, spec: Spec, optimizer: keras.Optimizer | None) -> None:
        self._deviation = spec.train.gradient_noise
        self._seed = spec.seed
        self._optimizer = optimizer

    def added(self, total: Partial, layout: Layout | None, step: int) -> Partial:
        """A stage with no layout has no gradients, or adds the noise in its own graph."""
        if not self._deviation or layout is None or self._optimizer is None:
            return total
        dense = np.array(on_host(total.dense))
        gradients = dense[layout.first_gradient :]
        deviation = float(self._optimizer.scale_loss(tf.constant(self._deviation)))
        random = generator(self._seed, Stream.GRADIENTS, step)
        gradients += deviation * random.standard_normal(len(gradients), dense.dtype)
        return replace(total, dense=dense)
