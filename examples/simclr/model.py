import gzip
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

DEBIAN = Path("/usr/share/datasets/fashion-mnist")  # apt install dataset-fashion-mnist


@keras.saving.register_keras_serializable()
class RandomView(layers.Layer):
    """A random crop of each image, mirrored half of the time, with its brightness changed."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.seeds = keras.random.SeedGenerator()

    def call(self, images):
        rows = ops.shape(images)[0]
        size, top, left, mirror, gain = ops.unstack(
            keras.random.uniform((5, rows), seed=self.seeds)
        )
        size = 0.5 + size / 2
        top, left = top * (1 - size), left * (1 - size)
        right = ops.where(mirror < 0.5, left + size, left)
        left = ops.where(mirror < 0.5, left, left + size)
        boxes = ops.stack([top, left, top + size, right], 1)
        crops = tf.image.crop_and_resize(images, boxes, ops.arange(rows), (28, 28))
        return ops.minimum(crops * (0.5 + gain[:, None, None, None]), 255)


@keras.saving.register_keras_serializable()
class SimCLR(keras.Model):
    """Two views of an image should be nearer each other than any view of another image."""

    def __init__(self, width, temperature, **settings):
        super().__init__(**settings)
        self.width, self.temperature = width, temperature
        self.view = RandomView()
        convolutions = [
            layers.Conv2D(n * width, 3, 2, "same", activation="relu") for n in (1, 2, 2)
        ]
        features = [layers.Flatten(), layers.Dense(128, "relu")]
        self.encoder = keras.Sequential(
            [keras.Input((28, 28, 1)), layers.Rescaling(1 / 255), *convolutions, *features]
        )
        self.head = keras.Sequential(
            [keras.Input((128,)), layers.Dense(128, "relu"), layers.Dense(64)]
        )
        self.built = True

    def get_config(self):
        return super().get_config() | {"width": self.width, "temperature": self.temperature}

    def call(self, images):
        return self.encoder(images)

    def train_step(self, data):
        images = ops.cast(keras.utils.unpack_x_y_sample_weight(data)[0], "float32")
        views = self.view(images), self.view(images)
        with tf.GradientTape() as tape:
            first, second = (ops.normalize(self.head(self.encoder(view))) for view in views)
            similarities = ops.matmul(first, ops.transpose(second)) / self.temperature
            loss = (own_column(similarities) + own_column(ops.transpose(similarities))) / 2
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def own_column(logits):
    own = ops.arange(ops.shape(logits)[0])
    return ops.mean(keras.losses.sparse_categorical_crossentropy(own, logits, from_logits=True))


def build(hparams):
    model = SimCLR(hparams["width"], hparams["temperature"])
    model.compile(keras.optimizers.Adam(hparams["lr"]))
    return model


def train_rows():
    return {"image": labelled("train")[0]}


def labelled(part):
    """The images and the labels of "train" or "t10k"."""
    if not DEBIAN.is_dir():
        images, labels = keras.datasets.fashion_mnist.load_data()[part == "t10k"]  # downloads them
        return images[..., None], labels

    def read(name, header):
        packed = (DEBIAN / f"{part}-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8)
