"""The task of an RL job: an algorithm, its simulators, and perhaps replay."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.formats.pretrained import Pretrained
from orchestrator.protocols import ExportTarget, Metrics, Score, Setup, TaskInfo
from workers.backend.weights import parameters
from workers.comm.communicator import Communicator
from workers.features.evaluation import Evaluation
from workers.features.export import as_files, unsavable
from workers.features.schedules import Schedules
from workers.protocols import Arrays, ExportedModel, Feed, Program
from workers.rl.advice import codes_for_network
from workers.rl.agents import Agent
from workers.rl.algorithms import a3c, cem, dqn, ppo, sac, td3, trpo
from workers.rl.environments import Environments
from workers.rl.learner.evaluation import MAX_EPISODE_STEPS, Evaluator
from workers.rl.learner.export import standalone, with_flat_outputs
from workers.rl.learner.hparams import ScheduledHparams
from workers.rl.learner.inference import PolicyInference
from workers.rl.learner.off_policy import OffPolicy
from workers.rl.learner.on_policy import OnPolicy
from workers.rl.learner.program import GradientProgram
from workers.rl.learner.simulators import Simulators
from workers.rl.learner.state import LearnerState
from workers.rl.learner.weights import AgentWeights
from workers.rl.network_advice import misfits
from workers.rl.networks import Blueprint
from workers.rl.normalization import RETURN, RunningStats
from workers.services import Services
from workers.tasks.base import Task


@dataclass(frozen=True)
class Algorithm:
    """The parts of an algorithm. Its hyperparameters are in `orchestrator/spec/algorithms.py`."""

    agent: type[Agent]
    feed: Callable[..., Any]
    program: Callable[..., Any] = GradientProgram


ALGORITHMS = {
    "a3c": Algorithm(a3c.A3C, OnPolicy),
    "cem": Algorithm(cem.CEM, cem.Generations, lambda agent, state, feed: feed),
    "ddpg": Algorithm(td3.TD3, OffPolicy),
    "dqn": Algorithm(dqn.DQN, OffPolicy),
    "ppo": Algorithm(ppo.PPO, OnPolicy),
    "sac": Algorithm(sac.SAC, OffPolicy),
    "td3": Algorithm(td3.TD3, OffPolicy),
    "trpo": Algorithm(trpo.TRPO, OnPolicy, trpo.TrustRegionProgram),
}


class RlTask(Task):
    model_lacks = "the scaling of its observations and actions"

    def __init__(
        self, setup: Setup, load: Load, services: Services, note: Callable[[str], None]
    ) -> None:
        super().__init__(setup, load)
        spec = setup.spec
        assert spec.rl
        note("building the networks")
        environments = Environments(spec, load, setup.run_format)
        algorithm = ALGORITHMS[spec.rl.algorithm]
        agent_class = algorithm.agent
        if spec.rl.agent:
            agent_class = _checked_subclass(load(spec.rl.agent), agent_class)
        self.schedules = Schedules(spec, load, steps_per_epoch=0)
        hparams = ScheduledHparams(spec, self.schedules)
        keras.backend.clear_session(free_memory=False)  # so that layers get the same names
        keras.utils.set_random_seed(spec.seed)
        spaces = environments.observations, environments.actions
        blueprint = Blueprint(spec, spec.rl, hparams, *spaces, load, environments.masks)
        self._agent = agent_class(blueprint)
        self._inference = PolicyInference(self._agent)
        self._simulators = Simulators(services, self._inference, spec.cluster.simulators or 1)
        self._time_limit = spec.eval.max_steps or environments.time_limit

        self._state = LearnerState(self._agent, RunningStats.initial(environments))
        self._feed = algorithm.feed(self._agent, self._state, self._simulators)
        self._program = algorithm.program(self._agent, self._state, self._feed)
        self._evaluator = Evaluator(
            setup, self._agent, self._state, self._simulators, self._time_limit
        )
        self.weights = AgentWeights(self._agent, self._state)
        self.metric_count = self._program.metric_sums.size
        self.pace = self._feed.pace

    def info(self) -> TaskInfo:
        if self._setup.purpose != "train":
            return TaskInfo(pace=self.pace)
        if isinstance(self._program, GradientProgram):
            self._program.warm_up(self._setup.has_peers)
        caveats = [] if self._inference.local else self._inference.graph.caveats()
        if self._agent.blueprint.rl.mode == "async":
            caveats.append("in async mode, what is learned depends on timing. Set rl.mode to sync.")
        warnings = [*self._misfits(), *unsavable(self._agent.policy).values()]
        if not self._time_limit:
            warnings.append(
                "the environment has no TimeLimit, so an evaluation cuts episodes at "
                f"{MAX_EPISODE_STEPS:,} steps. Set eval.max_steps to choose."
            )
        networks = self._agent.networks.values()
        return TaskInfo(
            pace=self.pace,
            metrics=[*self._evaluator.metric_names, "env_steps"],
            caveats=caveats,
            warnings=warnings,
            parameters=[each for network in networks for each in parameters(network.model)],
        )

    # Training

    @property
    def feed(self) -> Feed[Any]:
        feed: Feed[Any] = self._feed
        return feed

    @property
    def program(self) -> Program[Any]:
        program: Program[Any] = self._program
        return program

    def metrics(self, sums: Array) -> Metrics:
        return {**self._program.metric_sums.means(sums), "env_steps": self._env_steps}

    def finish_warm_start(self, source: Pretrained) -> list[str]:
        """A policy is only as good as before if its observations are normalised as they were."""
        if isinstance(self._program, GradientProgram):
            self._program.reset()
        ours = self._state.experience.scales
        if not source.is_run:
            if any(name != RETURN for name in ours.moments):
                raise JobError(
                    "this job normalises its observations, and only a run has the statistics for "
                    "that. Name the run's folder.",
                    "init_from",
                )
            return []
        moments, largest = (_under(prefix, source.statistics) for prefix in ("scale.", "largest."))
        if RETURN in ours.moments:  # the scale of rewards doesn't change what the policy does
            moments.setdefault(RETURN, ours.moments[RETURN])
        else:
            moments.pop(RETURN, None)
        if _shapes(moments) != _shapes(ours.moments):
            raise JobError(
                "the run that it names normalised other observations than this job does. Give both "
                "the same observation space and the same rl.normalize_observations.",
                "init_from",
            )
        # A run that kept no largest byte scaled its bytes as intensities.
        intensities = np.array(255, np.uint8)
        scales = RunningStats(
            {name: moments[name] for name in ours.moments},
            {name: largest.get(name, intensities) for name in ours.largest},
        )
        self._state.experience = replace(self._state.experience, scales=scales)
        return []

    # Using the policy

    def evaluate(self, communicator: Communicator, evaluation: Evaluation) -> Score | None:
        score = self._evaluator.score(communicator, evaluation)
        if score is None:
            return None
        metrics = score.metrics | {"env_steps": self._env_steps}
        return replace(score, metrics=metrics, warnings=self._warnings() | score.warnings)

    def predict(self, start: int, stop: int) -> Arrays:
        raise JobError("a policy predicts on no rows. Use `orch eval`, or `orch export`.")

    def export(self, target: ExportTarget) -> ExportedModel:
        normalizer = self._state.experience.scales.normalizer
        model = standalone(self._agent, self._state.weights, normalizer)
        if target.format != "keras" and not target.part:
            model = with_flat_outputs(model)
        return as_files(model, target)

    def _misfits(self) -> list[str]:
        agent = self._agent
        shard_rows = -(-self._spec.train.batch_size // (self._spec.train.shards or 1))
        training_rows = shard_rows if agent.networks[agent.actor].has_training_mode else 0
        return misfits(agent.policy, agent.blueprint.observations.parts, training_rows)

    def _warnings(self) -> dict[str, str]:
        """What the simulators have found so far, and how a user's network is given bytes."""
        blueprint, warnings = self._agent.blueprint, dict(self._simulators.services.warnings)
        for part in blueprint.observations.parts:
            if blueprint.rl.network and part.name in self._state.experience.scales.codes:
                warnings |= codes_for_network(part)
        return warnings

    @property
    def _env_steps(self) -> int:
        return int(self.pace.units_at(self._state.experience.round * self.pace.steps))


def _checked_subclass(agent: Any, built_in: type[Agent]) -> type[Agent]:
    if not (isinstance(agent, type) and issubclass(agent, built_in)):
        name = f"{built_in.__module__}.{built_in.__name__}"
        raise JobError(f"this must be a subclass of {name}, not {agent!r:.60}.", "rl.agent")
    return agent


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def _shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}
