"""A value reaches the model as it is in the file, or is refused with its file, row and column."""

import datetime
import json

import keras
import numpy as np
import pyarrow as pa
import pytest
from keras import layers
from pyarrow import parquet

import orchestrator as orch
from orchestrator.errors import JobError
from tests.inline.test_columns import infer
from tests.inline.test_unlike_fit import task as task_with_preprocessor
from tests.support.batches import given, inputs_of, taking, task_of, warnings_of
from tests.support.commands import events_of
from tests.support.inline import linear
from workers.data import blocks
from workers.data.summary import Summary
from workers.tasks import supervised_data as training_rows

ID, HASH = 1_500_000_000_000_000_001, 2**63 + 2**62 + 1
RELEASED = {"run_format": 1}


@pytest.fixture
def file(tmp_path):
    """Writes some columns to a new Parquet file."""

    def write(**columns):
        path = tmp_path / f"rows{len(list(tmp_path.glob('rows*')))}.parquet"
        parquet.write_table(pa.table(columns), path)
        return path

    return write


def embedding(size, dtype="int32"):
    def build():
        ids = keras.Input((), dtype=dtype, name="n")
        model = keras.Model({"n": ids}, layers.Embedding(size, 1)(layers.Reshape(())(ids)))
        model.compile("sgd", "mse")
        return model

    return build


# Large integers


@pytest.mark.parametrize("block_bytes", [8, 1 << 20])
def test_ids_stay_exact_across_files_of_other_types_and_gaps(file, monkeypatch, block_bytes):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
    parts = [[1, ID], pa.array([HASH, None], pa.uint64()), [None, None], [2.0, None]]
    found = inputs_of(taking(n="int64"), [file(n=part) for part in parts], missing=-1)
    assert found["n"] == [1, ID, HASH - 2**64, -1, -1, -1, 2, -1]


def test_ids_side_by_side_in_one_input_stay_exact(file):
    rows = file(a=[ID, None], b=pa.array([HASH, 1], pa.uint64()), c=[2.0, 3.0])
    found = inputs_of(taking(x=("int64", (3,))), rows, missing="zero")
    assert found["x"] == [[ID, HASH - 2**64, 2], [0, 1, 3]]


@pytest.mark.parametrize(
    "ids", [[HASH, 1, None], np.ma.array([HASH, 1, 5], np.uint64, mask=[False, False, True])]
)
def test_ids_that_a_program_holds_stay_exact(ids):
    assert inputs_of(taking(n="uint64"), {"n": ids}, missing="zero")["n"] == [HASH, 1, 0]


def test_a_transform_gets_large_integers_with_none_and_small_ones_with_nan(file):
    seen = []

    def watch(batch, rng, training):
        seen.append(batch)
        return batch

    rows = file(x=[1.0, 2.0], large=[ID, None], small=[3, None])
    inputs_of(taking(x="float32"), rows, transform=watch, features="x")
    assert seen[-1]["large"].tolist() == [ID, None]
    np.testing.assert_array_equal(seen[-1]["small"], np.array([3, np.nan]), strict=True)


def test_a_transform_gets_large_amounts_with_nan_if_they_are_declared_float(file):
    def scale(batch, rng, training):
        return {"n": np.nan_to_num(batch["n"] / 2**60)}

    data = {"missing": "keep", "dtypes": {"n": "float"}, "transform": scale}
    assert inputs_of(taking(n="float32"), file(n=[2**61, None]), **data)["n"] == [2, 0]


def test_a_model_with_no_stated_input_gets_declared_ids_with_gaps_as_integers(file):
    def build():
        model = keras.Sequential([layers.Hashing(9), layers.Embedding(9, 1)])
        model.compile("sgd", "mse")
        return model

    rows = file(n=[2**24 + 1, None], y=[0.0, 1.0])
    task = task_of(build, rows, label="y", missing="zero", dtypes={"n": "int"})
    assert given(task)[0].ravel().tolist() == [2**24 + 1, 0]


