"""K-FAC, against natural gradients that are worked out exactly."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from safetensors import numpy as safetensors

import orchestrator as orch
from tests.support.commands import events_of
from tests.support.inline import assert_close, linear, weights_of

RANDOM = np.random.default_rng(0)
X = (RANDOM.normal(size=(60, 3)) @ [[5, 1, 0], [0, 1, 0.9], [0, 0, 0.2]] + 2).astype("float32")
Y = (X @ [1, -2, 3] + RANDOM.normal(size=60)).astype("float32")
# One whole step of the natural gradient, with nothing to hold it back.
NEWTON = {"name": "kfac", "learning_rate": 1, "momentum": 0, "damping": 1e-20,
          "max_step_norm": 1e9, "max_layer_change": 1e9}  # fmt: skip


def plain():
    return linear()


def one_step(train, model, rows, shards=3, data=(), **settings):
    section = {"optimizer": NEWTON | settings, "steps": 1, "batch_size": len(rows["y"])}
    return train(model, {"train": rows, **dict(data)}, section | {"shards": shards})


def start_of(model):
    keras.utils.set_random_seed(0)
    return model()


def factors_of(run):
    state = safetensors.load(run.folder.checkpoints.at(run.wait().step).files["state.safetensors"])
    return [state[f"kfac.factor.{index}"] for index in range(2)]


def with_ones(x):
    return np.column_stack([x, np.ones(len(x))]).astype(float)


def test_one_step_on_a_linear_layer_is_the_exact_natural_gradient(train):
    """For a squared error, that lands on the least-squares solution."""
    kernel, bias = weights_of(one_step(train, plain, {"x": X, "y": Y}))
    best, *_ = np.linalg.lstsq(with_ones(X), Y)
    np.testing.assert_allclose(np.append(kernel, bias), best, rtol=0.01, atol=0.01)


@pytest.mark.slow
def test_damping_and_the_bound_on_the_norm_are_as_documented(train):
    run = one_step(train, plain, {"x": X, "y": Y}, damping=0.04, max_step_norm=0.1)
    before, inputs = np.append(*start_of(plain).get_weights()), with_ones(X)
    errors = inputs @ before - Y
    gradient, second_moment = 2 * inputs.T @ errors / 60, inputs.T @ inputs / 60
    fisher = (second_moment + 0.2 * np.trace(second_moment) / 4 * np.eye(4)) * (2 + 0.2 * 2)
    step = np.linalg.solve(fisher, gradient)
    step *= 0.1 * np.sqrt(np.mean(errors**2) / (step @ fisher @ step))
    np.testing.assert_allclose(np.append(*weights_of(run)), before - step, rtol=1e-4)


@pytest.mark.slow
def test_a_convolutions_step_is_the_least_squares_fit_of_its_patches(train):
    def convolution():
        layer = layers.Conv2D(1, (2, 3), strides=2, padding="same")
        (model := keras.Sequential([keras.Input((5, 6, 2)), layer])).compile("sgd", "mse")
        return model

    x = RANDOM.normal(size=(12, 5, 6, 2)).astype("float32")
    true = RANDOM.normal(size=(2, 3, 2, 1)).astype("float32")
    y = tf.nn.conv2d(x, true, 2, "SAME").numpy() + 0.5
    assert_close(weights_of(one_step(train, convolution, {"x": x, "y": y})), [true, [0.5]], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["softmax", None])
def test_the_output_factor_of_a_softmax_is_its_fisher_matrix_under_sample_weights(
    train, activation
):
    def classifier():
        model = keras.Sequential([keras.Input((3,)), layers.Dense(3, activation)])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(activation is None))
        return model

    x = RANDOM.normal(size=(6000, 3)).astype("float32")
    rows = {"x": x, "y": np.zeros(6000, int), "w": np.where(x[:, 0] > 0, 3.0, 0.0)}
    _, ours = factors_of(one_step(train, classifier, rows, data={"weight": "w"}))
    chances = tf.nn.softmax(x @ start_of(classifier).get_weights()[0]).numpy()
    weighted = chances * rows["w"][:, None] / 6000
    np.testing.assert_allclose(ours, np.diag(weighted.sum(0)) - weighted.T @ chances, atol=0.015)


@pytest.mark.slow
def test_any_other_loss_gets_the_empirical_fisher_and_a_wide_layer_a_diagonal(train):
    run = one_step(train, lambda: linear(loss="log_cosh"), {"x": X, "y": Y}, max_factor_size=3)
    errors = with_ones(X) @ np.append(*start_of(plain).get_weights()) - Y
    wanted = [np.mean(with_ones(X) ** 2, 0), [[np.mean(np.tanh(errors) ** 2)]]]
    assert_close(factors_of(run), wanted, 1e-4)
    assert any("empirical Fisher" in each["message"] for each in events_of(run, "note"))


@pytest.mark.slow
def test_other_weights_follow_adam_on_the_same_schedule_and_a_pause_changes_no_bit(train):
    def model():
        return linear(layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.1))

    optimizer = {"name": "kfac", "factors_every": 2, "invert_every": 5}
    section = {"optimizer": optimizer, "schedule": {"warmup": 4}, "steps": 12}
    first = weights_of(train(model, train=section | {"steps": 1}))
    assert np.abs(first[2] - 1) == pytest.approx(np.full(8, 3e-3 / 4), 0.01)  # Adam's first step
    whole, paused = (train(model, train=section, pauses=each) for each in ([], [3, 7]))
    assert whole.wait().weights_sha256 == paused.wait().weights_sha256
    assert isinstance(
        keras.saving.load_model(f"{whole.output}/model.keras").optimizer, keras.optimizers.SGD
    )


@pytest.mark.slow
def test_the_defaults_learn_unscaled_targets_through_a_layer_of_zeros(train):
    def model():
        last = layers.Dense(1, kernel_initializer="zeros")
        (built := keras.Sequential([keras.Input((3,)), layers.Dense(16, "relu"), last])).compile(
            "adam", "mse"
        )
        return built

    rows = {"x": X, "y": 1e3 * np.abs(X[:, 0])}
    run = train(model, {"train": rows, "eval": rows}, {"optimizer": "kfac", "steps": 900})
    assert run.wait().metrics["eval"]["loss"] < 0.01 * rows["y"].var()


@pytest.mark.slow
def test_a_nan_is_traced_to_its_row(train):
    rows = {"x": np.where(np.arange(60)[:, None] == 7, np.nan, X), "y": Y}
    with pytest.raises(orch.OrchError, match=r"(?s)NaN at step 1.*row 8"):
        one_step(train, plain, rows).wait()


@pytest.mark.parametrize(
    "sections, message",
    [
        ({"train": {"optimizer": {"name": "kfac", "dampening": 1}}}, "Did you mean 'damping'"),
        ({"train": {"optimizer": {"name": "kfac", "others": "kfac"}}}, "no optimizer 'kfac'"),
        ({"train": {"optimizer": "kfac", "clip_norm": 1}}, "kfac bounds its own steps"),
        ({"train": {"optimizer": "kfac"}, "ps": {}}, "train.optimizer: parameter servers follow"),
    ],
)
def test_what_cannot_work_is_refused(train, sections, message):
    with pytest.raises(orch.JobError, match=message):
        train(**sections)
