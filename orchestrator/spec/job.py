"""The settings of a job: every key, its type and its default."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field

from orchestrator.errors import JobError, nearest
from orchestrator.references import is_function
from orchestrator.spec import capabilities, kfac, models, problems, rl_defaults, sweeps
from orchestrator.spec.data import Data
from orchestrator.spec.problems import Problem
from orchestrator.spec.schedules import DECAYS, Schedule
from orchestrator.spec.sections import (
    Bytes,
    Count,
    Few,
    Flag,
    Mode,
    Named,
    Plain,
    Rules,
    Seconds,
    Section,
    Text,
    Texts,
    Values,
    Whole,
    Words,
    Wrapper,
    checked,
)
from orchestrator.spec.sweeps import Sweep
from orchestrator.spec.train import (
    InitFrom,
    Profile,
    TensorBoard,
    Train,
)

BATCH_TOKENS = 1024  # by default
INTERIM_SECONDS = 10.0  # by default
OPTIMIZERS = ("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lamb",
              "Lion", "Muon", "Nadam", "RMSprop", "SGD")  # fmt: skip
_NOT_WITH = {  # keys that a kind of job doesn't take, with what it has instead
    "rl": {
        "model": "Name a network in rl.network",
        "data": "Its data comes from rl.env",
        "problems": "Its data comes from rl.env",
        "ps": "Its learners keep whole networks",
        "train.epochs": "Its length is rl.steps",
        "train.steps": "Its length is rl.steps",
    },
    "problems": {
        "data": "Each problem names its own rows",
        "train.batch_size": "Set train.batch_tokens",
    },
    "script": dict.fromkeys(("model", "data", "train.batch_size"), "The script has its own"),
}
_ONLY_WITH = {
    "rl": ("eval.episodes", "eval.max_steps", "cluster.simulators", "cluster.cpus_per_simulator",
           "cluster.replay_shards"),
    "problems": ("problem_choice", "train.batch_tokens", "train.pack"),
    "data": ("train.objective", "tensorboard.images"),
}  # fmt: skip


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
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
        raise ValueError(
            "Input should be the URL of an `mlflow server`, like http://HOST:5000, with no password"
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


class Spec(Section):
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

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check all the settings, and fill in defaults. A `JobError` names the key at fault."""
        rl_defaults.check_placed(values.get("rl"))
        spec = checked(cls, values)
        _check_kind(spec)
        spec = checked(cls, _with_defaults(spec))
        for kind in _kinds(spec):
            capabilities.check(spec, kind)
        problems.check(spec.problems or [])
        for broken, key, message in _rules(spec):
            if broken:
                raise JobError(message, key)
        return spec

    def values(self) -> dict[str, Any]:
        values = self.model_dump(exclude_none=True) | {"hparams": copy.deepcopy(self.hparams)}
        for key in _NOT_WITH.get(self.kind, ()):
            section, _, name = key.rpartition(".")
            (values[section] if section else values).pop(name, None)
        if self.problems and self.data.encoding:
            values["data"] = {"encoding": self.data.encoding}
        return values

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

    def sources(self) -> dict[str, str]:
        """Every file or function that gives rows, by its key."""
        found: dict[str, str] = {}
        for key, sources in self.data.sources().items():
            found |= {f"data.{key}.{index}": source for index, source in enumerate(sources)}
        for index, problem in enumerate(self.problems or []):
            found |= {f"problems.{index}.{key}": s for key, s in problem.sources().items()}
        return found

    def may_be_text(self, source: str) -> bool:
        """Could that source be plain text, whose files may have any ending?"""
        with_media = [problem for problem in self.problems or [] if problem.medium]
        return bool(self.problems) and all(source not in p.sources().values() for p in with_media)

    def functions(self) -> dict[str, str]:
        """Every reference to a function, by its key."""
        named = {"model": self.model, "data.transform": self.data.transform, **self.sources()}
        named |= {"train.callbacks": self.train.callbacks, "train.objective": self.train.objective}
        named |= {f"{key}.decay": each.decay for key, each in self.train.all_schedules().items()}
        if rl := self.rl:
            named |= {"rl.env": rl.env, "rl.network": rl.network, "rl.agent": rl.agent}
            named |= {
                f"rl.wrappers.{i}": name for i, each in enumerate(rl.wrappers) for name in each
            }
        return {key: name for key, name in named.items() if name and is_function(name)}

    def located(self, locate: Callable[[str], str]) -> Self:
        """A copy with that function applied to each source of rows."""
        moved = self.problems and [problem.located(locate) for problem in self.problems]
        return self.model_copy(update={"data": self.data.located(locate), "problems": moved})

    @property
    def needs_gpu_determinism(self) -> bool:
        return self.cluster.gpus_per_worker > 0 and self.train.deterministic is not False

    def length(self, steps_per_epoch: int) -> int:
        """In the unit of `eval.every`: environment steps in an RL job, and otherwise steps."""
        if self.rl:
            return self.rl.steps
        return self.train.steps or (self.train.epochs or 0) * steps_per_epoch

    def epoch_length(self, steps_per_epoch: int) -> int:
        """In the unit of `length`. In an RL job, an epoch is the time between two evaluations."""
        return (self.eval.every or 0) if self.rl else steps_per_epoch

    def replace(self, section: str, **changes: Any) -> Self:
        """A copy with some keys of one section changed, unchecked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=changes)})


def too_many_workers(workers: int, shards: int) -> str:
    plural = "s" * (shards > 1)
    return (
        f"{workers} workers are more than the job's {shards} shard{plural}, and each worker needs "
        f"one. Use at most {shards} worker{plural}, or start a run with train.shards of {workers} "
        "or more."
    )


def _kinds(spec: Spec) -> list[str]:
    """The columns of the table of capabilities that apply, as far as the job's keys tell."""
    applies = {
        capabilities.RL: spec.rl,
        capabilities.SEQUENCES: spec.problems,
        capabilities.OBJECTIVE: spec.train.objective,
        capabilities.PS_SYNC: spec.ps and spec.ps.mode == "sync",
        capabilities.PS_ASYNC: spec.ps and spec.ps.mode == "async",
    }
    return [kind for kind, does in applies.items() if does]


