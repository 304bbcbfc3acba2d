"""The recurrent core of a policy: the built-in LSTM or the user's own, and unrolling it in time.

A Keras cell takes and returns a list of **states**, which is the word that users see. Outside this
module they are packed in one flat vector, the policy's **memory**. It is all zeros at the start of
an episode. Elsewhere in `rl/`, `state` means what a learner keeps in a checkpoint.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from orchestrator.errors import JobError
from workers.rl.networks import Blueprint, Symbol, flatten

Cell = Callable[[list[tf.Tensor]], list[tf.Tensor]]

_CONTRACT = (
    "a recurrent network is a keras.Model(inputs, outputs) of one step, which takes [observation, "
    "*states] and returns [features, *next_states]"
)


@dataclass(frozen=True)
class Core:
    encoder: keras.Model  # the layers before the cell, which take all the steps at once
    cell: keras.Model  # from [*what the encoder gives, memory] to [features, memory]
    lstm: layers.LSTMCell | None = None  # the built-in cell's layer, for a simulator to run

    @property
    def memory_size(self) -> int:
        return int(self.cell.inputs[-1].shape[1])


def build_core(blueprint: Blueprint) -> Core:
    """The user's network, if it takes states. Otherwise the torso, and then an LSTM."""
    inputs, observed = blueprint.inputs()
    network = blueprint.user_network(observed)
    if network is not None and _takes_states(network, observed):
        return Core(keras.Model(inputs, observed), _user_cell(network, observed, blueprint))

    try:
        features = blueprint.features(observed, network)
    except Exception as error:
        error.add_note(f"rl.network was taken for a torso, with no state of its own: {_CONTRACT}.")
        raise
    lstm = layers.LSTMCell(blueprint.hparams.lstm_units, dtype="float32")
    step_input = keras.Input(features.shape[1:])
    memory = keras.Input((2 * lstm.units,))
    output, states = lstm(step_input, ops.split(memory, 2, axis=1))
    cell = keras.Model([step_input, memory], [output, ops.concatenate(states, axis=1)])
    return Core(keras.Model(inputs, features), cell, lstm)


def unroll(
    cell: Cell, inputs: list[tf.Tensor], memories: tf.Tensor, continues: tf.Tensor, steps: int
) -> tf.Tensor:
    """The cell's features for rows that form sequences of `steps` rows, one after another.

    A sequence starts from its first row's recorded memory. A row whose `continues` is 0 begins an
    episode, so it starts from zeros, and no gradient flows back across it.
    """

    def by_step(rows: tf.Tensor) -> list[tf.Tensor]:
        return list(tf.unstack(tf.reshape(rows, [-1, steps, *rows.shape[1:]]), axis=1))

    memory = by_step(memories)[0]
    features = []
    for kept, *step_inputs in zip(by_step(continues), *map(by_step, inputs), strict=True):
        output, memory = cell([*step_inputs, memory * kept[:, None]])
        features.append(output)
    return tf.reshape(tf.stack(features, 1), [-1, features[0].shape[1]])


def _takes_states(network: keras.Layer, observed: list[Symbol]) -> bool:
    """Only a functional model tells. Any other is taken for a torso."""
    inputs = getattr(network, "inputs", None) or ()
    outputs = getattr(network, "outputs", None) or ()
    return len(inputs) > len(observed) or len(outputs) > 1


def _user_cell(network: keras.Model, observed: list[Symbol], blueprint: Blueprint) -> keras.Model:
    """The user's network, with its states packed in one flat vector."""
    if not isinstance(network.input, list | tuple):
        raise JobError(f"{_CONTRACT}. Give its inputs as such a list.", "rl.network")
    observation_input, *state_inputs = network.input
    step_inputs = [keras.Input(each.shape[1:]) for each in observed]
    observation = _as_taken(blueprint.observations.nested(step_inputs), observation_input)
    states = keras.tree.flatten(state_inputs)
    shapes = [state.shape[1:] for state in states]
    features, *next_states = keras.tree.flatten(network.output)
    next_shapes = [state.shape[1:] for state in next_states]
    if next_shapes != shapes or any(None in shape for shape in shapes):
        raise JobError(
            f"{_CONTRACT}, with states of fixed shapes. This one takes states of {shapes}, and "
            f"returns features of {features.shape[1:]} and states of {next_shapes}.",
            "rl.network",
        )
    if any(state.dtype != "float32" for state in states):
        raise JobError("the states of a recurrent network must be float32.", "rl.network")

    ends = np.cumsum([math.prod(shape) for shape in shapes]).tolist()
    memory = keras.Input((ends[-1],))
    unpacked = [
        ops.reshape(memory[:, start:end], (-1, *shape))
        for start, end, shape in zip([0, *ends], ends, shapes, strict=False)
    ]
    given: list[Any] = [observation]
    given += keras.tree.pack_sequence_as(state_inputs, unpacked)
    with blueprint.explaining_inputs(observed):
        features, *next_states = keras.tree.flatten(network(type(network.input)(given)))
    next_memory = ops.concatenate([flatten(state) for state in next_states], axis=1)
    return keras.Model([*step_inputs, memory], [flatten(features), next_memory])


def _as_taken(observation: Any, taken: Any) -> Any:
    """The observation, if it fits the network's first input. That may leave out a Dict's keys."""
    if isinstance(observation, dict) and isinstance(taken, dict) and set(taken) <= set(observation):
        observation = {key: observation[key] for key in taken}
    if _ranks(observation) != _ranks(taken):
        raise JobError(
            f"{_CONTRACT}. An observation is one input, with no axis for time, and a Dict's is one "
            f"dict. It has the shape {_shapes(observation)}, but the first input has "
            f"{_shapes(taken)}.",
            "rl.network",
        )
    return observation


def _ranks(structure: Any) -> dict[Any, int]:
    return {path: len(each.shape) for path, each in keras.tree.flatten_with_path(structure)}


def _shapes(structure: Any) -> Any:
    return keras.tree.map_structure(lambda each: tuple(each.shape[1:]), structure)
