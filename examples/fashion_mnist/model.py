import gzip
import math
from pathlib import Path

import keras
import numpy as np
from keras import layers

DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist
BATCH_SIZE = 128


def build(hparams, data):
    def block(filters):
        convolve = layers.Conv2D(filters, 3, use_bias=False)
        return [
            convolve,
            layers.MaxPool2D(),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
        ]

    model = keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Rescaling(1 / 255),
            *block(hparams["width"]),
            *block(2 * hparams["width"]),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dropout(0.2),
            layers.Dense(len(data.classes["label"]), activation="softmax"),
        ]
    )
    steps = hparams["epochs"] * math.ceil(data.rows / BATCH_SIZE)
    schedule = keras.optimizers.schedules.CosineDecay(hparams["lr"], steps, alpha=0.01)
    model.compile(
        keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def augment(batch, rng, training):
    if training:
        mirrored = rng.random(len(batch["image"])) < 0.25
        batch["image"][mirrored] = batch["image"][mirrored, :, ::-1]
    return batch


def train_rows():
    return _rows("train")


def test_rows():
    return _rows("t10k")


def _rows(part):
    if not DEBIAN.is_dir():
        images, labels = keras.datasets.fashion_mnist.load_data()[part == "t10k"]  # downloads them
        return {"image": images, "label": labels}

    def read(name, header):
        packed = (DEBIAN / f"{part}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    return {"image": read("images-idx3", 16).reshape(-1, 28, 28), "label": read("labels-idx1", 8)}