def test_large_ids_group_rows_and_name_classes_exactly(file):
    who = pa.array([None, *(HASH + row // 2 for row in range(19))], pa.uint64())
    labels = pa.array([HASH + row % 2 for row in range(20)], pa.uint64())
    data = {"features": "who", "label": "y", "missing": "zero", "class_weight": "balanced"}
    task = task_of(
        taking(who="uint64"), file(who=who, y=labels), group="who", eval_fraction=0.3, **data
    )
    kept, held = (set(given(task, feed)[0]["who"].tolist()) for feed in (None, task._held_out[""]))
    assert not kept & held and len(kept | held) == 11
    assert task._data.summary.classes["y"] == [HASH, HASH + 1]


def test_stats_give_the_ends_of_large_ids_exactly(file):
    rows = file(n=[ID, None, ID + 2], flag=[True, None, False], y=[0, 1, 1])
    job = orch.Job(model=linear, data={"train": rows, "label": "y"}, train={"steps": 1})
    ids, flags, _ = job.stats()["train"]["columns"].values()
    assert (ids["type"], ids["min"], ids["max"], ids["missing"]) == ("int", ID, ID + 2, 1)
    assert (flags["mean"], flags["missing"]) == (0.5, 1)


@pytest.mark.slow
def test_evaluation_and_predict_get_the_exact_ids(train, file, tmp_path):
    def build():
        user = keras.Input((1,), dtype="int64", name="user")
        digits = keras.ops.cast(keras.ops.mod(user, 1000), "float32")
        model = keras.Model(user, layers.Dense(1, kernel_initializer="ones")(digits))
        model.compile(keras.optimizers.SGD(0.0), "mae")
        return model

    digits = [*range(1, 20), 0]
    rows = file(user=[*range(ID, ID + 19), None], y=digits)
    run = train(build, {"train": rows, "eval": rows, "missing": "zero"}, {"steps": 1})
    assert events_of(run, "eval")[-1]["metrics"]["loss"] == 0
    infer(run, "predict", tmp_path / "out.parquet", rows)
    assert parquet.read_table(tmp_path / "out.parquet")["prediction"].to_pylist() == digits


def test_a_released_run_keeps_its_rounded_and_wrapped_values_and_is_warned(file):
    rows = [file(n=[ID, ID], small=[1, 300]), file(n=[1, None], small=[2, 3])]
    task = task_of(taking(n="int64", small="uint8"), rows, setup=RELEASED, missing="zero")
    x, _, _ = given(task)
    assert x["n"].tolist() == [int(float(ID))] * 2 + [1, 0]
    assert x["small"].tolist() == [1, 300 - 256, 2, 3]
    assert ["as when it began" in warning for warning in warnings_of(task)] == [True, True]


# Values that don't fit


@pytest.mark.parametrize(
    ("dtype", "usual", "odd", "advice"),
    [
        ("int32", 1, 2**31, "range is -2,147,483,648 to 2,147,483,647"),
        ("uint8", 1, -1, "range is 0 to 255"),
        ("int32", np.uint32(1), np.uint32(2**31), "range is"),
        ("int64", 1.0, 2.5, "round the column"),
        ("int64", 1.0, 1.5e18, "lost its last digits"),
        ("int64", 1.0, float("inf"), "range is"),
        ("int32", 1.0, float("nan"), "data.missing"),
        ("float32", 1.0, 1e39, "too large"),
        ("float16", 1, 70_000, "too large"),
        ("int32", [1], [1, 2**31], "range is"),
        ("int32", "1", "4000000000", "range is"),
    ],
)
@pytest.mark.parametrize("transform", [None, lambda batch, rng, training: batch])
def test_a_value_that_does_not_fit_is_refused(file, dtype, usual, odd, advice, transform):
    build = taking(n=(dtype, (2,) if isinstance(odd, list) else ()))
    rows = [file(n=[usual] * 30), file(n=[usual, usual, odd])]
    with pytest.raises(JobError, match=f"'n'.* {dtype}, but .*rows1.parquet, row 3, .*{advice}"):
        inputs_of(build, rows, transform=transform)


def test_it_is_refused_before_the_first_step_and_in_other_rows_too(file, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 8)
    good, bad = file(n=[1] * 9), file(n=[1] * 199 + [300])
    build, message = taking(n="uint8"), "rows1.parquet, row 200, holds 300"
    with pytest.raises(JobError, match=message):
        _ = task_of(build, bad).feed
    with pytest.raises(JobError, match=message):
        _ = task_of(build, good, eval=str(bad))._held_out[""]
    with pytest.raises(JobError, match=message):
        task_of(build, good, setup={"purpose": "predict", "rows": [str(bad)]}).info()


def test_a_label_that_overflows_is_refused(file):
    with pytest.raises(JobError, match=r"'y'.*row 2, holds 1e\+300"):
        given(task_of(lambda: linear(shape=(1,)), file(x=[1, 2], y=[1, 1e300]), label="y"))


def test_fractions_that_a_mean_or_the_transform_made_are_cut_off_as_before(file):
    def halve(batch, rng, training):
        return {"n": batch["n"] / 2}

    assert inputs_of(taking(n="int32"), file(n=[1, 4, None]), missing="mean")["n"] == [1, 4, 2]
    assert inputs_of(taking(n="uint8"), file(n=[300, 5]), transform=halve)["n"] == [150, 2]


def test_integers_that_a_float_rounds_get_a_warning_and_for_a_lookup_a_refusal(file):
    rows = file(n=[1, 2**24 + 1], y=[0.0, 1.0])
    (warning,) = warnings_of(task_of(lambda: linear(shape=(1,)), rows, label="y"))
    assert "row 2, holds 16777217" in warning
    for amounts in {"normalize": True}, {"dtypes": {"n": "float"}}:
        assert not warnings_of(task_of(lambda: linear(shape=(1,)), rows, label="y", **amounts))
    with pytest.raises(JobError, match=r"row 2, holds 16777217. That id would be rounded"):
        given(task_of(lambda: linear(layers.Hashing(9), shape=(1,)), rows, label="y"))


@pytest.mark.parametrize("shares_input", [False, True])
def test_a_lookup_is_found_within_a_nested_model(file, shares_input):
    def build():
        ids = keras.Input((1,))
        inner = keras.Model(ids, layers.Embedding(9, 1)(layers.Hashing(9)(ids)))
        outer = ids if shares_input else keras.Input((1,))
        model = keras.Model(outer, layers.Dense(1)(inner(outer)))
        model.compile("sgd", "mse")
        return model

    assert given(task_of(build, file(n=[5], y=[0]), label="y"))[0].tolist() == [[5]]
    with pytest.raises(JobError, match="That id would be rounded"):
        task_of(build, file(n=[2**24 + 1], y=[0]), label="y")


@pytest.mark.parametrize("odd", ["1.5", "1e30", "ten", 1.5e18])
def test_a_declared_integer_must_be_exactly_one(file, odd):
    with pytest.raises(JobError, match="row 2: column 'n' must be int"):
        inputs_of(taking(n="int64"), file(n=[type(odd)(1), odd]), dtypes={"n": "int"})


# Numbers as text


def test_integers_as_json_strings_are_the_numbers(tmp_path):
    numbers = [10, 2, 33, None]
    lines = (json.dumps({"n": n and str(n), "y": 0}) + "\n" for n in numbers)
    (rows := tmp_path / "rows.jsonl").write_text("".join(lines))
    for build in taking(n="int32"), embedding(34):
        task = task_of(build, rows, label="y", missing="zero")
        assert given(task)[0]["n"].tolist() == [10, 2, 33, 0]
        assert not warnings_of(task)


@pytest.mark.parametrize(
    ("texts", "build", "setup"),
    [
        (["10", "2", "33"], embedding(20), None),  # the numbers don't fit the table
        (["0", "10", "2"], embedding(4), None),
        (["007", "08", "9"], taking(n="int32"), None),
        (["10", "2", "33"], taking(n="int32"), RELEASED),
    ],
)
def test_where_they_can_only_be_categories_the_run_says_so(file, texts, build, setup):
    rows = file(n=texts, y=[0, 0, 0])
    task = task_of(build, rows, label="y", setup=setup)
    assert given(task)[0]["n"].tolist() == [1, 2, 3]
    assert "renumbered as categories" in warnings_of(task)[0]
    assert not warnings_of(task_of(build, rows, label="y", dtypes={"n": "category"}))


def test_lists_of_them_are_padded_with_zeros_and_other_rows_must_hold_integers_too(file):
    build, rows = taking(n=("int32", (2,))), file(n=[["10"], ["2", None]])
    assert inputs_of(build, rows, missing=-1)["n"] == [[10, 0], [2, -1]]
    task = task_of(build, rows, missing=-1, eval=str(file(n=[["1"], ["2", "2.5"]])))
    with pytest.raises(JobError, match=r"rows1.parquet, row 2, holds '2.5'"):
        given(task, task._held_out[""])


def test_labels_that_look_alike_are_shown(file):
    labels = ["cat", "Cat", "sea lion", "sea  lion ", "caf\u00e9", "cafe\u0301", "dog"]
    (warning,) = warnings_of(task_of(taking(x="int32"), file(x=range(7), y=labels), label="y"))
    for pair in "'Cat' and 'cat'", "'sea  lion ' and 'sea lion'", r"'cafe\u0301' and 'caf\xe9'":
        assert pair in warning
    assert "dog" not in warning


# Other types


def spark_vectors(*rows):
    fields = {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()),
              "values": pa.list_(pa.float64())}  # fmt: skip
    return pa.array(rows, pa.struct(fields))


def test_sparks_vectors_are_lists_of_numbers(file):
    vectors = spark_vectors(
        (1, None, None, [1, 2, 3]), (0, 3, [0, 2], [4, 5]), None, (0, 3, [], [])
    )
    found = inputs_of(taking(v=("float32", (3,))), file(v=vectors), missing="drop")
    assert found["v"] == [[1, 2, 3], [4, 0, 5], [0, 0, 0]]


@pytest.mark.parametrize("odd", [(0, 3, [3], [1]), (0, 3, [1], []), (0, 2**31 - 1, [], [])])
def test_a_malformed_vector_is_refused(file, odd):
    with pytest.raises(JobError, match=r"row 2: column 'v' holds a .*vector"):
        inputs_of(taking(v=("float32", (3,))), file(v=spark_vectors((0, 3, [], []), odd)))


def test_booleans_with_gaps_and_dates_are_numbers(file):
    rows = file(b=[True, None, False], d=[datetime.date(1970, 1, n) for n in (1, 2, 31)])
    found = inputs_of(taking(b="float32", d="int32"), rows, missing="mean", dtypes={"d": "int"})
    assert found == {"b": [1, 0.5, 0], "d": [0, 1, 30]}


@pytest.mark.parametrize("order", [[1, 0], [0, 2, 1], [2, 0, 1]])
def test_a_tensor_has_its_axes_in_the_order_of_its_permutation(file, order):
    shape = [2, 3, 4][: len(order)]
    stored = np.arange(2 * np.prod(shape)).reshape(2, *shape)
    tensors = pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.int64(), shape, permutation=order),
        pa.FixedSizeListArray.from_arrays(stored.ravel(), stored[0].size),
    )
    wanted = stored.transpose(0, *np.add(order, 1))
    assert wanted.shape == tensors.to_numpy_ndarray().shape
    rows = file(t=tensors)
    assert inputs_of(taking(t=("int64", wanted.shape[1:])), rows)["t"] == wanted.tolist()
    released = task_of(taking(t=("int64", shape)), rows, setup=RELEASED)
    assert given(released)[0]["t"].tolist() == stored.tolist()
    assert "have a permutation" in warnings_of(released)[0]


