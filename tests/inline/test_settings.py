"""The `train` section's optimizer, schedules and noise, in whole runs of each kind of job."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import orchestrator as orch
from orchestrator.api.dry_run import run_inline
from orchestrator.spec.train import Train
from tests.support import agents, tables
from tests.support.commands import events_of
from workers.rl.learner.optimizer import Optimizer

X = np.random.default_rng(0).normal(size=(40, 3)).astype("float32")
ROWS = {"x": X, "y": X.sum(axis=1)}


def small(optimizer=None, loss="mse", *middle, width=4):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(width, "tanh"), *middle, layers.Dense(1)]
    )
    model.compile(optimizer or keras.optimizers.SGD(0.1), loss)
    return model


@pytest.fixture
def train(tmp_path):
    numbers = itertools.count()

    def train(model=lambda: small(), hparams=None, **settings):
        job = orch.Job(
            model=model, hparams=hparams, data={"train": ROWS, "label": "y", "shuffle": False},
            train={"steps": 8, "batch_size": 10, "shards": 2, "log_every": 1} | settings,
            checkpoint={"every": 3},
        )  # fmt: skip
        return run_inline(job, str(tmp_path / str(next(numbers))))

    return train


def weights_of(run):
    run.wait()
    return flat(keras.saving.load_model(f"{run.output}/model.keras", compile=False))


def flat(model):
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def fitted(model):
    model.fit(X, ROWS["y"], batch_size=10, epochs=2, shuffle=False, verbose=0)
    return flat(model)


def logged(run, name):
    return [event["metrics"][name] for event in events_of(run, "step")]


def test_an_optimizer_by_name_with_clipping_decay_and_a_schedule_equals_fit(train):
    run = train(
        optimizer={"name": "adam", "beta_1": 0.5},
        clip_norm=0.3,
        weight_decay=0.2,
        schedule="cosine",
    )
    rate = keras.optimizers.schedules.CosineDecay(0.1, 8)  # the compiled optimizer's rate stays
    theirs = keras.optimizers.Adam(rate, 0.5, global_clipnorm=0.3, weight_decay=0.2)
    np.testing.assert_allclose(weights_of(run), fitted(small(theirs)), atol=1e-5)
    assert logged(run, "learning_rate") == pytest.approx([float(rate(i)) for i in range(8)], 1e-4)
    saved = keras.saving.load_model(f"{run.output}/model.keras").optimizer
    assert (type(saved), saved.beta_1, int(saved.iterations)) == (keras.optimizers.Adam, 0.5, 8)


def test_a_named_optimizer_keeps_the_loss_scale_and_clips_by_value(train):
    def build():
        return small(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 1024.0))

    run = train(
        build, optimizer={"name": "SGD", "lr": 0.2}, clip_value=0.05, schedule={"warmup": 1}
    )
    np.testing.assert_allclose(
        weights_of(run), fitted(small(keras.optimizers.SGD(0.2, clipvalue=0.05))), atol=1e-5
    )
    assert keras.saving.load_model(f"{run.output}/model.keras").optimizer.initial_scale == 1024


def test_a_hyperparameter_follows_its_schedule_through_arithmetic(train):
    def build(hparams):  # under SGD, to weigh the loss is to scale the rate
        return small(None, lambda y, p: ops.multiply(ops.square(y - p), 1 - hparams["lost"] / 2))

    run = train(
        build, {"lost": 0}, schedules={"lost": {"decay": "piecewise", "points": {0: 0, 8: 2}}}
    )
    rate = keras.optimizers.schedules.PolynomialDecay(0.1, 8, 0)
    np.testing.assert_allclose(
        weights_of(run), fitted(small(keras.optimizers.SGD(rate))), atol=1e-5
    )
    assert logged(run, "lost") == [step / 4 for step in range(8)]


def test_dropout_and_momentum_follow_schedules_and_are_saved_as_they_end(train):
    def build(hparams):
        optimizer = keras.optimizers.SGD(0.1, momentum=hparams["momentum"])
        return small(optimizer, "mse", layers.Dropout(hparams["dropout"]))

    late = {"decay": "piecewise", "points": {3: 0, 4: 0.5}}
    hparams, plain = {"dropout": 0.0, "momentum": 0.0}, logged(train(), "loss")
    for name, same in ("dropout", 4), ("momentum", 5):
        run = train(build, hparams, schedules={name: late})
        assert logged(run, "loss")[:same] == pytest.approx(plain[:same], 1e-5)
        assert logged(run, "loss")[same] != pytest.approx(plain[same], 1e-3)
    assert keras.saving.load_model(f"{run.output}/model.keras").optimizer.momentum == 0.5


@pytest.mark.parametrize(
    "build, settings, message",
    [
        (lambda h: small(None, "mse", layers.Dropout(float(h["lr"]))),
         {"schedules": {"lr": "linear"}}, "no step reads hparams.lr.*train.schedule"),
        (lambda: small(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9))),
         {"schedule": "linear"}, "a schedule of its own"),
        (lambda: small(), {"optimizer": {"name": "sgd", "momentun": 1}}, "Did you mean 'momentum'"),
    ],
)  # fmt: skip
def test_a_setting_that_the_model_would_ignore_is_refused(train, build, settings, message):
    with pytest.raises(orch.JobError, match=message):
        train(build, {"lr": 0.1}, **settings).wait()


def test_gradient_noise_has_its_deviation(train):
    def build():
        return small(width=400)

    noisy, plain = (weights_of(train(build, steps=1, gradient_noise=n)) for n in (3, 0))
    assert np.std(noisy - plain) == pytest.approx(0.1 * 3, 0.05)


def test_weight_noise_is_in_the_pass_and_not_in_the_weights(train):
    def build():  # with no weights and no labels, its loss is the noise's variance, for each input
        model = keras.Sequential(
            [keras.Input((3,)), layers.Dense(3000, kernel_initializer="zeros")]
        )
        model.compile(keras.optimizers.SGD(0.0), lambda y, p: ops.mean(ops.square(p), -1))
        return model

    run = train(build, steps=1, weight_noise=0.5)
    assert logged(run, "loss") == [pytest.approx(0.25 * np.square(X[:10]).sum(1).mean(), 0.06)]
    assert not weights_of(run).any()


def test_a_resume_amid_schedules_and_noise_reaches_the_same_weights(train):
    def build(hparams):
        return small(None, "mse", layers.Dropout(hparams["dropout"]))

    noise = {"weight_noise": 0.1, "gradient_noise": 0.1}
    run = train(
        build, {"dropout": 0.4}, schedule={"warmup": 5}, schedules={"dropout": "cosine"}, **noise
    )
    assert run.wait().weights_sha256 == agents.go_on(run, 3).weights_sha256


def test_the_parameter_table_is_in_the_log_with_whole_tables(tmp_path):
    run = run_inline(tables.job_of(), str(tmp_path))
    (counted,) = events_of(run, "parameters")
    assert (counted["embedding"], counted["other"]) == (301 * 4 + 53 * 3 + 97, 13 * 8 + 8 + 9)
    assert ["items/embeddings", "301", "x", "4", "embedding", "1,204"] in [
        line.split() for line in (tmp_path / "logs/parameters.log").read_text().splitlines()
    ]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_tables_on_shards_follow_the_optimizer_and_the_schedule(tmp_path, mode):
    train = {"steps": 12, "batch_size": 24, "shards": 1, "optimizer": {"name": "sgd", "lr": 0.3}}
    train |= {"schedule": {"warmup": 3, "decay": "linear"}}
    job = tables.job_of("wide", {"start": "zeros"}, {"mode": mode}, train=train)
    alone = orch.Job(**job.given | {"ps": None})
    ours, theirs = (run_inline(j, str(tmp_path / n)) for j, n in [(job, "a"), (alone, "b")])
    np.testing.assert_allclose(weights_of(ours), weights_of(theirs), atol=1e-6)
    assert logged(ours, "learning_rate") == [pytest.approx(0.3 / 9)]


# Reinforcement learning


@pytest.mark.parametrize(
    "name, settings",
    [("Adam", {}), ("AdamW", {"beta_2": 0.9}), ("SGD", {"momentum": 0.8}),
     ("RMSprop", {"momentum": 0.5}), ("Adagrad", {})],
)  # fmt: skip
@pytest.mark.parametrize("clip", ["global_clipnorm", "clipvalue"])
def test_an_rl_optimizer_is_keras_s(name, settings, clip):
    decay = {} if name == "AdamW" else {"weight_decay": 0.1}
    theirs = getattr(keras.optimizers, name)(0.1, **settings, **decay, **{clip: 1.0})
    train = Train(optimizer={"name": name, **settings}, **decay, clip_value=theirs.clipvalue)
    ours = Optimizer(train, type("Hparams", (), {"max_grad_norm": 1.0}))
    variable, state = (
        keras.Variable(np.ones(5, "f")),
        [tf.ones(5), tf.zeros(5), tf.zeros(5) + ours.first_square],
    )
    gradients = np.random.default_rng(0).normal(size=(8, 5)).astype("f")
    for gradient, rate in zip(gradients, ours.rates(0.1, np.arange(1, 9)), strict=True):
        theirs.apply([tf.constant(gradient)], [variable])
        state = ours.step(*state, tf.constant(gradient), np.float32(rate), np.float32(0.1))
    np.testing.assert_allclose(state[0], variable.numpy(), atol=1e-5)


@pytest.mark.slow
def test_each_setting_changes_what_an_agent_learns_and_survives_a_resume(tmp_path):
    def learned(name, hparams=(), **train):
        given = {"rollout_steps": 16, "epochs": 2, "lr_end": 1.0, **dict(hparams)}
        job = agents.job_of(
            "ppo", "CartPole-v1", 512, hparams=given, train=train, checkpoint={"every": 256}
        )
        return run_inline(job, str(tmp_path / name))

    def after(step, first, last):
        return {"decay": "piecewise", "points": {step: first, step + 1: last}}

    plain = learned("plain")
    idle = learned("idle", schedule=after(600, 5e-4, 1), schedules={"clip": after(600, 0.2, 1)})
    np.testing.assert_allclose(weights_of(idle), weights_of(plain), atol=1e-6)
    changes = {
        "rate": {"schedule": after(200, 5e-4, 0)},
        "graph": {"schedules": {"entropy_weight": after(200, 0, 5)}},
        "numpy": {"schedules": {"gae_lambda": after(200, 0.95, 0)}},
        "weights": {"weight_noise": 0.2},
        "gradients": {"gradient_noise": 0.2, "optimizer": "rmsprop"},
    }
    for name, train in changes.items():
        run = learned(name, **train)
        assert np.abs(weights_of(run) - weights_of(plain)).max() > 1e-4, name
        if name in ("graph", "gradients"):
            step = run.folder.checkpoints.steps()[0]
            assert run.wait().weights_sha256 == agents.go_on(run, step).weights_sha256


@pytest.mark.parametrize(
    "algorithm, sections, message",
    [
        ("cem", {"train": {"clip_norm": 1}}, "cem takes no gradients"),
        ("ppo", {"train": {"optimizer": "lion"}}, "takes one of: adam"),
        ("ppo", {"train": {"optimizer": {"name": "sgd", "nesterov": True}}}, "takes only"),
        ("ppo", {"train": {"optimizer": {"name": "adam", "beta_1": 1}}}, "out of this setting's"),
        ("dqn", {"train": {"schedules": {"gamma": "linear"}}}, "fixes this at the start"),
        ("dqn", {"train": {"schedules": {"n_step": "linear"}}}, "fixes this at the start"),
        ("ppo", {"train": {"schedule": "cosine"}, "hparams": {"lr_end": 0.5}}, "Keep one"),
    ],
)
def test_what_an_algorithm_can_t_do_is_refused(algorithm, sections, message):
    with pytest.raises(orch.JobError, match=message):
        agents.job_of(algorithm, "CartPole-v1", 5000, **sections)
