"""From observations to actions, in NumPy.

Every row is computed on its own, so its bits don't depend on which environments share a simulator.
By the time outputs become actions, the score of an illegal option is minus infinity.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from orchestrator.formats.arrays import Array
from workers.rl.actions import Actions, Choices

# Each layer's kernel, bias and activation. All are dense, but the first may be an `LSTM`.
Layers = list[tuple[Array, Array, str]]
LSTM = "lstm"
LOG_STD_RANGE = (-20.0, 2.0)  # of a Gaussian whose deviation is an output of the network


def forward(layers: Layers, encoded: list[Array]) -> Array:
    """Run the layers on each row separately: a matrix product's rounding depends on the batch.

    A recurrent policy's last input is its memory, and its outputs end with the next memory.
    """
    flat = [array.reshape(len(array), 1, -1) for array in encoded]
    x = flat[0] if len(flat) == 1 else np.concatenate(flat, axis=2)
    if layers[0][2] != LSTM:
        return _dense(layers, x)[:, 0]
    (kernel, bias, _), *heads = layers
    hidden, cell = _lstm(kernel, bias, x)
    return np.concatenate([_dense(heads, hidden), hidden, cell], axis=2)[:, 0]


def _dense(layers: Layers, x: Array) -> Array:
    for kernel, bias, activation in layers:
        x = x @ kernel + bias[..., None, :]
        if activation != "linear":
            x = np.tanh(x) if activation == "tanh" else np.maximum(x, 0)
    return x


def _lstm(kernel: Array, bias: Array, x: Array) -> tuple[Array, Array]:
    """Keras's `LSTMCell`, on the features, the hidden state and the cell state, side by side."""
    units = len(bias) // 4
    gates = x[..., :-units] @ kernel + bias
    sigmoids = 0.5 + 0.5 * np.tanh(0.5 * gates)  # which can't overflow
    admit, keep, _, emit = np.split(sigmoids, 4, axis=2)
    cell = keep * x[..., -units:] + admit * np.tanh(gates[..., 2 * units : 3 * units])
    return emit * np.tanh(cell), cell


def masked(outputs: Array, masks: Array | None) -> Array:
    """The outputs, with minus infinity as the score of each option that is not legal."""
    if masks is None:
        return outputs
    outputs = outputs.copy()
    outputs[:, : masks.shape[1]][~masks] = -np.inf
    return outputs


def greedy(outputs: Array, actions: Actions) -> Array:
    """The best option of each choice, and the numbers as they are."""
    choices = actions.choices
    if actions.discrete:
        return np.asarray(outputs.argmax(1))
    if not choices:
        return outputs
    return np.concatenate([choices.best(outputs), outputs[:, choices.options :]], axis=1)


def squashed_means(outputs: Array, actions: Actions) -> Array:
    """The greedy action of a `SquashedGaussian`."""
    return np.tanh(outputs[:, : actions.size])


class Exploration(Protocol):
    """How a simulator turns the policy's outputs into actions during training."""

    def noise(self, random: np.random.Generator, steps: int, actions: Actions) -> Array:
        """All the random numbers that one environment needs for a rollout, as [steps, ...]."""

    def act(self, outputs: Array, noise: Array, envs: Array) -> tuple[Array, Array | None]:
        """Return the actions, and their log-probabilities if the algorithm needs them."""


@dataclass(frozen=True)
class Uniform:
    """Uniformly random actions, for which no policy is run."""

    repeat: float = 0.0  # the probability of repeating the previous action

    def noise(self, random: np.random.Generator, steps: int, actions: Actions) -> Array:
        if actions.discrete:
            drawn: Array = random.integers(actions.size, size=steps)
        else:
            drawn = random.uniform(-1, 1, (steps, actions.size))
        is_new = random.random(steps) >= self.repeat
        last_new_step = np.maximum.accumulate(np.arange(steps) * is_new)
        return np.asarray(drawn[last_new_step])

    def act(self, outputs: Array, noise: Array, envs: Array) -> tuple[Array, None]:
        return noise, None


@dataclass(frozen=True)
class EpsilonGreedy:
    epsilons: Array  # by environment

    def noise(self, random: np.random.Generator, steps: int, actions: Actions) -> Array:
        return np.stack([random.random(steps), random.integers(actions.size, size=steps)], 1)

    def act(self, outputs: Array, noise: Array, envs: Array) -> tuple[Array, None]:
        explores = noise[:, 0] < self.epsilons[envs]
        return np.where(explores, noise[:, 1], outputs.argmax(1)), None


