"""Columns as people have them: text, gaps, lists and images; and how rows are split and drawn."""

import io
import json
from collections import Counter

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image
from pyarrow import parquet

import orchestrator as orch
from orchestrator.runtime.inference import perform
from tests.support.commands import events_of
from tests.support.inline import ROWS, X, assert_close, fitted, linear, weights_of

IN_ORDER = {"shuffle": False}
PETS = np.array(["cat", "dog", "eel", "dog"] * 10)


def classifier(*middle, shape=(3,), dtype=None, loss="sparse_categorical_crossentropy"):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *middle, layers.Dense(3, "softmax")])
    model.compile("sgd", loss, metrics=["accuracy"])
    return model


def infer(run, purpose, output, rows=None):
    request = {"purpose": purpose, "output": str(output), "workers": 1, "address": None}
    request |= {"scratch": "", "rows": rows and [str(rows)], "keep": []}
    return perform(run.folder, run.folder.checkpoints.choose(None, []), request)


def seen(train, tmp_path, data, build=lambda: linear(), **settings):
    """The batches of `n` that the transform is given, to train on and to score."""
    log = tmp_path / "seen"

    def watch(batch, rng, training):
        with open(log, "a") as file:
            file.write(json.dumps([training, batch["n"].tolist()]) + "\n")
        return batch

    def mark():
        return keras.callbacks.LambdaCallback(on_train_begin=lambda _: log.write_text(""))

    run = train(
        build,
        data | {"transform": watch, "features": "x"},
        {"callbacks": mark, "shards": 1} | settings.pop("train_", {}),
        **settings,
    )
    run.wait()
    batches = list(map(json.loads, log.read_text().splitlines()))
    return [[rows for training, rows in batches if training == wanted] for wanted in (True, False)]


def test_text_labels_and_class_weights_train_as_in_fit_and_predict_gives_their_names(
    train, tmp_path
):
    parquet.write_table(pa.table({"x": X.tolist(), "y": PETS}), rows := tmp_path / "rows.parquet")
    run = train(
        lambda: classifier(), IN_ORDER | {"train": rows, "class_weight": {"eel": 5}}, {"epochs": 2}
    )
    ids = np.unique(PETS, return_inverse=True)[1]
    oracle = fitted(classifier, X, ids, epochs=2, class_weight={0: 1, 1: 1, 2: 5})
    assert_close(weights_of(run), oracle.get_weights())
    infer(run, "predict", tmp_path / "out.parquet", rows)
    named = parquet.read_table(tmp_path / "out.parquet")["class"].to_pylist()
    assert named == np.unique(PETS)[np.argmax(oracle(X), 1)].tolist()
    infer(run, "export", tmp_path / "m.keras")
    assert json.loads((tmp_path / "m.columns.json").read_text())["classes"] == {
        "y": ["cat", "dog", "eel"]
    }


def test_balanced_weights_and_one_hot_labels_follow_the_counts_and_the_loss(train):
    def build():
        return classifier(loss="categorical_crossentropy")

    run = train(
        build, IN_ORDER | {"train": {"x": X, "y": PETS}, "class_weight": "balanced"}, {"epochs": 1}
    )
    hot = np.eye(3)[np.unique(PETS, return_inverse=True)[1]]
    weights = np.where(PETS == "dog", 40 / 3 / 20, 40 / 3 / 10)
    assert_close(weights_of(run), fitted(build, X, hot, sample_weight=weights).get_weights())


