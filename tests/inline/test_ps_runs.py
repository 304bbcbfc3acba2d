"""Models with their tables on shards, all in this process, against `model.fit` and NumPy."""

from contextlib import closing

import keras
import numpy as np
import pytest
from pyarrow import parquet

import orchestrator as orch
from orchestrator import machine
from orchestrator.api.dry_run import run_inline
from orchestrator.runtime.inline import InlineCluster
from tests.support import recommenders
from tests.support.agents import go_on
from tests.support.commands import events_of
from tests.support.pool import Pool
from tests.support.tables import BATCH, STEPS, job_of, tables_of
from workers.ps.server import ParameterServer

ADAM = {"optimizer": {"name": "Adam", "learning_rate": 0.03}}


@pytest.fixture
def alone():
    with closing(InlineCluster()) as cluster:
        yield Pool(cluster, 1)


def copy_of(pool, build, hparams):
    """An ordinary model with the weights that the worker and the shards have."""
    keras.backend.clear_session(free_memory=False)
    model, state, tables = build(hparams), pool.state(), tables_of(pool)
    for index, variable in enumerate(model.variables):
        table = tables.get(variable.path.partition("/")[0])
        variable.assign(state[f"model.{index}"] if table is None else table[:, 0])
    return model


def sgd(**settings):
    return {"optimizer": {"name": "SGD", "learning_rate": 0.1, **settings}}


