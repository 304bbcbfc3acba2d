"""The cross-entropy method: draw policies from a Gaussian, play them, and refit it to the best.

It takes no gradients, so it is its own feed and program. A step is a generation.
"""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np

from orchestrator.formats.arrays import Array
from orchestrator.protocols import Pace
from workers.backend.memory import on_host
from workers.comm.communicator import Communicator
from workers.comm.tree import share
from workers.data.order import Stream, generator
from workers.loop import take_step
from workers.protocols import Arrays, Program, Stage, StepResult
from workers.rl.agents import Agent, annealed
from workers.rl.learner.metrics import MetricMeans
from workers.rl.learner.simulators import Simulators
from workers.rl.learner.state import Experience, LearnerState
from workers.rl.messages import EpisodeRequest
from workers.rl.networks import Blueprint, Network
from workers.rl.simulator.episodes import seed_of
from workers.updaters.replicated import ReplicatedUpdate


def elite(scores: Array, part: float) -> Array:
    """The indices of the highest scores. A tie goes to the earlier one."""
    return np.argsort(-scores, kind="stable")[: math.ceil(part * len(scores))]


def refitted(members: Array) -> tuple[Array, Array]:
    """The mean and the deviation of [members, weights]."""
    return members.mean(0), members.std(0)


def widened(std: Array, extra: float) -> Array:
    """Without extra noise, the search closes in too early (Szita and Lőrincz, 2006)."""
    wider: Array = np.sqrt(std**2 + np.float32(extra) ** 2)
    return wider


class CEM(Agent):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        inputs, features = blueprint.torso()
        network = Network(inputs, blueprint.head(features, blueprint.actions.size))
        self.networks = {"policy": network}
        self.policy = network.model
        self.goals = {}


class Generations(Program[list[Arrays]]):
    def __init__(self, agent: Agent, state: LearnerState, simulators: Simulators) -> None:
        self._blueprint = agent.blueprint
        self._hparams = agent.hparams
        self._state = state
        self._simulators = simulators
        self.pace = Pace(units=self._hparams.population * self._hparams.rollout_steps)
        self.metric_sums = MetricMeans(["return_mean", "elite_return", "std"])
        state.learned["policy.std"] = np.full_like(state.weights, self._hparams.std)

    def stream(self, steps: range, exchange: Communicator) -> Generator[list[Arrays], None, None]:
        """Yield each learner's scores and observations. All candidates play the same episodes."""
        hparams = self._hparams
        parts = self._blueprint.observations.parts
        candidates = share(hparams.population, exchange.rank, exchange.size)
        for step in steps:
            seeds = dict.fromkeys(
                candidates, seed_of(self._blueprint.spec.seed, Stream.GENERATIONS, step, 0)
            )
            normalizer = self._state.experience.scales.normalizer
            watched = self._state.experience.scales.watched
            request = EpisodeRequest(
                seeds, hparams.rollout_steps, normalizer, again=True, watch=bool(watched)
            )
            outcomes = self._simulators.run_episodes(
                exchange.rank, request, self._candidate, self._blueprint.rl.envs
            )
            seen = {
                part.name: np.concatenate(
                    [np.zeros((0, *part.shape), part.dtype), *(o.frames[index] for o in outcomes)]
                )
                for index, part in enumerate(parts)
                if part.name in watched
            }
            yield exchange.all_gather(
                {"scores": np.array([np.mean(o.returns) for o in outcomes]), **seen}
            )

    def stages(self, step: int, batch: list[Arrays], communicator: Communicator) -> Iterator[Stage]:
        """The feed has gathered every learner's scores, so there is nothing left to sum."""
        scores = np.concatenate([each["scores"] for each in batch])
        yield Stage.of_total(scores, lambda _: self._refit(scores))

    def finish(self, step: int, batch: list[Arrays], metrics: Sequence[Array]) -> StepResult:
        (scores,) = metrics
        seen = {name: np.concatenate([each[name] for each in batch]) for name in batch[0]}
        before = self._state.experience
        after = replace(before, round=step + 1, scales=before.scales.updated(seen))
        best = elite(scores, self._hparams.elite_share)
        std = self._state.learned["policy.std"]
        sums = self.metric_sums.of(return_mean=scores, elite_return=scores[best], std=std)
        return StepResult(1, sums, interrupted=False, feedback=after)

    def learn(
        self, step: int, batches: list[Arrays], exchange: Communicator, interrupt: bool
    ) -> StepResult:
        """Take one generation outside the training loop. This is a released method."""
        return take_step(self, ReplicatedUpdate(), step, batches, exchange, interrupt)

    def commit(self, feedback: Experience) -> None:
        self._state.experience = feedback

    def _refit(self, scores: Array) -> None:
        best = elite(scores, self._hparams.elite_share)
        mean, std = refitted(np.stack([self._candidate(index) for index in best.tolist()]))
        self._state.learned = {"policy.weights": mean, "policy.std": std}

    def _candidate(self, index: int) -> Array:
        """Any learner can make any candidate, so only scores travel."""
        hparams = self._hparams
        generation = self._state.experience.round
        mean = self._state.weights
        extra = annealed(hparams.extra_std, 0, self.pace.units_at(generation), hparams.anneal_steps)
        random = generator(self._blueprint.spec.seed, Stream.POPULATION, generation, index)
        std = widened(on_host(self._state.learned["policy.std"]), extra)
        candidate: Array = mean + std * random.standard_normal(len(mean), np.float32)
        return candidate
