import keras
import numpy as np
import tensorflow as tf
from keras import layers

LETTERS = " abcdefghijklmnopqrstuvwxyz"  # their ids count from 1. CTC's blank is 0.
LONGEST = 40  # characters


def build(hparams):
    audio = keras.Input((None, hparams["mels"]), name="audio")
    is_sound = keras.Input((None,), name="audio_mask")
    x = layers.Concatenate()([audio, is_sound[:, :, None]])
    x = layers.Conv1D(hparams["width"], 7, strides=3, padding="same", activation="relu")(x)
    for dilation in 1, 2, 1, 2:
        convolve = layers.Conv1D(hparams["width"], 3, 1, "same", dilation_rate=dilation)
        x += layers.Dropout(0.1)(layers.ReLU()(convolve(layers.LayerNormalization()(x))))
    logits = layers.Dense(1 + len(LETTERS))(layers.LayerNormalization()(x))
    model = keras.Model([audio, is_sound], logits)
    model.compile(keras.optimizers.Adam(hparams["lr"]), keras.losses.CTC(), metrics=[ErrorRate()])
    return model


def spell(batch, rng, training):
    """Number the letters. In training, also move the voice up or down by a few mel bands."""
    batch["letters"] = np.zeros((len(batch["text"]), LONGEST), "int32")
    for row, text in zip(batch["letters"], batch["text"], strict=True):
        row[: len(text)] = [1 + LETTERS.index(letter) for letter in text]
    if training:
        batch["audio"] = np.stack([np.roll(x, rng.integers(-2, 3), 1) for x in batch["audio"]])
    return batch


@keras.saving.register_keras_serializable()
class ErrorRate(keras.Metric):
    """The character error rate of greedy decoding: the edits, over the references' length."""

    def __init__(self, name="error_rate", **settings):
        super().__init__(name=name, **settings)
        self.edits = self.add_variable((), "zeros")
        self.length = self.add_variable((), "zeros")

    def update_state(self, letters, logits, sample_weight=None):
        frames = tf.fill(tf.shape(logits)[:1], tf.shape(logits)[1])
        (heard,), _ = tf.nn.ctc_greedy_decoder(tf.transpose(logits, [1, 0, 2]), frames, True, 0)
        said = tf.sparse.from_dense(tf.cast(letters, tf.int64))
        self.edits.assign_add(tf.reduce_sum(tf.edit_distance(heard, said, normalize=False)))
        self.length.assign_add(tf.math.count_nonzero(letters, dtype=tf.float32))

    def result(self):
        return self.edits / self.length