def _check_kind(spec: Spec) -> None:
    """A job learns from data, from problems or by RL, and has only the keys of its kind."""
    given = spec.model_dump(exclude_unset=True)
    if not (spec.tensorboard and spec.tensorboard.images):  # a stored job spells out the default
        (given.get("tensorboard") or {}).pop("images", None)
    keys = {*given, *(f"{a}.{b}" for a, part in given.items() if type(part) is dict for b in part)}
    if spec.problems and given.get("data", {}).keys() == {"encoding"}:
        keys.remove("data")  # the problems' files are text too
    named = {"rl": "an rl section", "problems": "problems", "data": "a data section"}
    named["script"] = "a script"
    for key, advice in _NOT_WITH.get(spec.kind, {}).items():
        if key in keys:
            raise JobError(f"a job with {named[spec.kind]} doesn't take this key. {advice}.", key)
    for kind, own in _ONLY_WITH.items():
        if kind != spec.kind and (key := next(filter(keys.__contains__, own), "")):
            raise JobError(f"only a job with {named[kind]} takes this key.", key)
    required = {"data": ("model", "data", "data.train"), "problems": ("model",)}
    if key := next((key for key in required.get(spec.kind, ()) if key not in keys), ""):
        raise JobError("this key is required.", key)


def _with_defaults(spec: Spec) -> Values:
    """The settings that were given, and those whose defaults depend on others."""
    job = spec.model_dump(exclude_unset=True)
    if optimizer := job.get("train", {}).get("optimizer"):
        _check_optimizer(optimizer["name"], kfac.KEY, kfac.NAME)
        if "lr" in optimizer and "learning_rate" not in optimizer:
            optimizer["learning_rate"] = optimizer.pop("lr")
        if spec.train.uses_kfac:
            job["train"]["optimizer"] = optimizer = kfac.with_defaults(optimizer)
            _check_optimizer(optimizer["others"]["name"], f"{kfac.KEY}.others")
    if spec.rl:
        job = rl_defaults.with_defaults(job)
    metric = "return_mean" if spec.rl else f"{spec.data.first_set_prefix}loss"
    for name in "early_stopping", "reduce_lr_on_plateau":
        if (rule := job.get("train", {}).get(name)) is not None:
            job["train"][name] = {"metric": metric} | rule
    if spec.model in models.MODELS:
        job = models.with_defaults(job)
    if spec.problems:
        job = {"problem_choice": "uniform"} | job
        job["train"] = {"batch_tokens": BATCH_TOKENS} | job.get("train", {})
    if spec.sweep:
        job = sweeps.with_defaults(job, spec.sweep, metric)

    for key, schedule in spec.train.all_schedules().items():
        done = completed_schedule(spec, key, schedule, job.get("hparams", {}).get("width"))
        match key.split(".", 2):
            case [_, "schedules", name]:
                job["train"]["schedules"][name] = done
            case [_, "rate_changes", place]:
                job["train"]["rate_changes"][int(place.removesuffix(".schedule"))]["schedule"] = (
                    done
                )
            case _:
                job["train"]["schedule"] = done
    for name, schedule in spec.data.schedules().items():
        if schedule.decay in DECAYS:
            job["data"]["balance"][name] = completed_schedule(
                spec, f"data.balance.{name}", schedule
            )
    return job