def test_a_struct_keeps_its_ids_exact_and_a_map_that_cannot_be_kept_is_refused(file):
    def unpack(batch, rng, training):
        return {"n": np.array([(row or {"id": 0})["id"] for row in batch["user"]])}

    rows = file(user=[{"id": ID}, None])
    assert inputs_of(taking(n="int64"), rows, transform=unpack, features="n")["n"] == [ID, 0]
    tags = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64()))
    with pytest.raises(JobError, match=r"column 'tags' can't be read.*data.exclude"):
        inputs_of(taking(n="int64"), file(n=[1], tags=tags))


@pytest.mark.slow
def test_a_transform_that_unpacks_sparks_vectors_itself_still_gets_them_as_dicts(train, file):
    def unpack(batch, rng, training):
        return batch | {"v": np.stack([vector["values"] for vector in batch["v"]])}

    rows = file(v=spark_vectors(*[(1, None, None, [row, 1, 2]) for row in range(3)]), y=[0, 1, 2])
    runs = [train(data={"train": rows, "transform": each}) for each in (unpack, None)]
    assert len({run.wait().weights_sha256 for run in runs}) == 1


def test_times_of_two_units_are_not_taken_for_the_same_numbers(file):
    micro, nano = (file(t=pa.array([1], pa.timestamp(unit))) for unit in ("us", "ns"))
    build, data = taking(t="int64"), {"dtypes": {"t": "int"}}
    message = r"rows1.parquet: column 't' counts time in ns, but .* in us"
    with pytest.raises(JobError, match=message):
        task_of(build, [micro, nano], **data)
    summary = task_of(build, micro, **data)._data.summary.to_files()
    predicting = {"purpose": "predict", "rows": [str(nano)], "summary": summary}
    with pytest.raises(JobError, match=message):
        task_of(build, micro, setup=predicting, **data).info()