@dataclass(frozen=True, kw_only=True)
class UniformChoices(Uniform):
    """Each choice takes any of its legal options. It is given outputs of 0, with their masks."""

    choices: Choices

    def noise(self, random: np.random.Generator, steps: int, actions: Actions) -> Array:
        return random.random((steps, actions.size))

    def act(self, outputs: Array, noise: Array, envs: Array) -> tuple[Array, None]:
        return self.choices.best(outputs + noise), None


@dataclass(frozen=True)
class EpsilonGreedyChoices:
    """For several choices, or masks. An exploring step takes any legal option of each choice."""

    epsilons: Array  # by environment
    choices: Choices

    def noise(self, random: np.random.Generator, steps: int, actions: Actions) -> Array:
        return random.random((steps, 1 + actions.size))

    def act(self, outputs: Array, noise: Array, envs: Array) -> tuple[Array, None]:
        explores = noise[:, :1] < self.epsilons[envs, None]
        scores = np.where(explores & (outputs > -np.inf), noise[:, 1:], outputs)
        return self.choices.best(scores), None


@dataclass(frozen=True)
class Perturbed:
    """Gaussian noise on the policy's actions, correlated over time.

    Independent noise averages out, so it would hardly move a body that has momentum.
    """

    std: float
    correlation: float  # between consecutive steps of a rollout

    def noise(self, random: np.random.Generator, steps: int, actions: Actions) -> Array:
        noise = random.normal(0, self.std, (steps, actions.size))
        fresh = math.sqrt(1 - self.correlation**2)
        for step in range(1, steps):
            noise[step] = self.correlation * noise[step - 1] + fresh * noise[step]
        return noise

    def act(self, outputs: Array, noise: Array, envs: Array) -> tuple[Array, None]:
        return np.clip(outputs + noise, -1, 1), None


@dataclass(frozen=True)
class Categorical:
    """Samples from the softmax of the outputs, by the Gumbel-max trick."""

    def noise(self, random: np.random.Generator, steps: int, actions: Actions) -> Array:
        return random.gumbel(size=(steps, actions.size))

    def act(self, outputs: Array, noise: Array, envs: Array) -> tuple[Array, Array]:
        chosen = (outputs + noise).argmax(1)
        shifted = outputs - outputs.max(1, keepdims=True)
        return chosen, shifted[np.arange(len(chosen)), chosen] - np.log(np.exp(shifted).sum(1))


@dataclass(frozen=True)
class Gaussian:
    """Samples from a diagonal Gaussian whose means are the outputs."""

    log_std: Array

    def noise(self, random: np.random.Generator, steps: int, actions: Actions) -> Array:
        return random.normal(size=(steps, actions.size))

    def act(self, outputs: Array, noise: Array, envs: Array) -> tuple[Array, Array]:
        log_probs = (-0.5 * noise**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(1)
        return outputs + np.exp(self.log_std) * noise, log_probs


@dataclass(frozen=True)
class Factored:
    """Samples each choice as `Categorical` does, and any numbers as `Gaussian` does."""

    choices: Choices
    log_std: Array  # for each number

    def noise(self, random: np.random.Generator, steps: int, actions: Actions) -> Array:
        for_choices = random.gumbel(size=(steps, self.choices.options))
        return np.concatenate([for_choices, random.normal(size=(steps, actions.numbers))], axis=1)

    def act(self, outputs: Array, noise: Array, envs: Array) -> tuple[Array, Array]:
        rows = len(outputs)
        options = self.choices.options
        # With a row for each choice, this is `Categorical` again.
        scores = self.choices.table(outputs).reshape(rows * len(self.choices), -1)
        gumbels = self.choices.table(noise).reshape(scores.shape)
        chosen, choice_log_probs = Categorical().act(scores, gumbels, envs)
        numbers, number_log_probs = Gaussian(self.log_std).act(
            outputs[:, options:], noise[:, options:], envs
        )
        log_probs = choice_log_probs.reshape(rows, -1).sum(1) + number_log_probs
        return np.concatenate([chosen.reshape(rows, -1), numbers], axis=1), log_probs


@dataclass(frozen=True)
class SquashedGaussian:
    """The tanh of a Gaussian's sample. The outputs are its means, and then its log deviations."""

    def noise(self, random: np.random.Generator, steps: int, actions: Actions) -> Array:
        return random.normal(size=(steps, actions.size))

    def act(self, outputs: Array, noise: Array, envs: Array) -> tuple[Array, None]:
        means, log_std = np.split(outputs, 2, axis=1)
        return np.tanh(means + np.exp(np.clip(log_std, *LOG_STD_RANGE)) * noise), None
