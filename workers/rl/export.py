"""The policy as a plain Keras model, from raw observations to what the environment takes."""

from __future__ import annotations

import keras
import numpy as np
from keras import layers, ops

from orchestrator.core.tables.arrays import Array
from workers.rl.agents import Agent
from workers.rl.networks import Symbol
from workers.rl.spaces import CLIP, Actions, Normalizer, Part


def standalone(agent: Agent, weights: Array, normalizer: Normalizer) -> keras.Model:
    """It does what `Observations.encode` and `Actions.for_environment` do."""
    observations, actions = agent.blueprint.observations, agent.blueprint.actions
    agent.networks[agent.actor].assign(weights)
    history = (observations.history,) if observations.history > 1 else ()
    inputs = [
        keras.Input((*history, *p.shape), dtype=p.dtype, name=_name(p)) for p in observations.parts
    ]
    outputs = agent.policy(
        [_encoded(p, x, normalizer) for p, x in zip(observations.parts, inputs, strict=True)]
    )
    outputs = outputs if actions.discrete else _scaled(outputs, actions)
    return keras.Model(observations.nested(inputs), outputs, name="policy")


def _name(part: Part) -> str:
    """Keras wants the inputs in a dict named as their keys."""
    key = str(part.path[0]) if len(part.path) == 1 else ""
    return key if key and "/" not in key else part.name


def _encoded(part: Part, x: Symbol, normalizer: Normalizer) -> Symbol:
    if part.kind == "classes":
        return ops.one_hot(x - part.first, part.size)
    if part.kind == "bytes":
        return layers.Rescaling(1 / part.size)(x)
    if part.name not in normalizer:
        return x
    mean, deviation = normalizer[part.name]
    return ops.clip(_affine(x, mean, deviation), -CLIP, CLIP)


def _scaled(x: Symbol, actions: Actions) -> Symbol:
    """A bound may be infinite, and a file can only hold numbers."""
    largest = np.finfo(np.float32).max
    low, high = (
        np.clip(bound, -largest, largest).tolist() for bound in (actions.low, actions.high)
    )
    x = layers.Rescaling(actions.radius.tolist(), actions.centre.tolist())(x)
    return layers.Reshape(actions.space.shape)(
        ops.minimum(ops.maximum(x, np.float32(low)), np.float32(high))
    )


def _affine(x: Symbol, mean: Array, deviation: Array) -> Symbol:
    layer = layers.Normalization(tuple(range(-mean.ndim, 0)) or None)
    y = layer(x)
    layer.set_weights([mean, deviation**2, np.array(0)])
    layer.finalize_state()
    return y