def test_inputs_take_the_columns_that_are_spelt_like_them(file):
    rows = file(**{"Body Mass": [1], "BILL_LENGTH": [2]})
    found = inputs_of(taking(body_mass="int32", bill_length="int32"), rows)
    assert found == {"body_mass": [1], "bill_length": [2]}
    assert inputs_of(taking(body_mass="int32"), rows) == {"body_mass": [1]}
    assert inputs_of(taking(body_mass=("int32", (2,))), rows) == {"body_mass": [[1, 2]]}


def test_text_reaches_a_tasks_preprocessor_as_it_is():
    def lengths(texts):
        return np.array([[len(text)] * 3 for text in texts.numpy()], "float32")

    rows = {"text": ["a", "bcd"], "y": [0, 1]}
    task = task_of(lambda: task_with_preprocessor(lengths), rows, label="y", shuffle=False)
    assert given(task)[0].tolist() == [[1, 1, 1], [3, 3, 3]]


# Vocabularies


def test_a_vocabulary_may_have_120_000_ids_but_prose_has_none(file):
    users = [f"u{row}" for row in range(120_000)]

    def build(data):
        assert data.vocabularies == {"user": sorted(users)}
        return taking(user="int32")()

    task = task_of(build, file(user=users, review=[f"{user:70}" for user in users]))
    assert sorted(given(task)[0]["user"].tolist()) == list(range(1, 120_001))


def test_past_the_limit_asking_for_a_vocabulary_gives_a_message(file, monkeypatch):
    monkeypatch.setattr(training_rows, "MOST_DISTINCT", 2)
    with pytest.raises(JobError, match=r"column 'user' are not listed.* 5,000,000 .*Hashing"):
        task_of(lambda data: data.vocabularies["user"], file(user=["a", "b", "c"]))
    with pytest.raises(KeyError):
        Summary(1, {}).classes["y"]
