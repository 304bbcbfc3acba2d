"""Filling in an RL job's defaults from its algorithm, and checking its settings together."""

from __future__ import annotations

import difflib
import math
from typing import Any

from orchestrator.errors import JobError, listed
from orchestrator.spec.algorithms import (
    ALGORITHMS,
    OPTIMIZERS,
    RECURRENT,
    Gradients,
    Hparams,
    OffPolicy,
    Recurrent,
)
from orchestrator.spec.sections import Rules, Values, checked, enforce

# These set up the rounds, the replay buffer, the initial weights or a solver.
_UNSCHEDULABLE = (
    "gamma", "updates_per_step", "noise_correlation", "std", "lr_end", "initial_temperature",
    "cg_damping", "line_search_shrink",
)  # fmt: skip
_NO_OVERLAP = (
    "only an algorithm with replay and a warm-up has something to learn from while the simulators "
    "play. Leave this out."
)
_GRADIENT_KEYS = (
    "optimizer", "schedule", "clip_norm", "clip_value", "weight_decay", "weight_noise",
    "gradient_noise", "rate_changes",
)  # fmt: skip
_ALIASES = {  # other libraries' names for orch's keys
    "batch_size": "train.batch_size", "total_timesteps": "rl.steps", "n_envs": "rl.envs",
    "learning_rate": "hparams.lr", "n_steps": "hparams.rollout_steps", "n_epochs": "hparams.epochs",
    "train_freq": "hparams.rollout_steps", "ent_coef": "hparams.entropy_weight",
    "vf_coef": "hparams.value_weight", "clip_range": "hparams.clip", "net_arch": "hparams.hidden",
    "buffer_size": "hparams.replay_size", "learning_starts": "hparams.warm_up",
    "gradient_steps": "hparams.updates_per_step", "target_update_interval": "hparams.target_every",
    "target_kl": "hparams.max_kl", "cg_max_steps": "hparams.cg_steps",
    "lstm_hidden_size": "hparams.lstm_units",
}  # fmt: skip


def check_placed(rl: Any) -> None:
    """Refuse a hyperparameter that was put in the `rl` section instead of in `hparams`."""
    if not isinstance(rl, dict):
        return
    known = {
        name for kind in [*ALGORITHMS.values(), *RECURRENT.values()] for name in kind.model_fields
    }
    for name in rl:
        if name in known:
            raise JobError(f"unknown key. Did you mean 'hparams.{name}'?", f"rl.{name}")


