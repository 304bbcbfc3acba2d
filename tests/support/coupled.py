"""Small models whose steps need the whole batch. None draws noise, so `fit` is their oracle."""

from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, ops, optimizers

BATCH, STEPS = 30, 20
ROWS = 3 * BATCH + 9  # so each fourth batch is short, and leaves some shards with no rows


def rows():
    random = np.random.default_rng(2)
    # The rows change within each batch, so that its shards differ as much as they can.
    place = np.arange(ROWS) % BATCH
    x = (random.normal(size=(ROWS, 6)) + place[:, None] / 10 - 1.5).astype("float32")
    images = (random.random((ROWS, 6, 6, 2)) * (1 + place / 10)[:, None, None, None]).astype("f4")
    ids = random.integers(1, 30, (ROWS, 8)) * (np.arange(8) <= place[:, None] // 4)
    return {
        "x": x,
        "other": (x[:, :4] + 0.3 * random.normal(size=(ROWS, 4))).astype("float32"),
        "images": images,
        "pixels": (images[..., :1] > 0.9).astype("float32"),
        "ids": ids,
        "tags": ids % 4,
        "user": random.integers(0, 12, ROWS),
        "item": random.integers(0, 20, ROWS),
        "y": (x[:, :1] * x[:, 1:2] / 2).astype("float32"),
        "label": (x[:, 0] > 0).astype("int64") + (x[:, 1] > 0),
    }


@dataclass
class Case:
    build: object
    says: str  # part of the note
    features: list = field(default_factory=lambda: ["x"])
    label: str | None = "y"
    tolerance: float = 1e-5

    def arrays(self):
        """What `fit` takes."""
        columns = rows()
        x = {name: columns[name] for name in self.features}
        x = x if self.features[1:] else columns[self.features[0]]
        return (x, columns[self.label]) if self.label else (x,)


CASES = {}


def case(says, **settings):
    def register(function):
        CASES[function.__name__] = Case(function, says, **settings)
        return function

    return register


def build(hparams):
    try:
        return CASES[hparams["case"]].build()
    finally:  # for this also builds the oracle, in the tests' own process
        keras.config.set_dtype_policy("float32")


def compiled(model, loss="mse", optimizer=None, **settings):
    model.compile(optimizer or optimizers.SGD(0.03, momentum=0.5), loss, **settings)
    return model


def mlp(*middle, units=1, width=6):
    hidden = layers.Dense(8, "tanh")
    last = layers.Dense(units, dtype="float32")
    return keras.Sequential([keras.Input((width,)), hidden, *middle, last])


def convnet(*last):
    def block():
        return [layers.Conv2D(4, 3, padding="same"), layers.BatchNormalization(), layers.ELU()]

    return keras.Sequential([keras.Input((6, 6, 2)), *block(), *block(), *last])


def unit(z):
    return ops.normalize(z, axis=1)


def matched(logits):
    """The cross-entropy of each row against its own column."""
    labels = ops.arange(ops.shape(logits)[0])
    return ops.mean(losses.sparse_categorical_crossentropy(labels, logits, from_logits=True))


# Batch norm

NORM = "would see only"


@case(NORM)
def norm():
    return compiled(mlp(layers.BatchNormalization(momentum=0.8)), metrics=["mae"])


@case(NORM, features=["images"])
def norm_on_images():
    return compiled(convnet(layers.GlobalAveragePooling2D(), layers.Dense(1)))


@case(NORM, features=["ids"], label="tags")
def norm_with_a_mask():
    tokens = [layers.Embedding(30, 8, mask_zero=True), layers.BatchNormalization()]
    model = keras.Sequential(
        [keras.Input((8,), dtype="int32"), *tokens, layers.Dense(4, "softmax")]
    )
    return compiled(model, "sparse_categorical_crossentropy", metrics=["accuracy"])


@case(NORM)
def norm_shared_and_in_branches():
    x, shared = keras.Input((6,)), layers.BatchNormalization(synchronized=True)
    left = shared(layers.Dense(5, "tanh")(x))
    right = layers.BatchNormalization(center=False, scale=False)(layers.Dense(5)(x))
    return compiled(keras.Model(x, layers.Dense(1)(shared(left * ops.tanh(right)))))


@case(NORM, features=["images"])
def norm_on_another_axis():
    norm = layers.BatchNormalization(axis=1)
    return compiled(convnet(norm, layers.Flatten(), layers.Dense(1)), "huber", optimizers.SGD(0.01))


@case(NORM, features=["images"], tolerance=3e-3)
def norm_in_float16():
    keras.config.set_dtype_policy("mixed_float16")
    model = convnet(layers.GlobalAveragePooling2D(), layers.Dense(1, dtype="float32"))
    return compiled(model, optimizer=optimizers.LossScaleOptimizer(optimizers.SGD(0.03), 256.0, 6))


@case(NORM, tolerance=2e-2)
def norm_in_bfloat16():
    keras.config.set_dtype_policy("mixed_bfloat16")
    return compiled(mlp(layers.BatchNormalization()))


# Compiled losses

LOSS = "not a mean over rows"


def negatives(y, z):
    return matched(ops.matmul(z, ops.transpose(y)))


@case(LOSS, label="other")
def in_batch_negatives():
    return compiled(mlp(units=4), negatives)


@case(LOSS, features=["images"], label="pixels")
def dice_loss():
    model = convnet(layers.Conv2D(1, 1, activation="sigmoid"))
    return compiled(model, "dice", metrics=["binary_accuracy"])


@case(LOSS, features=["images"], label="pixels", tolerance=3e-3)
def tversky_in_float16():
    keras.config.set_dtype_policy("mixed_float16")
    model = convnet(layers.Conv2D(1, 1, activation="sigmoid"))
    return compiled(model, losses.Tversky(0.3, 0.7), optimizers.SGD(0.1))


def token_mean(y, probabilities):
    is_token = ops.cast(y != 0, "float32")
    each = losses.sparse_categorical_crossentropy(y, probabilities)
    return ops.sum(each * is_token) / ops.sum(is_token)


@case(LOSS, features=["ids"], label="tags")
def token_mean_by_hand():
    """Its softmax is saturated, so the loss must find the logits, as it does in `fit`."""
    recurrent = [layers.Embedding(30, 8), layers.GRU(6, return_sequences=True)]
    last = layers.Dense(4, "softmax", bias_initializer=keras.initializers.Constant([0, 0, 0, -20]))
    model = keras.Sequential([keras.Input((8,), dtype="int32"), *recurrent, last])
    return compiled(model, token_mean, optimizers.Adam(0.003))


class Decorrelated(layers.Layer):
    def call(self, z):
        centred = z - ops.mean(z, 0)
        covariance = ops.matmul(ops.transpose(centred), centred) / ops.cast(
            ops.shape(z)[0], z.dtype
        )
        self.add_loss(ops.sum(ops.square(covariance)))
        return z


@case("add_loss")
def batch_level_add_loss():
    x = keras.Input((6,))
    hidden = layers.Dense(8, "tanh", activity_regularizer="l2", kernel_regularizer="l2")(x)
    hidden = hidden + layers.Dense(8, "tanh")(Decorrelated()(hidden))
    return compiled(keras.Model(x, layers.Dense(1)(hidden)))


class Centred(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, 0)


@case(LOSS)
def layer_that_couples_rows():
    return compiled(mlp(Centred(), layers.Dense(5, "tanh")), metrics=["mae"])


class Ramping(layers.Layer):
    """It mixes rows by a weight that is zero at the first step."""

    def build(self, shape):
        self.steps = keras.Variable(0.0, trainable=False)

    def call(self, x):
        return x - ops.tanh(self.steps / 10) * ops.mean(x, 0)


class RampingUp(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        if training:
            self.layers[1].steps.assign_add(1)
        return super().compute_loss(x, y, y_pred, sample_weight, training)


@case(LOSS)
def layer_that_couples_rows_later():
    hidden = layers.Dense(8, "tanh")
    return compiled(RampingUp([keras.Input((6,)), hidden, Ramping(), layers.Dense(1)]))


def correlation(y, predicted):
    y, predicted = y - ops.mean(y), predicted - ops.mean(predicted)
    return ops.sum(y * predicted) / ops.sqrt(ops.sum(y * y) * ops.sum(predicted * predicted))


@case("the metric correlation")
def metric():
    return compiled(mlp(), metrics=[correlation, "mae"])


@case(LOSS, label="other")
def mean_over_rare_rows():
    """Some parts of a batch have none of them, and would give 0 / 0."""

    def of_rare_rows(y, z):
        is_rare = ops.cast(y[:, 0] < -1, "float32")
        return ops.sum(is_rare * ops.mean(ops.square(y - z), 1)) / ops.sum(is_rare)

    return compiled(mlp(units=4), of_rare_rows)


@case(LOSS)
def hardest_rows():
    """On a few rows, it is a mean over all of them."""

    def hardest(y, z):
        errors = ops.ravel(ops.square(y - z))
        return ops.mean(tf.math.top_k(errors, tf.minimum(12, tf.size(errors))).values)

    return compiled(mlp(), hardest)


class Softmaxed(layers.Layer):
    def call(self, users, items):
        self.add_loss(matched(ops.matmul(users, ops.transpose(items))))
        return ops.sum(users * items, 1)


@case("add_loss", features=["user", "item"], label=None)
def two_towers():
    inputs = {name: keras.Input((), dtype="int32", name=name) for name in ("user", "item")}
    towers = [
        layers.Dense(4)(layers.Embedding(20, 6, "random_normal", name=f"{name}s")(ids) * 10)
        for name, ids in inputs.items()
    ]
    return compiled(keras.Model(inputs, Softmaxed()(*towers)), None, optimizers.SGD(0.05))


# A model's own step

STEP = "train_step"


class Stepping(keras.Model):
    """It descends `cost`, and `adjusted` may change the gradients."""

    def __init__(self, optimizer=None, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)
        self.tracker = keras.metrics.Mean(name="cost")
        self.compile(optimizer or optimizers.SGD(0.03, momentum=0.5))

    def call(self, x):
        return self.encoder(keras.tree.flatten(x)[0])

    def adjusted(self, gradients):
        return gradients

    def train_step(self, data):
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        with tf.GradientTape() as tape:
            cost = self.cost(x, y)
        gradients = self.adjusted(tape.gradient(cost, self.trainable_weights))
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        self.tracker.update_state(cost)
        return {"cost": self.tracker.result()}

    def test_step(self, data):
        x, y, _ = keras.utils.unpack_x_y_sample_weight(data)
        self.tracker.update_state(self.cost(x, y, training=False))
        return {"cost": self.tracker.result()}


class SimCLR(Stepping):
    def cost(self, x, y, training=True):
        views = x, ops.flip(x, 2) * 0.8
        first, second = (unit(self.head(self.encoder(v, training=training))) for v in views)
        similarities = ops.matmul(first, ops.transpose(second)) / 0.5
        return matched(similarities) + matched(ops.transpose(similarities))


@case(STEP, features=["images"], label=None)
def simclr():
    return SimCLR(encoder=convnet(layers.GlobalAveragePooling2D()), head=mlp(units=4, width=4))


class BarlowTwins(Stepping):
    def cost(self, x, y, training=True):
        both = self.encoder(ops.concatenate([x, x * 0.7 + 0.2 * ops.sin(5 * x)]), training=training)
        first, second = ((z - ops.mean(z, 0)) / ops.std(z, 0) for z in ops.split(both, 2))
        cross = ops.matmul(ops.transpose(first), second) / ops.cast(ops.shape(x)[0], "float32")
        return ops.sum(ops.square(cross - ops.eye(3)))


@case(STEP, label=None)
def barlow_twins():
    encoder = mlp(layers.BatchNormalization(), layers.ELU(), units=3)
    return BarlowTwins(optimizers.SGD(0.01), encoder=encoder)


class Clip(Stepping):
    def __init__(self, **parts):
        super().__init__(**parts)
        self.log_scale = self.add_weight((), "ones", name="log_scale")

    def call(self, x):
        return self.encoder(x["images"])

    def cost(self, x, y, training=True):
        images = unit(self.encoder(x["images"], training=training))
        texts = unit(self.reader(x["ids"], training=training))
        return matched(ops.exp(self.log_scale) * ops.matmul(images, ops.transpose(texts)))


def reader():
    tokens = [layers.Embedding(30, 4, "orthogonal", mask_zero=True), layers.LSTM(4)]
    return keras.Sequential([keras.Input((8,), dtype="int32"), *tokens, layers.Dense(4)])


@case(STEP, features=["images", "ids"], label=None)
def clip():
    return Clip(encoder=convnet(layers.GlobalAveragePooling2D()), reader=reader())


class Prototypes(Stepping):
    """A row-wise layer takes a tensor that has no rows, and that depends on all of them."""

    def cost(self, x, y, training=True):
        z, is_of_class = self.encoder(x), ops.one_hot(ops.ravel(y), 3)
        centres = ops.matmul(ops.transpose(is_of_class), z) / (1 + ops.sum(is_of_class, 0)[:, None])
        logits = self.distances(z, centres)
        return ops.mean(losses.categorical_crossentropy(is_of_class, logits, from_logits=True))


class Distances(layers.Layer):
    def call(self, z, centres):
        return -ops.sum(ops.square(z[:, None] - centres), -1)


@case(STEP, label="label")
def metric_learning():
    return Prototypes(encoder=mlp(units=4), distances=Distances())


class Mixup(Stepping):
    def cost(self, x, y, training=True):
        x, y = (0.7 * each + 0.3 * ops.flip(each, 0) for each in (x, y))
        return ops.mean(ops.square(self.encoder(x) - y))


@case(STEP)
def mixup():
    return Mixup(encoder=mlp())


class Clipping(Stepping):
    def cost(self, x, y, training=True):
        return ops.mean(ops.square(self.encoder(x) - y))

    def adjusted(self, gradients):
        return tf.clip_by_global_norm(gradients, self.bound)[0]


@case(STEP)
def clipping():
    return Clipping(encoder=mlp(), bound=0.5)


@case(STEP, features=["ids"])
def clipping_sparse_gradients():
    encoder = keras.Sequential([reader(), layers.Dense(1)])
    return Clipping(optimizers.Adam(0.01), encoder=encoder, bound=0.1)


class ClippingLater(Clipping):
    """Its gradients start small, and grow past the bound."""

    def cost(self, x, y, training=True):
        ramp = ops.minimum(1e-3 + ops.cast(self.optimizer.iterations, "float32") / 4, 5)
        return ramp * super().cost(x, y)


@case("clips")
def clipping_later():
    return ClippingLater(encoder=mlp(), bound=1.0)


class WarmingUp(Stepping):
    """Its coupled term has no weight at the first step."""

    def cost(self, x, y, training=True):
        z = self.encoder(x)
        ramp = ops.minimum(ops.cast(self.optimizer.iterations, "float32") / 10, 1)
        return ops.mean(ops.square(z - y)) + ramp * matched(ops.matmul(z, ops.transpose(z)))


@case(STEP)
def warming_up():
    return WarmingUp(encoder=mlp(units=3))


class Selecting(Stepping):
    """It calls one layer on some of the rows, and another on 7 rows that are not the batch's."""

    def cost(self, x, y, training=True):
        is_kept = x[:, 0] < 0.5
        z = self.head(tf.boolean_mask(self.encoder(x), is_kept), training=training)
        logits = ops.matmul(z, ops.transpose(self.classes(ops.eye(7), training=training)))
        labels = tf.boolean_mask(ops.ravel(y), is_kept)
        return ops.mean(losses.sparse_categorical_crossentropy(labels, logits, from_logits=True))


@case(STEP, label="label")
def selected_rows_and_prototypes():
    head, classes = (mlp(layers.BatchNormalization(), units=3, width=width) for width in (4, 7))
    return Selecting(encoder=mlp(units=4), head=head, classes=classes)


class PenalisedGan(keras.Model):
    """Two optimizers, batch norm in both networks, and a gradient of a gradient."""

    def __init__(self):
        super().__init__()
        self.generator = mlp(layers.BatchNormalization(), units=6, width=4)
        self.critic = mlp(layers.BatchNormalization(), layers.Dense(4, "tanh"))
        self.compile(optimizers.SGD(0.02))
        self.second = optimizers.SGD(0.02)

    def call(self, x):
        return self.generator(x["other"])

    def train_step(self, data):
        x = keras.utils.unpack_x_y_sample_weight(data)[0]
        real, fake = x["x"], self.generator(x["other"], training=True)
        with tf.GradientTape() as tape:
            between = (real + fake) / 2
            with tf.GradientTape() as inner:
                inner.watch(between)
                scores = self.critic(between, training=True)
                squares = scores * scores
            slopes = inner.gradient(squares, between)
            gap = ops.tanh(self.critic(fake, training=True) - self.critic(real, training=True))
            cost = ops.mean(gap) + 0.1 * ops.mean(ops.square(slopes))
        weights = self.critic.trainable_weights
        self.optimizer.apply(tape.gradient(cost, weights), weights)
        with tf.GradientTape() as tape:
            fake = self.generator(x["other"], training=True)
            fooled = ops.mean(ops.softplus(self.critic(fake, training=False)))
        weights = self.generator.trainable_weights
        self.second.apply(tape.gradient(fooled, weights), weights)
        return {"cost": cost, "fooled": fooled}


@case(NORM, features=["x", "other"], label=None)
def gan_with_a_gradient_penalty():
    return PenalisedGan()
