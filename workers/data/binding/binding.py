"""A model, bound to the columns that feed it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from orchestrator.bundle.code import Load
from orchestrator.errors import JobError
from orchestrator.formats.arrays import Array
from orchestrator.spec.job import Spec
from workers.backend import keras_private
from workers.backend.keras_private import set_keras_mask
from workers.data.binding import scaling
from workers.data.binding.fitting import (
    Example,
    fit_id_columns,
    fit_list_lengths,
    untouched_columns,
)
from workers.data.binding.inputs import input_candidates
from workers.data.binding.outputs import (
    is_regression_loss,
    loss_name,
    losses_by_output,
    output_names,
    targets,
    targets_without_outputs,
)
from workers.data.binding.padded_labels import PaddedLabel
from workers.data.binding.slots import NotNumbers, Slot
from workers.data.blocks import Columns
from workers.data.casts import Cast
from workers.data.encoding import Encoding, mask_of


class Binding:
    """The mapping from a batch's columns to a model's inputs, labels and sample weights.

    `encode` turns columns into a flat list of arrays, one for each `Slot`. `pack` arranges those
    arrays in the structure that the model takes.
    """

    def __init__(
        self,
        model: keras.Model,
        inputs: Any,
        encoding: Encoding,
        example: Example,
        is_called: bool = True,
    ) -> None:
        """`inputs` is a structure of slots.

        With `is_called=False`, the model is not called on the example rows. That is for a model
        that does all its work in its own `train_step`.
        """
        slots = keras.tree.flatten(inputs)
        self.inputs = {name for slot in slots for name in slot.columns}
        self.warnings: list[str] = []
        # If the model has a preprocessor: the job with that as its transform, and its `load`.
        self.preprocessing: tuple[Spec, Load] | None = None
        self._x = inputs
        self.encoding = fit_list_lengths(fit_id_columns(encoding, slots), slots, example)
        self.example = example(self.encoding)
        ready = self.encoding.after(self.example, training=True)
        self._scales = scaling.scales(slots, self.encoding, ready)
        self.untouched = untouched_columns(self.encoding, self.example)
        self._casts: dict[Slot, list[Cast]] = {}
        self._add_casts(inputs)
        self._y = self._weight = None
        self._label_masks: dict[int, Slot] = {}  # by the index of the output
        self.output_names: list[str] = []
        self.output_shapes: dict[str, tuple[int, ...]] = {}
        self.losses: dict[str, Any] = {}
        if is_called:
            self._bind_outputs(model, example)
        else:
            self._y, self._weight = targets_without_outputs(self.encoding.bound)
            self._fit_labels(losses_by_output(model, self.encoding.data.label or []))
        if self._has_numbers_for([self._y, self._weight]):
            self._add_casts([self._y, self._weight])

    @property
    def casts(self) -> list[Cast]:
        return [cast for casts in self._casts.values() for cast in casts]

    def refuse_unknown_classes(self) -> None:
        """Refuse labels that name no unit of the only output, if its loss takes class ids."""
        (output,) = self.output_names
        if not loss_name(self.losses[output]).startswith("sparse_categorical"):
            return
        (slot,) = keras.tree.flatten(self._y)
        lowest = -1 if self.encoding.signed else 0
        classes = range(lowest, self.output_shapes[output][-1])
        self._casts[slot] = [replace(cast, classes=classes) for cast in self._casts.get(slot, [])]

    def encode(self, columns: Columns, training: bool = True) -> Columns:
        structure = [self._x, self._y, self._weight, list(self._label_masks.values())]
        return self._fill_slots(structure, self.encoding.after(columns, training))

    def encode_inputs(self, columns: Columns) -> Columns:
        needed = {*self.inputs, *map(mask_of, self.encoding.numbers)}
        inputs = {name: array for name, array in columns.items() if name in needed}
        return self._fill_slots(self._x, self.encoding.after(inputs, training=False))

    @property
    def masks_labels(self) -> bool:
        return bool(self._label_masks)

    @contextmanager
    def masking(self, outputs: Any, arrays: Sequence[Any]) -> Iterator[None]:
        """Temporarily give each output whose label is padded the Keras mask of that label."""
        flat = keras.tree.flatten(outputs)
        masks = arrays[len(arrays) - len(self._label_masks) :]
        for place, mask in zip(self._label_masks, masks, strict=True):
            set_keras_mask(flat[place], mask)
        try:
            yield
        finally:
            for place in self._label_masks:
                set_keras_mask(flat[place], None)

    def labels(self) -> dict[str, str]:
        """The label column of each output whose label is a single column."""
        slots = zip(self.output_names, keras.tree.flatten(self._y), strict=False)
        return {name: slot.columns[0] for name, slot in slots if slot and len(slot.columns) <= 1}

    def standalone(self, model: keras.Model) -> keras.Model:
        """The model to export, with the scaling of `data.normalize` in front of it."""
        if not any(self._scales):
            return model
        ready = self.encoding.after(self.example, training=False)
        raw = [slot.fill(ready) for slot in keras.tree.flatten(self._x)]
        return scaling.with_scaling(model, self._x, raw, self._scales)

    def holding(self, arrays: Sequence[Array], value: int) -> list[str]:
        """The input columns in which a batch holds that integer, once fractions are cut off."""
        found: list[str] = []
        for slot, array in zip(keras.tree.flatten(self._x), arrays, strict=False):
            if array.dtype.kind in "iuf":
                has_value = (np.trunc(array) == value).reshape(len(array), -1).any(0)
                if len(has_value) == len(slot.columns):  # each column is one number wide
                    found += compress(slot.columns, has_value)
                elif has_value.any():
                    found += slot.columns
        return found

    def pack(self, arrays: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Arrange flat arrays as (x, y, sample weight). Slots left without an array get None."""
        remaining = iter(arrays)

        def take(slot: Slot | None) -> Any:
            return None if slot is None else next(remaining, None)

        x = keras.tree.map_structure(take, self._x)
        y = keras.tree.map_structure(take, self._y)
        weight = keras.tree.map_structure(take, self._weight)
        return x, y, weight

    def as_data(self, arrays: Sequence[Any]) -> Any:
        """Arrange flat arrays as `fit` gives a batch to `train_step`."""
        x, y, weight = self.pack(arrays)
        if y is None and weight is None:
            return x
        return keras.utils.pack_x_y_sample_weight(x, y, weight)

    def _bind_outputs(self, model: keras.Model, example: Example) -> None:
        """Call the model on the example rows, and match its outputs with the labels."""
        arrays = self.encode_inputs(self.example).values()
        x, _, _ = self.pack([tf.convert_to_tensor(array) for array in arrays])
        outputs = model(x, **training_flag(model, False))  # this also builds a lazy model
        flat = keras.tree.flatten(outputs)
        rows = len(next(iter(self.example.values())))
        if not any(each.shape[:1] == [rows] for each in flat):
            raise JobError("the model must give one output for each row of its batch.", "model")
        self.output_names = names = output_names(model, outputs)
        self.output_shapes = {name: tuple(x.shape) for name, x in zip(names, flat, strict=True)}
        self._y, self._weight = targets(model, outputs, self.encoding.bound)
        self.losses = losses_by_output(model, names)
        self._fit_labels({label: self.losses[name] for name, label in self.labels().items()})

        for name, label in self.labels().items():
            if label in self.encoding.summary.longest and self.losses[name] is not None:
                place = names.index(name)
                padded = PaddedLabel(label, flat[place], self.losses[name], example)
                self._fit_padded(model, place, padded)
                self.example = example(self.encoding)
                self._y, self._weight = targets(model, outputs, self.encoding.bound)

    def _fit_padded(self, model: keras.Model, place: int, label: PaddedLabel) -> None:
        """Choose the length and the mask of a label of uneven lists, for the output at `place`."""
        scaled = f"the loss of {label.name!r} is scaled down by the share of padding in that label"
        if self.encoding.summary.run_format == 1:
            if label.needs_mask(self.encoding) or not label.has_loss_per_position(self.encoding):
                self.warnings.append(f"{scaled}, as when this run began. A new run's is not.")
            return
        if label.name not in self.inputs:
            self.encoding = label.fit_length(self.encoding)
        if label.name in self.encoding.unmasked and label.counts_padding(self.encoding):
            self.warnings.append(
                f"the lists in {label.name!r} are padded with zeros, and the loss counts those. "
                "Have the loss return a value for each position, so that the padding can be "
                "masked, or have it ignore the padding itself."
            )
        if not label.needs_mask(self.encoding):
            return
        if overrides(model, "train_step") or overrides(model, "test_step"):
            self.warnings.append(
                f"{scaled}, in the model's own step. Have the output carry a mask, as from an "
                "Embedding with mask_zero=True."
            )
        if not overrides(model, "train_step"):
            self._label_masks[place] = Slot((mask_of(label.name),), "data.label", dtype="bool")

    def _add_casts(self, structure: Any) -> None:
        """Record the cast of each column in those slots.

        For an integer slot, a fraction that came from the transform or from filling gaps with the
        mean is truncated. A fraction that is in the file is refused.
        """
        data = self.encoding.data
        ready = self.encoding.after(self.example, training=True)
        floats = {n for n, array in self.encoding.summary.sample.items() if array.dtype.kind == "f"}
        floats_from_file = floats & self.untouched
        truncated = {
            name
            for name in ready
            if data.missing_in(name) == "mean" or (data.transform and name not in floats_from_file)
        }
        for slot in filter(None, keras.tree.flatten(structure)):
            self._casts[slot] = slot.casts(ready, truncated)

    def _has_numbers_for(self, structure: Any) -> bool:
        """Whether all the slots' columns are numeric. Labels for `train.objective` needn't be."""
        ready = self.encoding.after(self.example, training=True)
        names = (
            name for slot in filter(None, keras.tree.flatten(structure)) for name in slot.columns
        )
        return all(name in ready and ready[name].dtype.kind in "biuf" for name in names)

    def _fit_labels(self, losses: dict[str, Any]) -> None:
        """Encode each label of text as one-hot rows, and -1 as 0, if its loss expects that."""
        encoding = self.encoding
        one_hot, signed = [], []
        for label, loss in losses.items():
            classes = encoding.class_names(label) or []
            if classes and loss_name(loss).startswith("categorical"):
                one_hot.append(label)
            if self._takes_signs_as_classes(label, loss):
                signed.append(label)
            is_declared = label in (encoding.data.dtypes or {})
            if len(classes) > 2 and is_regression_loss(loss) and not is_declared:
                raise NotNumbers(label)  # likely numbers with a currency sign, and not classes
        self.encoding = encoding.fitted(one_hot=one_hot, signed=signed)

    def _takes_signs_as_classes(self, label: str, loss: Any) -> bool:
        """Whether a label of -1 and 1 becomes 0 and 1. Warns where that differs from `fit`."""
        summary = self.encoding.summary
        if summary.classes.get(label) != [-1, 1] or summary.run_format == 1:
            return False
        # In sparse rows, as in libsvm's, -1 is a class. Any other -1 reaches a binary loss as it
        # does in `fit`.
        if loss_name(loss).startswith("binary") and summary.sparse_sizes:
            self.warnings.append(
                f"the rows are sparse and column {label!r} holds only -1 and 1, so the binary loss "
                "gets each -1 as 0. To choose the classes yourself, store them as 0 and 1."
            )
            return True
        return loss_name(loss).startswith("sparse_categorical")

    def _fill_slots(self, structure: Any, columns: Columns) -> Columns:
        casts = self._casts if self.encoding.summary.run_format > 1 else {}
        slots = filter(None, keras.tree.flatten(structure))
        arrays = [slot.fill(columns, casts.get(slot, ())) for slot in slots]
        for index, scale in enumerate(self._scales):
            if scale:
                arrays[index] = scale(arrays[index])
        return {str(index): array for index, array in enumerate(arrays)}


def bind(
    build: Callable[[], keras.Model], encoding: Encoding, example: Example
) -> tuple[keras.Model, Binding]:
    """Build the model, and try each way to feed it the columns until one works."""
    model = build()
    columns = example(encoding)
    failures: list[Exception] = []
    candidates = input_candidates(model, encoding.data, encoding.features(columns), columns)
    if overrides(model, "call"):
        for inputs in candidates:
            if failures:
                model = build()  # the call that failed may have built half of the model
            try:
                return model, Binding(model, inputs, encoding, example)
            except Exception as error:
                failures.append(error)
    if failures:
        if not overrides(model, "train_step") or isinstance(failures[0], JobError):
            raise failures[0]
        model = build()
    # Only `train_step` takes the rows. The model has no `call`, or like a GAN's, it takes noise.
    return model, Binding(model, candidates[0], encoding, example, is_called=False)


def training_flag(model: keras.Model, training: bool) -> dict[str, bool]:
    return {"training": training} if keras_private.call_takes_training(model) else {}


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)
