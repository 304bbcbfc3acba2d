"""Named evaluation sets, against `model.evaluate` on each."""

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import orchestrator as orch
from orchestrator.errors import JobError
from orchestrator.runs.events import describe
from tests.support.commands import events_of
from tests.support.inline import ROWS, X, linear
from workers.features.evaluation import Evaluation

NEAR = {"x": X[:25], "y": ROWS["y"][:25]}
FLIPPED = {"x": X[25:], "y": -ROWS["y"][25:]}  # the more the model learns, the worse this gets


def model():
    return linear(metrics=["mae"])


def test_each_set_has_its_own_metrics_and_any_can_choose_the_best(train, tmp_path):
    def callbacks():
        return [keras.callbacks.CSVLogger(tmp_path / "log.csv")]

    run = train(
        model,
        {"eval": {"near": NEAR, "flipped": lambda: FLIPPED}},
        {"epochs": 3, "callbacks": callbacks, "early_stopping": {}},
        checkpoint={"best": "flipped/loss"},
    )
    trained, expected = run.wait().load_model(), {}
    for name, rows in {"near": NEAR, "flipped": FLIPPED}.items():
        scores = trained.evaluate(rows["x"], rows["y"], return_dict=True, verbose=0)
        expected |= {f"{name}/{metric}": value for metric, value in scores.items()}
    first, _, last = events_of(run, "eval")
    assert last["metrics"] == pytest.approx(expected, 1e-5) and last["rows"] == 40
    assert all(name in describe(last) for name in expected)
    best = {"step": 4, "metric": "flipped/loss", "value": first["metrics"]["flipped/loss"]}
    assert run.status()["best"] == best
    # Whatever watches "the" loss watches the first set's.
    assert run.folder.spec().train.early_stopping.metric == "near/loss"
    logged = np.genfromtxt(tmp_path / "log.csv", delimiter=",", names=True, deletechars="")[-1]
    assert logged["val_loss"] == logged["val_near/loss"] == last["metrics"]["near/loss"]


def test_streamed_sets_are_scanned_apart(train, tmp_path):
    paths = {}
    for name, rows in {"train": ROWS, "near": NEAR, "flipped": FLIPPED}.items():
        paths[name] = str(tmp_path / f"{name}.parquet")
        pq.write_table(pa.table({"x": list(rows["x"]), "y": rows["y"]}), paths[name])
    data = {"train": paths.pop("train"), "eval": paths, "stream": True}
    result = train(model, data).wait()
    for name, rows in {"near": NEAR, "flipped": FLIPPED}.items():
        loss, _ = result.load_model().evaluate(rows["x"], rows["y"], verbose=0)
        assert result.metrics["eval"][f"{name}/loss"] == pytest.approx(loss, 1e-5)
    job = orch.Job(model=model, data=data | {"label": "y"}, train={"steps": 1})
    rows = {key: each["rows"] for key, each in job.stats().items()}
    assert rows == {"train": 40, "eval.near": 25, "eval.flipped": 15}


def test_an_evaluation_goes_on_within_its_second_set():
    from workers.comm.communicator import LocalCommunicator

    def totals(evaluation):
        def score(steps, scale):
            for step in steps:
                asked.append((scale, step))
                yield 1, [np.array([scale * (step + 1.0)])]

        group = LocalCommunicator(2)
        return [evaluation.total(group, 2, 4, 1, lambda s, i=i: score(s, 10**i), i) for i in (0, 1)]

    asked = []
    broken = Evaluation(interrupted=lambda: len(asked) > 5)
    assert totals(broken) == [10, None]
    asked = []
    assert totals(Evaluation(scored=broken._scored)) == [10, 100]
    assert asked == [(10, 1), (10, 2), (10, 3)]


@pytest.mark.parametrize(
    ("sets", "message"),
    [({"a/b": NEAR}, "data.eval.a/b: this should be a set's name"),
     ({"a": "missing.csv"}, "data.eval.a: .*missing.csv"),
     ({"a": NEAR, "b": {"x": X}}, "data.eval.b: .*'y'")],
)  # fmt: skip
def test_a_bad_set_is_named(sets, message):
    with pytest.raises(JobError, match=message):
        data = {"train": ROWS, "eval": sets, "label": "y"}
        orch.Job(model=model, data=data, train={"steps": 1}).validate()


def test_a_watched_metric_must_name_a_set():
    data = {"train": ROWS, "eval": {"a": NEAR, "b": FLIPPED}, "label": "y"}
    with pytest.raises(JobError, match=r"checkpoint\.best: .* begin this with a/ or b/"):
        orch.Job(model=model, data=data, train={"steps": 1}, checkpoint={"best": "loss"})
