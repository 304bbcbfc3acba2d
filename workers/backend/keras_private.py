"""Every private name of Keras that orch uses. A lint rule keeps them out of all other modules.

None is read with a default, so a version of Keras that has renamed one fails loudly.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend import Variable as TensorFlowVariable
from keras.src.backend import config
from keras.src.backend import random as backend_random
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope, in_stateless_scope
from keras.src.losses.loss import apply_mask
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random.seed_generator import draw_seed, global_seed_generator
from keras.src.saving import saving_lib
from keras.src.trainers.compile_utils import get_loss
from keras.src.utils.naming import to_snake_case

from workers.backend.patches import patched

__all__ = [
    "BaseOptimizer", "TensorFlowVariable", "apply_mask", "backend_random", "draw_seed",
    "get_keras_mask", "get_loss", "get_stateless_scope", "global_seed_generator",
    "in_stateless_scope", "set_keras_mask", "to_snake_case",
]  # fmt: skip

SEED_VARIABLE_NAME = "seed_generator_state"
BATCH_NORM_MOMENTS = "_moments"  # the method that computes a batch's mean and variance
CALLBACK_MODEL = "_model"  # the attribute in which a callback keeps its model
AFTER_BUILD = "_post_build"  # the method of a layer that runs once its `build` has


def has_global_seed_generator() -> bool:
    """Keras makes it on first use."""
    return global_state.get_global_attribute("global_seed_generator") is not None


def set_global_seed_generator(generator: keras.random.SeedGenerator) -> None:
    global_state.set_global_attribute("global_seed_generator", generator)


def get_logits(tensor: tf.Tensor) -> tf.Tensor | None:
    """What a softmax or a sigmoid was computed from. A cross-entropy uses that, if it is there."""
    return vars(tensor).get("_keras_logits")


def set_logits(tensor: tf.Tensor, logits: tf.Tensor) -> None:
    tensor._keras_logits = logits


# Layers and models


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """The layer itself, and every layer within it at any depth."""
    return list(layer._flatten_layers())


def direct_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """The variables that are not in a sublayer, in the order in which Keras saves them."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def own_trainable_variables(layer: keras.Layer) -> list[keras.Variable]:
    return list(layer._trainable_variables)


def call_takes_training(model: keras.Model) -> bool:
    return bool(model._call_has_training_arg)


def input_structure(model: Any) -> Any:
    """The symbolic inputs, nested as the model takes them. None if it states no inputs."""
    graph = _functional(model)
    return None if graph is None else graph._inputs_struct


def flat_inputs(model: Any) -> list[keras.KerasTensor] | None:
    graph = _functional(model)
    return None if graph is None else list(graph.inputs)


def _functional(model: Any) -> keras.Function | None:
    """The model's graph of layers, or None. A Sequential model has one once it is built."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph if isinstance(graph, keras.Function) else None


def outbound_nodes(tensor: keras.KerasTensor) -> list[Any]:
    """The calls that read any output of the operation that made this tensor."""
    return list(tensor._keras_history.operation._outbound_nodes)


def embedding_table(layer: keras.layers.Embedding) -> keras.Variable:
    return layer._embeddings


def set_embedding_table(layer: keras.layers.Embedding, table: keras.Variable) -> None:
    layer._embeddings = table


def stored_value(variable: keras.Variable) -> Any:
    """The underlying `tf.Variable`, even while a stateless scope overrides its value."""
    return variable._value


def initializer_seed(initializer: keras.Initializer) -> Any:
    """The seed that a random initializer was given, or None."""
    return initializer._init_seed


# What `compile` sets up


def compute_loss(
    model: keras.Model, x: Any, y: Any, y_pred: Any, weight: Any, training: bool
) -> Any:
    """Call `compute_loss`, which a user may have overridden with or without `training`."""
    return model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=weight, training=training)


def loss_tracker(model: keras.Model) -> keras.Metric:
    return model._loss_tracker


def loss_terms(model: keras.Model) -> list[Any]:
    """A named tuple with a `loss` field for each compiled loss. Empty until the loss is built."""
    if model._compile_loss is None:
        return []
    return list(model._compile_loss._flat_losses or [])


def set_loss_terms(model: keras.Model, terms: list[Any]) -> None:
    model._compile_loss._flat_losses = terms


def loss_term_trackers(model: keras.Model) -> list[keras.Metric]:
    """The metrics that report each loss term, in a model with several terms."""
    if model._compile_loss is None:
        return []
    return list(model._compile_loss.metrics)


def has_compiled_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """The arguments of `compile`, as they will be saved. A change to this dict is saved too."""
    arguments: dict[str, Any] = model._compile_config.config
    return arguments


# `fit`


def trainer_class() -> Any:
    """The base class of `keras.Model` that implements `fit`."""
    return next(kind for kind in keras.Model.__mro__[1:] if "fit" in vars(kind))


@contextmanager
def replacing_dataset(model: keras.Model, replace: Callable[[Any], Any]) -> Iterator[None]:
    """Have the model's next `fit` iterate over `replace(dataset)`, in place of its Dataset.

    Keras turns every kind of input into that Dataset. It shows it only to the method that builds a
    model under a `tf.distribute` strategy, which does nothing without one.
    """

    def intercept(iterator: Any) -> None:
        del vars(model)["_maybe_symbolic_build"]
        iterator._distributed_dataset = replace(iterator._distributed_dataset)

    vars(model)["_maybe_symbolic_build"] = intercept
    try:
        yield
    finally:
        vars(model).pop("_maybe_symbolic_build", None)


def has_strategy(model: keras.Model) -> bool:
    return model._distribute_strategy is not None


# Optimizers


def learning_rate_source(optimizer: keras.Optimizer) -> Any:
    """A variable, a schedule or a function. The public property gives only the current value."""
    return optimizer._learning_rate


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    return bool(optimizer._use_weight_decay(variable))


def adam_slots(adam: keras.optimizers.Adam, weight: tf.Variable) -> tuple[Any, Any]:
    """The first and the second moment of that weight."""
    index = adam._get_variable_index(weight)
    return adam._momentums[index], adam._velocities[index]


# Callbacks and settings


def saving_through_disk() -> AbstractContextManager[None]:
    """Inside, `model.save` writes the weights to a temporary file, and not first to memory."""
    return patched(saving_lib, "is_memory_sufficient", lambda model: False)


def choose_monitor_direction(callback: keras.callbacks.Callback) -> None:
    """Have a stock callback with `mode="auto"` decide now whether its metric should rise."""
    callback._set_monitor_op()


def configured_backend() -> tuple[str, str]:
    """The backend that `keras.json` asks for, and the path of that file."""
    path = config._config_path
    try:
        with open(path, encoding="utf-8") as file:
            return json.load(file).get("backend", "tensorflow"), path
    except (OSError, ValueError):  # Keras ignores such a file too
        return "tensorflow", path
