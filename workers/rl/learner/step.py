"""One training step of an agent, as two pure functions of flat tensors: gradient and update.

Both take the learned state (weights, optimizer slots and target networks), and then the step's row
of `rates`. Every gradient is taken at the weights that the step starts from, so the learners
exchange gradients once a step, however many networks there are. Where a network has moving
statistics, their place in its gradient holds their change, which is summed in the same way.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from workers.backend.graphs import Tensors
from workers.data.order import Stream, generator
from workers.protocols import Arrays
from workers.rl.agents import Agent, Bound, Rows, annealed, rows_of
from workers.rl.learner.optimizer import Optimizer

Named = dict[str, tf.Tensor]
_SEEDS = 2**24  # a step's seed is below this, so float32 holds it exactly


class Step:
    def __init__(self, agent: Agent, columns: list[str]) -> None:
        self._agent = agent
        self._hparams = agent.hparams
        self._columns = columns
        self._goals = agent.goals
        self._has_targets = hasattr(agent.hparams, "target_every")
        self._spec = agent.blueprint.spec
        self._optimizer = Optimizer(self._spec.train, agent.hparams)
        self._parts = ["weights", "mean", "square"]
        if self._has_targets:
            self._parts.append("target")
        self._without_goal = [name for name in agent.networks if name not in agent.goals]
        self._names = [f"{name}.{part}" for name in agent.goals for part in self._parts]
        self._names += [f"{name}.weights" for name in self._without_goal]
        goals = enumerate(agent.goals.values())
        # For each logged metric, the index of the goal that logs it.
        self.logged = {name: index for index, goal in goals for name in goal.logged}
        self.sizes = [*(agent.networks[n].size for n in agent.goals), len(self.logged)]

    @property
    def initial(self) -> Arrays:
        learned = []
        for name in self._goals:
            weights = self._agent.networks[name].flat()
            zeros = np.zeros_like(weights)
            learned += [weights, zeros, zeros + self._optimizer.first_square]
            if self._has_targets:
                learned.append(weights)
        learned += [self._agent.networks[name].flat() for name in self._without_goal]
        return dict(zip(self._names, learned, strict=True))

    def rates(self, steps: range, env_steps: int) -> Array:
        """A row of scalars for each step.

        A row holds each goal's step size and the target networks' tau, with -1 where no update is
        due. Then come the uncorrected learning rate, and the seed for noise.
        """
        hparams = self._hparams
        counts = np.array(steps) + 1
        lr = hparams.lr * annealed(1, hparams.lr_end, env_steps, hparams.anneal_steps)
        periods = [goal.every for goal in self._goals.values()]
        rates = [self._optimizer.rates(lr, np.maximum(1, counts // every)) for every in periods]
        if self._has_targets:
            periods.append(hparams.target_every)
            rates.append(np.full(len(steps), hparams.tau))
        due = np.where(counts[:, None] % periods, -1, np.stack(rates, 1))
        random = generator(self._spec.seed, Stream.GRADIENTS, steps.start)
        seeds = random.integers(_SEEDS, size=len(steps))
        return np.column_stack([due, np.full(len(steps), lr), seeds]).astype(np.float32)

    def gradient(self, *tensors: tf.Tensor) -> Tensors:
        """One shard's part of each gradient and of the logged means, and its TD errors."""
        learned, rates, columns = self._unpack(tensors)
        rows = rows_of(dict(zip(self._columns, columns, strict=True)))
        results = []
        for index, (name, goal) in enumerate(self._goals.items()):
            idle = [tf.zeros(self.sizes[index]), tf.zeros(len(goal.logged)), rows.share]
            compute = partial(self._goal_gradient, name, learned, rows, rates[-1])
            results.append(_if_due(goal.every, rates[index], compute, idle))
        gradients, logged, errors = zip(*results, strict=True)
        return [*gradients, tf.concat(logged, 0), errors[0]]

    def update(self, *tensors: tf.Tensor) -> Tensors:
        """Apply the gradients, and return the new learned state."""
        hparams = self._hparams
        learned, rates, gradients = self._unpack(tensors)
        tau, lr, seed = rates[-3:]

        def update_if_due(
            keys: list[str], every: int, rate: tf.Tensor, compute: Callable[..., Tensors]
        ) -> None:
            current = [learned[key] for key in keys]
            updated = _if_due(every, rate, lambda: compute(*current), current)
            learned.update(zip(keys, updated, strict=True))

        def move_targets(*targets: tf.Tensor) -> Tensors:
            pairs = zip((learned[f"{name}.weights"] for name in self._goals), targets, strict=True)
            return [new if hparams.tau == 1 else old + tau * (new - old) for new, old in pairs]

        for (name, goal), gradient, rate in zip(
            self._goals.items(), gradients, rates, strict=False
        ):
            step = partial(self._optimizer_step, name, gradient, rate, lr, seed)
            update_if_due([f"{name}.{part}" for part in self._parts[:3]], goal.every, rate, step)
        if self._has_targets:
            update_if_due(
                [f"{n}.target" for n in self._goals], hparams.target_every, tau, move_targets
            )
        return list(learned.values())

    def _optimizer_step(
        self,
        name: str,
        gradient: tf.Tensor,
        rate: tf.Tensor,
        lr: tf.Tensor,
        seed: tf.Tensor,
        *current: tf.Tensor,
    ) -> Tensors:
        """One network's new weights and slots. The optimizer never sees its moving statistics."""
        network = self._agent.networks[name]
        end = network.trainable_size

        def optimized(gradient: tf.Tensor, *vectors: tf.Tensor) -> Tensors:
            noisy = _add_noise(
                gradient, self._spec.train.gradient_noise, seed, f"gradient of {name}"
            )
            weights, mean, square = vectors
            return self._optimizer.step(weights, mean, square, noisy, rate, lr)

        if not network.statistics:
            return optimized(gradient, *current)
        heads = optimized(gradient[:end], *(vector[:end] for vector in current))
        weights, mean, square = (vector[end:] for vector in current)
        tails = [weights + gradient[end:], mean, square]
        return [tf.concat(pair, 0) for pair in zip(heads, tails, strict=True)]

    def _goal_gradient(self, name: str, learned: Named, rows: Rows, seed: tf.Tensor) -> Tensors:
        """One goal's flat gradient, logged means and TD errors."""
        goal = self._goals[name]
        pieces = self._pieces(learned, "weights")
        network = self._agent.networks[name]
        statistics = pieces[name][len(network.trainable) :]
        weights = [
            _add_noise(piece, self._spec.train.weight_noise, seed, f"{name} {index}")
            if piece.ndim > 1
            else piece
            for index, piece in enumerate(pieces[name][: len(network.trainable)])
        ]
        # TensorFlow adds gradients in the order of their operations' names. So a new operation
        # needs a scope of its own, or it would renumber the others and change old runs' bits.
        with tf.name_scope("seeds"):
            key = tf.cast(seed, tf.int64) + tf.cast(rows.shard[0], tf.int64) * _SEEDS
            learning = network.bound_for_training([*weights, *statistics], name, key)
        targets = self._bind(self._pieces(learned, "target")) if self._has_targets else {}
        terms = goal.terms(self._bind(pieces) | {name: learning}, targets, rows)

        by_row = tf.stack([terms.loss, *(terms.logged[each] for each in goal.logged[1:])])
        gradients = tf.gradients(terms.loss, weights, rows.share, unconnected_gradients="zero")
        changes = [
            (learning.value_of(variable) - before) * tf.reduce_sum(rows.share)
            for variable, before in zip(network.statistics, statistics, strict=True)
        ]
        gradient = tf.concat([tf.reshape(each, [-1]) for each in [*gradients, *changes]], 0)
        errors = tf.zeros_like(rows.share) if terms.errors is None else terms.errors
        return [gradient, tf.reduce_sum(by_row * rows.share, 1), errors]

    def _unpack(self, tensors: tuple[tf.Tensor, ...]) -> tuple[Named, Tensors, Tensors]:
        rates, *rest = tensors[len(self._names) :]
        return dict(zip(self._names, tensors, strict=False)), tf.unstack(rates), rest

    def _pieces(self, learned: Named, part: str) -> dict[str, Tensors]:
        return {n: net.pieces(learned[f"{n}.{part}"]) for n, net in self._agent.networks.items()}

    def _bind(self, pieces: dict[str, Tensors]) -> Bound:
        return {name: net.bound(pieces[name]) for name, net in self._agent.networks.items()}


def _add_noise(values: tf.Tensor, deviation: float | None, seed: tf.Tensor, use: str) -> tf.Tensor:
    if not deviation:
        return values
    key = tf.stack([tf.cast(seed, tf.int64), zlib.crc32(use.encode())])
    return values + tf.random.stateless_normal(values.shape, key, stddev=deviation)


def _if_due(every: int, rate: tf.Tensor, then: Callable[[], Tensors], idle: Tensors) -> Tensors:
    """Run `then` if the update is due, which a negative rate denies. Otherwise give `idle`."""
    return then() if every == 1 else tf.nest.flatten(tf.cond(rate >= 0, then, lambda: idle))
