"""A model's outputs for some rows, as columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import JobError
from orchestrator.formats import images
from orchestrator.formats.arrays import Array
from workers.backend.graphs import Tensors
from workers.backend.scope import ShardScope
from workers.data.blocks import Columns
from workers.data.feed import Batch
from workers.programs.fed_model import BoundModel


class Predictor:
    def __init__(self, bound: BoundModel) -> None:
        self._model, self._binding = bound.model, bound.binding
        self._predicting = bound.function(self._predict)

    def columns(self, batches: Sequence[Batch]) -> Columns:
        """An output that scores named classes gets a second column, with the likeliest one."""
        found = self._outputs(batches)
        has_one_output = len(found) == 1
        classes = {}
        for name, label in self._binding.labels().items():
            names, scores = self._binding.encoding.class_names(label), found.get(name)
            if not names or scores is None:
                continue
            if (ids := self._likeliest(name, scores, len(names))) is not None:
                column = "class" if has_one_output else f"{name}_class"
                classes[column] = np.array(names, object)[ids]
        if has_one_output:
            (scores,) = found.values()
            found = {"prediction": scores}
        return found | classes

    def pictures(self, batch: Batch) -> Columns:
        """The batch's inputs and the model's outputs that are images."""
        inputs = keras.tree.flatten(self._binding.pack(batch.arrays)[0])
        found = {f"input_{index}": array for index, array in enumerate(inputs)}
        if self._binding.output_names:
            found |= self._outputs([replace(batch, arrays=inputs)])
        return {
            name: array
            for name, array in found.items()
            if array.dtype != object and images.is_picture(array.shape[1:])
        }

    def _likeliest(self, output: str, scores: Array, classes: int) -> Array | None:
        if scores.shape[1:] == (classes,):
            return np.asarray(scores.argmax(1))
        if classes == 2 and scores[0].size == 1:
            is_logit = getattr(self._binding.losses[output], "from_logits", False)
            return (scores.ravel() > (0 if is_logit else 0.5)).astype(int)
        return None

    def _outputs(self, batches: Sequence[Batch]) -> Columns:
        if not (names := self._binding.output_names):
            raise JobError(
                "the model can't be called on its rows, so it has nothing to predict.", "model"
            )
        parts = list(filter(None, self._predicting.map(batches, lambda batch: [batch.key])))
        outputs = [np.concatenate([t.numpy() for t in each]) for each in zip(*parts, strict=True)]
        if len(names) != len(outputs):  # a model's own `predict_step` may return anything
            names = [f"output_{index}" for index in range(len(outputs))]
        return dict(zip(names, outputs, strict=True))

    def _predict(self, key: tf.Tensor, *arrays: tf.Tensor) -> Tensors:
        with ShardScope(key, []):
            predicted = self._model.predict_step((self._binding.pack(arrays)[0],))
        halves = tf.float16, tf.bfloat16  # few file formats have them
        flat = keras.tree.flatten(predicted)
        return [tf.cast(t, tf.float32) if t.dtype in halves else t for t in flat]
