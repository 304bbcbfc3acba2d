import keras
import numpy as np
from keras import ops


class Mixture(keras.Model):
    """Gaussians with diagonal covariances. It returns each one's log density, times its share."""

    def __init__(self, parts, width, **settings):
        super().__init__(**settings)
        self.means = self.add_weight((parts, width), "zeros", trainable=False)
        self.variances = self.add_weight((parts, width), "ones", trainable=False)
        self.shares = self.add_weight(
            (parts,), keras.initializers.Constant(1 / parts), trainable=False
        )

    def get_config(self):
        return super().get_config() | dict(zip(["parts", "width"], self.means.shape, strict=True))

    def call(self, x):
        squares = ops.square(x[:, None] - self.means) / self.variances
        return ops.log(self.shares) - ops.sum(squares + ops.log(2 * np.pi * self.variances), 2) / 2


def table(batch, names):
    return np.stack([batch[name] for name in names], 1).astype("float32")


def build(hparams, data):
    x, model = table(data.sample, data.features), Mixture(hparams["parts"], len(data.features))
    model.means.assign(np.quantile(x, np.linspace(0.15, 0.85, hparams["parts"]), axis=0))
    model.variances.assign(model.variances * x.var(0))
    return model


class ExpectationMaximisation:
    def __init__(self, model, data):
        self.model, self.names = model, data.features

    def compute(self, batch, rng):
        """The E step, as sums over one shard's rows."""
        x = table(batch, self.names)
        owed = np.asarray(ops.softmax(self.model(x)), float)
        return {"rows": owed.sum(0), "x": owed.T @ x, "squares": owed.T @ np.square(x, dtype=float)}

    def apply(self, step, total):
        """The M step, on the sums over all shards."""
        rows = total["rows"][:, None]
        means, before = total["x"] / rows, self.model.means.numpy()
        self.model.means.assign(means)
        self.model.variances.assign(total["squares"] / rows - means**2 + 1e-6)
        self.model.shares.assign(total["rows"] / rows.sum())
        return {"movement": np.abs(means - before).max()}

    def evaluate(self, batch):
        return {"loss": -ops.sum(ops.logsumexp(self.model(table(batch, self.names)), 1))}
