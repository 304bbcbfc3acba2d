"""Whole runs with `data.stream`. The oracle is the same job on prepared rows, or PyArrow."""

import json
import os

import keras
import numpy as np
import pyarrow as pa
import pytest
from keras import layers
from pyarrow import csv, parquet

import orchestrator as orch
from orchestrator.api.compatibility import resumed
from orchestrator.errors import JobError
from tests.support.batches import taking, task_of, warnings_of
from tests.support.commands import events_of
from tests.support.inline import assert_close, linear, weights_of
from tests.support.streams import (
    column_of,
    feed_of,
    flat,
    picture,
    rows,
    setup_for,
    sources_of,
    write,
)

pytest_plugins = ["tests.support.streams"]
pytestmark = pytest.mark.usefixtures("small_groups")


def messages(run, event="warning"):
    return " ".join(each["message"] for each in events_of(run, event))


def summary_of(run):
    return json.loads(run.folder.summary()["summary.json"])


def wide():
    return linear(shape=(16,))


def visits(count=360):
    """The last class and the last town are in one row, which the sample lacks."""
    random = np.random.default_rng(0)
    towns = [*random.choice(["Ayr", "Bath", "Cork"], count - 1), "Derby"]
    kinds = [*random.choice(["cat", "dog"], count - 1, p=[0.8, 0.2]), "eel"]
    return pa.table({"age": random.normal(50, 10, count), "town": towns, "kind": kinds})


def classifier(data):
    inputs = {
        "age": keras.Input((1,), name="age"),
        "town": keras.Input((), dtype="int32", name="town"),
    }
    towns = layers.Embedding(len(data.vocabularies["town"]) + 1, 2)(inputs["town"])
    scores = layers.Dense(len(data.classes["kind"]), "softmax")(
        layers.Concatenate()([inputs["age"] / 50, towns])
    )
    model = keras.Model(inputs, scores)
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def test_text_and_class_weights_give_the_bits_and_scores_of_prepared_rows(train, tmp_path):
    data = {"train": write(tmp_path / "rows", visits()), "label": "kind", "shuffle": False}
    data |= {"eval": write(tmp_path / "eval", visits(90)), "class_weight": "balanced"}
    streamed, prepared = (
        train(classifier, data | {"stream": stream}, {"epochs": 1}) for stream in (True, False)
    )
    assert_close(weights_of(streamed), weights_of(prepared), 0)
    assert events_of(streamed, "eval")[-1]["metrics"] == events_of(prepared, "eval")[-1]["metrics"]
    assert summary_of(streamed)["vocabularies"]["town"] == ["Ayr", "Bath", "Cork", "Derby"]
    assert "from 32 rows of 8 row groups" in messages(streamed, "note")
    assert not messages(streamed)


@pytest.mark.slow
def test_a_paused_run_goes_on_to_the_same_bits_and_predicts_in_order(train, tmp_path):
    folder = write(tmp_path / "rows", rows())
    data = {"train": folder, "label": "label", "features": "x", "stream": True}
    data |= {"normalize": True, "eval_fraction": 0.2}
    whole, paused = (train(wide, data, {"epochs": 2}, pauses) for pauses in ((), (17,)))
    assert_close(weights_of(whole), weights_of(paused), 0)
    assert events_of(whole, "eval")[-1]["rows"] == 72
    assert "the stream looks sorted by 'label'" in messages(whole)
    assert "288 rows in 18 row groups. Each batch is drawn from 4" in messages(whole, "note")

    x = np.float32(rows()["x"].to_pylist())
    whole.predict(folder, tmp_path / "out.parquet", keep=["id"])
    found = parquet.read_table(tmp_path / "out.parquet")
    assert found["id"].to_pylist() == list(range(360))
    expected = whole.wait().load_model()(x)
    np.testing.assert_allclose(np.ravel(found[-1].to_pylist()), np.ravel(expected), 1e-4, 1e-5)
    assert whole.evaluate()["metrics"] == events_of(whole, "eval")[-1]["metrics"]

    os.utime(folder / "part-1.parquet", (1, 1))
    with pytest.raises(JobError, match=r"part-1\.parquet has changed"):
        resumed(paused.folder, {"train.epochs": 3})


