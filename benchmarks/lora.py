"""The checkpoints of a model with DistilBERT's layers and sizes, which is tuned with LoRA."""

import tempfile
from typing import Any

import numpy as np
from large_model import checkpoint_sizes

import orchestrator as orch

VOCABULARY, TOKENS, WIDTH = 30_522, 16, 768


def build() -> Any:
    import keras
    from keras import layers

    inputs = keras.Input((TOKENS,), dtype="int32")
    x = layers.LayerNormalization()(layers.Embedding(VOCABULARY, WIDTH)(inputs))
    attentions = [layers.MultiHeadAttention(12, WIDTH // 12) for _ in range(6)]
    for attention in attentions:
        x = layers.LayerNormalization()(x + attention(x, x))
        hidden = layers.Dense(4 * WIDTH, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(WIDTH)(hidden))
    backbone = keras.Model(inputs, x)
    backbone.trainable = False
    for attention in attentions:
        for projection in attention.query_dense, attention.value_dense:
            projection.trainable = True
            projection.enable_lora(4)
    model = keras.Model(inputs, layers.Dense(1)(x[:, 0]))
    model.compile("adam", "mse")
    return model


def rows() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {"x": random.integers(VOCABULARY, size=(8, TOKENS)), "y": random.random(8)}


def measure() -> dict[str, int]:
    job = orch.Job(
        model=f"{__file__}:build",
        data={"train": f"{__file__}:rows", "label": "y"},
        train={"batch_size": 8, "epochs": 2},
    )
    with tempfile.TemporaryDirectory() as folder:
        return checkpoint_sizes(orch.submit(job, folder).wait().run)
