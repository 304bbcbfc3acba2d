"""The sharded step on real Horovod workers, against `model.fit` and against itself."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import orchestrator as orch
from tests.support import cases, whole_batch
from tests.support.cases import BATCH, CASES

pytestmark = pytest.mark.slow

FILE = Path(cases.__file__)
STEPS = 20


def job_of(model, rows=f"{FILE}:rows", hparams=None, shards=3, batch_size=BATCH, **data):
    return orch.Job(
        model=model,
        hparams=hparams,
        data={"train": rows, "eval": rows, "label": "y", "features": "x", "shuffle": False} | data,
        train={"steps": STEPS, "batch_size": batch_size, "shards": shards, "log_every": 5},
    )


def saved(tmp_path, **columns):
    np.savez(tmp_path / "rows.npz", **columns)
    return str(tmp_path / "rows.npz")


def weights_of(pool, model, tmp_path):
    model.load_weights(pool.export(tmp_path / "model.keras"))
    return model.get_weights()


def arrays_of(case):
    rows = cases.rows({"rows": case.rows})
    x = (
        {name: rows[name] for name in case.features}
        if case.features[1:]
        else rows[case.features[0]]
    )
    y = tuple(rows[name] for name in case.label) if case.label[1:] else rows[case.label[0]]
    return x, y, case.weight and rows[case.weight[0]]


def fit(model, x, y, weight, steps, batch_size=BATCH):
    whole_batch.fit(model, (x, y) if weight is None else (x, y, weight), steps, batch_size)


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:Skipping variable")
@pytest.mark.parametrize("name", CASES)
def test_weights_and_metrics_equal_those_of_fit_and_evaluate(pool, tmp_path, name):
    case, hparams = CASES[name], {"case": name, "rows": CASES[name].rows}
    columns = {"features": case.features, "label": case.label, "weight": case.weight}
    pool.start(job_of(f"{FILE}:build", hparams=hparams, **columns), workers=2).run(STEPS)

    keras.utils.set_random_seed(0)
    oracle, (x, y, weight) = cases.build(hparams), arrays_of(case)
    oracle(keras.tree.map_structure(lambda array: array[:2], x))
    initial = oracle.get_weights()
    fit(oracle, x, y, weight, STEPS)
    expected = oracle.get_weights()
    scores = oracle.evaluate(x, y, BATCH, verbose=0, sample_weight=weight, return_dict=True)

    assert max(np.abs(a - b).max() for a, b in zip(expected, initial, strict=True)) > 0.015
    for ours, theirs in zip(weights_of(pool, oracle, tmp_path), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=case.tolerance)
    score = pool.evaluate()
    assert pool.task_info.warnings == pool.task_info.caveats == []
    assert pool.task_info.couples_rows == ""
    assert (score.rows, set(score.metrics)) == (case.rows, set(scores))
    for metric, value in scores.items():
        np.testing.assert_allclose(score.metrics[metric], value, 1e-5, case.tolerance)


@pytest.mark.parametrize("shards", [4, 7])
def test_bits_are_the_same_on_any_number_of_workers_and_after_a_resume(pool, shards):
    data = {"features": ["ids", "x"], "label": ["tags", "y"], "transform": f"{FILE}:augment"}
    job = job_of(f"{FILE}:noisy", hparams={"rows": 103}, shards=shards, shuffle=True, **data)
    pool.start(job, workers=4)
    initial, outcomes = pool.save(), []
    for workers in 4, 3, 2, 1:
        pool.seat(pool.actors[:workers]).all("load", initial)
        pool.run(STEPS)
        outcomes.append((pool.save(), pool.evaluate()))
    pool.all("load", initial)
    pool.run(7)  # in the middle of the second epoch
    pool.start(job, workers=3, files=pool.save()).run(STEPS)
    outcomes.append((pool.save(), pool.evaluate()))

    assert outcomes[0][0] != initial
    assert all(outcome == outcomes[0] for outcome in outcomes)
    assert pool.task_info.caveats == []
    assert pool.task_info.couples_rows == ""


def test_a_worker_that_is_behind_takes_the_state_of_the_one_ahead(pool):
    job = job_of(f"{FILE}:build", hparams={"case": "ema"})
    pool.start(job, workers=2).run(STEPS)
    undisturbed = pool.save()
    pool.start(job, workers=2).run(6)
    pool.seat(pool.actors[1:2]).run(7)
    pool.seat(pool.actors[:2]).run(STEPS)
    assert pool.save() == undisturbed


def test_a_model_loaded_with_its_optimizer_stays_in_sync(pool, tmp_path):
    x, y, _ = arrays_of(CASES["classifier"])
    model, path = cases.classifier(), str(tmp_path / "start.keras")
    fit(model, x, y, None, 5)
    model.save(path)
    job = job_of(lambda: keras.saving.load_model(path), label="label")
    pool.start(job, workers=1).run(STEPS)
    alone = pool.save()
    pool.start(job, workers=2).run(STEPS)
    assert pool.save() == alone

    fit(model, x, y, None, STEPS)
    expected = model.get_weights()
    for ours, theirs in zip(weights_of(pool, model, tmp_path), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_layer_that_the_loss_never_reaches_is_unchanged(pool, tmp_path):
    pool.start(job_of(f"{FILE}:build", hparams={"case": "unreached_layer"}), workers=2).run(STEPS)
    assert weights_of(pool, cases.unreached_layer(), tmp_path)[2].tolist() == [1, 1, 1]


def loopback_bytes():
    line = next(x for x in Path("/proc/net/dev").read_text().splitlines() if "lo:" in x)
    return int(line.partition(":")[2].split()[0])


def test_a_large_embedding_costs_what_its_batch_does(pool, tmp_path):
    def build():
        table = layers.Embedding(2_000_000, 32, embeddings_initializer="ones")
        model = keras.Sequential([keras.Input((), dtype="int32"), table, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    def pages_touched():
        stats = (Path(f"/proc/{report.pid}/stat") for report in pool.all("poll", 0))
        return sum(int(stat.read_text().rpartition(")")[2].split()[7]) for stat in stats)

    ids = np.random.default_rng(0).integers(2_000_000, size=640)
    rows = saved(tmp_path, x=ids, y=np.ones(640))
    pool.start(job_of(build, rows, shards=2, batch_size=64), workers=2).run(5)
    traffic, pages = loopback_bytes(), pages_touched()
    pool.run(STEPS)
    table = 2_000_000 * 32 * 4
    assert loopback_bytes() - traffic < table / 20  # for all 15 steps
    assert (pages_touched() - pages) * 4096 < table / 4  # so no step copied the table


def test_an_overflow_in_one_shard_makes_every_worker_skip_and_halve(pool, tmp_path):
    x, y = np.ones((40, 6), "float32"), np.zeros((40, 1), "float32")
    y[39] = 1e4  # in the last shard of the second step
    job = job_of(f"{FILE}:build", saved(tmp_path, x=x, y=y), {"case": "mixed_float16"}, shards=4)
    pool.start(job, workers=2).run(1)
    before = pool.state()
    pool.run(2)
    after = pool.state()  # which also checks that the workers agree

    def scales(state):
        return {float(v) for k, v in state.items() if k.startswith("optimizer") and v.ndim == 0}

    assert all(np.array_equal(after[k], before[k]) for k in before if k.startswith("model"))
    assert (1024 in scales(before), 1024 in scales(after), 512 in scales(after)) == (
        True,
        False,
        True,
    )
    pool.run(3)
    assert not np.array_equal(pool.state()["model.0"], before["model.0"])


def test_batch_norm_statistics_reflect_every_shard(pool, tmp_path):
    def build():
        norm = layers.BatchNormalization(momentum=0.5)
        model = keras.Sequential([keras.Input((1,)), norm, layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    x = np.repeat([0.0, 3.0, 30.0], [6, 7, 7])  # each shard holds one class
    pool.start(job_of(build, saved(tmp_path, x=x, y=x / 30)), workers=3).run(1)
    assert pool.state()["model.2"] == pytest.approx(0.5 * x.mean())


@pytest.mark.parametrize("batch_size", [3, 64])
def test_three_rows_train_on_four_shards(pool, tmp_path, batch_size):
    hparams = {"case": "short_last_batch", "rows": 3}
    pool.start(job_of(f"{FILE}:build", hparams=hparams, shards=4, batch_size=batch_size), 4).run(5)
    keras.utils.set_random_seed(0)
    oracle, rows = cases.short_last_batch(), cases.rows(hparams)
    fit(oracle, rows["x"], rows["y"], None, 5, batch_size)
    expected = oracle.get_weights()
    np.testing.assert_allclose(weights_of(pool, oracle, tmp_path)[0], expected[0], atol=1e-5)


def test_empty_shards_leave_batch_norm_finite(pool):
    data = {"features": ["ids", "x"], "label": ["tags", "y"]}
    pool.start(job_of(f"{FILE}:noisy", hparams={"rows": 3}, shards=4, **data), workers=4).run(3)
    assert all(np.isfinite(array).all() for array in pool.state().values())


def test_accuracy_is_over_rows_and_not_over_workers(pool, tmp_path):
    def build():
        model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
        model.compile("sgd", "mse", metrics=["binary_accuracy"])
        return model

    rows = saved(tmp_path, x=np.ones(11), y=np.array([1.0] * 10 + [0.0]))
    score = pool.start(job_of(build, rows, shards=2, batch_size=10), workers=2).evaluate()
    assert (score.rows, score.metrics["binary_accuracy"]) == (11, pytest.approx(10 / 11))


def test_logged_metrics_are_means_since_the_last_log(pool):
    hparams = {"case": "classifier"}
    report = pool.start(job_of(f"{FILE}:build", hparams=hparams, label="label"), 2).run(10)
    keras.utils.set_random_seed(0)
    x, y, _ = arrays_of(CASES["classifier"])
    history = cases.classifier().fit(x, y, BATCH, epochs=2, shuffle=False, verbose=0).history
    assert [entry.step for entry in report.logged] == [5, 10]
    for name, values in history.items():
        assert [entry.metrics[name] for entry in report.logged] == pytest.approx(values, abs=1e-5)


def test_each_shard_and_step_draws_its_own_dropout(pool, tmp_path):
    def build():
        ones = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((400,)), layers.Dropout(0.5), ones])
        model.compile(keras.optimizers.SGD(1.0), lambda _, y: -y)
        return model

    rows = saved(tmp_path, x=np.ones((2, 400)), y=np.ones(2))
    pool.start(job_of(build, rows, shards=2, batch_size=2), workers=2).run(2)
    kept = next(array for array in pool.state().values() if array.shape == (400, 1))
    assert set(kept.ravel().tolist()) == {0, 1, 2, 3, 4}  # of 4 independent masks
