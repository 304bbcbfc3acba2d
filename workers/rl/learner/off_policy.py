"""The feed of algorithms that learn from replay.

Replay servers store the experience, but the learners make every random draw. So the batches don't
depend on the number of servers, and a round that is repeated samples the same transitions.

The simulators play a round while the learners take its steps. So its rollouts wait in the learners'
state, and reach replay when the next round begins. No timing has a part in that.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.protocols import Pace
from orchestrator.text import gib
from workers.comm.communicator import Communicator
from workers.data.order import Stream, generator
from workers.protocols import Arrays
from workers.rl.agents import Agent, annealed
from workers.rl.learner.rounds import RoundBatches, RoundFeed, Samples
from workers.rl.learner.simulators import Simulators
from workers.rl.learner.state import Experience, LearnerState
from workers.rl.replay.buffer import draws, importance, priorities
from workers.rl.rollouts import Rollout

_AS_SAMPLED = ("action", "discount", "next_mask")  # the columns that need no encoding


class OffPolicy(RoundFeed):
    LOGGED = (*RoundFeed.LOGGED, "replay_fill")

    def __init__(self, agent: Agent, state: LearnerState, simulators: Simulators) -> None:
        super().__init__(agent, state, simulators)
        self._services = simulators.services
        self._memory_checked = False
        self._servers = self._blueprint.spec.cluster.replay_shards or 1
        self._warm_up = -(-self._hparams.warm_up // self._units)  # rounds of acting at random
        steps = max(1, round(self._hparams.updates_per_step * self._units))
        self.pace = Pace(steps, self._units, self._warm_up * self._units)
        # With no warm-up, the first round has only its own rollouts to learn from.
        can_overlap = self._warm_up > 0 and self._blueprint.run_format > 1
        self._overlaps = can_overlap and self._rl.overlap is not False

    def example(self) -> Arrays:
        return self._blank(["before", "after"], ["reward", "discount", "importance"], ["next_mask"])

    def _round_batches(self, before: Experience, communicator: Communicator) -> RoundBatches | None:
        if not self._memory_checked:
            self._check_memory()
            self._memory_checked = True
        if before.round == 0:
            warmed_up = self._fill_replay(before, communicator)
            if warmed_up is None:
                return None
            before = warmed_up
        wait = self._begin_collecting(before, communicator)
        collected = None if self._overlaps else wait()
        now, arriving = collected or (before, list(before.waiting))
        totals, sizes = self._advance(self._warm_up + now.round, now, arriving, communicator)

        random = generator(self._blueprint.spec.seed, Stream.MINIBATCHES, now.round)
        envs, offsets = draws(totals, random.random((self.pace.steps, self._batch_size)))
        places: list[Array] = []

        def conclude(errors: Array) -> tuple[Experience, Samples]:
            after, rollouts = collected or wait()
            if self._overlaps:
                after = replace(after, waiting=tuple(rollouts))
            if self._hparams.prioritized:
                all_errors = self._gather_batches(errors, communicator)
                new = priorities(all_errors, self._hparams.priority_alpha)
                feedback = np.stack([envs, np.concatenate(places), new]).reshape(3, -1)
                after = replace(after, feedback=feedback, top=max(after.top, float(new.max())))
            fill = min(1, sizes.sum() / self._hparams.replay_size)
            return after, self._samples(after, rollouts) | {"replay_fill": fill}

        return RoundBatches(self._chunks(envs, offsets, places, now, communicator), conclude)

    def _fill_replay(self, now: Experience, communicator: Communicator) -> Experience | None:
        """The warm-up. It may be long, so it can be interrupted, and then starts over."""
        for turn in range(self._warm_up):
            interrupted = np.array([int(self._services.interrupted())])
            if communicator.all_gather_rows(interrupted).any():
                return None
            done = turn * self._units
            self._services.note(f"filling replay: {done:,} of {self.pace.lead:,} steps")
            now, rollouts = self._begin_collecting(now, communicator, self._agent.warming_up)()
            self._advance(turn, now, rollouts, communicator)
        return now

    def _check_memory(self) -> None:
        blueprint = self._blueprint
        size = self._hparams.replay_size
        slot_bytes = self._agent.slot_type.itemsize
        # A sum tree takes up to 32 bytes a frame, and a checkpoint copies the frames that are new.
        unsaved = min(size, blueprint.spec.checkpoint.every or size)
        total = size * (slot_bytes + 32) + unsaved * slot_bytes
        needs = dict.fromkeys(range(self._servers), total / self._servers)
        if problem := self._services["replay"].memory_problem(needs):
            raise JobError(
                f"full replay takes {gib(total)}, at {slot_bytes:,} bytes a frame. {problem} "
                "Lower this, or spread replay over more nodes with cluster.replay_shards.",
                "hparams.replay_size",
            )

    def _advance(
        self, turn: int, now: Experience, rollouts: list[Rollout], communicator: Communicator
    ) -> Array:
        """Add the rollouts to replay. Returns each environment's total priority, and its size."""
        slots: dict[int, list[Array]] = {env: [] for env in range(self._rl.envs)}
        for each in rollouts:
            slots[each.env].append(each.slots)
        calls = {
            server: (
                turn,
                {env: slots[env] for env in slots if env % self._servers == server},
                now.feedback,
                now.top,
            )
            for server in range(communicator.rank, self._servers, communicator.size)
        }
        found = np.zeros((1, self._rl.envs, 2))
        for answer in self._services["replay"].ask("advance", calls).values():
            found[0, list(answer)] = list(answer.values())
        # Only one learner has a value for each environment, so the sum is exact.
        totals: Array = communicator.all_gather_rows(found).sum(0).T
        return totals

    def _chunks(
        self,
        envs: Array,
        offsets: Array,
        places: list[Array],
        now: Experience,
        communicator: Communicator,
    ) -> Iterator[Arrays]:
        """Sample the batches, a chunk at a time. Appends the sampled slots' indices to `places`."""
        hparams = self._hparams
        own_rows = self._layout.places[communicator.held]
        beta = annealed(hparams.priority_beta, 1, self._env_steps(now), hparams.anneal_steps)
        random = generator(self._blueprint.spec.seed, Stream.NOISE, now.round)
        for span in self.spans:
            found = self._sample(
                envs[span][:, own_rows].reshape(-1), offsets[span][:, own_rows].reshape(-1)
            )
            shape = envs[span].shape
            weights = np.ones(shape)
            if hparams.prioritized:
                place = found["place"].reshape(-1, *own_rows.shape)
                priority = found["priority"].reshape(-1, *own_rows.shape)
                places.append(self._gather_batches(place, communicator))
                weights = importance(self._gather_batches(priority, communicator), beta)
            whole_batches = self._agent.noise(random, shape) | {"importance": weights}
            columns = {
                name: array[:, own_rows].reshape(-1, *array.shape[2:])
                for name, array in whole_batches.items()
            }
            for name in "before", "after":
                stacks = [array for key, array in found.items() if key.startswith(name)]
                columns |= self._observed(name, stacks, now)
            columns |= {name: found[name] for name in _AS_SAMPLED if name in found}
            columns["reward"] = now.scales.rewards(found["reward"])
            yield self._layout.arrange(columns, communicator.held)

    def _sample(self, envs: Array, offsets: Array) -> Arrays:
        """Fetch the transitions from their servers, and return them in the order asked for."""
        if self._servers == 1:
            return dict(self._services["replay"].ask("sample", {0: (envs, offsets)})[0])
        servers = envs % self._servers
        rows = {server: servers == server for server in np.unique(servers).tolist()}
        calls = {server: (envs[mask], offsets[mask]) for server, mask in rows.items()}
        answers = list(self._services["replay"].ask("sample", calls).values())
        original_order = np.argsort(np.argsort(servers, kind="stable"))
        return {
            name: np.concatenate([each[name] for each in answers])[original_order]
            for name in answers[0]
        }

    def _gather_batches(self, held: Array, communicator: Communicator) -> Array:
        """All-gather each learner's [steps, shards, rows] into [steps, batch]."""
        by_shard = np.ascontiguousarray(held.swapaxes(0, 1))
        gathered = communicator.all_gather_rows(by_shard).swapaxes(0, 1)
        return gathered.reshape(len(held), -1)[:, : self._batch_size]
