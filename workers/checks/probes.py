"""Finding out, before the first step, where a job will not behave as its user expects."""

from __future__ import annotations

import functools
import inspect
import pickle
import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.errors import listed
from orchestrator.formats import sparse
from workers.backend import keras_private, tf_private
from workers.backend.patches import overridden
from workers.backend.scope import ShardScope
from workers.data.binding.binding import overrides
from workers.data.encoding import mask_of
from workers.data.feed import Batch
from workers.programs.fed_model import BoundModel

GLOBAL_DRAWS = "the model draws from random, np.random or tf.random. Use keras.random."


def draws_globally(act: Callable[[], object]) -> bool:
    """Does `act` draw from Python's, NumPy's or eager TensorFlow's own generator?"""

    def states() -> bytes:
        eager = tf_private.eager_random_state()
        return pickle.dumps([random.getstate(), np.random.get_state(), eager])

    before = states()
    act()
    return states() != before


def is_repeatable(make: Callable[[], Batch]) -> bool:
    made: list[Batch] = []
    if draws_globally(lambda: made.extend([make(), make()])):
        return False
    pairs = zip(made[0].arrays, made[1].arrays, strict=True)
    return all(np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in pairs)


def skipped_by_orch(model: keras.Model, runs_preprocessor: bool) -> list[str]:
    """Warn if the model overrides `fit`, since orch calls only the step."""
    if not overrides(model, "fit"):
        return []
    name = type(model).__name__
    if not hasattr(model, "preprocess_samples"):
        return [
            f"{name} has its own `fit`, which orch doesn't call. Move what it does to the rows "
            "into data.transform, and the rest into train_step or train.callbacks; then remove it."
        ]
    if runs_preprocessor or getattr(model, "preprocessor", None) is None:
        return []
    return [
        f"{name} applies its preprocessor in `fit`. This run skips it, as when it began. A new run "
        "applies it."
    ]


def augmented_at_inference(bound: BoundModel) -> list[str]:
    """Warn of layers that stay on in `predict`, since an export turns them off."""
    model = bound.model
    if keras_private.call_takes_training(model) or not bound.binding.output_names:
        return []
    if overrides(model, "test_step") and overrides(model, "predict_step"):  # they may pass the flag
        return []
    in_prediction = _in_training_mode(bound)
    in_an_export = _in_training_mode(bound, training=False)
    if not (names := sorted(in_prediction - in_an_export)):
        return []
    return [
        f"{type(model).__name__}.call has no `training` argument, so these layers stay in training "
        f"mode in evaluation and prediction, as they do in Keras: {listed(names)}. In a SavedModel "
        "or an ONNX file they don't, so its outputs differ. Add `training=None` to `call`."
    ]


def _in_training_mode(bound: BoundModel, **flags: bool) -> set[str]:
    """Of the layers that train by default, those that do so in `model(x, **flags)`."""
    found: set[str] = set()

    def watched(layer: keras.Layer) -> Callable[..., Any]:
        call = layer.call

        @functools.wraps(call)  # Keras reads the signature
        def note_and_call(*args: Any, **kwargs: Any) -> Any:
            if inspect.signature(call).bind(*args, **kwargs).arguments.get("training", True):
                found.add(layer.name)
            return call(*args, **kwargs)

        return note_and_call

    layers = list(filter(_trains_by_default, keras_private.all_layers(bound.model)))
    if not layers:
        return found
    with ExitStack() as patches, ShardScope(tf.zeros(2, tf.int64), []):
        for layer in layers:
            patches.enter_context(overridden(layer, call=watched(layer)))
        x, _, _ = bound.binding.pack(bound.example)
        bound.model(x, **flags)
    return found


def _trains_by_default(layer: keras.Layer) -> bool:
    """Is the layer in training mode unless it is told otherwise, as augmentation layers are?"""
    if isinstance(layer, keras.layers.Resizing | keras.layers.CenterCrop):  # they ignore the flag
        return False
    argument = inspect.signature(layer.call).parameters.get("training")
    return argument is not None and argument.default is True


def unmasked(bound: BoundModel) -> list[str]:
    """Warn of padding that the model can't tell from values."""
    encoding = bound.binding.encoding
    taken = bound.binding.inputs
    if any(
        getattr(x, "mask_zero", False) or hasattr(x, "mask_value")
        for x in keras_private.all_layers(bound.model)
    ):
        return []
    pairs = sparse.pairs_in(taken)  # in a sparse row, a value of zero is no value
    return [
        f"the lists in {name!r} are padded with zeros, and the model doesn't mask them. Give it "
        f"mask_zero=True, a Masking layer, or an input named {mask_of(name)!r}."
        for name in encoding.summary.longest
        if name in taken and mask_of(name) not in taken and name not in (*pairs, *pairs.values())
    ]
