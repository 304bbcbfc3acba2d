import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

NOISE = 16


class Gan(keras.Model):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.generator = keras.Sequential(
            [
                keras.Input((NOISE,)),
                layers.Dense(128, "leaky_relu"),
                layers.Dense(64, "sigmoid"),
                layers.Reshape((8, 8, 1)),
            ]
        )
        self.critic = keras.Sequential(
            [
                keras.Input((8, 8, 1)),
                layers.Flatten(),
                layers.Dense(128, "leaky_relu"),
                layers.Dense(1),
            ]
        )
        self.seeds = keras.random.SeedGenerator(0)
        self.critic_loss = keras.metrics.Mean(name="critic_loss")
        self.generator_loss = keras.metrics.Mean(name="generator_loss")

    def compile(self, critic_optimizer, generator_optimizer):
        super().compile()
        self.critic_optimizer, self.generator_optimizer = critic_optimizer, generator_optimizer

    def call(self, real):
        """As many new images as there are real ones."""
        return self.generator(keras.random.normal((ops.shape(real)[0], NOISE), seed=self.seeds))

    def train_step(self, real):
        with tf.GradientTape() as tape:
            loss = ops.mean(
                ops.softplus(-self.critic(real)) + ops.softplus(self.critic(self(real)))
            )
        weights = self.critic.trainable_weights
        self.critic_optimizer.apply(tape.gradient(loss, weights), weights)
        self.critic_loss.update_state(loss)

        with tf.GradientTape() as tape:
            loss = ops.mean(ops.softplus(-self.critic(self(real))))
        weights = self.generator.trainable_weights
        self.generator_optimizer.apply(tape.gradient(loss, weights), weights)
        self.generator_loss.update_state(loss)
        return {each.name: each.result() for each in (self.critic_loss, self.generator_loss)}


def build():
    model = Gan()
    model.compile(*(keras.optimizers.Adam(2e-3, beta_1=0.5) for _ in range(2)))
    return model


def images():
    pixels = np.loadtxt("digits.csv", "float32", delimiter=",", skiprows=1)[:, :64]
    return tf.data.Dataset.from_tensor_slices(pixels.reshape(-1, 8, 8, 1) / 16)


if __name__ == "__main__":
    build().fit(images().shuffle(2000).batch(64), epochs=50, verbose=2)
