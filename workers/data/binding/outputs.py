"""A model's outputs: their names, their losses, and the columns of their labels and weights."""

from __future__ import annotations

from typing import Any

import keras

from orchestrator.errors import JobError, listed
from orchestrator.spec.data import Data
from workers.data.binding.slots import Slot, check_names, names_of

_REGRESSION_LOSSES = ("mean", "mse", "mae", "mape", "msle", "huber", "log_cosh", "logcosh")


def output_names(model: keras.Model, outputs: Any) -> list[str]:
    numbered = [f"output_{i}" for i in range(len(keras.tree.flatten(outputs)))]
    stated = getattr(model, "output_names", None) or []
    return names_of(outputs, stated if len(set(stated)) == len(numbered) else numbered)


def targets(model: keras.Model, outputs: Any, data: Data) -> tuple[Any, Any]:
    """The slots of the labels and of the weights, in the structure of the outputs."""
    names = output_names(model, outputs)
    labels = data.label or []
    weights = data.weight or []
    weight = Slot(tuple(weights), "data.weight") if weights else None
    if len(weights) > 1 and (len(names) == 1 or len(weights) != len(labels)):
        raise JobError("name one column, or one for each output's label.", "data.weight")
    if not labels:
        return None, weight
    if data.outputs:
        check_names(data.outputs, names, "output", needed=_outputs_with_loss(model, names))
    if len(names) == 1:
        return keras.tree.pack_sequence_as(outputs, [Slot(tuple(labels), "data.label")]), weight

    chosen = data.outputs
    if not chosen:
        needing_labels = names if len(labels) == len(names) else _outputs_with_loss(model, names)
        places = _match_labels(needing_labels, labels, ordered=not isinstance(outputs, dict))
        chosen = {name: [labels[place]] for name, place in places.items()}

    def pack_slots(columns: dict[str, list[str]], key: str) -> Any:
        slots = [Slot(tuple(columns[name]), key) if name in columns else None for name in names]
        return keras.tree.pack_sequence_as(outputs, slots)

    if len(weights) > 1:
        by_output = {name: [weights[labels.index(own[0])]] for name, own in chosen.items()}
        weight = pack_slots(by_output, "data.weight")
    return pack_slots(chosen, "data.label"), weight


def targets_without_outputs(data: Data) -> tuple[Any, Any]:
    """The slots of the labels and of the weights, for a model whose outputs are not known."""
    weight = Slot(tuple(data.weight), "data.weight") if data.weight else None
    if data.outputs:
        return {name: Slot(tuple(own), "data.label") for name, own in data.outputs.items()}, weight
    label = Slot(tuple(data.label), "data.label") if data.label else None
    return label, weight


def _match_labels(outputs: list[str], labels: list[str], ordered: bool) -> dict[str, int]:
    """The index of each output's label: the only label, the one of its name, or the next unused."""
    if len(labels) == 1:
        return dict.fromkeys(outputs, 0)
    named = {name: labels.index(name) for name in outputs if name in labels}
    unnamed = [name for name in outputs if name not in named]
    left = [index for index in range(len(labels)) if index not in named.values()]
    if len(unnamed) != len(left):
        raise JobError(f"name one column for each of the outputs: {listed(outputs)}.", "data.label")
    if len(unnamed) > 1 and not ordered:
        message = (
            f"a dict has no order, so give each output its label: {{{unnamed[0]}: COLUMN, ...}}."
        )
        raise JobError(message, "data.label")
    return named | dict(zip(unnamed, left, strict=True))


def losses_by_output(model: keras.Model, names: list[str]) -> dict[str, Any]:
    """The loss that each output was compiled with, or None."""
    loss = getattr(model, "loss", None)
    if isinstance(loss, dict):
        return {name: loss.get(name) for name in names}
    if isinstance(loss, list | tuple) and len(loss) == len(names):
        return dict(zip(names, loss, strict=True))
    return dict.fromkeys(names, loss)


def loss_name(loss: Any) -> str:
    return str(getattr(loss, "name", getattr(loss, "__name__", loss))).lower()


def is_regression_loss(loss: Any) -> bool:
    return loss_name(loss).startswith(_REGRESSION_LOSSES)


def _outputs_with_loss(model: keras.Model, names: list[str]) -> list[str]:
    return [
        name for name, loss in losses_by_output(model, names).items() if loss is not None
    ] or names