def with_defaults(job: Values) -> Values:
    """Fill in the defaults of an RL job's algorithm, check the settings, and return them."""
    name = job["rl"]["algorithm"]
    if name not in ALGORITHMS:
        raise JobError(
            f"there is no algorithm {name!r}. Choose from: {listed(ALGORITHMS)}.", "rl.algorithm"
        )
    kind = ALGORITHMS[name]
    if job["rl"].get("recurrent"):
        if name not in RECURRENT:
            message = f"{name} has no recurrent form. Use {' or '.join(RECURRENT)}, or rl.history."
            raise JobError(message, "rl.recurrent")
        kind = RECURRENT[name]
    rl = kind.RL | job["rl"]
    given = job.get("hparams", {})
    _refuse_aliases(given, kind)
    has_code = rl.get("network") or rl.get("agent")
    user_defined = {k: v for k, v in given.items() if has_code and _is_user_defined(k, kind)}
    own = {k: v for k, v in given.items() if k not in user_defined and v is not None}
    implied = _hparams_implied_by(job.get("train", {})) if issubclass(kind, Gradients) else {}
    for key in own:
        if key in Recurrent.model_fields and key not in kind.model_fields:
            raise JobError("this only acts with rl.recurrent. Set that too.", f"hparams.{key}")
    hparams = checked(kind, kind.defaults(rl, own) | implied | own, "hparams.")

    interval = max(1, rl["steps"] // 20)
    has_replay = issubclass(kind, OffPolicy)
    defaults: dict[str, Values] = {
        "train": {"batch_size": hparams.batch_size(rl["envs"])} | kind.TRAIN,
        "eval": {"every": interval, "episodes": 20},
        "checkpoint": {"every": interval, "best": "return_mean"},
        "cluster": {"simulators": 1} | ({"replay_shards": 1} if has_replay else {}),
    }
    job = job | {section: values | job.get(section, {}) for section, values in defaults.items()}
    job |= {"rl": rl, "hparams": hparams.model_dump() | user_defined}
    no_replay = not has_replay and "replay_shards" in job["cluster"]
    can_overlap = has_replay and job["hparams"]["warm_up"] > 0
    rules: Rules = [
        (no_replay, "cluster.replay_shards", f"{name} has no replay. Leave this out."),
        (rl.get("overlap") and not can_overlap, "rl.overlap", _NO_OVERLAP),
        *hparams.rules(job),
        *_train_rules(job, kind, implied),
    ]
    enforce(rules)
    return job


def _refuse_aliases(given: Values, kind: type[Hparams]) -> None:
    for alias, key in _ALIASES.items():
        section, _, name = key.partition(".")
        if alias in given and (section != "hparams" or name in kind.model_fields):
            raise JobError(f"unknown key. Did you mean {key!r}?", f"hparams.{alias}")


def _hparams_implied_by(train: Values) -> Values:
    """Return the hyperparameters whose values follow from a job's `train` section."""
    implied: Values = {}
    if train.get("schedule") or "lr" in train.get("schedules", {}):
        implied["lr_end"] = 1.0  # the schedule replaces the algorithm's own annealing
    if train.get("clip_norm") or train.get("clip_value"):
        implied["max_grad_norm"] = train.get("clip_norm", 0.0)
    learning_rate = train.get("optimizer", {}).get("learning_rate")
    if learning_rate is not None:
        implied["lr"] = learning_rate
    return implied


def _train_rules(job: Values, kind: type[Hparams], implied: Values) -> Rules:
    train = job["train"]
    hparams = job["hparams"]
    algorithm = job["rl"]["algorithm"]
    settings = dict(train.get("optimizer", {"name": "adam"}))
    takes = OPTIMIZERS.get(settings.pop("name").lower(), {})
    rules: Rules = [
        (key in train and not issubclass(kind, Gradients), f"train.{key}",
         f"{algorithm} takes no gradients. Leave this out.")
        for key in _GRADIENT_KEYS
    ]  # fmt: skip
    rules += [(not takes, "train.optimizer", f"an RL job takes one of: {listed(OPTIMIZERS)}.")]
    for key, value in settings.items():
        bound = 1 if key in ("beta_1", "beta_2", "rho", "momentum") else math.inf
        rules += [
            (key not in {*takes, "learning_rate"}, f"train.optimizer.{key}",
             f"in an RL job it takes only: learning_rate, {listed(takes)}."),
            (type(value) not in (int, float) or not 0 <= value < bound,
             f"train.optimizer.{key}", f"{value!r:.40} is out of this setting's range."),
        ]  # fmt: skip
    for key, value in implied.items():
        rules += [
            (hparams[key] != value, f"hparams.{key}", "the train section sets this too. Keep one.")
        ]
    for key in train.get("schedules", {}):
        is_read = key in kind.model_fields or job["rl"].get("agent")
        is_integer = key in kind.model_fields and type(hparams[key]) is int
        rules += [
            (key in _UNSCHEDULABLE or is_integer or (key in hparams and not is_read),
             f"train.schedules.{key}",
             f"{algorithm} fixes this at the start, so it can't follow a schedule."),
            (hparams.get(key) == "auto", f"hparams.{key}",
             "a schedule multiplies a number, so give one."),
            (key == "lr" and "rate_changes" in train, "train.rate_changes",
             "train.schedules.lr sets the learning rate, so nothing else can change it."),
            (key == "lr" and "schedule" in train, "train.schedules.lr",
             "train.schedule already schedules the learning rate. Keep one."),
        ]  # fmt: skip
    return rules


def _is_user_defined(name: str, kind: type[Hparams]) -> bool:
    """A user's network may add hyperparameters, but a name close to a built-in one is a typo."""
    return not difflib.get_close_matches(str(name), kind.model_fields, n=1, cutoff=0.8)