@pytest.mark.parametrize("dtypes", [{"id": "category"}, {"id": "one_hot"}])
def test_007_and_7_are_two_categories(train, tmp_path, dtypes):
    (tmp_path / "rows.csv").write_text("id,y\n" + "007,1\n7,-1\n" * 10)

    def build(data):
        assert data.vocabularies["id"] == ["007", "7"]
        if dtypes["id"] == "one_hot":
            return linear(shape=(2,), optimizer=keras.optimizers.SGD(0.4))
        return linear(
            layers.Embedding(3, 4),
            layers.Flatten(),
            shape=(1,),
            optimizer=keras.optimizers.SGD(0.4),
        )

    run = train(build, {"train": tmp_path / "rows.csv", "dtypes": dtypes}, {"steps": 40})
    infer(run, "predict", tmp_path / "out.parquet", tmp_path / "rows.csv")
    predicted = parquet.read_table(tmp_path / "out.parquet")["prediction"].to_pylist()
    assert predicted[:2] == pytest.approx([1, -1], abs=0.01)


@pytest.mark.parametrize(("rule", "filled"), [("mean", 3), ("zero", 0), (-1, -1), ("drop", None)])
def test_an_empty_cell_and_na_follow_the_stated_rule(train, tmp_path, rule, filled):
    (tmp_path / "rows.csv").write_text("a,note,y\n1,x,1\n,x,2\nNA,,3\n5,x,4\n")
    data = IN_ORDER | {"train": tmp_path / "rows.csv", "missing": rule, "exclude": "note"}
    run = train(lambda: linear(shape=(1,)), data, {"epochs": 2})
    x, y = ([1, 5], [1, 4]) if filled is None else ([1, filled, filled, 5], [1, 2, 3, 4])
    oracle = fitted(
        lambda: linear(shape=(1,)), np.array(x, "f")[:, None], np.array(y, "f"), epochs=2
    )
    assert_close(weights_of(run), oracle.get_weights())
    assert len(events_of(run, "warning")) == (rule == "drop")


@pytest.mark.parametrize(
    ("held_out", "data", "message"),
    [
        (
            "1,cat\n2,owl\n",
            {},
            r"eval.csv, row 2, holds 'owl', but no training row has that in column 'y'",
        ),
        ("1,cat\n2,\n", {"missing": "mean"}, "eval.csv, row 2: column 'y' has a missing value"),
        ("1,cat\n2O,cat\n", {}, "column 'a' must hold numbers, but .*eval.csv, row 2, holds '2O'"),
        ("1,cat\n1.5,cat\n", {"dtypes": {"a": "int"}}, "eval.csv, row 2: column 'a' must be int"),
        ("1,cat\n", {"class_weight": {"cta": 2}}, "no row has the class 'cta'. Did you mean 'cat'"),
        ("1,cat\n", {"balance": {"cat": 2}}, "These have none: dog"),
    ],
)
def test_a_bad_cell_is_named_by_file_row_and_column(train, tmp_path, held_out, data, message):
    (tmp_path / "train.csv").write_text("a,y\n1,cat\n2,dog\n")
    (tmp_path / "eval.csv").write_text(f"a,y\n{held_out}")
    data |= {"train": tmp_path / "train.csv", "eval": tmp_path / "eval.csv"}
    with pytest.raises(orch.JobError, match=message):
        train(lambda: classifier(shape=(1,)), data).wait()


def test_lists_are_padded_and_masked_as_for_fit(train):
    def build():
        return classifier(layers.Embedding(9, 4, mask_zero=True), shape=(None,), dtype="int32")

    ids = [list(range(1, 2 + row % 5)) for row in range(40)]
    tags = [[each % 3 for each in row] for row in ids]
    run = train(build, IN_ORDER | {"train": {"ids": ids, "y": tags}}, {"epochs": 1})
    x, y = (keras.utils.pad_sequences(each, padding="post") for each in (ids, tags))
    assert_close(weights_of(run), fitted(build, x, y).get_weights())
    assert not events_of(run, "warning")
    bare = train(lambda: linear(shape=(5,)), {"train": {"ids": ids, "y": ROWS["y"]}})
    assert "doesn't mask them" in events_of(bare, "warning")[0]["message"]


