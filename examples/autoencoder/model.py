import gzip
from pathlib import Path

import keras
import numpy as np
from keras import layers

DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist


def build(hparams):
    """The encoder narrows to a linear code, and the decoder mirrors it."""
    *widths, code = hparams["widths"]
    model = keras.Sequential(
        [
            keras.Input((784,)),
            *(layers.Dense(width, activation="tanh") for width in widths),
            layers.Dense(code),
            *(layers.Dense(width, activation="tanh") for width in reversed(widths)),
            layers.Dense(784, activation="sigmoid"),
        ]
    )
    model.compile("adam", "binary_crossentropy", metrics=["mse"])
    return model


def train_rows():
    return _rows("train")


def test_rows():
    return _rows("t10k")


def _rows(part):
    if DEBIAN.is_dir():
        packed = (DEBIAN / f"{part}-images-idx3-ubyte.gz").read_bytes()
        images = np.frombuffer(gzip.decompress(packed), np.uint8, offset=16)
    else:
        images, _ = keras.datasets.fashion_mnist.load_data()[part == "t10k"]  # downloads them
    return {"pixels": images.reshape(-1, 784) / np.float32(255)}
