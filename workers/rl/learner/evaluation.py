"""Evaluating a policy: every evaluation of a run plays the same episodes, each to its end."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from dataclasses import asdict

import numpy as np

from orchestrator.protocols import EPISODE_INFO, Metrics, Score, Setup
from workers.comm.communicator import Communicator
from workers.comm.tree import share
from workers.data.order import Stream
from workers.features.evaluation import Evaluation
from workers.rl.agents import Agent
from workers.rl.learner.simulators import Interrupted, Simulators
from workers.rl.learner.state import LearnerState
from workers.rl.messages import EpisodeEnd, EpisodeRequest
from workers.rl.simulator.episodes import seed_of

MAX_EPISODE_STEPS = 10_000  # where nothing else limits an episode
EPISODES_AT_ONCE = 20  # unless the job has more environments than that


def episode_metrics(episodes: list[EpisodeEnd]) -> Metrics:
    returns = np.array([episode.total_reward for episode in episodes])
    info_means = {name: float(np.mean(values)) for name, values in _info_by_name(episodes).items()}
    return {
        "return_mean": float(returns.mean()),
        "return_std": float(returns.std()),
        "return_max": float(returns.max()),
        "episode_length": float(np.mean([episode.length for episode in episodes])),
        **info_means,
        "episodes": len(episodes),
    }


def _info_by_name(episodes: list[EpisodeEnd]) -> dict[str, list[float]]:
    """By metric name: the values in the final `info` of those episodes that have one."""
    values = defaultdict(list)
    for episode in episodes:
        for key, value in episode.info.items():
            values[EPISODE_INFO + key].append(value)
    return dict(sorted(values.items()))


class Evaluator:
    def __init__(
        self,
        setup: Setup,
        agent: Agent,
        state: LearnerState,
        simulators: Simulators,
        time_limit: int | None,
    ) -> None:
        self._spec = setup.spec
        self._wants_video = setup.video
        self._agent = agent
        self._state = state
        self._simulators = simulators
        self._most_steps = time_limit or MAX_EPISODE_STEPS
        self._monitored = _monitored_info(setup)

    @property
    def metric_names(self) -> list[str]:
        """Only an episode's end shows what its `info` has, so the job's own names are trusted."""
        example = EpisodeEnd(0.0, 0, {"NAME": 0.0})  # so that a list of the choices shows the form
        return [*episode_metrics([example]), *self._monitored]

    def score(self, communicator: Communicator, evaluation: Evaluation) -> Score | None:
        """The learners share out the episodes. Returns None if any of them was interrupted."""
        own = share(self._spec.eval.episodes or 0, communicator.rank, communicator.size)
        video = None
        try:
            video = self._play(own, communicator.rank, evaluation)
            records = b"\n".join(evaluation.finished(episode) for episode in own)
            message = {"records": np.frombuffer(records, np.uint8)}
        except Interrupted:
            message = {"interrupted": np.zeros(1, np.uint8)}
        messages = communicator.all_gather(message)
        if any("interrupted" in each for each in messages):
            return None
        lines = [line for each in messages for line in each["records"].tobytes().splitlines()]
        episodes = [EpisodeEnd(**json.loads(line)) for line in lines]
        metrics = episode_metrics(episodes)
        metrics |= {name: math.nan for name in self._monitored if name not in metrics}
        return Score(len(episodes), metrics, video, self._warnings(episodes))

    def _play(self, episodes: range, rank: int, evaluation: Evaluation) -> bytes | None:
        """Play and record the episodes that no learner has finished yet. Returns any video."""
        unplayed = [episode for episode in episodes if not evaluation.finished(episode)]
        simulators = self._spec.cluster.simulators or 1
        at_once = max(EPISODES_AT_ONCE, self._agent.blueprint.rl.envs, simulators)
        video = None
        for start in range(0, len(unplayed), at_once):
            wave = unplayed[start : start + at_once]
            outcomes = self._simulators.run_episodes(
                rank, self._request(wave), self._state.weights, at_once, evaluation.interrupted
            )
            video = video or outcomes[0].video
            for episode, outcome in zip(wave, outcomes, strict=True):
                evaluation.finish(episode, json.dumps(asdict(outcome.episodes[0])).encode())
        return video

    def _request(self, episodes: list[int]) -> EpisodeRequest:
        return EpisodeRequest(
            {each: seed_of(self._spec.seed, Stream.TRIALS, each, 0) for each in episodes},
            self._most_steps,
            self._state.experience.scales.normalizer,
            filmed=0 if self._wants_video else None,
            memory_size=self._agent.memory_size,
            greedy=self._agent.greedy,
        )

    def _warnings(self, episodes: list[EpisodeEnd]) -> dict[str, str]:
        found = _info_by_name(episodes)
        warnings = {}
        for name, values in found.items():
            if len(values) < len(episodes):
                warnings[name] = (
                    f"only {len(values)} of {len(episodes)} episodes ended with a finite number "
                    f"for {name}, so it is the mean of those alone. End every episode with one."
                )
        for name in self._monitored:
            if name not in found:
                warnings[name] = (
                    f"the job monitors {name}, but no episode of an evaluation ended with that "
                    f"number in its info. They ended with: {', '.join(found) or 'none'}."
                )
        return warnings


def _monitored_info(setup: Setup) -> list[str]:
    """The metrics of the final `info` by which the job keeps a checkpoint, stops or slows down."""
    train = setup.spec.train
    rules = [rule for rule in (train.early_stopping, train.reduce_lr_on_plateau) if rule]
    names = [setup.spec.checkpoint.best or "", *(rule.metric for rule in rules)]
    return sorted({name for name in names if name.startswith(EPISODE_INFO)})
