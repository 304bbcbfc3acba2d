"""The settings of a job: every key, its type and its default."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from orchestrator.core.errors import JobError, nearest

_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_NOT_YET = {"rl", "ps", "sweep", "problems", "problem_choice", "hparams_set", "environment.pip",
            "train.early_stopping.restore_best"}  # fmt: skip


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # 1e4


def _text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value  # a column called 0


def _flag(value: Any) -> Any:
    return _WORDS.get(value.lower(), value) if isinstance(value, str) else value


def _bytes(value: Any) -> Any:
    if size := re.fullmatch(r"(\d+\.?\d*) *([KMGT])(I?)B?", str(value).upper()):
        return int(float(size[1]) * (1024 if size[3] else 1000) ** " KMGT".index(size[2]))
    if type(value) not in (int, float) or value < 1e6:
        raise ValueError("Input should be a size with its unit, like 4GB or 512MiB")
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _plain(item)
    elif value is not None and type(value) not in (str, int, float, bool):
        raise ValueError("Input should be made of numbers, text, lists and mappings")
    return value


def _several(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


Whole = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_whole)]
Few = Annotated[int, Field(ge=1, le=4096), BeforeValidator(_whole)]
Seconds = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_text)]
Texts = Annotated[list[Text], Field(min_length=1), BeforeValidator(_several)]
Flag = Annotated[bool, BeforeValidator(_flag)]
Mode = Literal["min", "max"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {k: v for k, v in values.items() if v is not None or k not in cls.model_fields}


class Data(Section):
    train: Texts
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

    def length(self, steps_per_epoch: int) -> int:
        """The last step."""
        return self.steps or (self.epochs or 0) * steps_per_epoch


class Eval(Section):
    every: Count | None = None
    sidecar: Flag = False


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
    memory_per_worker: Annotated[Count, BeforeValidator(_bytes)] | None = None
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
    variables: dict[str, Annotated[str, BeforeValidator(_text)]] = {}
    secrets: list[Text] = []


class Spec(Section):
    name: Annotated[Text, Field(max_length=100)] = "job"
    model: Text
    hparams: dict[str, Annotated[Any, AfterValidator(_plain)]] = {}
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    data: Data
    train: Train = Train()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    cluster: Cluster = Cluster()
    environment: Environment = Environment()

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check settings whole. The `JobError` carries the key at fault."""
        try:
            spec = cls.model_validate(values)
        except ValidationError as error:
            raise _explain(error) from None
        for broken, key, message in _rules(spec):
            if broken:
                raise JobError(message, key)
        return spec

    def values(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {"hparams": copy.deepcopy(self.hparams)}

    def replace(self, section: str, **changes: Any) -> Self:
        """A copy with some keys of one section changed, unchecked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=changes)})


def too_many_workers(workers: int, shards: int) -> str:
    return (
        f"{workers} workers are more than the job's {shards} shards, and each worker needs one. "
        f"Use at most {shards} workers, or start a run with train.shards of {workers} or more."
    )


def _rules(spec: Spec) -> list[tuple[object, str, str]]:
    """What must hold between keys: (is it broken, the key to blame, the message)."""
    data, train, cluster = spec.data, spec.train, spec.cluster
    no_eval = "this needs rows to evaluate on. Set data.eval or data.eval_fraction."
    return [
        (not train.epochs and not train.steps, "train", "set train.epochs or train.steps."),
        (train.epochs and train.steps, "train.steps", "set train.epochs or train.steps, not both."),
        (data.eval and data.eval_fraction, "data.eval_fraction", "set this or data.eval."),
        (train.early_stopping and not data.has_eval, "train.early_stopping", no_eval),
        (spec.checkpoint.best and not data.has_eval, "checkpoint.best", no_eval),
        (spec.eval.every and not data.has_eval, "eval.every", no_eval),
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


def _explain(error: ValidationError) -> JobError:
    """The most telling of pydantic's complaints: a misspelt key is also a missing one."""
    found = min(error.errors(), key=lambda e: (e["type"] != "extra_forbidden", -len(e["loc"])))
    location = [str(part) for part in found["loc"]]
    if location[:2] == ["cluster", "workers"]:  # a union: pydantic names the branch that it tried
        del location[2:3]
    key = ".".join(location[:2] if location[:1] == ["hparams"] else location)
    if found["type"] == "extra_forbidden":
        return JobError(_unknown(key), key)
    if found["type"] == "missing":
        return JobError("this key is required.", key)
    wanted = re.sub(r"^(Value error, )?\w+ should", "this should", found["msg"]).replace(
        "a valid ", "a "
    )
    if found["type"] in ("model_type", "dict_type"):
        wanted = "this should be a mapping of keys to values"
    return JobError(f"{wanted.replace('a int', 'an int')}, not {found['input']!r:.60}.", key)


def _unknown(key: str) -> str:
    if key in _NOT_YET:
        return "this version of orch doesn't support it."
    section, _, name = key.rpartition(".")
    keys = _keys(Spec)
    if elsewhere := [k for k in keys if k.rpartition(".")[2] == name]:
        return f"unknown key. Did you mean {' or '.join(map(repr, elsewhere))}?"
    siblings = [k.rpartition(".")[2] for k in keys if k.rpartition(".")[0] == section]
    return f"unknown key. {nearest(name, siblings)}"


def _keys(section: type[Section]) -> list[str]:
    keys = []
    for name, field in section.model_fields.items():
        keys.append(name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += [f"{name}.{key}" for key in _keys(kind)]
    return keys
