"""The registry's built-in entries: models, presets, schedules and RL algorithms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from orchestrator.spec import models
from orchestrator.spec.algorithms import ALGORITHMS
from orchestrator.spec.entry import BUILT_IN, Entry
from orchestrator.spec.schedules import DECAYS
from orchestrator.spec.sections import Values


def _hparams_set(
    model: type[models.Hparams], train: Values | None = None, **hparams: object
) -> Values:
    settings = model.model_validate(hparams).model_dump()
    if train:
        settings["train"] = train
    return settings


def _adam_with_warmup(steps: int, **train: object) -> Values:
    adam = {"name": "adam", "beta_2": 0.98, "epsilon": 1e-9}
    return {"optimizer": adam, "schedule": {"warmup": steps, "decay": "inverse_sqrt"}, **train}


def _shufflenet_v1(groups: int, first: int) -> Values:
    filters = [first, 2 * first, 4 * first]
    return _hparams_set(
        models.Shufflenet, version=1, groups=groups, filters=filters, last_filters=0
    )


def _shufflenet_v2(first: int) -> Values:
    return _hparams_set(models.Shufflenet, filters=[first, 2 * first, 4 * first])


def _toy_problem(function: str) -> Values:
    rows = f"workers.seq.toys:{function}"
    return {"train": rows, "eval_fraction": 0.01, "source": "source", "target": "target"}


_SETS = {
    "transformer_tiny": (
        "A transformer for a few cores.",
        _hparams_set(models.Transformer, _adam_with_warmup(200)),
    ),
    "transformer_base": (
        "The base transformer of Vaswani et al. (2017).",
        _hparams_set(
            models.Transformer,
            _adam_with_warmup(4000, batch_tokens=25_000),
            lr=7e-4,
            width=512,
            layers=6,
            heads=8,
            filter_width=2048,
        ),
    ),
    "transformer_moe_tiny": (
        "transformer_tiny, with 8 experts in the second layer of each side.",
        _hparams_set(models.TransformerMoe, _adam_with_warmup(200)),
    ),
    "lstm_attention": (
        "A small lstm.",
        _hparams_set(models.Lstm, _adam_with_warmup(200, clip_norm=1.0)),
    ),
    "mlp_base": ("An mlp of two layers.", _hparams_set(models.Mlp)),
    "resnet_tiny": ("A resnet of two blocks.", _hparams_set(models.Resnet)),
    "resnet_20": (
        "The resnet for CIFAR-10 of He et al. (2016).",
        _hparams_set(models.Resnet, filters=[16, 32, 64], blocks=3),
    ),
    "shufflenet_v1": ("ShuffleNet v1 1x, with 3 groups.", _shufflenet_v1(3, 240)),
    "shufflenet_v1_g8": ("ShuffleNet v1 1x, with 8 groups.", _shufflenet_v1(8, 384)),
    "shufflenet_v2_x0_5": ("ShuffleNet v2 0.5x.", _shufflenet_v2(48)),
    "shufflenet_v2": ("ShuffleNet v2 1x.", _shufflenet_v2(116)),
    "shufflenet_v2_x1_5": ("ShuffleNet v2 1.5x.", _shufflenet_v2(176)),
    "wide_and_deep_base": ("A small wide_and_deep.", _hparams_set(models.WideAndDeep)),
    "wide": (
        "The wide part of wide_and_deep alone: a linear model.",
        _hparams_set(models.WideAndDeep, lr=1e-2, embedding_width=0, hidden=[], dropout=0.0),
    ),
}

_LR_RANGE = {"hparams.lr": {"log_uniform": [1e-4, 3e-2]}}
_BASIC_RANGES = _LR_RANGE | {"hparams.dropout": {"uniform": [0.0, 0.4]}}
_RANGES = {
    "learning_rate": ("For any job with hparams.lr.", _LR_RANGE),
    "basic": (
        "For any built-in model.",
        _BASIC_RANGES | {"hparams.initializer_gain": {"log_uniform": [0.5, 2.0]}},
    ),
    "transformer_range": (
        "For a small transformer.",
        _BASIC_RANGES
        | {
            "hparams.layers": {"int_uniform": [1, 4]},
            "hparams.heads": {"choice": [2, 4, 8]},
            "hparams.label_smoothing": {"uniform": [0.0, 0.2]},
        },
    ),
}

_PROBLEMS = {
    "reverse_letters": ("Random words, spelt backwards.", _toy_problem("reversed_letters")),
    "sort_letters": ("Random words, with their letters sorted.", _toy_problem("sorted_letters")),
    "add_numbers": ("Sums of two numbers below 1,000.", _toy_problem("sums")),
}


def _presets(kind: str, table: Mapping[str, tuple[str, Any]]) -> list[Entry]:
    return [Entry(kind, name, about, BUILT_IN, given) for name, (about, given) in table.items()]


ENTRIES = [
    *(Entry("model", name, kind.__doc__ or "", BUILT_IN) for name, kind in models.MODELS.items()),
    *_presets("hparams_set", _SETS),
    *_presets("hparams_range", _RANGES),
    *_presets("problem", _PROBLEMS),
    *(Entry("schedule", name, decay.about, BUILT_IN) for name, decay in DECAYS.items()),
    *(Entry("algorithm", name, kind.__doc__ or "", BUILT_IN) for name, kind in ALGORITHMS.items()),
]

# These names came after the first release, so a user may have taken one. Theirs then wins.
LATER_NAMES = {
    "sac", "trpo", "transformer_moe", "transformer_moe_tiny", "shufflenet", "wide",
    *(name for name in _SETS if name.startswith("shufflenet")),
}  # fmt: skip


def defaults_of(entry: Entry) -> Values:
    """Return the settings that a built-in entry gives, or for a schedule, the keys it takes."""
    if entry.kind == "model":
        return {
            "hparams_set": models.MODELS[entry.name].SET,
            "hparams": models.MODELS[entry.name]().model_dump(),
        }
    if entry.kind == "algorithm":
        return {"rl": ALGORITHMS[entry.name].RL, "hparams": ALGORITHMS[entry.name]().model_dump()}
    if entry.kind == "schedule":
        return {
            "takes": ["base", "warmup", "batch_scaling", "base_batch", *DECAYS[entry.name].takes]
        }
    return dict(entry.target)
