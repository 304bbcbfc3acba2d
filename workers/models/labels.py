"""What the built-in models for labelled rows share: their features, their head and their loss."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import layers

from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.spec.sections import Values
from workers.data.summary import Summary

MOST_CLASSES = 10_000  # integer labels that reach this are treated as a regression target


def moments(data: Summary, names: list[str]) -> tuple[Array, Array]:
    """The means and the standard deviations of the columns, concatenated.

    A column that a transform made or changed has no statistics, so it gets 0 and 1.
    """
    means, deviations = [], []
    for name in names:
        row = data.example[name][:1]
        if row.dtype.kind not in "biuf":
            message = f"column {name!r} is text, where the model needs numbers."
            raise JobError(f"{message} Only the features of wide_and_deep may be text.", "model")
        if name in data.sparse_sizes:
            message = f"column {name!r} has the indices of sparse rows."
            raise JobError(f"{message} Only wide_and_deep takes those.", "model")
        is_known = name in data.mean and np.array_equal(row, data.sample[name][:1])
        means.append(np.ravel(data.mean[name]) if is_known else np.zeros(row.size))
        deviations.append(np.ravel(data.std[name]) if is_known else np.ones(row.size))
    return np.concatenate(means), np.concatenate(deviations)


def standardized(x: keras.KerasTensor, mean: Array, std: Array) -> keras.KerasTensor:
    variance = np.where(std > 0, np.square(std), 1)
    return layers.Normalization(mean=mean.tolist(), variance=variance.tolist())(x)


class Head:
    """The output and the loss: classification for text or integers from 0, or else regression."""

    def __init__(self, hparams: Values, data: Summary) -> None:
        if not data.labels:
            raise JobError("a built-in model needs labels. Name their column here.", "data.label")
        self._hparams = hparams
        self._data = data
        task = hparams["task"]
        first = data.example[data.labels[0]]
        is_one_value = len(data.labels) == 1 and first[:1].size == 1
        classes = data.classes.get(data.labels[0], []) if is_one_value else []
        if texts := [name for name in data.labels if data.example[name].dtype.kind not in "biuf"]:
            if task == "regression" or len(classes) < 2:
                raise JobError(
                    f"column {texts[0]!r} is text, which a built-in model can only classify. That "
                    "needs a single label column, with at least two classes.",
                    "data.label",
                )
            classes = list(range(len(classes)))
        elif classes == [-1, 1] and (task == "classification" or data.sparse_sizes):
            classes = [0, 1]  # libsvm's two classes, which `Encoding.signed` renumbers
        is_usable = len(classes) > 1 and classes[0] >= 0 and (texts or classes[-1] < MOST_CLASSES)
        if task == "classification" and not is_usable:
            raise JobError(
                "classes must be one column of whole numbers (1, and not 1.0), "
                f"from 0 to below {MOST_CLASSES:,}.",
                "data.label",
            )
        has_few_gaps = is_usable and classes[-1] < 2 * len(classes)
        self._classifies = task == "classification" or (task == "auto" and has_few_gaps)
        widths = (data.example[name][0].size for name in data.labels)
        self.width = int(classes[-1]) + 1 if self._classifies else sum(widths)

    def model(
        self, inputs: Any, scores: keras.KerasTensor, name: str, top5: bool = False
    ) -> keras.Model:
        """Add the output layer to `scores`, which has `width` columns, and compile the model."""
        if self._classifies:
            outputs = layers.Softmax(dtype="float32")(scores)
            loss, metrics = "sparse_categorical_crossentropy", ["accuracy"]
            if top5:
                metrics.append(keras.metrics.SparseTopKCategoricalAccuracy(5, "top5_accuracy"))
        else:
            mean, std = moments(self._data, self._data.labels)
            outputs = layers.Rescaling(std.tolist(), mean.tolist(), dtype="float32")(scores)
            loss, metrics = "mse", ["mae"]
        model = keras.Model(inputs, outputs, name=name)
        model.compile(keras.optimizers.Adam(float(self._hparams["lr"])), loss, metrics=metrics)
        return model