@pytest.mark.parametrize(("is_sorted", "groups"), [(False, 64), (True, 200)])
def test_held_out_rows_are_not_trained_on_and_span_sorted_data(tmp_path, is_sorted, groups):
    table = rows(2000, 1)
    if not is_sorted:
        table = table.set_column(1, "label", [np.random.default_rng(0).integers(4, size=2000)])
    folder = write(tmp_path / "rows", table, group_rows=10)
    setup = setup_for(folder, eval_fraction=0.1, label="label")
    sources = sources_of(setup)
    kept = flat(column_of(feed_of(setup, sources.train)))
    held = flat(column_of(feed_of(setup, sources.held_out, training=False)))
    assert len(held) == 200 and sorted(kept + held) == list(range(2000))
    assert len({row // 10 for row in held}) == groups and np.ptp(held) > 1900
    sample = sources.train.sample
    assert set(sample.load(range(len(sample.counts)))["id"].tolist()) < set(kept)


def test_a_column_that_the_sample_lacks_gets_a_warning_and_long_categories_are_counted(tmp_path):
    columns = {
        "late": [None] * 359 + [300.0],
        "kind": ["long " * 20 + str(n // 359) for n in range(360)],
    }
    folder = write(tmp_path / "rows", pa.table(columns))
    build = taking(late="float32", kind="int32")
    task = task_of(build, folder, stream=True, missing="mean", normalize=["late"])
    assert "sample has one value or none in 'late'" in " ".join(warnings_of(task))
    assert len(task._data.summary.vocabularies["kind"]) == 2


def test_rows_to_evaluate_on_are_prepared_if_they_cant_be_streamed(train, tmp_path):
    csv.write_csv(visits(50), tmp_path / "eval.csv")
    data = {"train": write(tmp_path / "rows", visits()), "label": "kind", "stream": True}
    run = train(classifier, data | {"eval": tmp_path / "eval.csv"})
    assert events_of(run, "eval")[-1]["rows"] == 50
    assert resumed(run.folder, {"data.cache_limit": "5MB"}).data.cache_limit == 5_000_000


def test_an_unknown_class_anywhere_in_the_evaluation_is_refused_at_once(train, tmp_path):
    table = pa.concat_tables([visits(200), visits(1).set_column(2, "kind", [["fox"]])])
    data = {"train": write(tmp_path / "rows", visits()), "eval": write(tmp_path / "eval", table)}
    run = train(classifier, data | {"label": "kind", "stream": True})
    with pytest.raises(JobError, match=r"part-1\.parquet, row 81, holds 'fox'"):
        run.wait()
    assert not events_of(run, "step")


def test_images_are_decoded_as_when_prepared_and_a_corrupt_one_is_named(train, tmp_path):
    def pixels():
        return linear(layers.Rescaling(1 / 255), layers.Flatten(), shape=(4, 4, 3))

    table = {"image": [picture(n, "JPEG") for n in range(200)], "y": np.arange(200) / 200}
    data = {"train": write(tmp_path / "rows", pa.table(table)), "image": {"size": 4}}
    streamed, prepared = (
        train(pixels, data | {"stream": stream, "shuffle": False}, {"epochs": 1})
        for stream in (True, False)
    )
    assert_close(weights_of(streamed), weights_of(prepared), 0)
    table["image"][199] = b"not an image"
    write(tmp_path / "rows", pa.table(table))
    with pytest.raises(JobError, match=r"part-1\.parquet, row 80: .*corrupt image"):
        train(pixels, data | {"stream": True}, {"epochs": 1}).wait()


def test_lists_need_a_length_and_a_value_that_doesnt_fit_is_located(train, tmp_path):
    def tokens():
        inputs = keras.Input((None,), dtype="int32")
        pooled = layers.GlobalAveragePooling1D()(layers.Embedding(9, 2, mask_zero=True)(inputs))
        model = keras.Model(inputs, layers.Dense(1)(pooled))
        model.compile("sgd", "mse")
        return model

    table = {"ids": [[1 + n % 8] * (1 + n // 90) for n in range(360)], "y": np.arange(360) / 360}
    data = {"train": write(tmp_path / "rows", pa.table(table)), "shuffle": False}
    with pytest.raises(JobError, match=r"data.max_length: \{ids: LENGTH\}"):
        train(tokens, data | {"stream": True}).wait()
    data["max_length"] = 3
    streamed, prepared = (train(tokens, data | {"stream": s}, {"epochs": 1}) for s in (True, False))
    assert_close(weights_of(streamed), weights_of(prepared), 0)
    table["ids"][359] = [2**40]
    write(tmp_path / "rows", pa.table(table))
    with pytest.raises(JobError, match=r"part-2\.parquet, row 120, holds 1099511627776"):
        train(tokens, data | {"stream": True}, {"epochs": 1}).wait()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"balance": True}, "data.balance: this draws single rows"),
        ({"eval_fraction": 0.1, "stratify": True}, "data.stratify: this needs a pass"),
        ({"eval_fraction": 0.1, "group": "id"}, "data.group: this needs a pass"),
        ({"missing": {"x": "drop"}}, "data.missing: .*none can be dropped"),
        ({"train": {"x": [1], "label": [1]}}, "data.train: only files can be streamed"),
        ({"train": "rows.csv"}, r"data.train: .*rows\.csv can only be read from its start"),
        ({"stream": False, "cache_limit": "1GB"}, "data.cache_limit: this limits"),
    ],
)
def test_what_a_stream_cant_do_is_refused_with_the_reason(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("x,label\n1,2\n")
    data = {"train": write(tmp_path / "rows", rows()), "label": "label", "stream": True} | settings
    with pytest.raises(JobError, match=message):
        orch.Job(model="mlp", data=data, train={"epochs": 1}).validate()


def test_a_table_of_images_paths_is_refused(tmp_path):
    folder = write(tmp_path / "rows", pa.table({"file": ["a.png"], "label": [1]}))
    with pytest.raises(JobError, match="holds the paths of images"):
        setup_for(folder, label="label", image={"size": 4})
