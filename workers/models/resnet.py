"""The residual network of He et al. (2016), in its form for small images."""

from __future__ import annotations

import keras
from keras import layers

from orchestrator.spec.sections import Values
from workers.data.summary import Summary
from workers.models.images import image_input
from workers.models.labels import Head
from workers.models.parts import dense, initializer


def build(hparams: Values, data: Summary) -> keras.Model:
    def conv_and_norm(
        x: keras.KerasTensor, filters: int, size: int, stride: int
    ) -> keras.KerasTensor:
        conv = layers.Conv2D(
            filters, size, stride, "same", use_bias=False, kernel_initializer=initializer(hparams)
        )
        x = conv(x)
        return layers.BatchNormalization(momentum=0.9)(x)

    head = Head(hparams, data)
    image, x = image_input(hparams, data)

    x = layers.ReLU()(conv_and_norm(x, hparams["filters"][0], 3, 1))
    for stage, filters in enumerate(hparams["filters"]):
        for block in range(hparams["blocks"]):
            stride = 2 if stage and not block else 1
            residual = conv_and_norm(
                layers.ReLU()(conv_and_norm(x, filters, 3, stride)), filters, 3, 1
            )
            x = layers.ReLU()(
                residual + (conv_and_norm(x, filters, 1, stride) if stride > 1 else x)
            )
    x = layers.Dropout(hparams["dropout"])(layers.GlobalAveragePooling2D()(x))
    return head.model(image, dense(hparams, head.width, "scores")(x), "resnet")
