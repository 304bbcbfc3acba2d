"""The benchmarks' models and rows. Speed doesn't depend on the values, so the rows are random."""

import os
from typing import Any

import numpy as np

if os.environ.get("TF_USE_LEGACY_KERAS"):  # for the peers that need Keras 2
    import tf_keras as keras
else:
    import keras

layers = keras.layers
ROWS = 16_384
TOKENS, VOCABULARY = 32, 1000


def mlp() -> keras.Model:
    hidden = [layers.Dense(512, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])


def resnet() -> keras.Model:
    def convolve(x: Any, filters: int, strides: int = 1) -> Any:
        x = layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    x = inputs = keras.Input((28, 28, 1))
    for filters in 16, 32:
        x = layers.ReLU()(convolve(x, filters, strides=2))
        x = layers.ReLU()(x + convolve(layers.ReLU()(convolve(x, filters)), filters))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def transformer() -> keras.Model:
    inputs = keras.Input((TOKENS,), dtype="int32")
    x = layers.Embedding(VOCABULARY, 64)(inputs)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "relu")(x)))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def tabular() -> keras.Model:
    x = inputs = keras.Input((40,))
    for _ in range(3):
        x = layers.Dropout(0.1)(layers.Dense(128, "gelu")(layers.BatchNormalization()(x)))
    return keras.Model(inputs, layers.Dense(10)(x))


def gru() -> keras.Model:
    inputs = keras.Input((TOKENS,), dtype="int32")
    x = layers.GRU(64)(layers.Embedding(VOCABULARY, 32)(inputs))
    return keras.Model(inputs, layers.Dense(10)(x))


def lstm() -> keras.Model:
    inputs = keras.Input((TOKENS,), dtype="int32")
    x = layers.LSTM(256)(layers.Embedding(VOCABULARY, 128)(inputs))
    return keras.Model(inputs, layers.Dense(10)(x))


def convnet() -> keras.Model:
    x = inputs = keras.Input((28, 28, 1))
    for filters in 8, 16:
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
    return keras.Model(inputs, layers.Dense(10)(layers.Dropout(0.5)(layers.Flatten()(x))))


def large(width: int = 2000) -> keras.Model:
    """It has 15 x width² parameters, which is 60M."""
    hidden = [layers.Dense(width, "relu") for _ in range(16)]
    return keras.Sequential([keras.Input((40,)), *hidden, layers.Dense(10)])


def huge() -> keras.Model:
    """It has 100M parameters."""
    return large(2600)


def deep() -> keras.Model:
    """Its gradient has 8 MB, spread evenly over its layers."""
    hidden = [layers.Dense(512, "relu") for _ in range(9)]
    return keras.Sequential([keras.Input((40,)), *hidden, layers.Dense(10)])


def build(hparams: dict[str, str]) -> keras.Model:
    return compiled(hparams["model"], hparams.get("optimizer", "adam"))


def compiled(name: str, optimizer: Any, **options: Any) -> keras.Model:
    model = globals()[name]()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], **options)
    return model


def rows(hparams: dict[str, str]) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    if hparams["model"] in ("transformer", "gru", "lstm"):
        x = random.integers(VOCABULARY, size=(ROWS, TOKENS), dtype=np.int32)
    else:
        shapes = {"mlp": (784,), "resnet": (28, 28, 1), "convnet": (28, 28, 1)}
        shape = shapes.get(hparams["model"], (40,))
        x = random.random((ROWS, *shape), np.float32)
    return {"x": x, "y": random.integers(10, size=ROWS)}
