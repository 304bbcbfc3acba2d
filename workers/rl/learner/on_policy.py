"""The feed of algorithms that learn from each round's own rollouts, and then drop them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
import tensorflow as tf

from orchestrator.formats.arrays import Array
from orchestrator.protocols import Pace
from workers.backend.graphs import Graph, Tensors, to_tensor
from workers.backend.memory import on_host
from workers.comm.communicator import Communicator
from workers.comm.tree import share
from workers.data.order import Stream, generator
from workers.protocols import Arrays
from workers.rl.agents import ActorCritic, Bound, rows_of
from workers.rl.learner.rounds import RoundBatches, RoundFeed, ShardLayout
from workers.rl.learner.simulators import Simulators
from workers.rl.learner.state import Experience, LearnerState
from workers.rl.returns import Steps
from workers.rl.rollouts import stacks_at, transitions

BLOCK = 256  # slots in each call of the graph that assesses them


class OnPolicy(RoundFeed):
    _agent: ActorCritic

    def __init__(self, agent: ActorCritic, state: LearnerState, simulators: Simulators) -> None:
        super().__init__(agent, state, simulators)
        steps = -(-self._hparams.epochs * self._units // self._batch_size)
        self.pace = Pace(steps, self._units)
        # What the policy acted on, besides the observation.
        self._mask_and_memory = [name for name in ("mask", "memory") if name in self.example()]

    def example(self) -> Arrays:
        example = self._blank(["before"], ["log_prob", "advantage", "target"], ["mask"])
        if self._agent.memory_size:
            rows = len(example["share"])
            example["memory"] = np.zeros((rows, self._agent.memory_size), np.float32)
            example["continues"] = np.zeros(rows, np.float32)
        return example

    def _round_batches(self, before: Experience, communicator: Communicator) -> RoundBatches:
        after, rollouts = self._begin_collecting(before, communicator)()
        slots = np.concatenate([rollout.slots for rollout in rollouts])
        history = self._rl.history
        starts = np.cumsum([0, *(len(each.slots) for each in rollouts[:-1])])
        by_rollout = [transitions(rollout.slots, history) for rollout in rollouts]
        at, goes_on = map(np.stack, zip(*by_rollout, strict=True))
        at += starts[:, None]

        values, log_probs = self._assess(slots, np.union1d(at - 1, at), after, communicator)
        discounts = self._hparams.gamma * ~slots["terminal"][at]
        steps = Steps(
            after.scales.rewards(slots["reward"][at]),
            values[at - 1],
            values[at],
            discounts,
            goes_on,
        )
        ratios = np.exp(log_probs[at - 1] - slots["log_prob"][at])
        advantages, targets = self._agent.estimates(steps, ratios)
        columns = {name: slots[name][at] for name in ("action", "log_prob")}
        columns |= {"advantage": advantages, "target": targets, "at": at - 1}
        columns = {
            name: array.reshape(at.size, *array.shape[2:]) for name, array in columns.items()
        }
        chunks = self._chunks(columns, slots, after, communicator.held)
        whole_round = partial(self._whole_round, columns, slots, after, communicator.held)
        samples = self._samples(after, rollouts)
        return RoundBatches(chunks, lambda errors: (after, samples), whole_round)

    def _chunks(
        self, columns: Arrays, slots: Array, after: Experience, held: range
    ) -> Iterator[Arrays]:
        """The batches of all epochs. Each epoch is shuffled anew, and a batch may span two."""
        random = generator(self._blueprint.spec.seed, Stream.MINIBATCHES, after.round)
        sequences = np.arange(self._units).reshape(-1, self._agent.sequence_steps)
        epochs = [
            sequences[random.permutation(len(sequences))] for _ in range(self._hparams.epochs)
        ]
        batches = np.resize(np.concatenate(epochs), (self.pace.steps, self._batch_size))
        for span in self.spans:
            rows = batches[span][:, self._layout.places[held]]
            yield self._layout.arrange(self._pick(rows, columns, slots, after), held)

    def _whole_round(
        self, columns: Arrays, slots: Array, after: Experience, held: range
    ) -> list[Arrays]:
        layout = ShardLayout(self._units, self._shards, self._agent.sequence_steps)
        batch = layout.arrange(self._pick(layout.places[held], columns, slots, after), held)
        return [
            {name: array[0, index] for name, array in batch.items()} for index in range(len(held))
        ]

    def _pick(self, rows: Array, columns: Arrays, slots: Array, after: Experience) -> Arrays:
        """Those rows of the round as flat columns, with what the policy acted on in each."""
        picked = {name: array[rows.reshape(-1)] for name, array in columns.items()}
        at = picked.pop("at")
        if self._agent.memory_size:
            picked["continues"] = (slots["age"][at] > 0).astype(np.float32)
        return picked | self._inputs(slots, at, after)

    def _inputs(self, slots: Array, at: Array, after: Experience) -> Arrays:
        observed = self._observed("before", stacks_at(slots, at, self._rl.history), after)
        return observed | {name: slots[name][at] for name in self._mask_and_memory}

    def _assess(
        self, slots: Array, places: Array, after: Experience, communicator: Communicator
    ) -> Array:
        """For each slot in `places`: its value, and the log-probability of the next action.

        The result has shape [2, slots]. The learners divide the work in blocks of a fixed size.
        """
        blocks = np.split(places, range(BLOCK, len(places), BLOCK))
        weights = [to_tensor(self._state.learned[f"{n}.weights"]) for n in self._agent.networks]
        found = [np.zeros((0, 2), np.float32)]
        for index in share(len(blocks), communicator.rank, communicator.size):
            inputs = self._inputs(slots, blocks[index], after)
            actions = slots["action"][(blocks[index] + 1) % len(slots)]
            found.append(on_host(self._assessing_graph(*weights, actions, *inputs.values())[0]))
        assessed = np.zeros((2, len(slots)))
        assessed[:, places] = communicator.all_gather_rows(np.concatenate(found)).T
        return assessed

    @cached_property
    def _assessing_graph(self) -> Graph:
        def assess(*tensors: tf.Tensor) -> Tensors:
            now: Bound = {
                name: network.bound(network.pieces(weights))
                for (name, network), weights in zip(networks.items(), tensors, strict=False)
            }
            rows = rows_of(dict(zip(names, tensors[len(networks) :], strict=True)))
            values, log_probs, _ = self._agent.assess(now, rows)
            return [tf.stack([values, log_probs], 1)]

        example = self.example()
        networks = self._agent.networks
        names = [
            "action",
            *(name for name in example if name.startswith("before")),
            *self._mask_and_memory,
        ]
        columns = [tf.TensorSpec((None, *example[n].shape[1:]), example[n].dtype) for n in names]
        return Graph(
            assess, [*(tf.TensorSpec([each.size]) for each in networks.values()), *columns]
        )
