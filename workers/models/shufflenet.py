"""ShuffleNet v1 (Zhang et al., 2018) and v2 (Ma et al., 2018), in stock Keras layers."""

from __future__ import annotations

from typing import Any

import keras
from keras import layers

from orchestrator.spec.sections import Values
from workers.data.summary import Summary
from workers.models.images import image_input
from workers.models.labels import Head
from workers.models.parts import dense, initializer, initializer_by_fans

Tensor = Any  # a symbolic KerasTensor


def build(hparams: Values, data: Summary) -> keras.Model:
    head = Head(hparams, data)
    image, x = image_input(hparams, data)
    units = _Units(hparams)
    stride = 1 if hparams["small_images"] else 2
    stem = layers.Conv2D(
        hparams["stem_filters"],
        3,
        stride,
        "same",
        use_bias=False,
        kernel_initializer=initializer(hparams),
    )
    x = layers.ReLU()(_norm(stem(x)))
    if not hparams["small_images"]:
        x = layers.MaxPool2D(3, 2, "same")(x)
    unit = units.v1 if hparams["version"] == 1 else units.v2
    for filters, blocks in zip(hparams["filters"], hparams["blocks"], strict=True):
        for block in range(blocks):
            x = unit(x, filters, 1 if block else 2)
    if hparams["last_filters"]:
        x = layers.ReLU()(units.pointwise(x, hparams["last_filters"]))
    x = layers.Dropout(hparams["dropout"])(layers.GlobalAveragePooling2D()(x))
    return head.model(image, dense(hparams, head.width, "scores")(x), "shufflenet", top5=True)


class _Units:
    def __init__(self, hparams: Values) -> None:
        self._hparams = hparams
        self._is_first = True

    def v1(self, x: Tensor, filters: int, stride: int) -> Tensor:
        """A bottleneck of grouped convolutions, with a shuffle to mix the groups."""
        groups = self._hparams["groups"]
        first_groups = 1 if self._is_first else groups  # the stem has too few channels to group
        self._is_first = False
        branch = layers.ReLU()(self.pointwise(x, filters // 4, first_groups))
        branch = self._depthwise(shuffled(branch, groups), stride)
        if stride == 1:
            return layers.ReLU()(x + self.pointwise(branch, filters, groups))
        branch = self.pointwise(branch, filters - x.shape[-1], groups)
        return layers.ReLU()(layers.Concatenate()([branch, layers.AvgPool2D(3, 2, "same")(x)]))

    def v2(self, x: Tensor, filters: int, stride: int) -> Tensor:
        """Half of the channels pass by, and a shuffle then mixes the two halves."""
        half = filters // 2
        if stride == 1:
            bypass, branch = keras.ops.split(x, 2, axis=-1)
        else:
            bypass, branch = layers.ReLU()(self.pointwise(self._depthwise(x, stride), half)), x
        branch = self._depthwise(layers.ReLU()(self.pointwise(branch, half)), stride)
        branch = layers.ReLU()(self.pointwise(branch, half))
        return shuffled(layers.Concatenate()([bypass, branch]), 2)

    def pointwise(self, x: Tensor, filters: int, groups: int = 1) -> Tensor:
        if groups == 1:
            start = initializer(self._hparams)
            return _norm(layers.Conv2D(filters, 1, use_bias=False, kernel_initializer=start)(x))
        fans = x.shape[-1] // groups, filters // groups
        return _norm(grouped(x, filters, groups, initializer_by_fans(self._hparams, *fans)))

    def _depthwise(self, x: Tensor, stride: int) -> Tensor:
        start = initializer_by_fans(self._hparams, 9, 9)
        convolve = layers.DepthwiseConv2D(
            3, stride, "same", use_bias=False, depthwise_initializer=start
        )
        return _norm(convolve(x))


def grouped(x: Tensor, filters: int, groups: int, start: keras.Initializer) -> Tensor:
    """A grouped 1x1 convolution. On a CPU, `Conv2D` would run its groups through XLA, slowly."""
    _, height, width, channels = x.shape
    x = layers.Reshape((height * width, groups, channels // groups))(x)
    shape = height * width, groups, filters // groups
    x = layers.EinsumDense("bpgi,gio->bpgo", shape, kernel_initializer=start)(x)
    return layers.Reshape((height, width, filters))(x)


def shuffled(x: Tensor, groups: int) -> Tensor:
    """Interleave the groups' channels."""
    _, height, width, channels = x.shape
    x = layers.Reshape((height * width, groups, channels // groups))(x)
    return layers.Reshape((height, width, channels))(layers.Permute((1, 3, 2))(x))


def _norm(x: Tensor) -> Tensor:
    return layers.BatchNormalization(momentum=0.9)(x)
