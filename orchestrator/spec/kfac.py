"""The settings of `train.optimizer: kfac`. The optimizer itself is in `workers/kfac`."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from orchestrator.spec.sections import Count, Named, Positive, Section, Text, Values, checked

NAME = "kfac"
KEY = "train.optimizer"
_OTHERS = {  # the defaults of an optimizer for the other weights
    "adam": {"name": "adam", "learning_rate": 3e-3},
    "momentum": {"name": "sgd", "learning_rate": 1e-2, "momentum": 0.9},
}

Decay = Annotated[float, Field(ge=0, lt=1)]


class Kfac(Section):
    name: Text = NAME
    learning_rate: Positive = 0.02
    momentum: Decay = 0.9
    damping: Positive = 1.0
    max_step_norm: Positive = 0.02
    max_layer_change: Positive = 0.005
    factor_decay: Decay = 0.9
    factors_every: Count = 20
    invert_every: Count = 100
    max_factor_size: Annotated[Count, Field(le=16_384)] = 4096
    others: Named = Field(default_factory=lambda: {"name": "adam"})


def with_defaults(given: Values) -> Values:
    """Every setting spelled out, so that a later change of a default can't reach a stored run."""
    settings = checked(Kfac, given, f"{KEY}.").model_dump()
    others = dict(settings["others"])
    if "lr" in others:
        others.setdefault("learning_rate", others.pop("lr"))
    name = others.pop("name")
    return settings | {"others": _OTHERS.get(name.lower(), {"name": name}) | others}