def completed_schedule(spec: Spec, key: str, schedule: Schedule, width: Any = None) -> Schedule:
    """Check the schedule at that key, and fill in the defaults that come from the job."""
    if schedule.decay not in DECAYS and not is_function(schedule.decay):
        raise JobError(f"there is no such decay. {nearest(schedule.decay, DECAYS)}", f"{key}.decay")
    if spec.rl and schedule.epochs:
        raise JobError("an RL job has no epochs. Give steps.", f"{key}.epochs")
    length = {"steps": spec.rl.steps if spec.rl else spec.train.steps, "epochs": spec.train.epochs}
    return schedule.completed(key, length, width)


def _check_optimizer(name: str, key: str, *others: str) -> None:
    known = [*map(str.lower, OPTIMIZERS), *others]
    if name.lower() not in known:
        raise JobError(f"there is no optimizer {name!r}. {nearest(name, known)}", key)


def _rules(spec: Spec) -> Rules:
    """The rules between keys: each is (whether it is broken, the key to blame, the message)."""
    data, train, cluster = spec.data, spec.train, spec.cluster
    optimizer = train.optimizer or {}
    where = (
        "a problem's eval or eval_fraction" if spec.problems else "data.eval or data.eval_fraction"
    )
    no_eval = f"this needs rows to evaluate on. Set {where}."
    numbers = [name for name, value in spec.hparams.items() if type(value) in (int, float)]
    clips = [
        train.clip_norm,
        train.clip_value,
        *map(optimizer.get, ["clipnorm", "clipvalue", "global_clipnorm"]),
    ]
    count = len(spec.problems or [])
    smoothing = spec.hparams.get("label_smoothing", 0)
    board = spec.tensorboard
    return [
        (not (spec.length(1) or spec.script), "train", "set train.epochs or train.steps."),
        (train.epochs and train.steps, "train.steps", "set train.epochs or train.steps, not both."),
        *data.rules(),
        (train.early_stopping and not spec.has_eval, "train.early_stopping", no_eval),
        (spec.checkpoint.best and not spec.has_eval, "checkpoint.best", no_eval),
        (train.reduce_lr_on_plateau and not spec.has_eval, "train.reduce_lr_on_plateau", no_eval),
        *((getattr(spec.eval, key) and not spec.has_eval, f"eval.{key}", no_eval)
          for key in ("every", "sidecar", "max_rows")),
        (spec.sweep and not spec.has_eval, "sweep", no_eval),
        (sum(map(bool, clips)) > 1, "train.clip_value" if train.clip_value else "train.clip_norm",
         "gradients are clipped in one way only. Keep one."),
        (train.uses_kfac and any(clips), train.first_set("clip_norm", "clip_value"),
         "kfac bounds its own steps. Leave this out, or set train.optimizer.max_step_norm."),
        (any(a.step >= b.step for a, b in pairwise(train.rate_changes or [])), "train.rate_changes",
         "their steps must rise."),
        (train.weight_decay is not None and "weight_decay" in optimizer, "train.weight_decay",
         "train.optimizer sets this too. Keep one."),
        *((name not in numbers, f"train.schedules.{name}",
           f"hparams has no number of this name. {nearest(name, numbers)}".strip())
          for name in train.schedules or {}),
        (count and not (type(smoothing) in (int, float) and 0 <= smoothing < 1),
         "hparams.label_smoothing", "this should be a number from 0 to below 1."),
        (spec.problem_choice == "distributed" and (train.shards or count) < count, "train.shards",
         f"each shard keeps to one problem, so {count} problems need at least {count}."),
        (spec.ps and spec.ps.mode == "sync" and spec.ps.max_staleness is not None,
         "ps.max_staleness", "nothing is stale in sync mode. Set ps.mode to async."),
        (spec.ps and spec.ps.mode == "async" and spec.problems, "ps.mode",
         "each step's problem depends on the steps before it, so they can't overtake. Use sync."),
        (spec.ps and spec.model == "transformer", "ps",
         "a transformer's table is its output layer too, so it can't move. Use transformer_moe."),
        (train.pack and spec.model == "lstm", "train.pack",
         "an LSTM would carry its state from one example into the next. Leave this out."),
        (spec.ps and spec.ps.mode == "async" and data.stream, "data.stream",
         "in async mode any worker takes any batch, so each would download all the data. Set "
         "ps.mode to sync."),
        (spec.ps and train.objective, "train.objective",
         "an objective needs the whole model on a worker, so it can't be used with ps."),
        (spec.ps and board and board.images, "tensorboard.images",
         "these need the whole model on one worker, so they can't be made with ps."),
        (spec.rl and spec.rl.algorithm == "cem" and train.reduce_lr_on_plateau,
         "train.reduce_lr_on_plateau", "cem has no learning rate. Leave this out."),
        (spec.eval.sidecar and train.callbacks, "eval.sidecar",
         "train.callbacks need each epoch's score at once. Keep one of the two."),
        *(spec.profile.rules() if spec.profile else []),
        (board and not (board.histograms or board.images), "tensorboard",
         "set histograms or images. The curves are always there."),
        (spec.checkpoint.mode and not spec.checkpoint.best, "checkpoint.mode",
         "this is the direction of checkpoint.best, which is not set."),
        *((name in spec.environment.variables, f"environment.variables.{name}",
           "this is a secret, so its value must not be in the job. Set it on the nodes.")
          for name in spec.environment.secrets),
        (spec.checkpoint.interim and not spec.interim_seconds, "checkpoint.interim",
         "this bounds what a lost parameter server or replay server costs, and the job has "
         "neither. Set checkpoint.interval."),
        (cluster.audit and spec.script, "cluster.audit",
         "a script's callbacks have acted on each step, so a fit can't go back to before a "
         "spoiled one. Leave this out, or write a job file."),
        (cluster.audit and cluster.most < 2, "cluster.audit",
         "an audit needs a second worker. Set cluster.workers to 2 or more."),
        (cluster.audit and train.deterministic is False, "cluster.audit",
         "with train.deterministic set to false, sound workers differ too. Keep one of the two."),
        (cluster.audit and spec.rl and spec.rl.algorithm == "cem", "cluster.audit",
         "cem computes no gradients, so it has no shards to audit. Leave this out."),
        (cluster.fewest > cluster.most, "cluster.workers", "min is larger than max."),
        (train.shards and cluster.most > train.shards, "cluster.workers",
         too_many_workers(cluster.most, train.shards or 0)),
        (cluster.gpus_per_worker > 1, "cluster.gpus_per_worker",
         f"asked for {cluster.gpus_per_worker:g} GPUs a worker, but a worker has at most 1 "
         "available to it. For more GPUs, raise cluster.workers."),
        (cluster.has_nccl and cluster.gpus_per_worker != 1, "cluster.collectives",
         "NCCL needs a whole GPU for each worker. Set cluster.gpus_per_worker to 1."),
    ]  # fmt: skip
