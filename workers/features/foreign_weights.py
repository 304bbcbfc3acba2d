"""Matching another framework's named tensors with a model's variables, and fitting their axes."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import keras
from keras import layers

from orchestrator.errors import JobError, listed
from orchestrator.formats.arrays import Array
from orchestrator.formats.pretrained import Layer
from orchestrator.spec.train import InitFrom

Words = tuple[str, ...]

# What PyTorch, Flax, Haiku, TensorFlow 1 and tensorpack call each of Keras's variables.
_NAMES = {
    "kernel": ("weight", "w", "weights", "depthwise_kernel"),
    "bias": ("b", "biases"),
    "embeddings": ("weight", "embedding"),
    "gamma": ("weight", "scale"),
    "scale": ("weight", "gamma"),
    "beta": ("bias", "offset"),
    "moving_mean": ("running_mean", "mean", "mean/EMA"),
    "moving_variance": ("running_var", "var", "variance/EMA"),
}
_TORCH_KERNEL = "weight"  # a kernel of this name has its outputs first, and then its inputs


@dataclass(frozen=True)
class Match:
    layer: Layer  # the stored tensors, in the order and the shapes of a layer's variables
    names: list[str]  # theirs in the file
    described: str
    is_torch: bool


class ForeignWeights:
    def __init__(self, tensors: Mapping[str, Array], rules: InitFrom) -> None:
        self._tensors = tensors
        self._rules = rules
        self._by_words: dict[Words, str] = {}
        for name, renamed in _renamed(list(tensors), rules.rename).items():
            if (other := self._by_words.setdefault(_words(renamed), name)) != name:
                raise JobError(f"{other} and {name} would both be {renamed}.", "init_from.rename")
        for pattern in rules.transpose or {}:
            if not any(fnmatchcase(name, pattern) for name in tensors):
                message = f"no stored tensor is named {pattern!r}. They are: {listed(tensors)}."
                raise JobError(message, "init_from.transpose")

    def match(self, layer: keras.Layer, own: Layer) -> Match | None:
        """A layer may be named by its whole path, or by any end of that."""
        paths = [own.path[start:] for start in range(len(own.path) or 1)]
        paths.insert(1, [name for name in own.path if name not in own.models] or own.path)
        for path in paths:
            prefix = _words("/".join(path))
            names = [self._name_of(prefix, variable.name) for variable in own.arrays]
            if any(names):
                return self._matched(layer, own, prefix, names)
        return None

    def _name_of(self, prefix: Words, variable: str) -> str | None:
        spellings = (prefix + _words(each) for each in (variable, *_NAMES.get(variable, ())))
        return next(filter(None, map(self._by_words.get, spellings)), None)

    def _matched(
        self, layer: keras.Layer, own: Layer, prefix: Words, found: list[str | None]
    ) -> Match:
        """A layer is loaded whole or not at all, since half of one computes something else."""
        names = [name for name in found if name]
        advice = f"Name it with init_from.rename, or add {layer.name} to init_from.skip."
        if None in found:
            missing = own.arrays[found.index(None)].name
            message = f"{layer.name} has a {missing}, but only {listed(names)} is stored for it."
            raise JobError(f"{message} {advice}", "init_from")
        stored = {self._name_of(prefix, variable) for variable in _NAMES}
        if extra := sorted(filter(None, stored - set(names))):
            message = f"{layer.name} has no variable for the stored {extra[0]}."
            raise JobError(
                f"{message} Give it one, or add the layer to init_from.skip.", "init_from"
            )

        arrays, parts, is_torch = [], [], False
        for name, variable in zip(names, own.arrays, strict=True):
            is_torch |= _words(name)[-1] == _TORCH_KERNEL
            axes = self._axes(name, variable)
            arrays.append(self._fitted(layer, variable, name, axes))
            parts.append(name if axes == sorted(axes) else f"{name} as {axes}")
        return Match(Layer(["/".join(prefix)], [], arrays), names, ", ".join(parts), is_torch)

    def _axes(self, name: str, variable: keras.Variable) -> list[int]:
        rank = self._tensors[name].ndim
        for pattern, axes in (self._rules.transpose or {}).items():
            if fnmatchcase(name, pattern):
                if sorted(axes) != list(range(rank)):
                    message = f"{name} has {rank} axes, and {axes} is no order of them."
                    raise JobError(message, f"init_from.transpose.{pattern}")
                return axes
        if variable.name == "kernel" and _words(name)[-1] == _TORCH_KERNEL and rank > 1:
            return [*range(2, rank), 1, 0]
        return list(range(rank))

    def _fitted(
        self, layer: keras.Layer, variable: keras.Variable, name: str, axes: list[int]
    ) -> Array:
        array, wanted = self._tensors[name].transpose(axes), tuple(variable.shape)
        if isinstance(layer, layers.Embedding):  # with `ps`, the variable is only a stub
            return array
        # These layers split an axis that other frameworks keep whole: heads, or depth multipliers.
        splits = isinstance(
            layer, layers.EinsumDense | layers.DepthwiseConv1D | layers.DepthwiseConv2D
        )
        if array.shape == wanted or (splits and _only_splits(array.shape, wanted)):
            return array.reshape(wanted)
        stored = self._tensors[name].shape
        moved = "" if stored == array.shape else f", or {array.shape} with its axes as {axes}"
        raise JobError(
            f"{layer.name} has a {variable.name} of shape {wanted}, but the stored {name} is "
            f"{stored}{moved}. Give the order of its axes in init_from.transpose, or add "
            f"{layer.name} to init_from.skip.",
            "init_from",
        )


def torch_warnings(loaded: Sequence[keras.Layer], every: Sequence[keras.Layer]) -> list[str]:
    """Where Keras's defaults differ from PyTorch's, the same weights give other outputs."""
    convolutions = layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.DepthwiseConv2D
    norms = layers.BatchNormalization, layers.LayerNormalization, layers.GroupNormalization
    convolved = [layer for layer in loaded if isinstance(layer, convolutions)]
    has_dense = any(isinstance(layer, layers.Dense) for layer in loaded)
    permutes = any(isinstance(layer, layers.Permute) for layer in every)
    suspects = {
        "Keras's 'same' pads one side more at a stride over 1, where PyTorch pads both alike. Use "
        "ZeroPadding and 'valid'": [
            x
            for x in convolved
            if x.padding == "same" and min(max(x.strides), max(x.kernel_size)) > 1
        ],
        "Keras's default epsilon is 1e-3, and PyTorch's 1e-5. Set the stored model's": [
            x for x in loaded if isinstance(x, norms) and x.epsilon == 1e-3
        ],
        "PyTorch flattens channels first, and Keras last. Put a Permute before it": [
            x
            for x in every
            if convolved and has_dense and isinstance(x, layers.Flatten) and not permutes
        ],
    }
    return [
        f"init_from has weights from PyTorch, with which {listed(x.name for x in found)} may "
        f"compute something else: {advice}."
        for advice, found in suspects.items()
        if found
    ]


def _only_splits(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    """Does `wanted` only cut the axes of `shape` into several?"""

    def cuts(sizes: Sequence[int]) -> set[int]:
        return {math.prod(sizes[:end]) for end in range(len(sizes) + 1)}

    return math.prod(shape) == math.prod(wanted) and cuts(shape) <= cuts(wanted)


def _words(name: str) -> Words:
    """`layer1.0.conv/W:0` and `layer1_0_conv_w` are the same name."""
    return tuple(filter(None, re.split(r"[./_~]", name.removesuffix(":0").lower())))


def _renamed(names: list[str], rules: Mapping[str, str]) -> dict[str, str]:
    """Each rule in turn replaces whole parts of a name. A `*` keeps what it matches in a part."""
    renamed = {name: name for name in names}
    for old, new in rules.items():
        if new.count("*") > old.count("*"):
            raise JobError(f"{new!r} has more * than {old!r} has.", "init_from.rename")
        parts = re.escape(old.strip("./")).replace(r"\*", "([^./]*)")
        pattern = re.compile(rf"(?<![^./]){parts}(?![^./:])")
        first, *rest = new.replace("\\", "\\\\").split("*")
        template = first + "".join(rf"\g<{group}>{text}" for group, text in enumerate(rest, 1))
        if not any(map(pattern.search, renamed.values())):
            message = f"no stored name has {old!r}. They are: {listed(renamed.values())}."
            raise JobError(message, "init_from.rename")
        renamed = {name: pattern.sub(template, now) for name, now in renamed.items()}
    return renamed
