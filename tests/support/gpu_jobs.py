"""A job of each kind that takes a path of its own on a GPU."""

import numpy as np

import orchestrator as orch


def rows():
    ids = np.random.default_rng(0).integers(50, size=(512, 12), dtype=np.int32)
    return {"ids": ids, "y": (ids[:, -1] % 2).astype("float32")}


def build(hparams):
    import keras
    from keras import layers

    middle = {
        "100M": lambda: [layers.Flatten(), *(layers.Dense(2600, "relu") for _ in range(16))],
        "mixed": lambda: [layers.Conv1D(16, 3), layers.BatchNormalization(), layers.Flatten()],
        "lstm": lambda: [layers.LSTM(32)],
        "ps": lambda: [layers.Flatten()],
    }[hparams["kind"]]()
    first = keras.Input((12,), dtype="int32"), layers.Embedding(50, 8)
    model = keras.Sequential([*first, *middle, layers.Dense(1, dtype="float32")])
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def job_of(kind, **cluster):
    """Each has four shards, so that a worker adds several of its own."""
    if kind == "rl":
        rl = {"algorithm": "ppo", "env": "CartPole-v1", "steps": 4096}
        return orch.Job(rl=rl, train={"shards": 4}, cluster=cluster)
    train = {"batch_size": 64, "shards": 4, "epochs": 2 if kind == "100M" else 10, "log_every": 8}
    return orch.Job(
        model=f"{__file__}:build",
        hparams={"kind": kind},
        data={"train": f"{__file__}:rows", "label": "y"},
        train=train | ({"precision": "mixed_float16"} if kind == "mixed" else {}),
        checkpoint={"every": 10**6},
        cluster=cluster,
        **({"ps": {"shards": 2}} if kind == "ps" else {}),
    )
