"""The Keras models that algorithms are made of."""

from __future__ import annotations

import copy
import inspect
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces
from keras import layers

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.spec.algorithms import ALGORITHMS, OffPolicy
from orchestrator.spec.job import Rl, Spec
from workers.backend import keras_private
from workers.rl.actions import Actions
from workers.rl.masks import MaskReader
from workers.rl.network_advice import misfits as misfits  # users' agents import it here
from workers.rl.spaces import IMAGE_SIDE, Observations, Part

Symbol: TypeAlias = keras.KerasTensor


class Network:
    """A model as a function of one flat vector. An update is then a few large operations.

    If it `has_training_mode`, the vector ends with the model's moving statistics, such as batch
    norm's. So they go wherever the weights go: to the targets, the policy and the checkpoints.
    """

    def __init__(self, inputs: Any, outputs: Any, has_training_mode: bool = False) -> None:
        self.model = keras.Model(inputs, outputs)
        self.has_training_mode = has_training_mode
        # Sizes divisible by 16 come first, since TensorFlow takes aligned slices without a copy.
        self.trainable = sorted(self.model.trainable_variables, key=lambda v: _size(v) % 16 > 0)
        self.statistics = _statistics(self.model) if has_training_mode else []
        self.seeds = _seeds(self.model) if has_training_mode else []
        self.variables = self.trainable + self.statistics
        self.trainable_size = sum(map(_size, self.trainable))
        *starts, self.size = accumulate(map(_size, self.variables), initial=0)
        self.starts = dict(zip(map(id, self.variables), starts, strict=True))  # in the flat vector

    def flat(self) -> Array:
        return np.concatenate([variable.numpy().reshape(-1) for variable in self.variables])

    def value(self, variable: keras.Variable, flat: Array) -> Array:
        """One variable's value within the flat vector."""
        start = self.starts[id(variable)]
        return flat[start : start + _size(variable)].reshape(variable.shape)

    def assign(self, flat: Array) -> None:
        for variable in self.variables:
            variable.assign(self.value(variable, flat))

    def pieces(self, flat: tf.Tensor) -> list[tf.Tensor]:
        """Split the flat vector into a tensor for each variable."""
        slices = (tf.slice(flat, [self.starts[id(v)]], [_size(v)]) for v in self.variables)
        return [tf.reshape(each, v.shape) for each, v in zip(slices, self.variables, strict=True)]

    def split(self, flat: tf.Tensor) -> list[tf.Tensor]:
        """The same as `pieces`, for taking a gradient with respect to the flat vector."""
        slices = tf.split(flat, [_size(variable) for variable in self.variables])
        return [tf.reshape(each, v.shape) for each, v in zip(slices, self.variables, strict=True)]

    def bound(self, pieces: list[tf.Tensor], model: Any = None) -> BoundNetwork:
        """A function that calls the model with the weights `pieces`, in inference mode.

        If `model` is given, it is called instead. It must be made of this network's layers.
        """
        return BoundNetwork(model or self.model, list(zip(self.variables, pieces, strict=True)))

    def bound_for_training(
        self, pieces: list[tf.Tensor], name: str, key: tf.Tensor
    ) -> BoundNetwork:
        """As `bound`, but in training mode if it has one. The integer `key` seeds its dropout."""
        values = list(zip(self.variables, pieces, strict=True))
        for index, seed in enumerate(self.seeds):
            own_key = zlib.crc32(f"{name} {index}".encode()) >> 2
            values.append((seed, tf.cast(tf.stack([key, own_key]), seed.dtype)))
        return BoundNetwork(self.model, values, self.has_training_mode)


class BoundNetwork:
    """A model, with tensors in place of its variables. Calls in training mode update those."""

    def __init__(
        self, model: keras.Model, values: list[tuple[keras.Variable, Any]], training: bool = False
    ) -> None:
        self._model = model
        self._values = values
        self._training = training

    def __call__(self, inputs: Any, part: Any = None, inference: bool = False) -> Any:
        """Call the model, or a `part` of it, in the mode it was bound in, or in `inference`."""
        training = self._training and not inference
        with keras.StatelessScope(self._values) as scope:
            outputs = (part or self._model)(inputs, training=training)
        if training:
            self._values = [(each, scope.get_current_value(each)) for each, _ in self._values]
        return outputs

    def value_of(self, variable: keras.Variable) -> tf.Tensor:
        return next(value for each, value in self._values if each is variable)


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
        inputs = [keras.Input(a.shape[1:], dtype=a.dtype.name) for a in self.observations.blank(1)]
        observed = [
            _as_image(p, x) if p.kind == "image" else x for p, x in zip(parts, inputs, strict=True)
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


def _statistics(model: keras.Model) -> list[keras.Variable]:
    """The weights that a call in training mode may move. A frozen layer's stay as they are."""
    frozen = {
        id(weight)
        for layer in keras_private.all_layers(model)
        if not layer.trainable and not keras_private.direct_sublayers(layer)
        for weight in layer.weights
    }
    floats = [each for each in model.non_trainable_weights if each.dtype == "float32"]
    return [each for each in floats if id(each) not in frozen]


def _seeds(model: keras.Model) -> list[keras.Variable]:
    """The states of the model's seed generators, and of the one that unseeded draws use."""
    own = [each for each in model.variables if each.name == keras_private.SEED_VARIABLE_NAME]
    return [*own, keras_private.global_seed_generator().state]


def _size(variable: keras.Variable) -> int:
    return math.prod(variable.shape)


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