@pytest.mark.parametrize(
    ("model", "rows", "hparams", "ps"),
    [
        ("wide_and_deep", "rows", {"decay": True}, {}),
        ("wide_and_deep", "rows", {}, {"tables": "items", "shards": 5}),
        (
            "wide_and_deep",
            "rows",
            {"decay": True},
            {"mode": "async", "tables": ["items", "frozen"]},
        ),
        # Its first steps overflow.
        pytest.param("wide_and_deep", "rows", {"scale": 2.0**126}, {}, marks=pytest.mark.slow),
        ("tagger", "tags", {}, {}),
    ],
)
def test_sgd_is_fit_s(alone, model, rows, hparams, ps):
    build, columns = getattr(recommenders, model), getattr(recommenders, rows)({})
    y = columns.pop("y")
    x = columns if len(columns) > 1 else columns["seen"]
    theirs = copy_of(alone.start(job_of(model, hparams, ps, rows), 1), build, hparams)
    before = theirs.get_weights()
    theirs.fit(x, y, BATCH, STEPS * BATCH // len(y), shuffle=False, verbose=0)
    alone.run(STEPS)
    for ours, wanted in zip(
        copy_of(alone, build, hparams).get_weights(), theirs.get_weights(), strict=True
    ):
        np.testing.assert_allclose(ours, wanted, atol=1e-5)
    assert np.abs(before[0] - theirs.get_weights()[0]).max() > 1e-3
    scores = theirs.evaluate(x, y, BATCH, verbose=0, return_dict=True)
    assert alone.evaluate().metrics == pytest.approx(scores, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(
    ("clipping", "step"),
    [("global_clipnorm", {}), ("clipnorm", {}), ("global_clipnorm", {"own_step": "plain"})],
)
def test_clipping_covers_the_tables(alone, clipping, step, mode):
    """One step, against the same step without clipping."""

    def change(**settings):
        alone.start(job_of(hparams=step | sgd(**settings), ps={"mode": mode}), 1)
        before = copy_of(alone, recommenders.wide_and_deep, {}).get_weights()
        alone.run(1)
        after = copy_of(alone, recommenders.wide_and_deep, {}).get_weights()
        return [(new - old) / 0.1 for new, old in zip(after, before, strict=True)]

    free = change()
    norms = np.array([np.linalg.norm(each) for each in free])
    norms = np.full(len(free), np.linalg.norm(norms)) if clipping == "global_clipnorm" else norms
    for ours, whole, norm in zip(change(**{clipping: 0.2}), free, norms, strict=True):
        np.testing.assert_allclose(ours, whole * 0.2 / max(norm, 0.2), atol=1e-5)


def reference(name, w, users, y):
    """The wide model, one touched row at a time. The rate halves every 4 steps."""
    a, b = np.full_like(w, 0.1 if name in ("adagrad", "ftrl") else 0), np.zeros_like(w)
    for step in range(STEPS):
        batch, lr, t = np.arange(BATCH) + step * BATCH % len(y), 0.1 * 0.5 ** (step / 4), step + 1
        slopes = np.bincount(users[batch], 2 * (w[users[batch]] - y[batch]) / BATCH, len(w))
        for i in set(users[batch]):
            g = slopes[i]
            if name == "momentum":
                a[i] = 0.9 * a[i] - lr * g
                w[i] += a[i]
            elif name == "adagrad":
                a[i] += g * g
                w[i] -= lr * g / np.sqrt(a[i] + 1e-7)
            elif name == "adam":
                a[i], b[i] = 0.9 * a[i] + 0.1 * g, 0.999 * b[i] + 0.001 * g * g
                w[i] -= lr * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * a[i] / (np.sqrt(b[i]) + 1e-7)
            else:
                b[i] += g - (np.sqrt(a[i] + g * g) - np.sqrt(a[i])) / lr * w[i]
                a[i] += g * g
                w[i] = -np.sign(b[i]) * max(abs(b[i]) - 0.1, 0) * lr / np.sqrt(a[i])
    return w


HALVING = {"ExponentialDecay": {"initial_learning_rate": 0.1, "decay_steps": 4, "decay_rate": 0.5}}


@pytest.mark.parametrize(
    ("name", "compiled", "named"),
    [
        ("momentum", {"name": "SGD", "learning_rate": 0.1, "momentum": 0.9}, None),
        ("adam", {"name": "Adam", "learning_rate": 0.1}, None),
        ("adagrad", {"name": "RMSprop", "learning_rate": 0.1}, "adagrad"),
        ("ftrl", {"name": "Lion", "learning_rate": 7},
         {"name": "ftrl", "learning_rate": HALVING, "l1_regularization_strength": 0.1}),
    ],
)  # fmt: skip
def test_the_other_optimizers_are_a_numpy_reference_s(alone, name, compiled, named):
    alone.start(job_of("wide", {"optimizer": compiled, "decay": True}, {"optimizer": named}), 1)
    rows, first = recommenders.rows({}), tables_of(alone)["users"][:, 0, 0].astype(float)
    alone.run(STEPS)
    wanted = reference(name, first, rows["user"], rows["y"])
    np.testing.assert_allclose(tables_of(alone)["users"][:, 0, 0], wanted, atol=1e-5)


@pytest.mark.parametrize(("model", "rows"), [("wide_and_deep", "rows"), ("tagger", "tags")])
def test_a_worker_holds_no_table_and_pulls_each_id_once_a_step(alone, monkeypatch, model, rows):
    alone.start(job_of(model, ADAM, rows=rows), 1)
    assert max(array.size for array in alone.state().values()) < recommenders.ITEMS
    pulled, pull = [], ParameterServer.pull

    def spy(shard, generation, ids, *when):
        pulled.append(ids)
        return pull(shard, generation, ids, *when)

    monkeypatch.setattr(ParameterServer, "pull", spy)
    alone.run(1)
    columns = {name: array[:BATCH] for name, array in getattr(recommenders, rows)({}).items()}
    items = {*columns["seen"].ravel(), *columns.get("item", [])}
    assert sorted(items) in [sorted(np.concatenate(table)) for table in zip(*pulled, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_resume_on_other_shards_ends_on_the_same_ordinary_model(tmp_path, mode):
    """A lone async worker is never stale, so it too repeats itself."""
    job = job_of(
        hparams=ADAM | {"noisy": True}, ps={"mode": mode}, checkpoint={"every": 5, "keep": 9}
    )
    run = run_inline(job, str(tmp_path / "run"))
    first = run.wait()
    assert run.status()["reproducible"] == (mode == "sync")
    assert go_on(run, 5, "ps", shards=7).weights_sha256 == first.weights_sha256
    assert [event["step"] for event in events_of(run, "restore")] == [5]

    model, rows = keras.saving.load_model(tmp_path / "run/model.keras"), recommenders.rows({})
    y = rows.pop("y")
    scores = model.evaluate(rows, y, verbose=0, return_dict=True)
    assert scores == pytest.approx(first.metrics["eval"], abs=1e-5) and scores["loss"] < 0.9
    assert type(model.get_layer("items")) is keras.layers.Embedding


@pytest.mark.parametrize(
    ("model", "hparams"), [("odd", {"how": "late"}), ("wide", {"cloned": True})]
)
def test_a_table_that_is_built_late_or_cloned_is_trained_and_exported(tmp_path, model, hparams):
    run = run_inline(job_of(model, hparams), str(tmp_path))
    scores = [event["metrics"]["loss"] for event in events_of(run, "eval")]
    assert run.wait().state == "succeeded" and scores[1] < scores[0]


@pytest.mark.slow
def test_tables_that_fit_no_one_process_are_streamed_to_parquet(tmp_path, monkeypatch):
    whole = run_inline(job_of(), str(tmp_path / "whole")).wait().load_model()
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    run = run_inline(job_of(), str(tmp_path / "run"))
    assert "--embeddings" in events_of(run, "warning")[-1]["message"]
    with pytest.raises(orch.JobError, match="too large"):
        run.wait().load_model()
    for name in run.export(embeddings=tmp_path / "out")["tables"]:
        table = parquet.read_table(tmp_path / "out" / name).sort_by("id")
        (wanted,) = whole.get_layer(name.removesuffix(".parquet")).get_weights()
        assert table["id"].to_pylist() == list(range(len(wanted)))
        np.testing.assert_array_equal(table["embedding"].to_pylist(), wanted)
    assert len(list((tmp_path / "out").iterdir())) == 4


@pytest.mark.parametrize(
    ("model", "hparams", "ps", "said"),
    [
        ("wide_and_deep", {"stray": 301}, {}, "the id 301, in column 'seen', is not .*'items'"),
        ("wide_and_deep", {"stray": -1}, {}, "the id -1, in column 'seen'"),
        ("wide", {"rows": 10**12, "dtype": "int64"}, {},
         r"take 3,725.3 GiB.*users, 1,000,000,000,000 x 1"),
        ("wide", {"rows": 20_000_000, "dtype": "float32"}, {}, "ids as float32"),
        ("wide", {"start": "orthogonal"}, {}, "initializer, Orthogonal. Use .* Glorot or He"),
        ("wide", {"optimizer": {"name": "RMSprop"}}, {}, "can't run RMSprop.*Adagrad, Adam.*Ftrl"),
        ("wide", {"optimizer": {"name": "Adam", "amsgrad": True}}, {}, "Adam with amsgrad"),
        ("wide", {"optimizer": {"name": "Adam", "use_ema": True}}, {}, "use_ema"),
        ("wide", {}, {"optimizer": "lion"}, "can't run lion"),
        ("wide", {}, {"optimizer": {"name": "adam", "lr": 1}}, "takes no 'lr'.*learning_rate"),
        ("wide", {}, {"tables": "user"}, "no Embedding 'user'. Did you mean 'users'"),
        ("wide", {}, {"max_staleness": 3}, "nothing is stale"),
        ("wide", {"scale": 8.0}, {"mode": "async"}, "loss scale"),
        ("wide_and_deep", {"users": {"embeddings_regularizer": "l2"}}, {}, "'users'.*regularizer"),
        ("odd", {"how": "tied"}, {}, "reads it whole"),
        ("odd", {"how": "centred"}, {}, "'table'.*reads it whole"),
        ("wide", {"assigned": True}, {}, "'users'.*is given weights"),
        ("odd", {"how": "chained"}, {}, "its ids depend on looked-up rows"),
    ],
)  # fmt: skip
def test_what_cannot_work_is_refused_with_the_fix(alone, model, hparams, ps, said):
    with pytest.raises(orch.JobError, match=said):
        alone.start(job_of(model, hparams, ps), 1).run(STEPS)