@pytest.mark.filterwarnings("error:Skipping variable")
def test_normalizing_reaches_training_predict_and_both_exports(train, tmp_path):
    raw = X * [1, 10, 100] + [5, 0, -300]
    raw[3, 1] = np.nan
    parquet.write_table(
        pa.table({**dict(zip("abc", raw.T, strict=True)), "y": ROWS["y"]}),
        rows := tmp_path / "r.parquet",
    )
    run = train(
        lambda: linear(optimizer="adam"),
        IN_ORDER | {"train": rows, "normalize": True, "missing": "mean"},
        {"epochs": 2},
    )
    scaled = np.nan_to_num((raw - np.nanmean(raw, 0)) / np.nanstd(raw, 0))
    wanted = fitted(lambda: linear(optimizer="adam"), scaled, ROWS["y"], epochs=2)(scaled).numpy()
    infer(run, "predict", tmp_path / "out.parquet", rows)
    infer(run, "export", tmp_path / "served")
    loaded = keras.saving.load_model(f"{run.output}/model.keras")
    served = tf.saved_model.load(tmp_path / "served")
    predicted = parquet.read_table(tmp_path / "out.parquet")["prediction"].to_numpy()[:, None]
    assert_close([predicted, loaded(raw), served.serve(raw.astype("f"))], [wanted] * 3, 1e-4)
    assert loaded.optimizer.iterations == 8


def test_stats_agree_with_numpy(tmp_path):
    (tmp_path / "rows.csv").write_text("a,pet,y\n1,cat,0\nNA,dog,1\n4,,1\n7,dog,1\n")
    data = {"train": tmp_path / "rows.csv", "label": "y"}
    found = orch.Job(model=linear, data=data, train={"steps": 1}).stats()["train"]
    a, pet, y = found["columns"].values()
    assert (found["rows"], a["missing"], a["mean"], a["std"]) == (
        4,
        1,
        4,
        pytest.approx(np.std([1, 4, 7])),
    )
    assert (pet["type"], pet["missing"], pet["commonest"]) == ("text", 1, {"dog": 2, "cat": 1})
    assert y["classes"] == {"0": 1, "1": 3}


NUMBERED = {
    "x": np.ones((200, 3)),
    "y": np.arange(200) % 10 == 0,
    "n": np.arange(200),
    "who": np.arange(200) // 8,
}


