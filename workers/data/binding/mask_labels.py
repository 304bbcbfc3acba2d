"""Guessing which labels are segmentation masks, and checking that masks suit their loss."""

from __future__ import annotations

import numpy as np

from orchestrator.bundle.code import Code
from orchestrator.errors import JobError
from workers.data.binding.binding import Binding
from workers.data.binding.outputs import is_regression_loss, loss_name
from workers.data.masks import first_rows, is_image, look_like_masks, with_masks
from workers.data.prepare import Preparer

BLENDED = (
    "the masks in {name!r} are resized like photos, which invents classes, as when this run began. "
    "A new run reads the files' own classes."
)
GUESSED = (
    "the images in {name!r} are taken for masks, so they hold the files' own class numbers, and "
    "are never blended. Set data.image.masks to [{name}] if so, or to [] if they are pictures."
)


def found(binding: Binding, preparer: Preparer, code: Code) -> dict[str, bool]:
    """The labels that seem to be masks, each with whether to warn the user that this is a guess."""
    data = binding.encoding.data
    sample = binding.encoding.summary.sample
    if not data.image or data.image.masks is not None:
        return {}
    labels = [name for name in data.label or [] if name not in binding.inputs]
    names = [name for name in labels if is_image(sample.get(name), data)]
    if not names:
        return {}
    pictures = first_rows(preparer, data, code)
    masks = first_rows(preparer, with_masks(data, names), code)
    outputs = {label: output for output, label in binding.labels().items()}
    guesses = {}
    for name in names:
        loss = binding.losses.get(outputs.get(name, ""))
        is_certain = "categorical" in loss_name(loss)
        if not is_certain and not look_like_masks(masks[name]):
            continue
        if is_regression_loss(loss):
            output_channels = binding.output_shapes[outputs[name]][-1]
            fits = masks[name].shape[-1] in (output_channels, data.image.channels)
            if not fits or np.array_equal(masks[name], pictures[name]):
                continue
        # A transform may have been written for a palette's colours, or for 255 as white.
        is_renumbered = not np.isin(masks[name], pictures[name]).all()
        guesses[name] = is_regression_loss(loss) or (is_renumbered and bool(data.transform))
    return guesses


def checked(binding: Binding) -> list[str]:
    """Warn of masks that their loss would misread, and refuse masks that it can't take at all."""
    data = binding.encoding.data
    masks = list(binding.encoding.summary.masks)
    if data.image and data.image.masks:
        masks += data.image.masks
    warnings = []
    for output, name in binding.labels().items():
        if name not in masks or name not in binding.untouched or binding.losses[output] is None:
            continue
        loss = loss_name(binding.losses[output])
        pixels = binding.example[name]
        is_binary = loss.startswith(("binary", "dice", "tversky"))
        takes_one = "sparse" in loss or (is_binary and binding.output_shapes[output][-1] == 1)
        if takes_one and pixels.shape[-1] > 1:
            raise JobError(
                f"the masks in {name!r} are saved in colour, but the loss takes one number for "
                "each pixel. Map the colours to classes in data.transform. If they are all grey, "
                f"that is `batch | {{{name!r}: batch[{name!r}][..., :1]}}`.",
                "data.label",
            )
        if is_binary and (largest := pixels.max()) > 1:
            warnings.append(
                f"the masks in {name!r} have values up to {largest}, but the loss takes 0 to 1. "
                f"Have data.transform return `batch | {{{name!r}: batch[{name!r}] / {largest}}}`."
            )
    return warnings
