"""Every key of a job, with its type and its default. The larger sections have their own modules."""

from __future__ import annotations

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from orchestrator.errors import JobError
from orchestrator.spec.data import Data
from orchestrator.spec.problems import Problem
from orchestrator.spec.sections import (
    Bytes,
    Count,
    Few,
    Flag,
    Mode,
    Named,
    Plain,
    Seconds,
    Section,
    Text,
    Texts,
    Whole,
    Words,
    Wrapper,
)
from orchestrator.spec.sweeps import Sweep
from orchestrator.spec.train import (
    InitFrom,
    Profile,
    TensorBoard,
    Train,
)

INTERIM_SECONDS = 10.0  # by default


class Eval(Section):
    every: Count | None = None
    sidecar: Flag = False
    max_rows: Count | None = None
    episodes: Annotated[Count, Field(le=100_000)] | None = None
    max_steps: Count | None = None


class Checkpoint(Section):
    every: Count | None = None
    interval: Seconds = 600.0
    interim: Seconds | None = None
    keep: Count = 3
    best: Text | None = None
    mode: Mode | None = None


class Workers(Section):
    min: Few = 1
    max: Few


class Cluster(Section):
    workers: Few | Workers = 1
    spares: Annotated[Whole, Field(le=4096)] = 0
    cpus_per_worker: Annotated[float, Field(ge=0.01)] | None = None
    gpus_per_worker: Annotated[float, Field(ge=0)] = 0.0
    collectives: Literal["gloo", "nccl"] = "gloo"
    memory_per_worker: Bytes | None = None
    simulators: Few | None = None
    cpus_per_simulator: Annotated[float, Field(ge=0.01)] | None = None
    replay_shards: Few | None = None
    start_timeout: Seconds = 1800.0
    heartbeat_timeout: Annotated[float, Field(ge=1)] = 10.0
    stall_warning: Seconds = 300.0
    max_tries: Count = 3
    audit: Annotated[float, Field(ge=0, le=1)] | None = None
    storage: Text | None = None

    @property
    def has_nccl(self) -> bool:
        return self.collectives == "nccl"

    @property
    def fewest(self) -> int:
        """The number of workers below which training waits. An audit needs two."""
        given = 1 if isinstance(self.workers, int) else self.workers.min
        return max(given, min(2, self.most)) if self.audit else given

    @property
    def is_elastic(self) -> bool:
        return isinstance(self.workers, Workers) and self.workers.min < self.workers.max

    @property
    def at_start(self) -> int:
        """The number of workers that the first step waits for."""
        return self.workers if isinstance(self.workers, int) else self.fewest

    @property
    def most(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers.max


class Shipping(Section):
    include: Texts | None = None
    exclude: Texts | None = None


class Environment(Section):
    pip: Texts | None = None  # a job replaces a file's name by its lines
    variables: dict[str, Words] = {}
    secrets: list[Text] = []


def _check_server_url(url: str) -> str:
    """A `ValueError` would be shown with the URL, which may hold a password or a token."""
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s@?#]*)?", url):
        raise JobError(
            "this should be the URL of an `mlflow server`, like http://HOST:5000, with no password "
            "or token. Put those in MLFLOW_TRACKING_PASSWORD or MLFLOW_TRACKING_TOKEN.",
            "tracking.mlflow",
        )
    return url


class Tracking(Section):
    mlflow: Annotated[Text, AfterValidator(_check_server_url)]
    experiment: Text | None = None  # by default, the job's name


class Ps(Section):
    shards: Few = 1
    mode: Literal["sync", "async"] = "sync"
    tables: Texts | None = None
    optimizer: Named | None = None
    max_staleness: Whole | None = None


class Rl(Section):
    """`Spec.parse` fills in the defaults that depend on the algorithm."""

    algorithm: Text
    env: Text
    steps: Count
    envs: Few = 1
    mode: Literal["sync", "async"] = "sync"
    stop_at_return: float | None = None
    env_kwargs: dict[str, Plain] = {}
    wrappers: list[Wrapper] = []
    history: Annotated[Count, Field(le=256)] = 1
    normalize_observations: Flag = False
    normalize_rewards: Flag = False
    clip_rewards: Flag = False
    recurrent: Flag = False
    action_masks: Flag = True
    network: Text | None = None
    agent: Text | None = None
    inference: Literal["auto", "central"] = "auto"
    overlap: Flag | None = None  # by default, wherever it can be done
    weights_every: Count = 1
    env_timeout: Seconds = 60.0


class Script(Section):
    """What `orch run` was given. Only orch writes this section."""

    path: str | None = None  # None for a `distribute` block
    name: str | None = None  # as it was typed
    args: list[str] = []
    folder: str  # the working folder
    fit: Count | None = None  # in the run of one fit, its number


class JobKeys(Section):
    name: Annotated[Text, Field(max_length=100)] = "job"
    model: Text = ""
    hparams_set: Text | None = None  # only a record: `hparams` has its values
    hparams: dict[str, Plain] = {}
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    init_from: InitFrom | None = None
    data: Data = Data()
    problems: Annotated[list[Problem], Field(min_length=1, max_length=256)] | None = None
    problem_choice: Literal["uniform", "adaptive", "distributed"] | None = None
    ps: Ps | None = None
    rl: Rl | None = None
    train: Train = Train()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    profile: Profile | None = None
    tensorboard: TensorBoard | None = None
    tracking: Tracking | None = None
    cluster: Cluster = Cluster()
    code: Shipping | None = None
    environment: Environment = Environment()
    sweep: Sweep | None = None
    script: Script | None = None

    @property
    def kind(self) -> str:
        """The section that says what the job learns from."""
        if self.script:
            return "script"
        return "rl" if self.rl else "problems" if self.problems else "data"

    @property
    def has_eval(self) -> bool:
        return bool(self.rl) or self.data.has_eval or any(p.has_eval for p in self.problems or [])

    @property
    def interim_seconds(self) -> float | None:
        """The time between interim checkpoints, in a job with servers whose state can be lost."""
        has_servers = self.ps or self.cluster.replay_shards
        return (self.checkpoint.interim or INTERIM_SECONDS) if has_servers else None

    def length(self, steps_per_epoch: int) -> int:
        """In the unit of `eval.every`: environment steps in an RL job, and otherwise steps."""
        if self.rl:
            return self.rl.steps
        return self.train.steps or (self.train.epochs or 0) * steps_per_epoch
