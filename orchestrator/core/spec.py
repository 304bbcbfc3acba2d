"""The settings of a job: every key, its type and its default."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from orchestrator.core import algorithms
from orchestrator.core.errors import JobError
from orchestrator.core.references import is_function
from orchestrator.core.sections import (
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
    checked,
)

_SUPERVISED = ("model", "data", "ps", "train.epochs", "train.steps")
_RL = ("eval.episodes", "eval.max_steps", "cluster.simulators", "cluster.cpus_per_simulator",
       "cluster.replay_shards")  # fmt: skip


class Data(Section):
    train: Texts = Field(default_factory=list)
    eval: Texts | None = None
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    label: Texts | None = None
    features: Texts | None = None
    weight: Texts | None = None
    shuffle: Flag = True
    transform: Text | None = None

    @property
    def has_eval(self) -> bool:
        return self.eval is not None or self.eval_fraction is not None

    @property
    def targets(self) -> list[str]:
        """The columns that only the loss and the metrics see."""
        return [*(self.label or []), *(self.weight or [])]


class EarlyStopping(Section):
    metric: Text = "loss"
    patience: Whole = 3
    mode: Mode | None = None


class Train(Section):
    batch_size: Count = 32
    epochs: Count | None = None
    steps: Count | None = None
    shards: Few | None = None
    threads: Few | None = None
    log_every: Count = 50
    early_stopping: EarlyStopping | None = None


class Eval(Section):
    every: Count | None = None
    sidecar: Flag = False
    episodes: Annotated[Count, Field(le=100_000)] | None = None
    max_steps: Count | None = None


class Checkpoint(Section):
    every: Count | None = None
    interval: Seconds = 600.0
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
    memory_per_worker: Bytes | None = None
    simulators: Few | None = None
    cpus_per_simulator: Annotated[float, Field(ge=0.01)] | None = None
    replay_shards: Few | None = None
    start_timeout: Seconds = 1800.0
    heartbeat_timeout: Annotated[float, Field(ge=1)] = 10.0
    stall_warning: Seconds = 300.0
    max_tries: Count = 3
    storage: Text | None = None

    @property
    def fewest(self) -> int:
        """The number of workers below which training waits."""
        return 1 if isinstance(self.workers, int) else self.workers.min

    @property
    def at_start(self) -> int:
        """The number of workers that the first step waits for."""
        return self.workers if isinstance(self.workers, int) else self.workers.min

    @property
    def most(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers.max


class Environment(Section):
    variables: dict[str, Words] = {}
    secrets: list[Text] = []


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
    network: Text | None = None
    inference: Literal["auto", "central"] = "auto"
    weights_every: Count = 1
    env_timeout: Seconds = 60.0

    def functions(self) -> dict[str, str]:
        """The keys that name the user's own functions."""
        wrappers = {
            f"rl.wrappers.{i}": name for i, each in enumerate(self.wrappers) for name in each
        }
        named = {"rl.env": self.env, "rl.network": self.network or "", **wrappers}
        return {key: reference for key, reference in named.items() if is_function(reference)}


class Spec(Section):
    name: Annotated[Text, Field(max_length=100)] = "job"
    model: Text = ""
    hparams: dict[str, Plain] = {}
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    data: Data = Data()
    ps: Ps | None = None
    rl: Rl | None = None
    train: Train = Train()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    cluster: Cluster = Cluster()
    environment: Environment = Environment()

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check settings whole. The `JobError` carries the key at fault."""
        algorithms.check_placed(values.get("rl"))
        spec = checked(cls, values)
        _check_kind(spec)
        if spec.rl:
            spec = checked(cls, algorithms.with_defaults(spec.model_dump(exclude_unset=True)))
        for broken, key, message in _rules(spec):
            if broken:
                raise JobError(message, key)
        return spec

    def values(self) -> dict[str, Any]:
        absent = {"model", "data"} if self.rl else None
        values = self.model_dump(exclude_none=True, exclude=absent)
        return values | {"hparams": copy.deepcopy(self.hparams)}

    @property
    def has_eval(self) -> bool:
        return self.rl is not None or self.data.has_eval

    def length(self, steps_per_epoch: int) -> int:
        """In the unit of `eval.every`: environment steps in an RL job, and otherwise steps."""
        if self.rl:
            return self.rl.steps
        return self.train.steps or (self.train.epochs or 0) * steps_per_epoch

    def replace(self, section: str, **changes: Any) -> Self:
        """A copy with some keys of one section changed, unchecked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=changes)})


def too_many_workers(workers: int, shards: int) -> str:
    return (
        f"{workers} workers are more than the job's {shards} shards, and each worker needs one. "
        f"Use at most {shards} workers, or start a run with train.shards of {workers} or more."
    )


def _check_kind(spec: Spec) -> None:
    """A job is supervised or RL, and has only the keys of its kind."""
    given = spec.model_dump(exclude_unset=True)
    keys = {*given, *(f"{a}.{b}" for a, part in given.items() if type(part) is dict for b in part)}
    if spec.rl and (key := next(filter(keys.__contains__, _SUPERVISED), None)):
        instead = {
            "model": "Name a network in rl.network",
            "data": "Its data comes from rl.env",
            "ps": "Its learners keep whole networks",
        }
        advice = instead.get(key, "Its length is rl.steps")
        raise JobError(f"a job with an rl section doesn't take this key. {advice}.", key)
    if not spec.rl and (key := next(filter(keys.__contains__, _RL), None)):
        raise JobError("only a job with an rl section takes this key.", key)
    if not spec.rl and (
        key := next((k for k in ("model", "data", "data.train") if k not in keys), None)
    ):
        raise JobError("this key is required.", key)


def _rules(spec: Spec) -> list[tuple[object, str, str]]:
    """What must hold between keys: (is it broken, the key to blame, the message)."""
    data, train, cluster = spec.data, spec.train, spec.cluster
    no_eval = "this needs rows to evaluate on. Set data.eval or data.eval_fraction."
    return [
        (not spec.length(1), "train", "set train.epochs or train.steps."),
        (train.epochs and train.steps, "train.steps", "set train.epochs or train.steps, not both."),
        (data.eval and data.eval_fraction, "data.eval_fraction", "set this or data.eval."),
        (train.early_stopping and not spec.has_eval, "train.early_stopping", no_eval),
        (spec.checkpoint.best and not spec.has_eval, "checkpoint.best", no_eval),
        (spec.eval.every and not spec.has_eval, "eval.every", no_eval),
        (spec.ps and spec.ps.mode == "sync" and spec.ps.max_staleness is not None,
         "ps.max_staleness", "nothing is stale in sync mode. Set ps.mode to async."),
        (spec.eval.sidecar, "eval.sidecar", "this version has no sidecar. Set it to false."),
        (spec.checkpoint.mode and not spec.checkpoint.best, "checkpoint.mode",
         "this is the direction of checkpoint.best, which is not set."),
        (cluster.fewest > cluster.most, "cluster.workers", "min is larger than max."),
        (train.shards and cluster.most > train.shards, "cluster.workers",
         too_many_workers(cluster.most, train.shards or 0)),
        (cluster.gpus_per_worker > 1, "cluster.gpus_per_worker",
         f"asked for {cluster.gpus_per_worker:g} GPUs a worker, but a worker has at most 1 "
         "available to it. For more GPUs, raise cluster.workers."),
    ]  # fmt: skip