def test_splits_keep_the_classes_shares_or_whole_groups_and_scoring_may_be_capped(train, tmp_path):
    data, once = {"train": NUMBERED, "eval_fraction": 0.25}, {"epochs": 1}
    _, held = seen(train, tmp_path, data | {"stratify": True}, train_=once)
    assert Counter(n % 10 == 0 for rows in held for n in rows) == {True: 5, False: 45}
    _, held = seen(train, tmp_path, data | {"group": "who"}, train_=once)
    assert list(Counter(n // 8 for rows in held for n in rows).values()) == [8] * 6
    run = train(data=data | {"features": "x"}, eval={"max_rows": 12})
    assert events_of(run, "eval")[-1]["rows"] == 12


def test_balancing_follows_its_schedule_and_goes_through_each_class_in_turn(train, tmp_path):
    rows = NUMBERED | {"y": NUMBERED["y"] * 1}
    shares = {0: 1, 1: {"decay": "piecewise", "points": [[0, 1], [20, 1], [21, 0.25]]}}
    batches, _ = seen(train, tmp_path, {"train": rows, "balance": shares}, train_={"steps": 30})
    rare = [[n for n in batch if n % 10 == 0] for batch in batches[-26:]]
    assert [len(each) for each in rare[:10] + rare[-8:]] == [5] * 10 + [2] * 8
    assert sorted(n for each in rare[:4] for n in each) == list(range(0, 200, 10))


def picture(level, kind="PNG"):
    Image.new("RGB", (6, 4), (level,) * 3).save(data := io.BytesIO(), kind)
    return data.getvalue()


def viewer():
    return classifier(layers.Rescaling(1 / 255), layers.Flatten(), shape=(2, 3, 1))


@pytest.mark.slow
def test_images_train_alike_from_folders_paths_bytes_records_and_a_dataset(train, tmp_path):
    names = [f"{pet}/{row}.png" for pet in ("cat", "dog", "eel") for row in range(4)]
    labels, blobs = [name[:3] for name in names], [picture(20 * row) for row in range(12)]
    with tf.io.TFRecordWriter(str(tmp_path / "rows.tfrecord")) as records:
        for name, label, blob in zip(names, labels, blobs, strict=True):
            (tmp_path / "pets" / label).mkdir(parents=True, exist_ok=True)
            (tmp_path / "pets" / name).write_bytes(blob)
            features = {
                k: {"bytes_list": {"value": [v]}}
                for k, v in [("image", blob), ("label", label.encode())]
            }
            records.write(tf.train.Example(features={"feature": features}).SerializeToString())
    (tmp_path / "pets/cat/.DS_Store").write_bytes(b"junk")
    (tmp_path / "rows.csv").write_text(
        "image,label\n" + "".join(f"pets/{n},{n[:3]}\n" for n in names)
    )
    parquet.write_table(pa.table({"image": blobs, "label": labels}), tmp_path / "rows.parquet")

    def dataset():
        return tf.data.Dataset.from_tensor_slices({"image": blobs, "label": labels}).batch(5)

    data = IN_ORDER | {"label": "label", "image": {"size": [2, 3], "channels": 1}}
    sources = [
        *(tmp_path / name for name in ("pets", "rows.csv", "rows.parquet", "rows.tfrecord")),
        dataset,
    ]
    runs = [train(viewer, data | {"train": source}, {"epochs": 1}) for source in sources]
    assert len({run.wait().weights_sha256 for run in runs}) == 1
    pixels = np.arange(0, 240, 20.0).repeat(6).reshape(12, 2, 3, 1)
    assert_close(weights_of(runs[0]), fitted(viewer, pixels, np.arange(12) // 4).get_weights())

    (tmp_path / "pets/dog/1.png").write_bytes(blobs[0][:45])
    for source in sources[:2]:
        with pytest.raises(
            orch.JobError, match=r"row 6: .*pets/dog/1.png, which is a corrupt image"
        ):
            train(viewer, data | {"train": source}).wait()


def test_a_dataset_is_taken_as_fit_takes_it_unless_it_never_ends(train):
    def rows():
        return tf.data.Dataset.from_tensor_slices((X, ROWS["y"]))

    sources = ROWS, rows, rows().batch(7).prefetch(1)
    assert len({train(data={"train": source}).wait().weights_sha256 for source in sources}) == 1
    with pytest.raises(orch.JobError, match="never ends"):
        train(
            data={"train": lambda: rows().repeat().filter(lambda x, y: y > 0)}, train={"epochs": 1}
        ).wait()


def test_outputs_that_are_images_are_saved_and_shown_with_histograms_and_a_trace(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def build():
        model = keras.Sequential(
            [keras.Input((4, 4, 1)), layers.Conv2D(1, 1, activation="sigmoid", name="c")]
        )
        model.compile("sgd", "mse")
        return model

    images = np.random.default_rng(0).random((12, 4, 4, 1), "f")
    np.savez(rows := tmp_path / "rows.npz", x=images, y=images)
    shown = {"histograms": True, "images": 2, "every": 3}
    run = train(build, {"train": rows}, tensorboard=shown, profile={"steps": [3, 3]})
    infer(run, "predict", tmp_path / "drawn", rows)
    drawn = [np.asarray(Image.open(path)) for path in sorted((tmp_path / "drawn").iterdir())]
    assert_close([drawn], [np.round(255 * run.wait().load_model()(images).numpy()[..., 0])], 0)

    board = EventAccumulator(
        f"{run.output}/tensorboard/train", {"histograms": 0, "images": 0}
    ).Reload()
    last = board.Histograms("weights/sequential/c/kernel")[-1]
    assert (last.step, last.histogram_value.sum) == (6, pytest.approx(weights_of(run)[0].sum()))
    assert [each.step for each in board.Histograms("gradients/sequential/c/bias")] == [3, 6]
    assert [each.step for each in board.Images("output_0/1")] == [3, 6]
    (trace,) = (tmp_path / "run/tensorboard/profile/plugins/profile/steps-3-3").glob("*.xplane.pb")
    assert b"Conv2D" in trace.read_bytes()
    status = run.status()
    assert status["step_time"]["compute"] > 0 == status["step_time"]["exchange"]
    assert status["peak_memory"] > 1e8


def test_each_output_reads_its_text_label_by_its_own_loss(train, tmp_path):
    def build():
        x = keras.Input((3,))
        outputs = [layers.Dense(3, name="pet")(x), layers.Dense(1, "sigmoid", name="big")(x)]
        model = keras.Model(x, outputs)
        pet = keras.losses.CategoricalCrossentropy(from_logits=True)
        model.compile("sgd", {"pet": pet, "big": "binary_crossentropy"})
        return model

    rows = {"x": X, "pet": PETS, "big": np.where(ROWS["y"] > 0, "yes", "no")}
    run = train(build, {"train": rows, "label": ["pet", "big"]})
    np.savez(tmp_path / "new.npz", x=X)
    infer(run, "predict", tmp_path / "out.parquet", tmp_path / "new.npz")
    found = parquet.read_table(tmp_path / "out.parquet").to_pydict()
    assert found["big_class"] == np.where(np.ravel(found["big"]) > 0.5, "yes", "no").tolist()
    assert {*found["pet_class"]} <= {*PETS}


def test_amounts_that_were_read_as_text_are_not_taken_for_classes(train):
    prices = np.array([f"${n}" for n in range(40)])
    with pytest.raises(orch.JobError, match=r"'y' must hold numbers, but .*row 1.*\$0"):
        train(data={"train": {"x": X, "y": prices}}).wait()


def test_a_few_new_rows_get_the_training_rows_types(train, tmp_path):
    def build():
        code = keras.Input((1,), dtype="string", name="code")
        items = keras.Input((None,), dtype="int32", name="items")
        ids = layers.StringLookup(vocabulary=["007", "A1", ""], output_mode="one_hot")(code)
        both = layers.Concatenate()([ids, layers.CategoryEncoding(3, "count")(items)])
        (model := keras.Model({"code": code, "items": items}, layers.Dense(1)(both))).compile(
            "sgd", "mse"
        )
        return model

    rows = {"code": ["007", "A1"] * 20, "items": [[1], [1, 2]] * 20, "y": ROWS["y"]}
    run = train(build, {"train": rows, "missing": "zero"})
    (new := tmp_path / "new.jsonl").write_text('{"code": null, "items": []}')
    infer(run, "predict", tmp_path / "out.parquet", new)
    wanted = run.wait().load_model()({"code": tf.constant([[""]]), "items": tf.constant([[0, 0]])})
    assert_close(
        [parquet.read_table(tmp_path / "out.parquet")["prediction"].to_pylist()[0]], wanted[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "profile, traces",
    [({"every": 3}, ["3-3", "6-6"]), ({"steps": [1, 2], "every": 2}, ["1-2", "3-4", "5-6"])],
)
def test_a_trace_is_taken_every_so_many_steps(train, tmp_path, profile, traces):
    train(profile=profile).wait()
    found = sorted((tmp_path / "run/tensorboard/profile/plugins/profile").glob("*/*.xplane.pb"))
    assert [path.parent.name for path in found] == [f"steps-{each}" for each in traces]
    assert all(b"MatMul" in path.read_bytes() for path in found)
