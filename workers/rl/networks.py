"""Building an algorithm's networks, from the built-in layers or on the user's `rl.network`."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import keras
import numpy as np
from gymnasium import spaces
from keras import layers

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError
from orchestrator.spec.algorithms import ALGORITHMS, OffPolicy
from orchestrator.spec.job import Spec
from orchestrator.spec.keys import Rl
from workers.backend import keras_private
from workers.rl.actions import Actions
from workers.rl.flat_network import Network as Network  # algorithms import it here
from workers.rl.masks import MaskReader
from workers.rl.network_advice import misfits as misfits  # users' agents import it here
from workers.rl.spaces import IMAGE_SIDE, Observations, Part

Symbol: TypeAlias = keras.KerasTensor


@dataclass(frozen=True)
class Blueprint:
    """The job's settings and spaces, and helpers from which an algorithm builds its networks."""

    spec: Spec
    rl: Rl
    hparams: Any
    observations: Observations
    actions: Actions
    load: Load
    masks: MaskReader | None = None  # if the environment has an action mask

    @property
    def run_format(self) -> int:
        return self.observations.run_format

    def network(self, inputs: Any, outputs: Any) -> Network:
        """A network, in which a user's batch norm and dropout act if the algorithm has replay.

        An on-policy algorithm needs learning to give the very probabilities that acting gave.
        """
        has_replay = issubclass(ALGORITHMS[self.rl.algorithm], OffPolicy)
        has_training_mode = bool(self.rl.network) and has_replay and self.run_format > 1
        return Network(inputs, outputs, has_training_mode)

    def torso(self) -> tuple[list[Symbol], Symbol]:
        """Inputs for the encoded observation, and one row of features made from them."""
        inputs, observed = self.inputs()
        return inputs, self.features(observed, self.user_network(observed))

    def inputs(self) -> tuple[list[Symbol], list[Symbol]]:
        """Inputs for the encoded observation, and the same with its images made ready."""
        parts = self.observations.parts
        examples = self.observations.blank(1)
        inputs = [keras.Input(each.shape[1:], dtype=each.dtype.name) for each in examples]
        observed = [
            _as_image(part, x) if part.kind == "image" else x
            for part, x in zip(parts, inputs, strict=True)
        ]
        return inputs, observed

    def features(self, observed: list[Symbol], user_network: keras.Layer | None) -> Symbol:
        if user_network is not None:
            return flatten(self._apply_user_network(user_network, observed))
        rows = [
            _nature_cnn(x) if part.kind == "image" else flatten(x)
            for part, x in zip(self.observations.parts, observed, strict=True)
        ]
        return rows[0] if len(rows) == 1 else layers.Concatenate()(rows)

    def critics(self, count: int) -> Network:
        """Q-functions of an observation and a continuous action, which share a torso."""
        inputs, features = self.torso()
        concatenate = layers.Concatenate()
        action = keras.Input(self.actions.shape)
        joined = concatenate([features, action])
        values = [keras.ops.squeeze(self.head(joined, 1), 1) for _ in range(count)]
        return self.network([*inputs, action], values)

    def head(
        self, x: Symbol, size: int, gain: float | None = None, activation: Any = None
    ) -> Symbol:
        """The hidden layers, and `size` outputs. With a `gain`, they start orthogonal."""
        return dense(self.hidden(x, orthogonal=gain is not None), size, activation, gain)

    def hidden(self, x: Symbol, orthogonal: bool = False) -> Symbol:
        for width in self.hparams.hidden:
            x = dense(x, width, self.hparams.activation, math.sqrt(2) if orthogonal else None)
        return x

    def user_network(self, observed: list[Symbol]) -> keras.Layer | None:
        """Call the function of `rl.network`, if the job has one."""
        if not self.rl.network:
            return None
        build = self.load(self.rl.network)
        given = {"hparams": self.spec.hparams, "observation_space": self._encoded_space(observed)}
        names = list(inspect.signature(build).parameters)
        keywords = {name: copy.deepcopy(given[name]) for name in names if name in given}
        # If the function has other names for its parameters, the arguments go by position.
        positional = []
        if len(keywords) < len(names[:2]):
            positional = list(copy.deepcopy(given).values())
            keywords = {}
        try:
            call = inspect.signature(build).bind(*positional, **keywords)
        except TypeError:
            message = "the function must take (hparams, observation_space). orch adds the heads."
            raise JobError(message, "rl.network") from None
        with self.explaining_inputs(observed):
            model = build(*call.args, **call.kwargs)
        if not isinstance(model, keras.Layer):
            message = f"the function must return a keras.Model, but it returned {model!r:.60}."
            raise JobError(message, "rl.network")
        if any(getattr(layer, "stateful", False) for layer in keras_private.all_layers(model)):
            raise JobError(
                "a layer with stateful=True would mix up the environments' episodes. Set "
                "rl.recurrent, and have the model take [observation, *states] and return "
                "[features, *next_states].",
                "rl.network",
            )
        return model

    @contextmanager
    def explaining_inputs(self, observed: list[Symbol]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            space = self._encoded_space(observed)
            error.add_note(f"rl.network is given observations as they are encoded: {space}")
            raise

    def _apply_user_network(self, model: keras.Layer, observed: list[Symbol]) -> Symbol:
        if len(getattr(model, "inputs", None) or ()) > len(observed):
            raise JobError(
                f"the model has {len(model.inputs)} inputs, and the observation has only "
                f"{len(observed)}. If the others are its state, set rl.recurrent.",
                "rl.network",
            )
        with self.explaining_inputs(observed):
            features = model(self.observations.nested(observed))
        if not isinstance(features, keras.KerasTensor):
            message = "the model must return one tensor of features. The algorithm adds its heads."
            raise JobError(message, "rl.network")
        return features

    def _encoded_space(self, observed: list[Symbol]) -> spaces.Space[Any]:
        parts = self.observations.parts
        bounds = [(-np.inf, np.inf) if part.kind == "numbers" else (0, 1) for part in parts]
        boxes = [spaces.Box(a, b, x.shape[1:]) for (a, b), x in zip(bounds, observed, strict=True)]
        space: spaces.Space[Any] = self.observations.nested(boxes, spaces.Dict, spaces.Tuple)
        return space


def dense(x: Symbol, size: int, activation: Any = None, gain: float | None = None) -> Symbol:
    initializer = (
        keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
        if gain is None
        else keras.initializers.Orthogonal(gain)
    )
    return layers.Dense(size, activation, kernel_initializer=initializer, dtype="float32")(x)


def flatten(x: Symbol) -> Symbol:
    return x if len(x.shape) == 2 else layers.Flatten()(x)


def _as_image(part: Part, x: Symbol) -> Symbol:
    """The image as [height, width, channels] from 0 to 1, with its history in the channels."""
    axes = range(1, len(x.shape))
    own = zip(axes[-len(part.shape) :], part.shape, strict=True)
    sides = [axis for axis, size in own if size >= IMAGE_SIDE]
    x = layers.Permute([*sides, *(axis for axis in axes if axis not in sides)])(x)
    x = layers.Reshape((*x.shape[1:3], math.prod(x.shape[3:])))(x)
    return layers.Rescaling(1 / part.size)(x)


def _nature_cnn(x: Symbol) -> Symbol:
    """The network of Mnih et al., 2015."""
    for filters, size, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
        x = layers.Conv2D(
            filters, size, stride, activation="relu", kernel_initializer="he_uniform"
        )(x)
    return layers.Dense(512, "relu", kernel_initializer="he_uniform")(layers.Flatten()(x))
