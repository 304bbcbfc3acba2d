"""The hyperparameters of each RL algorithm, with their defaults and checks.

The maths of an algorithm is in `workers/rl/algorithms`, in a file of the same name.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from orchestrator.spec.sections import (
    Count,
    Flag,
    Positive,
    Rules,
    Section,
    Share,
    Values,
    Weight,
    Whole,
)

PositiveShare = Annotated[float, Field(gt=0, le=1)]

OPTIMIZERS = {  # the settings that each takes, with Keras's defaults
    "adam": {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7},
    "adamw": {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "weight_decay": 0.004},
    "sgd": {"momentum": 0.0},
    "rmsprop": {"rho": 0.9, "momentum": 0.0, "epsilon": 1e-7},
    "adagrad": {"initial_accumulator_value": 0.1, "epsilon": 1e-7},
}

# The kinds of action space.
DISCRETE = "discrete"
BOUNDED = "continuous"
UNBOUNDED = "unbounded continuous"
MIXED = "both discrete and continuous"


class Hparams(Section):
    """The `hparams` section of an RL job. Each algorithm has a subclass."""

    ACTIONS: ClassVar[tuple[str, ...]] = (DISCRETE, BOUNDED, UNBOUNDED, MIXED)
    RL: ClassVar[Values] = {}  # defaults of the job's `rl` section
    TRAIN: ClassVar[Values] = {}  # defaults of the job's `train` section

    hidden: list[Annotated[Count, Field(le=65536)]] = [64, 64]
    activation: Literal["relu", "tanh"] = "tanh"

    @classmethod
    def defaults(cls, rl: Values, given: Values) -> Values:
        """Return the defaults that depend on other settings.

        A run records them when it starts, so they don't change when the run is extended.
        """
        return {"hidden": []} if rl.get("network") else {}

    def batch_size(self, envs: int) -> int:
        """The default of `train.batch_size`."""
        raise NotImplementedError

    def rules(self, job: Values) -> Rules:
        return []


class Gradients(Hparams):
    """The hyperparameters that all gradient-based algorithms share."""

    gamma: Share = 0.99
    rollout_steps: Count = 25  # steps of each environment in one round
    lr: Positive = 1e-3
    lr_end: Share = 0.1  # the final learning rate, as a fraction of `lr`
    anneal_steps: Count = 1
    max_grad_norm: Weight = 10.0

    @classmethod
    def defaults(cls, rl: Values, given: Values) -> Values:
        return super().defaults(rl, given) | {"anneal_steps": rl["steps"]}


class OnPolicy(Gradients):
    RL = {"envs": 8, "normalize_observations": True, "normalize_rewards": True}
    BATCH_ROWS: ClassVar[int] = 125

    epochs: Count = 1
    entropy_weight: Weight = 0.0
    max_grad_norm: Weight = 0.5

    def batch_size(self, envs: int) -> int:
        return min(self.BATCH_ROWS, envs * self.rollout_steps)

    def rules(self, job: Values) -> Rules:
        rows = job["rl"]["envs"] * self.rollout_steps
        return [
            (job["train"]["batch_size"] > rows, "train.batch_size",
             f"a round has only {rows} rows (rl.envs x hparams.rollout_steps). Use at most that."),
        ]  # fmt: skip


class PPO(OnPolicy):
    """Proximal policy optimisation, for any actions."""

    rollout_steps: Count = 125
    epochs: Count = 10
    lr: Positive = 5e-4
    gae_lambda: Share = 0.95
    clip: Positive = 0.2
    value_weight: Weight = 0.5


class A3C(OnPolicy):
    """Asynchronous actor-critic with V-trace, for any actions."""

    RL = OnPolicy.RL | {"mode": "async"}

    lr: Positive = 3e-3
    entropy_weight: Weight = 0.001
    value_weight: Weight = 0.5
    rho_clip: Positive = 1.0
    trace_clip: Positive = 1.0

    def batch_size(self, envs: int) -> int:
        return envs * self.rollout_steps


class TRPO(OnPolicy):
    """Trust region policy optimisation, for any actions."""

    # `epochs`, `lr` and the job's optimizer are the critic's. The actor takes one step a round.
    rollout_steps: Count = 250
    epochs: Count = 10
    gae_lambda: Share = 0.98
    max_kl: Positive = 0.01
    cg_steps: Annotated[Count, Field(le=1000)] = 15
    cg_damping: Positive = 0.1
    line_search_steps: Annotated[Count, Field(le=1000)] = 10
    line_search_shrink: Annotated[float, Field(gt=0, lt=1)] = 0.8


class Recurrent(Hparams):
    """What `rl.recurrent` adds. Gradients flow back through sequences of `sequence_steps`."""

    if TYPE_CHECKING:  # as a field, it would hide the algorithm's own default
        rollout_steps: int

    lstm_units: Annotated[Count, Field(le=4096)] = 64
    sequence_steps: Annotated[Count, Field(le=1024)] = 1

    @classmethod
    def defaults(cls, rl: Values, given: Values) -> Values:
        """Sequences must fill a rollout, so their length is its divisor that is nearest to 25."""
        steps = given.get("rollout_steps", cls.model_fields["rollout_steps"].default)
        divisors = [n for n in range(1, 1025) if isinstance(steps, int) and steps % n == 0]
        nearest = min(divisors, key=lambda n: abs(math.log(n / 25)), default=1)
        return super().defaults(rl, given) | {"sequence_steps": nearest}

    def batch_size(self, envs: int) -> int:
        sequences = max(1, round(super().batch_size(envs) / self.sequence_steps))
        return sequences * self.sequence_steps

    def rules(self, job: Values) -> Rules:
        steps = self.sequence_steps
        return [
            (self.rollout_steps % steps, "hparams.sequence_steps",
             f"a rollout is cut into whole sequences, so this must divide hparams.rollout_steps "
             f"({self.rollout_steps})."),
            (job["train"]["batch_size"] % steps, "train.batch_size",
             f"a batch is made of whole sequences, so this must be a multiple of "
             f"hparams.sequence_steps ({steps})."),
            *super().rules(job),
        ]  # fmt: skip


class RecurrentPPO(Recurrent, PPO):
    """PPO with `rl.recurrent`. Its rows are less varied, so its batches are larger."""

    BATCH_ROWS = 250

    lr: Positive = 1e-3


class RecurrentA3C(Recurrent, A3C):
    """A3C with `rl.recurrent`."""


class OffPolicy(Gradients):
    activation: Literal["relu", "tanh"] = "relu"
    n_step: Annotated[Count, Field(le=1000)] = 1
    replay_size: Count = 1_000_000
    warm_up: Whole = 1000
    updates_per_step: Positive = 1.0
    prioritized: Flag = False
    priority_alpha: Share = 0.6
    priority_beta: Share = 0.4
    tau: PositiveShare = 0.005
    target_every: Count = 1

    @classmethod
    def defaults(cls, rl: Values, given: Values) -> Values:
        return super().defaults(rl, given) | {"warm_up": min(1000, rl["steps"] // 4)}

    def rules(self, job: Values) -> Rules:
        rl = job["rl"]
        replay_servers = job["cluster"]["replay_shards"]
        # In the worst case every step ends an episode, and so stores two frames.
        least = rl["envs"] * 2 * (self.rollout_steps + rl.get("history", 1) + 1)
        sets_priorities = (self.priority_alpha, self.priority_beta) != (0.6, 0.4)
        return [
            (sets_priorities and not self.prioritized, "hparams.prioritized",
             "priority_alpha and priority_beta only act if this is true."),
            (self.updates_per_step * rl["envs"] * self.rollout_steps < 1, "hparams.rollout_steps",
             "a round must have an update. Raise this, or hparams.updates_per_step."),
            (self.warm_up >= rl["steps"], "hparams.warm_up",
             f"this leaves none of rl.steps ({rl['steps']}) to learn in."),
            (self.replay_size < least, "hparams.replay_size",
             f"replay must hold a whole round. Use at least {least}."),
            (replay_servers > rl["envs"], "cluster.replay_shards",
             f"each replay server keeps whole environments, so use at most "
             f"rl.envs ({rl['envs']})."),
        ]  # fmt: skip


class DQN(OffPolicy):
    """Deep Q-learning, for discrete actions. In async mode it is Ape-X."""

    ACTIONS = (DISCRETE,)
    RL = {"envs": 8, "normalize_observations": True, "normalize_rewards": True}

    hidden: list[Annotated[Count, Field(le=65536)]] = [128, 128]
    n_step: Annotated[Count, Field(le=1000)] = 5
    replay_size: Count = 100_000
    updates_per_step: Positive = 0.25
    tau: PositiveShare = 1.0
    target_every: Count = 100
    double: Flag = True
    dueling: Flag = True
    huber_delta: Positive = 1.0
    epsilon_start: Share = 1.0
    epsilon_end: Share = 0.05
    epsilon_steps: Count = 1
    epsilon_spread: Weight = 0.0

    @classmethod
    def defaults(cls, rl: Values, given: Values) -> Values:
        defaults = super().defaults(rl, given) | {"epsilon_steps": max(1, rl["steps"] // 5)}
        if given.get("tau", 1) != 1:  # soft target updates happen after every gradient update
            defaults["target_every"] = 1
        if rl.get("mode") == "async":  # Ape-X
            defaults |= {"prioritized": True, "epsilon_end": 0.4, "epsilon_spread": 7.0}
        return defaults

    def batch_size(self, envs: int) -> int:
        return 64


class ContinuousOffPolicy(OffPolicy):
    """What TD3 and SAC share: an actor, and critics that are given its continuous action."""

    ACTIONS = (BOUNDED,)
    RL = {"envs": 4}

    hidden: list[Annotated[Count, Field(le=65536)]] = [256, 256]
    lr_end: Share = 1.0
    critics: Annotated[Count, Field(le=16)] = 2
    policy_delay: Count = 2

    @classmethod
    def defaults(cls, rl: Values, given: Values) -> Values:
        found = super().defaults(rl, given)
        found.pop("hidden", None)  # a critic needs layers after it has seen the action
        return found

    def batch_size(self, envs: int) -> int:
        return 256


class TD3(ContinuousOffPolicy):
    """Twin delayed DDPG, for continuous actions."""

    action_noise: Weight = 0.4
    noise_correlation: Share = 0.95
    target_noise: Weight = 0.2
    target_noise_clip: Weight = 0.5

    @classmethod
    def defaults(cls, rl: Values, given: Values) -> Values:
        delay = given.get("policy_delay", cls.model_fields["policy_delay"].default)
        return super().defaults(rl, given) | {"target_every": delay}


class DDPG(TD3):
    """Deep deterministic policy gradients, for continuous actions."""

    critics: Annotated[Count, Field(le=16)] = 1
    policy_delay: Count = 1
    target_noise: Weight = 0.0


class SAC(ContinuousOffPolicy):
    """Soft actor-critic with a learned temperature, for continuous actions."""

    max_grad_norm: Weight = 0.0
    initial_temperature: Positive = 1.0
    target_entropy: float | Literal["auto"] = "auto"  # which is -1 for each number of an action


class CEM(Hparams):
    """The cross-entropy method, which takes no gradients."""

    RL = {"envs": 32, "normalize_observations": True}
    TRAIN = {"log_every": 1}

    hidden: list[Annotated[Count, Field(le=65536)]] = [16]
    population: Annotated[Count, Field(ge=2, le=100_000)] = 40
    elite_share: PositiveShare = 0.2
    rollout_steps: Count = 500  # steps for which each candidate is run
    std: Positive = 0.5
    extra_std: Weight = 0.25
    anneal_steps: Count = 1

    @classmethod
    def defaults(cls, rl: Values, given: Values) -> Values:
        return super().defaults(rl, given) | {"anneal_steps": rl["steps"]}

    def batch_size(self, envs: int) -> int:
        return self.population

    def rules(self, job: Values) -> Rules:
        rl = job["rl"]
        true_returns = "cem ranks its candidates by their true returns. Leave this out."
        return [
            (rl.get("mode") == "async", "rl.mode", "cem waits for each generation, so it is sync."),
            (rl.get("normalize_rewards"), "rl.normalize_rewards", true_returns),
            (rl.get("clip_rewards"), "rl.clip_rewards", true_returns),
            (rl.get("weights_every", 1) > 1, "rl.weights_every",
             "cem sends new weights in every generation. Leave this out."),
            (job["train"]["batch_size"] != self.population, "train.batch_size",
             "the batch of cem is its population. Set hparams.population."),
        ]  # fmt: skip


ALGORITHMS: dict[str, type[Hparams]] = {
    "dqn": DQN, "a3c": A3C, "ppo": PPO, "ddpg": DDPG, "td3": TD3, "cem": CEM, "sac": SAC,
    "trpo": TRPO,
}  # fmt: skip
RECURRENT: dict[str, type[Hparams]] = {"ppo": RecurrentPPO, "a3c": RecurrentA3C}


def hparams_of(algorithm: str, hparams: Values) -> Any:
    """Pick the algorithm's own hyperparameters out of a resolved job's, as a typed section."""
    kind = ALGORITHMS[algorithm]
    return kind.model_validate({name: hparams[name] for name in kind.model_fields})
