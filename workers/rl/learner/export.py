"""The policy as a plain Keras model, from raw observations to what the environment takes."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from orchestrator.formats.arrays import Array
from workers.rl import masks
from workers.rl.actions import Actions, Leaf, Scale
from workers.rl.agents import Agent
from workers.rl.distributions import legal_scores, score_table
from workers.rl.nesting import nested
from workers.rl.networks import Symbol, flatten
from workers.rl.spaces import CLIP, Normalizer, Part


def standalone(agent: Agent, weights: Array, normalizer: Normalizer) -> keras.Model:
    """The policy, with layers for `Observations.encode` and `Actions.for_environment`.

    It takes the observation, then a mask that is not part of it, then a recurrent policy's state.
    It returns the action, and then the next state.
    """
    observations = agent.blueprint.observations
    actions = agent.blueprint.actions
    mask_reader = agent.blueprint.masks
    agent.networks[agent.actor].assign(weights)
    history = (observations.history,) if observations.history > 1 else ()
    inputs = [
        keras.Input((*history, *p.shape), dtype=p.dtype, name=_name(p)) for p in observations.parts
    ]
    given = [observations.nested(inputs)]
    mask = None
    if mask_reader and mask_reader.source == masks.IN_OBSERVATION:
        mask_parts = [inputs[index] for index in mask_reader.observed_parts]
        latest = [part[:, -1] if history else part for part in mask_parts]
        mask = ops.concatenate([flatten(ops.cast(part, "float32")) for part in latest], axis=1)
    elif mask_reader:
        mask = keras.Input((actions.choices.options,), name=_unused("action_mask", inputs))
        given.append(mask)

    encoded = [_encoded(p, x, normalizer) for p, x in zip(observations.parts, inputs, strict=True)]
    if not agent.memory_size:
        action = _action(agent.policy(encoded, training=False), mask, actions)
        return keras.Model(given if len(given) > 1 else given[0], action, name="policy")
    state = keras.Input((agent.memory_size,), name=_unused("state", inputs))
    outputs, next_state = agent.policy([*encoded, state], training=False)
    return keras.Model(
        [*given, state], [_action(outputs, mask, actions), next_state], name="policy"
    )


def with_flat_outputs(policy: keras.Model) -> keras.Model:
    """A SavedModel's signature can return a list or a dict of tensors, but none inside another."""
    outputs = policy.output
    items = outputs.values() if isinstance(outputs, dict) else outputs
    if keras.tree.is_nested(outputs) and any(map(keras.tree.is_nested, items)):
        return keras.Model(policy.input, keras.tree.flatten(outputs), name=policy.name)
    return policy


def _unused(name: str, inputs: list[Symbol]) -> str:
    """That name, unless a key of the observation has it."""
    return _unused(f"{name}_", inputs) if any(each.name == name for each in inputs) else name


def _name(part: Part) -> str:
    """Keras wants the inputs in a dict named as their keys."""
    key = str(part.path[0]) if len(part.path) == 1 else ""
    return key if key and "/" not in key else part.name


def _encoded(part: Part, x: Symbol, normalizer: Normalizer) -> Symbol:
    if part.kind == "classes":
        return ops.one_hot(x - part.first, part.size)
    if part.name not in normalizer:
        return layers.Rescaling(1 / part.size)(x) if part.kind == "bytes" else x
    if part.kind == "bytes":
        x = ops.cast(x, "float32")
    if moments := normalizer[part.name]:
        x = ops.clip(_affine(x, *moments), -CLIP, CLIP)
    return x


def _action(outputs: Symbol, mask: Symbol | None, actions: Actions) -> Any:
    """For a Discrete, the scores. For any other space, the action as the environment takes it."""
    choices = actions.choices
    if actions.discrete:
        return legal_scores(outputs, choices, mask)
    options = ops.argmax(score_table(outputs, choices, mask), axis=2) if choices else None
    shift = choices.options - len(choices)  # from a stored action's columns to the outputs'
    items = []
    for leaf in actions.leaves:
        if leaf.scale:
            numbers = outputs[:, leaf.columns.start + shift : leaf.columns.stop + shift]
            items.append(_scaled(numbers, leaf, leaf.scale, actions.run_format))
        else:
            assert options is not None
            values = ops.add(ops.cast(options[:, leaf.columns], "int64"), leaf.first_options)
            items.append(
                ops.cast(ops.reshape(values, (-1, *leaf.space.shape)), leaf.space.dtype.name)
            )
    return nested(actions.space, items)


def _scaled(x: Symbol, leaf: Leaf, scale: Scale, run_format: int) -> Symbol:
    """Scale to a Box, in its dtype: a bound in float32 may lie outside the space."""
    dtype = "float32" if run_format == 1 else leaf.space.dtype.name
    precision = "float32" if dtype == "float32" else "float64"
    largest = np.finfo(precision).max  # a bound may be infinite, and a file can only hold numbers
    low, high = np.clip([scale.low, scale.high], -largest, largest).astype(precision)
    radius, centre = scale.radius.astype(precision), scale.centre.astype(precision)
    x = ops.add(ops.multiply(ops.cast(x, precision), radius), centre)
    x = ops.minimum(ops.maximum(x, low), high)
    if scale.whole.any():
        x = ops.round(x)
    x = layers.Reshape(leaf.space.shape, dtype=precision)(x)
    return x if dtype == precision else ops.cast(x, dtype)


def _affine(x: Symbol, mean: Array, deviation: Array) -> Symbol:
    layer = layers.Normalization(tuple(range(-mean.ndim, 0)) or None)
    y = layer(x)
    layer.set_weights([mean, deviation**2, np.array(0)])
    layer.finalize_state()
    return y
