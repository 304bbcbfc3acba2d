"""Steps that need the whole batch, on several shards of one worker, against `model.fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import orchestrator as orch
from orchestrator.api.dry_run import run_inline
from tests.inline.test_coupling import Mixing
from tests.inline.test_ps_runs import alone, copy_of  # noqa: F401
from tests.support import coupled
from tests.support.commands import events_of
from tests.support.coupled import BATCH, CASES, STEPS
from tests.support.inline import ROWS, fitted, linear, weights_of
from tests.support.whole_batch import (
    FILE,
    fit,
    job_of,
    largest_difference,
    model_of,
    oracle_of,
    worker_of,
)

pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = {("norm_on_images", 7), ("in_batch_negatives", 4), ("clipping", 7)}


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        pytest.param(name, shards, marks=() if (name, shards) in QUICK else pytest.mark.slow)
        for name in CASES
        for shards in (4, 7)
        if shards == 7 or (name, shards) in QUICK  # 7 shards are uneven, which is the harder case
    ],
)
def test_weights_and_metrics_are_those_of_fit(name, shards):
    case = CASES[name]
    is_scored = name != "gan_with_a_gradient_penalty"
    job = job_of(name, shards, data={"eval": f"{FILE}:rows"} if is_scored else {})
    with worker_of(job) as (worker, task_info):
        initial = model_of(worker).get_weights()
        worker.run(STEPS, 1)
        ours = model_of(worker).get_weights()
        score = worker.evaluate(2) if is_scored else None
    assert task_info.couples_rows == ""
    assert [each for each in task_info.warnings if "shard" in each] == task_info.caveats == []
    (note,) = task_info.notes
    assert case.says in note

    oracle = oracle_of(lambda: coupled.build({"case": name}), case.arrays(), initial)
    fit(oracle, case.arrays())
    assert largest_difference(initial, oracle.get_weights()) > 0.03
    assert largest_difference(ours, oracle.get_weights()) < case.tolerance
    if score:
        scores = oracle.evaluate(*case.arrays(), batch_size=BATCH, verbose=0, return_dict=True)
        for metric, value in scores.items():
            np.testing.assert_allclose(score.metrics[metric], value, 1e-4, case.tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [4, 7])
def test_two_towers_on_parameter_servers_are_fits(alone, shards):  # noqa: F811
    hparams, arrays = {"case": "two_towers"}, CASES["two_towers"].arrays()
    alone.start(job_of("two_towers", shards, ps={"shards": 2}), 1)
    oracle = copy_of(alone, coupled.build, hparams)
    fit(oracle, arrays)
    alone.run(STEPS)
    ours = copy_of(alone, coupled.build, hparams).get_weights()
    assert largest_difference(ours, oracle.get_weights()) < 1e-5


@pytest.mark.slow
def test_recomputing_changes_no_weight():
    def trained(recompute):
        with worker_of(job_of("dice_loss", 4, {"recompute": recompute})) as (worker, _):
            worker.run(STEPS, 1)
            return model_of(worker).get_weights()

    assert largest_difference(trained(True), trained(False)) < 1e-6


@pytest.mark.parametrize(
    ("setting", "synchronized", "says"),
    [
        ("auto", False, "from each shard's 20 rows"),
        ("auto", True, "'norm' has synchronized=True"),
        pytest.param(True, False, "train.whole_batch is true", marks=pytest.mark.slow),
    ],
)
def test_batch_norm_on_enough_rows_sees_the_whole_batch_if_it_is_asked_to(
    train, setting, synchronized, says
):
    def build():
        return linear(layers.BatchNormalization(synchronized=synchronized, name="norm"))

    settings = {"batch_size": 40, "epochs": 3, "whole_batch": setting}
    run = train(build, {"shuffle": False}, settings)
    (note,) = events_of(run, "note")
    assert says in note["message"] and not events_of(run, "warning")
    expected = fitted(build, *ROWS.values(), batch_size=40, epochs=3).get_weights()
    assert (largest_difference(weights_of(run), expected) < 1e-5) == ("each shard" not in says)


@pytest.mark.slow
def test_always_covers_coupling_that_no_probe_finds(train):
    def of_large_batches(y, z):
        spread = ops.var(z) * ops.cast(ops.shape(z)[0] > 100, "float32")
        return ops.mean(ops.square(ops.ravel(y) - ops.ravel(z))) + spread

    def build():
        return linear(loss=of_large_batches)

    rows = {name: np.concatenate([array] * 3) for name, array in ROWS.items()}
    settings = {"batch_size": 120, "epochs": 3, "whole_batch": "always"}
    run = train(build, {"train": rows, "shuffle": False}, settings)
    expected = fitted(build, *rows.values(), batch_size=120, epochs=3).get_weights()
    assert largest_difference(weights_of(run), expected) < 1e-5


@pytest.mark.slow
def test_a_run_from_the_first_release_keeps_each_shard_apart():
    def trained(run_format, **train):
        with worker_of(job_of("dice_loss", 4, train), run_format) as (worker, task_info):
            worker.run(STEPS, 1)
            return task_info.couples_rows, model_of(worker).get_weights()

    cause, released = trained(1)
    assert "the loss dice" in cause
    assert largest_difference(released, trained(2, whole_batch=False)[1]) < 1e-5
    assert largest_difference(released, trained(2)[1]) > 1e-3


@pytest.mark.slow
def test_a_paused_run_goes_on_to_the_same_bits(train):
    def build():
        return linear(layers.Dropout(0.2), layers.BatchNormalization(), loss="dice")

    run = train(build, {"eval": ROWS})
    paused = train(build, {"eval": ROWS}, pauses=[3])
    assert paused.wait().weights_sha256 == run.wait().weights_sha256
    assert paused.status()["reproducible"]


@pytest.mark.slow
def test_a_later_evaluation_scores_whole_batches_too(tmp_path):
    run = run_inline(job_of("dice_loss", 4, data={"eval": f"{FILE}:rows"}), str(tmp_path))
    expected, _ = run.wait().load_model().evaluate(*CASES["dice_loss"].arrays(), BATCH, verbose=0)
    assert run.evaluate()["metrics"]["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.slow
def test_draws_between_layers_are_the_same_for_all_shards_and_those_inside_differ():
    class Drawing(coupled.Stepping):
        def cost(self, x, y, training=True):
            order = tf.random.shuffle(tf.range(tf.shape(x)[0]))
            weight = keras.random.uniform((), seed=self.seeds)
            mixed = weight * x + (1 - weight) * tf.gather(x, order)
            # These are zero only if each shard's rows come from the same draws.
            missed = self.same(mixed) - mixed
            noise = self.noise(0 * x, training=True)[:, 0]
            alike = ops.sum(ops.cast(noise[:, None] == noise, "float32") - tf.eye(tf.size(noise)))
            return 0 * ops.mean(self.encoder(mixed)) + ops.sum(ops.abs(missed)) + alike

    def build():
        parts = {"same": layers.Identity(), "noise": layers.GaussianNoise(1)}
        return Drawing(encoder=coupled.mlp(), seeds=keras.random.SeedGenerator(1), **parts)

    data = {"train": lambda: {"x": coupled.rows()["x"]}}
    train = {"steps": 3, "batch_size": BATCH, "shards": 4}
    with worker_of(orch.Job(model=build, data=data, train=train)) as (worker, task_info):
        (logged,) = worker.run(3, 1).logged
    assert "the step sees the whole batch" in task_info.notes[0]
    assert (logged.metrics, task_info.caveats) == ({"cost": 0}, [])


@pytest.mark.slow
def test_a_layer_that_mixes_rows_now_and_then_is_not_divided():
    def build():
        return linear(layers.Dense(3, name="first"), Mixing(name="mixing"))

    job = orch.Job(
        model=build, data={"train": lambda: ROWS, "label": "y"}, train={"steps": 1, "shards": 2}
    )
    with worker_of(job) as (worker, _):
        divided = {layer for layer, _ in worker._task._choice.plan.row_wise_calls}
        assert [id(layer) in divided for layer in model_of(worker).layers] == [True, False, True]


class Stashing(layers.Dense):
    def call(self, x):
        self.last = super().call(x)
        return self.last


class ReadingAStash(coupled.Stepping):
    def cost(self, x, y):
        return ops.mean(self.encoder(x)) + ops.mean(ops.var(self.encoder.last, 0))


class Explaining(coupled.Stepping):
    def cost(self, x, y):
        with tf.GradientTape() as tape:
            hidden = self.encoder(x)
            scores = self.head(hidden)
            tape.watch(hidden)  # too late for the call that has taken it
        return ops.mean(ops.var(tape.gradient(scores, hidden) * hidden, 0))


class LookingUp(coupled.Stepping):
    def cost(self, x, y):
        ids = ops.cast(x[:, 0] > 0, "int32")
        return ops.mean(ops.var(self.encoder(x) + ops.take(self.encoder.kernel, ids, 0), 0))


class Counting(coupled.Stepping):
    def cost(self, x, y):
        self.count.assign_add(1)
        return ops.mean(ops.var(self.encoder(x), 0))


class Differentiating(coupled.Stepping):
    def cost(self, x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            z = self.encoder(x)
        return ops.mean(ops.var(tape.batch_jacobian(z, x), 0))


UNSPLITTABLE = {
    "the step uses a tensor of the layer 'stash'": lambda: ReadingAStash(
        encoder=Stashing(2, name="stash")
    ),
    "a gradient at a tensor between two layers": lambda: Explaining(
        encoder=layers.Dense(2), head=layers.Dense(1, "tanh")
    ),
    "looks up rows of a weight": lambda: LookingUp(encoder=layers.Dense(2)),
    "writes to a tf.Variable": lambda: Counting(encoder=layers.Dense(2), count=tf.Variable(0)),
    "run_eagerly": lambda: linear(loss="dice", run_eagerly=True),
    "takes a Jacobian": lambda: Differentiating(encoder=layers.Dense(2, "tanh")),
}


@pytest.mark.slow
@pytest.mark.parametrize("why", UNSPLITTABLE)
def test_a_step_that_cannot_be_split_says_why(why):
    data = {"train": lambda: ROWS, "label": "y"}
    job = orch.Job(model=UNSPLITTABLE[why], data=data, train={"steps": 1, "shards": 2})
    with worker_of(job) as (_, task_info):
        assert why in task_info.couples_rows and task_info.notes == []


@pytest.mark.slow
def test_a_step_that_counts_on_the_size_of_its_batch_is_split_too():
    class Sized(coupled.Stepping):
        def cost(self, x, y):
            z = self.encoder(x)
            return ops.mean(ops.square(z @ ops.transpose(z) - ops.eye(BATCH)))

    def build():
        return Sized(encoder=coupled.mlp(units=3))

    x = coupled.rows()["x"][: 3 * BATCH]
    train = {"steps": STEPS, "batch_size": BATCH, "shards": 7}
    job = orch.Job(model=build, data={"train": lambda: {"x": x}, "shuffle": False}, train=train)
    with worker_of(job) as (worker, task_info):
        oracle = oracle_of(build, (x,), model_of(worker).get_weights())
        worker.run(STEPS, 1)
        ours = model_of(worker).get_weights()
    fit(oracle, (x,))
    assert "fails on fewer rows" in task_info.notes[0]
    assert largest_difference(ours, oracle.get_weights()) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dice_loss", "barlow_twins"])
def test_xla_compiles_the_segments(name):
    def trained(xla):
        with worker_of(job_of(name, 7, {"xla": xla})) as (worker, task_info):
            assert ("shards" in task_info.platform["XLA for"]) == xla
            worker.run(STEPS, 1)
            return model_of(worker).get_weights()

    assert 0 < largest_difference(trained(True), trained(False)) < 1e-5


@pytest.mark.slow
def test_xla_is_refused_for_a_loop_whose_gradient_is_in_another_segment():
    job = job_of("token_mean_by_hand", 4, {"xla": True})
    with pytest.raises(orch.JobError, match="can't run under XLA"), worker_of(job):
        pass


@pytest.mark.parametrize("is_in_a_loop", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_residual_block_whose_convolution_has_a_bias_is_that_of_fit(train, is_in_a_loop):
    def build():
        images = keras.Input((4, 4, 2))
        normal = layers.BatchNormalization()(images)
        if is_in_a_loop:  # each gate adds a convolution with a bias to one without
            block = layers.ConvLSTM2D(2, 3, padding="same")(ops.stack([normal, images], 1))
        else:
            block = layers.Conv2D(2, 3, padding="same")(normal)
        summed = layers.BatchNormalization()(images + block)
        model = keras.Model(images, layers.Dense(1)(layers.Flatten()(summed)))
        model.compile("sgd", "mse")
        return model

    rows = {"x": np.random.default_rng(0).random((40, 4, 4, 2), "float32"), "y": ROWS["y"]}
    run = train(build, {"train": rows, "shuffle": False}, {"epochs": 1, "whole_batch": True})
    expected = fitted(build, *rows.values()).get_weights()
    assert largest_difference(weights_of(run), expected) < 1e-4
