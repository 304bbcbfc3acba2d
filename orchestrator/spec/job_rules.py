"""The rules between a job's keys: which go with which kind of job, and which with each other."""

from __future__ import annotations

from itertools import pairwise

from orchestrator.errors import JobError, nearest
from orchestrator.spec import capabilities, problems
from orchestrator.spec.keys import JobKeys
from orchestrator.spec.sections import (
    Rules,
    enforce,
)

NOT_WITH = {  # keys that a kind of job doesn't take, with what it has instead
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
_REQUIRED = {"data": ("model", "data", "data.train"), "problems": ("model",)}
_KIND_NAMES = {  # each completes "a job with ..."
    "rl": "an rl section",
    "problems": "problems",
    "data": "a data section",
    "script": "a script",
}


def check_kind(spec: JobKeys) -> None:
    """Refuse the keys of another kind of job. Call this before any default is filled in."""
    given = _given_keys(spec)
    for key, advice in NOT_WITH.get(spec.kind, {}).items():
        if key in given:
            message = f"a job with {_KIND_NAMES[spec.kind]} doesn't take this key. {advice}."
            raise JobError(message, key)
    for kind, own_keys in _ONLY_WITH.items():
        for key in own_keys:
            if key in given and kind != spec.kind:
                raise JobError(f"only a job with {_KIND_NAMES[kind]} takes this key.", key)
    for key in _REQUIRED.get(spec.kind, ()):
        if key not in given:
            raise JobError("this key is required.", key)


def check(spec: JobKeys) -> None:
    """Refuse keys that don't go together. Call this once the defaults are filled in."""
    for kind in _capability_kinds(spec):
        capabilities.check(spec, kind)
    problems.check(spec.problems or [])
    enforce(_rules(spec))


def too_many_workers(workers: int, shards: int) -> str:
    plural = "s" * (shards > 1)
    return (
        f"{workers} workers are more than the job's {shards} shard{plural}, and each worker needs "
        f"one. Use at most {shards} worker{plural}, or start a run with train.shards of {workers} "
        "or more."
    )


def _given_keys(spec: JobKeys) -> set[str]:
    """The keys that the job sets, like `train` and `train.steps`."""
    given = spec.model_dump(exclude_unset=True)
    keys = set(given)
    for section, values in given.items():
        if isinstance(values, dict):
            keys.update(f"{section}.{name}" for name in values)
    if not (spec.tensorboard and spec.tensorboard.images):  # a stored job spells out the default
        keys.discard("tensorboard.images")
    if spec.problems and given.get("data", {}).keys() == {"encoding"}:
        keys.remove("data")  # the problems' files are text too
    return keys


def _capability_kinds(spec: JobKeys) -> list[str]:
    """The columns of the table of capabilities that apply, as far as the job's keys tell."""
    applies = {
        capabilities.RL: spec.rl,
        capabilities.SEQUENCES: spec.problems,
        capabilities.OBJECTIVE: spec.train.objective,
        capabilities.PS_SYNC: spec.ps and spec.ps.mode == "sync",
        capabilities.PS_ASYNC: spec.ps and spec.ps.mode == "async",
    }
    return [kind for kind, does in applies.items() if does]


def _named_set_rules(spec: JobKeys) -> Rules:
    """With named evaluation sets, every metric that is watched must begin with one of the names."""
    if not isinstance(spec.data.eval, dict):
        return []
    stopping, plateau = spec.train.early_stopping, spec.train.reduce_lr_on_plateau
    watched = {
        "checkpoint.best": spec.checkpoint.best,
        "train.early_stopping.metric": stopping and stopping.metric,
        "train.reduce_lr_on_plateau.metric": plateau and plateau.metric,
        "sweep.metric": spec.sweep and spec.sweep.metric,
    }
    prefixes = tuple(f"{name}/" for name in spec.data.eval)
    message = f"each evaluation set has its own metrics, so begin this with {' or '.join(prefixes)}"
    return [(name and not name.startswith(prefixes), key, message) for key, name in watched.items()]


def _rules(spec: JobKeys) -> Rules:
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
        *_named_set_rules(spec),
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
